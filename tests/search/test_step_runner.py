"""Graph capture and its requirements on a step, tested without a GPU."""

import dataclasses

import pytest
import torch
from graph_helpers import META, NoHostTransferMode, trace_step
from helpers import (
    VARIANTS,
    VOCAB,
    create_random_model,
    create_runtime,
    create_summarizer,
    generate_texts,
)
from model_helpers import assert_same_summaries, decode_best

from textsum_cli.data.vocab.token_table import TokenTable
from textsum_cli.decoding.generation_config import GenerationConfig
from textsum_cli.kernels.reference import Kernels
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.search.step_runner import StepRunner
from textsum_cli.slots import Capacity

parametrize_variants = pytest.mark.parametrize("variant", VARIANTS, ids="-".join)
TEXTS = generate_texts(14, max_length=30) + generate_texts(2, seed=3, max_length=150)
SETTINGS = {"no_repeat_ngram": 2, "min_length": 2, "batch_size": 6}


def create_graph_runtime(capture_graph):
    return dataclasses.replace(
        create_runtime(kernels="plain"), graph_factory=lambda _: capture_graph
    )


# The others have the same buffers and in-place updates as one of these.
@pytest.mark.parametrize(
    "variant",
    [
        v
        for v in VARIANTS
        if v[1] not in ("odd-sizes", "additive", "fed-dot", "conv", "none", "flan")
    ],
    ids="-".join,
)
def test_graph_replay_equals_eager_execution(variant, caplog):
    captured_steps = []

    def capture_graph(step):
        captured_steps.append(step)
        return trace_step(step)

    model = create_random_model(*variant)
    expected = decode_best(create_summarizer(model, kernels="plain"), TEXTS, **SETTINGS)
    assert_same_summaries(
        decode_best(
            create_summarizer(model, runtime=create_graph_runtime(capture_graph)), TEXTS, **SETTINGS
        ),
        expected,
    )
    assert 2 <= len(captured_steps) <= 4 and not caplog.records


def test_graph_replay_controls_the_length_as_eager_execution_does(caplog):
    model, settings = create_random_model(), {"words": 6, "batch_size": 4}
    expected = decode_best(create_summarizer(model, kernels="plain"), TEXTS[:6], **settings)
    summarizer = create_summarizer(model, runtime=create_graph_runtime(trace_step))
    assert_same_summaries(decode_best(summarizer, TEXTS[:6], **settings), expected)
    assert "without CUDA graphs" not in caplog.text


def test_single_document_calls_reuse_the_captured_graph():
    captured_steps = []
    summarizer = create_summarizer(
        create_random_model(),
        runtime=create_graph_runtime(lambda step: captured_steps.append(step) or step),
    )
    expected = create_summarizer(create_random_model()).summarize(TEXTS[:5])
    assert [summarizer.summarize([text])[0] for text in TEXTS[:5]] == expected
    assert len(captured_steps) == 1


def fail_capture(step):
    step()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture_graph", [fail_capture, lambda step: lambda: None])
def test_a_failed_capture_falls_back_to_eager_with_one_warning(capture_graph, caplog):
    expected = decode_best(create_summarizer(create_random_model()), TEXTS, **SETTINGS)
    assert_same_summaries(
        decode_best(
            create_summarizer(create_random_model(), runtime=create_graph_runtime(capture_graph)),
            TEXTS,
            **SETTINGS,
        ),
        expected,
    )
    assert ["without CUDA graphs" in record.message for record in caplog.records] == [True]


@parametrize_variants
@torch.inference_mode()
def test_a_step_never_synchronizes_with_the_host(variant):
    decoder = create_random_model(*variant).create_decoder(Runtime(META, "fp32", Kernels()))
    overrides = {"extractive": True, "trigram_bonus": 1, "no_repeat_ngram": 3, "force_end": True}
    overrides["repetition_penalty"] = 1.2
    searches = [overrides, {"search": "greedy"}, overrides | {"search": "mbr", "top_p": 0.9}]
    searches += [{"words": 5}, {"search": "sample", "sentences": 2}]
    if decoder.window:
        searches.append({"recombine": True})
    if decoder.window == 1:
        searches.append({"search": "viterbi"})
    for settings in searches:
        searcher = GenerationConfig.from_overrides({"max_length": 9}, settings, None).searcher
        searcher.configure_for_model(len(VOCAB), decoder.window)
        if searcher.settings.controls_length:
            searcher.token_table = TokenTable.from_vocab(VOCAB)
        capacity = Capacity(slots=3, beam=searcher.beam, source=64, summary=10, unknown=32)
        decoder.allocate(capacity)
        searcher.allocate(capacity, META)
        before = dict(searcher.state.items()) | decoder.running | decoder.fixed
        with NoHostTransferMode():
            StepRunner(decoder, searcher).run_step(max_source_length=32)
        after = dict(searcher.state.items()) | decoder.running | decoder.fixed
        assert all(after[name] is buffer for name, buffer in before.items())
