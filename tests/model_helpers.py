"""Decoding with the tiny models of helpers.py."""

import pytest
from helpers import TINY_OPTIONS

from textsum_cli.contract.fixtures import (  # noqa: F401
    CPU,
    compute_teacher_forced_log_probs,
    create_random_batch,
)
from textsum_cli.registry import SEARCHERS


def list_searchers(variant):
    """List the searchers for `variant`. Viterbi is tractable only with a window of one token."""
    has_unit_window = TINY_OPTIONS[variant[0]][variant[1]].get("window") == 1
    return [name for name in SEARCHERS.get_names() if has_unit_window or name != "viterbi"]


def decode_best(summarizer, texts, **settings):
    return [result.best for result in summarizer.stream(texts, **settings)]


def assert_same_summaries(actual, expected):
    assert [s.ids for s in actual] == [s.ids for s in expected]
    assert [s.score for s in actual] == pytest.approx([s.score for s in expected], abs=1e-4)


def normalize_ties(variant, summaries):
    """Sort the ids if the window is 1, where permutations of the same bigrams tie exactly."""
    has_ties = "viterbi" in list_searchers(variant)
    return [
        summary._replace(ids=sorted(summary.ids)) if has_ties else summary for summary in summaries
    ]
