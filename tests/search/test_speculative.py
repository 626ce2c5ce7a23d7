"""Speculative decoding: its drafts, its cost model, and its equivalence to plain search."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import VARIANTS, create_random_model, create_runtime, create_summarizer, generate_texts
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import assert_same_summaries, decode_best
from scripted_search import (
    A,
    B,
    C,
    ScriptedDecoder,
    compute_random_log_probs,
    create_engine,
    create_log_probs,
    decode_requests,
)

from textsum_cli.data.vocab import EOS, PAD, UNK
from textsum_cli.data.vocab.word_boundaries import ENDS_WORD, STARTS_WORD
from textsum_cli.models.transformer.packed_decoder import PackedDecoder
from textsum_cli.registry import SEARCHERS
from textsum_cli.search import speculative
from textsum_cli.search.prompt_lookup import PromptLookup
from textsum_cli.search.scheduler import Request
from textsum_cli.search.speculative import MAX_DRAFT_LENGTH, select_draft_length
from textsum_cli.slots import StepScores

TEXTS = generate_texts(7, seed=5)
# These make a random model copy spans of its source.
COPYING_SETTINGS = {"bigram_bonus": 3, "trigram_bonus": 3, "min_length": 6, "no_repeat_ngram": 3}


class DraftingDecoder(ScriptedDecoder):
    supports_drafts = True

    def __init__(self, script):
        super().__init__(script)
        self.row_counts = []  # for each slot, with one entry for each model step

    def step(self, tokens, positions, max_source_length):
        return self.score_draft(tokens, positions, max_source_length)

    def score_draft(self, tokens, positions, max_source_length):
        row_count = tokens.shape[1]
        assert int(positions.max()) + row_count < self.running["history"].shape[2]
        self.row_counts.append(row_count)
        columns = [
            ScriptedDecoder.step(self, tokens[:, i, None], positions + i, max_source_length)
            for i in range(row_count)
        ]
        logits = torch.cat([column.logits for column in columns], 1)
        return StepScores(logits, torch.zeros_like(logits[..., 0]))


def decode_with_row_counts(script, requests, slots=1, **settings):
    """Return the hypotheses of each request, and the rows per slot of each model step."""
    decoder = DraftingDecoder(script)
    engine = create_engine(decoder, slots, **{"beam": 1} | settings)
    return decode_requests(engine, requests), decoder.row_counts


def create_script_for(summary):
    return lambda _, history: create_log_probs({[*summary[len(history) :], EOS][0]: 1.0})


@pytest.mark.parametrize(
    ("summary", "expected_draft"),
    [
        ([], [10, 11, 12]),
        ([11], [12, 13, 11]),
        ([13, 11], [14, 15, 11]),  # the longest match
        ([14, 11], [16, PAD, PAD]),  # of equal matches, the next one
        ([16, 11], [12, 13, 11]),  # or the first, if there is no next one
        ([10, 11, 99], [13, 11, 14]),  # a new token replaces one
        ([16, 99], [PAD, PAD, PAD]),
    ],
)
def test_a_draft_continues_the_longest_match(summary, expected_draft):
    lookup = PromptLookup(np.array([10, 11, 12, 13, 11, 14, 15, 11, 16]))
    lookup.extend_summary(summary)
    assert lookup.get_draft(3) == expected_draft
    assert (lookup.estimate_acceptance(3) > 0).tolist() == [t != PAD for t in expected_draft]


def test_drafts_are_shorter_with_more_slots_or_a_lower_acceptance_rate():
    def select_length(rate, slot_count, active_count=None):
        acceptance = rate ** np.arange(1, MAX_DRAFT_LENGTH + 1)
        acceptance = np.tile(acceptance, (active_count or slot_count, 1))
        return select_draft_length(acceptance, slot_count, weight_read_cost=8)

    assert select_length(0.9, 1) > select_length(0.9, 4) > select_length(0.2, 4) == 0
    assert select_length(0.9, 1) > select_length(0.3, 1) > select_length(0.01, 1) == 0
    assert select_length(0.9, 4, active_count=1) == select_length(0.9, 4)  # free slots cost too


def test_a_copied_summary_takes_few_steps():
    source = np.random.default_rng(0).integers(A, C + 1, 60)
    requests = [Request(source, 0, 0, 61)]
    ((hypothesis,),), row_counts = decode_with_row_counts(create_script_for(source), requests)
    assert hypothesis.ids == source.tolist() and len(row_counts) <= 10


def test_drafting_stops_for_a_summary_that_copies_nothing():
    requests = [Request(np.array([A, B] * 50), 0, 0, 60)]
    _, row_counts = decode_with_row_counts(lambda *_: create_log_probs({C: 1.0}), requests)
    assert row_counts[0] > 1 and row_counts[20:] == [1] * 40


@pytest.mark.parametrize(
    ("slot_count", "settings"), [(5, {}), (1, {"speculative_decoding": False})]
)
def test_there_are_no_drafts_with_many_slots_or_when_disabled(slot_count, settings):
    requests = [Request(np.full(30, A), 0, 0, 20)] * slot_count
    _, row_counts = decode_with_row_counts(
        create_script_for([A] * 20), requests, slot_count, **settings
    )
    assert row_counts == [1] * 20


@st.composite
def generate_requests(draw):
    source = np.array(draw(st.lists(st.sampled_from([UNK, A, B, C]), min_size=1, max_size=14)))
    # Each word has one or two tokens.
    starts_word = np.arange(len(source) + 1) % 3 != 1
    starts_word[-1] = True
    flags = STARTS_WORD * starts_word[:-1] + ENDS_WORD * starts_word[1:]
    return Request(source, 0, draw(st.integers(0, 12)), draw(st.integers(1, 14)), B, flags)


@given(
    requests=st.lists(generate_requests(), min_size=1, max_size=6),
    slots=st.integers(1, 4),
    draft_length=st.integers(1, 6),
    search=st.sampled_from([n for n in SEARCHERS.get_names() if SEARCHERS[n].tracks_history]),
    settings=st.fixed_dictionaries(
        {
            "end_ids": st.sampled_from([(EOS,), (EOS, C)]),
            "no_repeat_ngram": st.sampled_from([0, 2, 3]),
            "repetition_penalty": st.sampled_from([1, 1.3]),
            "trigram_bonus": st.sampled_from([0, 4]),
            "bigram_bonus": st.sampled_from([0, 2]),
            "extractive": st.booleans(),
            "force_start": st.booleans(),
            "force_end": st.booleans(),
        }
    ),
)
def test_drafts_of_any_length_do_not_change_the_hypotheses(
    requests, slots, draft_length, search, settings
):
    arguments, settings = (compute_random_log_probs, requests, slots), settings | {"search": search}
    expected, _ = decode_with_row_counts(*arguments, speculative_decoding=False, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            speculative, "select_draft_length", lambda rates, *_: min(draft_length, rates.shape[1])
        )
        assert decode_with_row_counts(*arguments, **settings)[0] == expected


@pytest.fixture
def draft_shapes(monkeypatch):
    """The shape of `tokens` in each call of a Transformer's `score_draft`."""
    shapes, score_draft = [], PackedDecoder.score_draft

    def record_shape(self, tokens, *arguments):
        shapes.append(tokens.shape)
        return score_draft(self, tokens, *arguments)

    monkeypatch.setattr(PackedDecoder, "score_draft", record_shape)
    return shapes


@pytest.mark.parametrize("variant", VARIANTS, ids="-".join)
def test_every_architecture_gives_the_summaries_of_plain_greedy_search(variant, draft_shapes):
    model = create_random_model(*variant)
    summarizer, settings = create_summarizer(model), COPYING_SETTINGS | {"search": "greedy"}
    expected = decode_best(summarizer, TEXTS, speculative_decoding=False, **settings)
    assert not draft_shapes
    for batch_size in (1, 3):
        actual = decode_best(summarizer, TEXTS, batch_size=batch_size, **settings)
        assert_same_summaries(actual, expected)
    supports_drafts = variant[0] == "transformer" and not model.options.copy
    assert any(slot_count == 3 for slot_count, _ in draft_shapes) == supports_drafts


@pytest.mark.parametrize("variant", ["bart", "decoder-only"])
def test_int8_summaries_do_not_depend_on_the_drafts(variant, draft_shapes):
    summarizer = create_summarizer(create_random_model("transformer", variant), precision="int8")
    settings = COPYING_SETTINGS | {"beam": 1, "batch_size": 2}
    expected = decode_best(summarizer, TEXTS, speculative_decoding=False, **settings)
    assert_same_summaries(decode_best(summarizer, TEXTS, **settings), expected)
    assert draft_shapes


def test_beam_search_and_captured_graphs_use_no_drafts(draft_shapes):
    model = create_random_model("transformer", "bart")
    decode_best(create_summarizer(model), TEXTS[:1], beam=2, **COPYING_SETTINGS)
    runtime = replace(create_runtime(), graph_factory=lambda _: lambda step: step)
    decode_best(create_summarizer(model, runtime=runtime), TEXTS[:1], beam=1, **COPYING_SETTINGS)
    assert not draft_shapes
