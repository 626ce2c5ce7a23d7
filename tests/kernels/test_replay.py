"""Replaying the kernel calls of a search step on a CPU."""

import gc

import pytest
import torch
from helpers import create_random_model, create_summarizer, generate_texts

from textsum_cli.kernels.cpu import replay


@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_unrecorded_operation_disables_replay(is_recorded):
    replayer, buffer, plain_calls = replay.CpuReplayer(), torch.zeros(1), []

    def compute_outputs(x):
        plain_calls.append(x)
        output = torch.empty_like(x)
        replay.run_kernel(torch.Tensor.copy_, output, x if is_recorded else x.clone())
        return (output,)

    for value in (1.0, 1.0, 2.0, 3.0, 4.0):
        (output,) = replayer.run(compute_outputs, [torch.tensor([[value]])], buffer, "key")
        assert output.item() == value
    assert len(plain_calls) == (3 if is_recorded else 5)


@pytest.mark.parametrize("style", ["t5", "bart"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_replayed_steps_give_the_same_results_and_release_their_buffers(
    monkeypatch, style, precision
):
    options = {"style": style, "width": 64, "heads": 2, "head_width": 32, "feed_forward": 64}
    summarizer = create_summarizer(
        create_random_model("transformer", **options), precision=precision
    )
    replayer = summarizer._decoder._replayer

    def decode_texts():
        results = summarizer.stream(generate_texts(5), beam=3, batch_size=2, min_length=4)
        return [(result.best.ids, result.best.score) for result in results]

    actual = decode_texts()
    assert replayer.is_valid
    monkeypatch.setattr(replay, "MAX_ROW_COUNT", 0)
    assert actual == decode_texts()
    gc.collect()
    assert not replayer._recordings
