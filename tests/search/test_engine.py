"""The engine's request API, continuous batching and out-of-memory handling."""

import logging
import math
import random

import pytest
import torch
from helpers import VOCAB, create_random_model, create_summarizer, generate_text, generate_texts
from model_helpers import assert_same_summaries, decode_best
from scripted_search import (
    VOCAB_SIZE,
    A,
    ScriptedDecoder,
    compute_random_log_probs,
    create_engine,
    create_log_probs,
    create_request,
    decode_requests,
    run_search,
)

from textsum_cli import UserError
from textsum_cli.data.vocab import EOS
from textsum_cli.decoding.streams import CPU_WINDOW_FACTOR


def collect_outputs(engine, iteration_count=40, **options):
    outputs = [output for _ in range(iteration_count) for output in engine.run_iteration(**options)]
    outputs_by_id = {output.request_id: output for output in outputs}
    assert len(outputs_by_id) == len(outputs)
    return outputs_by_id


def assert_matches_single_decoding(output, document_index, min_length=0, max_length=8):
    expected = run_search(compute_random_log_probs, min_length, max_length, document=document_index)
    assert (output.hypotheses, output.error) == (expected, None)


def test_an_iteration_runs_at_most_max_steps():
    decoder = ScriptedDecoder(lambda *_: create_log_probs({A: 1.0}))
    engine = create_engine(decoder, search="greedy")
    assert engine.run_iteration() == []
    request_id = engine.add_request(create_request(max_length=7))
    assert engine.run_iteration(max_steps=5) == [] and len(decoder.slot_counts) == 5
    (output,) = engine.run_iteration(max_steps=5)
    assert (output.request_id, output.hypotheses[0].ids) == (request_id, [A] * 7)
    assert engine.run_iteration() == [] and len(decoder.slot_counts) == 7


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("source_length", [1, 70])  # 70 requires larger buffers
def test_requests_can_be_added_while_others_run(source_length, shrink):
    engine = create_engine(ScriptedDecoder(compute_random_log_probs))
    length_limits = [(0, 1), (6, 8), (0, 1), (0, 8), (0, 8), (0, 8)]
    ids = [engine.add_request(create_request(i, *length_limits[i])) for i in range(3)]
    outputs = collect_outputs(engine, 2, max_steps=1, shrink=shrink)
    assert outputs.keys() == {ids[0], ids[2]}
    ids += [
        engine.add_request(create_request(i, *length_limits[i], source_length)) for i in range(3, 6)
    ]
    outputs |= collect_outputs(engine)
    for document_index, request_id in enumerate(ids):
        assert_matches_single_decoding(
            outputs[request_id], document_index, *length_limits[document_index]
        )


def test_a_new_request_uses_a_free_slot_without_waiting_for_the_active_ones():
    engine = create_engine(ScriptedDecoder(compute_random_log_probs), slots=2)
    engine.add_request(create_request(0, 20, 20))
    engine.add_request(create_request(1, 0, 1))
    engine.run_iteration()
    request_id = engine.add_request(create_request(2, 0, 1))
    assert [output.request_id for output in engine.run_iteration()] == [request_id]


@pytest.mark.parametrize(
    "aborted_index",
    [1, 3, 4, 5, 6],
    ids=["active", "just-admitted", "encoded", "last-encoded", "waiting"],
)
def test_aborting_a_request_does_not_affect_the_others(aborted_index):
    engine = create_engine(ScriptedDecoder(compute_random_log_probs))
    length_limits = [(0, 1), *[(5, 8)] * 7]
    ids = [engine.add_request(create_request(i, *pair)) for i, pair in enumerate(length_limits)]
    outputs = collect_outputs(engine, 2, max_steps=1)
    assert [entry.request_id for entry in engine._slots] == [ids[3], ids[1], ids[2]]
    assert [entry.request_id for entry in engine._encoded] == ids[4:6]
    engine.abort_requests({ids[aborted_index]})
    outputs |= collect_outputs(engine)
    assert outputs.keys() == set(ids) - {ids[aborted_index]}
    for request_id, output in outputs.items():
        document_index = ids.index(request_id)
        assert_matches_single_decoding(output, document_index, *length_limits[document_index])


def test_slots_return_after_a_long_request_has_reduced_them():
    decoder = ScriptedDecoder(compute_random_log_probs)
    decoder.cpu_memory_budget = 128  # 4 slots of 32 tokens, or 1 of 128
    engine = create_engine(decoder, slots=None)
    engine.set_min_lengths(32, 1, 0)
    decode_requests(engine, [create_request(max_length=1, source_length=100)])
    decode_requests(engine, [create_request(max_length=1)] * 4)
    assert decoder.slot_counts == [1, 4]


def test_aborting_an_active_request_frees_its_slot():
    decoder = ScriptedDecoder(compute_random_log_probs)
    engine = create_engine(decoder, slots=1)
    long_id, short_id = (engine.add_request(create_request(0, n, n)) for n in (50, 1))
    engine.run_iteration(max_steps=2)
    engine.abort_requests({long_id})
    assert list(collect_outputs(engine)) == [short_id] and len(decoder.slot_counts) == 3


def test_an_empty_source_has_no_hypotheses_and_a_repeated_abort_is_ignored():
    engine = create_engine(ScriptedDecoder(compute_random_log_probs))
    empty_id, *aborted_ids = (
        engine.add_request(create_request(source_length=n)) for n in (0, 0, 1)
    )
    for request_id in aborted_ids * 2:
        engine.abort_requests({request_id})
    assert engine.run_iteration() == [(empty_id, [], None)]


def test_a_non_finite_score_fails_only_its_own_request():
    def compute_log_probs(document_index, history):
        if document_index == 1:
            return [math.nan] * VOCAB_SIZE
        return compute_random_log_probs(document_index, history)

    class NormalizingDecoder(ScriptedDecoder):
        def step(self, *arguments):
            scores = super().step(*arguments)
            return scores._replace(normalizer=scores.logits[..., 0] * 0)  # propagates NaN

    engine = create_engine(NormalizingDecoder(compute_log_probs), slots=2)
    ids = [engine.add_request(create_request(document_index)) for document_index in range(4)]
    outputs = collect_outputs(engine)
    assert "no finite score" in str(outputs[ids[1]].error)
    for document_index in (0, 2, 3):
        assert_matches_single_decoding(outputs[ids[document_index]], document_index)


@pytest.mark.parametrize("failing_method", ["allocate", "encode", "step"])
def test_a_document_that_exceeds_memory_fails_only_its_own_request(failing_method):
    def check_length(method, length):
        if method == failing_method and length > 64:
            raise torch.OutOfMemoryError

    class LimitedMemoryDecoder(ScriptedDecoder):
        def allocate(self, capacity):
            check_length("allocate", capacity.source)
            super().allocate(capacity)

        def encode(self, sources):
            check_length("encode", sources.ids.shape[1])
            return super().encode(sources)

        def step(self, tokens, positions, max_source_length):
            check_length("step", max_source_length)
            return super().step(tokens, positions, max_source_length)

    engine = create_engine(LimitedMemoryDecoder(compute_random_log_probs))
    ids = [
        engine.add_request(create_request(document_index, source_length=length))
        for document_index, length in enumerate([3, 100, 5, 1])
    ]
    outputs = collect_outputs(engine)
    assert "even one document" in str(outputs[ids[1]].error)
    for document_index in (0, 2, 3):
        assert_matches_single_decoding(outputs[ids[document_index]], document_index)


@pytest.mark.parametrize("failing_method", ["allocate", "encode", "admit", "step"])
def test_out_of_memory_halves_the_slots_and_preserves_results(failing_method, monkeypatch, caplog):
    texts = generate_texts(14, max_length=30) + generate_texts(2, seed=3, max_length=150)
    summarizer = create_summarizer(create_random_model())
    expected, decoder_class = decode_best(summarizer, texts), type(summarizer.model.decoder())
    original, call_count = getattr(decoder_class, failing_method), 0
    failing_calls = (1, 2) if failing_method == "allocate" else (2, 4)

    def simulate_out_of_memory(self, *arguments):
        nonlocal call_count
        call_count += 1
        if call_count in failing_calls:
            raise torch.OutOfMemoryError
        return original(self, *arguments)

    monkeypatch.setattr(decoder_class, failing_method, simulate_out_of_memory)
    with caplog.at_level(logging.WARNING):
        assert_same_summaries(decode_best(summarizer, texts, batch_size=8), expected)
    assert "with 4 documents" in caplog.messages[0] and "with 2 documents" in caplog.messages[1]
    call_count = failing_calls[0] - 1
    with pytest.raises(UserError, match="even one document"):
        decode_best(summarizer, texts, batch_size=1)


def test_a_model_with_nan_weights_raises_an_error():
    model = create_random_model()
    model.output_bias.data.fill_(torch.nan)
    with pytest.raises(UserError, match="no finite score"):
        create_summarizer(model).summarize(["w1 w2"])


def test_finished_slots_are_refilled_immediately():
    decoder = ScriptedDecoder(lambda *_: create_log_probs({A: 1.0}))
    engine, lengths = create_engine(decoder, slots=2, search="greedy"), [30, *[2] * 10]
    decode_requests(engine, [create_request(max_length=length) for length in lengths])
    assert (len(decoder.slot_counts), sum(decoder.slot_counts)) == (30, sum(lengths))


def test_input_order_is_preserved_when_the_buffers_grow():
    rng, summarizer = random.Random(0), create_summarizer(create_random_model())
    lengths = [4] * 2 * CPU_WINDOW_FACTOR + [50, 3, 200, 10, 1]
    texts = [generate_text(rng, length) for length in lengths]
    texts += [" ".join(f"new{i}" for i in range(90)), "", "w1"]
    batched = summarizer.summarize(texts, batch_size=2)
    assert batched == [summarizer.summarize([text])[0] for text in texts]
    assert len(set(batched[-8:])) > 5


def test_a_model_that_never_emits_eos_stops_at_max_length():
    model = create_random_model()
    model.output_bias.data[EOS] = -1e4
    texts = [f"w{i} w{i + 1}" for i in range(10)]
    results = list(create_summarizer(model).stream(texts, batch_size=4, max_length=9))
    assert [(len(r.best.ids), r.best.hit_limit) for r in results] == [(9, True)] * 10
    assert [VOCAB.decode(r.source.ids) for r in results] == texts
