"""Beam search and the logits processors, on scripted models with known results."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import DEVICES, create_random_model, create_runtime, create_summarizer, generate_texts
from hypothesis import given
from hypothesis import strategies as st
from scripted_search import (
    GREEDY_SUBOPTIMAL_SCRIPT,
    A,
    B,
    C,
    ScriptedDecoder,
    compute_random_log_probs,
    create_engine,
    create_log_probs,
    create_request,
    create_script,
    decode_requests,
    run_search,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from textsum_cli.data.vocab import BOS, EOS, PAD, UNK
from textsum_cli.kernels.reference import Kernels
from textsum_cli.registry import SEARCHERS
from textsum_cli.search import beam as beam_module
from textsum_cli.search.beam import MAX_ROW_WISE_BEAM, Beam
from textsum_cli.search.scheduler import Request
from textsum_cli.slots import Capacity, StepScores


def test_beam_search_finds_a_more_probable_sequence_than_greedy():
    (greedy,) = run_search(GREEDY_SUBOPTIMAL_SCRIPT, search="greedy", length_penalty=0)
    assert (greedy.ids, greedy.score) == ([A, C], pytest.approx(math.log(0.33)))
    hypotheses = run_search(GREEDY_SUBOPTIMAL_SCRIPT, beam=2, nbest=2, length_penalty=0)
    assert [(h.ids, math.exp(h.score)) for h in hypotheses] == [
        ([B], pytest.approx(0.36)),
        ([A, C], pytest.approx(0.33)),
    ]


def test_the_length_penalty_counts_the_end_token_and_favours_longer_sequences():
    (best,) = run_search(GREEDY_SUBOPTIMAL_SCRIPT, beam=2, length_penalty=1)
    assert (best.ids, best.score) == ([A, C], pytest.approx(math.log(0.33) / 3))


def test_min_length_and_max_length_are_enforced():
    assert run_search(GREEDY_SUBOPTIMAL_SCRIPT, beam=2, length_penalty=0, min_length=2)[0].ids == [
        A,
        C,
    ]
    (truncated,) = run_search(GREEDY_SUBOPTIMAL_SCRIPT, beam=2, max_length=1)
    assert (truncated.ids, truncated.score) == ([A], pytest.approx(math.log(0.6)))


def test_the_unknown_token_requires_allow_unknown():
    script = create_script({(): {UNK: 0.5, PAD: 0.2, BOS: 0.2, A: 0.1}})
    assert run_search(script)[0].ids == [A]
    assert run_search(script, allow_unknown=True)[0].ids == [UNK]


def test_a_hypothesis_with_every_token_masked_is_forced_to_end():
    (hypothesis,) = run_search(
        create_script({(): {A: 0.5, EOS: 0.5}}), min_length=5, length_penalty=0
    )
    assert (hypothesis.ids, hypothesis.score) == ([A], pytest.approx(math.log(0.5)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "searcher", [name for name in SEARCHERS.get_names() if SEARCHERS[name].tracks_history]
)
def test_ngram_blocking_prevents_repetition(searcher, device):
    def compute_cyclic_log_probs(_, history):
        next_token = {A: B, B: C, C: A}.get(history[-1] if history else C, A)
        return create_log_probs({A: 0.02, B: 0.03, C: 0.04, EOS: 1e-9} | {next_token: 0.9})

    def decode_trigrams(ngram_size):
        (best,) = run_search(
            compute_cyclic_log_probs,
            max_length=12,
            device=device,
            search=searcher,
            no_repeat_ngram=ngram_size,
        )[:1]
        assert len(best.ids) == 12
        return list(zip(best.ids, best.ids[1:], best.ids[2:], strict=False))

    assert len(set(decode_trigrams(0))) == 3
    assert len(set(decode_trigrams(3))) == 10


@pytest.mark.parametrize(
    "searcher", [name for name in SEARCHERS.get_names() if SEARCHERS[name].tracks_history]
)
def test_every_end_token_ends_a_hypothesis_once_it_has_min_length(searcher):
    def decode_ids(**settings):
        return run_search(
            lambda *_: create_log_probs({C: 1.0, A: 1e-9}), search=searcher, **settings
        )[0].ids

    assert decode_ids() == [C] * 8
    assert decode_ids(end_ids=(EOS, C)) == []
    assert decode_ids(end_ids=(EOS, C), min_length=2) == [A, A]


@pytest.mark.parametrize(
    ("settings", "expected_ids"),
    [
        ({"search": "greedy"}, [A, B]),
        ({"search": "sample", "options": {"top_k": 1}}, [A, B]),
        ({"beam": 2}, [A, A]),
    ],
)
def test_only_beam_search_normalizes_before_the_repetition_penalty(settings, expected_ids):
    class ShiftedDecoder(ScriptedDecoder):
        def step(self, *arguments):
            logits, normalizer, *_ = super().step(*arguments)
            return StepScores(logits + 10, normalizer + 10)

    # Halving A's logit of 9.9 puts it below B's 7.7. Doubling its log-probability does not.
    decoder = ShiftedDecoder(lambda *_: create_log_probs({A: 0.9, B: 0.1}))
    engine = create_engine(decoder, repetition_penalty=2, **settings)
    [(best, *_)] = decode_requests(engine, [create_request(document=A, max_length=2)])
    assert best.ids == expected_ids


def run_reference_beam_search(
    document, beam, min_length, max_length, alpha, ngram_size, stop, end_ids=(EOS,), penalty=1
):
    """A reference implementation of transformers' beam search, one hypothesis at a time."""

    def is_allowed(ids, token):
        sequence = (BOS, *ids, token)
        is_repeat = ngram_size and any(
            sequence[i : i + ngram_size] == sequence[-ngram_size:]
            for i in range(len(sequence) - ngram_size)
        )
        return token >= EOS and not is_repeat and not (token in end_ids and len(ids) < min_length)

    active, finished = [(0.0, ())], []
    for length in range(1, max_length + 1):
        candidates = [
            (log_prob + score * (penalty if token in ids else 1), (*ids, token))
            for log_prob, ids in active
            for token, score in enumerate(compute_random_log_probs(document, ids))
            if is_allowed(ids, token)
        ] or [(log_prob, (*ids, EOS)) for log_prob, ids in active]
        candidates = sorted(candidates, reverse=True)[: (1 + len(end_ids)) * beam]
        newly_finished = [
            c for c in candidates[:beam] if c[1][-1] in end_ids or length == max_length
        ]
        finished += [(log_prob / length**alpha, ids) for log_prob, ids in newly_finished]
        finished = sorted(finished, reverse=True)[:beam]
        active = [c for c in candidates if c[1][-1] not in end_ids][:beam]
        if not active:
            break
        best_possible_score = (
            active[0][0] / (max_length if stop == "impossible" and alpha > 0 else length) ** alpha
        )
        if len(finished) == beam and (stop == "early" or best_possible_score <= finished[-1][0]):
            break
    return [
        ([t for t in ids if t not in end_ids], pytest.approx(s, abs=1e-4)) for s, ids in finished
    ]


@given(
    limits=st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=1, max_size=9),
    first_document=st.integers(0, 1000),
    beam=st.integers(1, 9),
    slots=st.integers(1, 4),
    alpha=st.sampled_from([-0.5, 0.0, 1.0, 2.0]),
    ngram_size=st.integers(0, 3),
    stop=st.sampled_from(["early", "unlikely", "impossible"]),
    end_ids=st.sampled_from([(EOS,), (EOS, C), (EOS, A, C)]),
    penalty=st.sampled_from([1, 1, 0.7, 1.5]),
    nbest=st.sampled_from([1, 2, 9]),
    kernels=st.sampled_from(["tuned", "plain"]),
)
def test_the_engine_equals_the_reference_beam_search(
    limits, first_document, beam, slots, alpha, ngram_size, stop, end_ids, penalty, nbest, kernels
):
    settings = {
        "beam": beam,
        "nbest": nbest,
        "length_penalty": alpha,
        "no_repeat_ngram": ngram_size,
    }
    settings["repetition_penalty"] = penalty
    engine = create_engine(
        ScriptedDecoder(compute_random_log_probs),
        slots,
        {"stop": stop},
        end_ids,
        kernels,
        **settings,
    )
    requests = [
        create_request(document, *pair) for document, pair in enumerate(limits, first_document)
    ]
    actual = [
        [(h.ids, h.score) for h in hypotheses] for hypotheses in decode_requests(engine, requests)
    ]
    expected = [
        run_reference_beam_search(d, beam, *pair, alpha, ngram_size, stop, end_ids, penalty)[:nbest]
        for d, pair in enumerate(limits, first_document)
    ]
    assert actual == expected


def compute_tied_log_probs(document, history):
    """A script with equal scores, masked tokens, and rows in which every token is masked."""
    log_probs = compute_random_log_probs(document, history).round()
    return [x if x > -3 and log_probs[0] < -1 else -math.inf for x in log_probs]


@given(
    search=st.sampled_from(["beam", "sample"]),
    beam=st.integers(1, 6),
    first_document=st.integers(1, 1000),
    force_start=st.booleans(),
    force_end=st.booleans(),
    top_p=st.sampled_from([0.63, 1.0]),
)
def test_tuned_search_kernels_equal_the_reference_with_ties_and_forced_tokens(
    search, beam, first_document, force_start, force_end, top_p
):
    def decode_nbest(kernels):
        options = {"top_k": 3, "top_p": top_p, "temperature": 0.7} if search == "sample" else {}
        settings = {"search": search, "beam": beam, "nbest": beam, "no_repeat_ngram": 2}
        settings |= {"force_start": force_start, "force_end": force_end}
        decoder = ScriptedDecoder(compute_tied_log_probs)
        engine = create_engine(decoder, 3, options, (EOS, C), kernels, **settings)
        requests = [create_request(first_document + i, i % 3, 1 + i) for i in range(5)]
        return decode_requests(engine, [replace(request, first_token=B) for request in requests])

    # The reference kernels' top-k is torch's, whose order of equal scores is unspecified.
    with mock.patch.object(Kernels, "select_top_k", create_runtime().kernels.select_top_k):
        assert decode_nbest("tuned") == decode_nbest("plain")


@given(
    document=st.integers(0, 1000),
    nbest=st.integers(1, 3),
    alpha=st.sampled_from([-0.5, 0.0, 0.6, 1.0, 2.0]),
    stop=st.sampled_from(["early", "unlikely", "impossible"]),
    extra_settings=st.sampled_from(
        [{}, {"force_end": True}, {"repetition_penalty": 0.3}, {"unigram_bonus": 1.5}]
    ),
)
def test_stopping_when_the_results_are_final_never_changes_them(
    document, nbest, alpha, stop, extra_settings
):
    def decode_nbest():
        settings = {"beam": 5, "nbest": nbest, "length_penalty": alpha} | extra_settings
        engine = create_engine(
            ScriptedDecoder(compute_random_log_probs), 3, {"stop": stop}, **settings
        )
        requests = [Request(np.array([document + i, A, B]), 0, i, 9) for i in range(3)]
        return decode_requests(engine, requests)

    with mock.patch.object(Beam, "stops_when_results_are_final", False):
        expected = decode_nbest()
    assert decode_nbest() == expected


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
@pytest.mark.parametrize("stop", ["early", "unlikely", "impossible"])
def test_only_a_subclass_or_nbest_keeps_searching_behind_a_final_best_hypothesis(stop, kernels):
    def count_steps(**settings):
        decoder = ScriptedDecoder(
            lambda _, history: create_log_probs({A: 1} if history else {EOS: 0.99, A: 0.01})
        )
        engine = create_engine(decoder, options={"stop": stop}, kernels=kernels, **settings)
        assert decode_requests(engine, [create_request()])[0][0].ids == []
        return len(decoder.slot_counts)

    assert (count_steps(), count_steps(nbest=2)) == (1, 8)
    with mock.patch("scripted_search.SEARCHERS", {"beam": type("PlugIn", (Beam,), {})}):
        assert count_steps() == 8


def test_nbest_does_not_change_the_best_hypothesis():
    for document in range(20):
        top_one, top_five = (
            run_search(
                compute_random_log_probs, document=document, beam=5, nbest=nbest, length_penalty=2
            )
            for nbest in (1, 5)
        )
        assert len(top_five) == 5 and top_one == top_five[:1]


@pytest.mark.parametrize("min_length", [0, 5])
def test_a_large_beam_equals_the_reference_beam_search(min_length):
    beam = MAX_ROW_WISE_BEAM + 1
    hypotheses = run_search(
        compute_random_log_probs, min_length, 6, beam=beam, nbest=beam, no_repeat_ngram=1
    )
    expected = run_reference_beam_search(0, beam, min_length, 6, 1.0, 1, "unlikely")
    assert [(h.ids, h.score) for h in hypotheses] == expected


@pytest.mark.parametrize(
    "settings", [{}, {"force_end": True}, {"extractive": True, "no_repeat_ngram": 1}], ids=str
)
@pytest.mark.parametrize("beam", [1, 5, 100])
def test_block_wise_selection_equals_row_wise_selection(monkeypatch, beam, settings):
    summarizer = create_summarizer(create_random_model())

    def decode_nbest(max_row_wise_beam):
        monkeypatch.setattr(beam_module, "MAX_ROW_WISE_BEAM", max_row_wise_beam)
        results = summarizer.stream(
            generate_texts(5), beam=beam, nbest=beam, min_length=4, max_length=6, **settings
        )
        return [[(summary.ids, summary.score) for summary in result.nbest] for result in results]

    assert decode_nbest(0) == decode_nbest(beam)


def test_no_tensor_of_a_step_is_quadratic_in_the_beam():
    class SizeRecorder(TorchDispatchMode):
        max_size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            if not function.is_view:
                sizes = [leaf.numel() for leaf in tree_leaves(output) if torch.is_tensor(leaf)]
                self.max_size = max([self.max_size, *sizes])
            return output

    def measure_selection_size(beam):
        engine = create_engine(
            ScriptedDecoder(compute_random_log_probs), kernels="plain", beam=beam
        )
        searcher = engine._unallocated_searcher
        searcher.allocate(Capacity(1, beam, 1, 8, 0), torch.device("meta"))
        logits = torch.empty(1, beam, 2000, device="meta")  # a host read raises on this device
        scores = StepScores(logits, logits[..., 0])
        with SizeRecorder() as recorder:
            searcher._expand_candidates(scores)
        return recorder.max_size

    assert measure_selection_size(1020) <= 10 * measure_selection_size(102)
