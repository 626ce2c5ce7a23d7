"""The searchers sample and mbr. test_contract.py runs them on every architecture."""

from collections import Counter

import pytest
from helpers import create_random_model, create_summarizer, generate_texts
from scripted_search import (
    GREEDY_SUBOPTIMAL_SCRIPT,
    A,
    B,
    C,
    ScriptedDecoder,
    create_engine,
    create_request,
    create_script,
    decode_requests,
)

from textsum_cli.data.vocab import EOS
from textsum_cli.metrics.consensus import compute_agreement

THREE_TOKEN_SCRIPT = create_script({(): {A: 0.5, B: 0.3, C: 0.2}})


def measure_frequencies(script, min_length=0, **options):
    engine = create_engine(ScriptedDecoder(script), search="sample", beam=100, options=options)
    requests = [create_request(document, min_length) for document in range(1, 31)]
    counts = Counter(tuple(h.ids) for samples in decode_requests(engine, requests) for h in samples)
    return {ids: count / 3000 for ids, count in counts.items()}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [5, 3, 2]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"top_k": 2}, [5, 3]),
        ({"top_p": 0.6}, [5, 3]),
        ({"top_p": 0.6, "temperature": 0.5, "top_k": 0}, [1]),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    expected = {(token,): w / sum(weights) for token, w in zip((A, B, C), weights, strict=False)}
    assert measure_frequencies(THREE_TOKEN_SCRIPT, **options) == pytest.approx(expected, abs=0.03)


def test_steps_are_sampled_independently_and_respect_min_length():
    expected = {(A, C): 0.33, (A,): 0.27, (B,): 0.36, (B, C): 0.04}
    assert measure_frequencies(GREEDY_SUBOPTIMAL_SCRIPT) == pytest.approx(expected, abs=0.03)
    assert measure_frequencies(GREEDY_SUBOPTIMAL_SCRIPT, min_length=2) == pytest.approx(
        {(A, C): 0.6, (B, C): 0.4}, abs=0.03
    )
    assert measure_frequencies(create_script({(): {A: 0.5, EOS: 0.5}}), min_length=5) == {(A,): 1}


def test_a_sample_depends_only_on_the_seed_and_source():
    summarizer, texts = create_summarizer(create_random_model()), generate_texts(8)
    baseline = summarizer.summarize(texts, search="sample")
    assert summarizer.summarize(texts[::-1], search="sample", batch_size=3) == baseline[::-1]
    assert summarizer.summarize(texts, search="sample", seed=2) != baseline
    greedy = summarizer.summarize(texts, search="greedy")
    assert summarizer.summarize(texts, search="sample", top_k=1) == greedy != baseline


def test_mbr_orders_its_samples_by_expected_utility():
    summarizer, texts = create_summarizer(create_random_model()), generate_texts(6)
    settings = {"beam": 8, "temperature": 0.8, "top_p": 1, "top_k": 20}
    ranked = list(summarizer.stream(texts, search="mbr", nbest=8, **settings))
    sampled = list(summarizer.stream(texts, search="sample", nbest=8, **settings))
    for mbr_result, sample_result in zip(ranked, sampled, strict=True):
        utilities = compute_agreement([summary.text for summary in mbr_result.nbest])
        assert sorted(mbr_result.nbest) == sorted(sample_result.nbest)
        assert utilities == pytest.approx(sorted(utilities, reverse=True))
    selected = summarizer.summarize(texts, search="mbr", **settings)
    assert selected == [r.best.text for r in ranked] != [r.best.text for r in sampled]
