"""The ReLU feed-forward block of the CPU kernels, with sparse and with dense activations."""

from unittest import mock

import pytest
import torch
from helpers import create_runtime

from textsum_cli.kernels.cpu import feed_forward
from textsum_cli.kernels.reference import Kernels


def create_block(token_count, up_bias):
    """Return x, up and down. 320 activations are two blocks and a half."""
    torch.manual_seed(0)
    up, down = torch.nn.Linear(128, 320), torch.nn.Linear(320, 128)
    up.bias.data += up_bias
    return torch.randn(token_count, 128, requires_grad=True), up, down


def compute_results(output, x, up, down):
    inputs = x, *up.parameters(), *down.parameters()
    return output, *torch.autograd.grad(output, inputs, torch.randn_like(output))


@pytest.mark.parametrize(
    ("token_count", "up_bias", "thread_count", "is_sparse"),
    [(1, -1, 1, True), (75, -1, 2, True), (150, -1, 9, True), (9, -9, 1, True), (75, 0, 2, False)],
)
def test_output_and_gradients_match_reference(token_count, up_bias, thread_count, is_sparse):
    def run_block(kernels):
        block = create_block(token_count, up_bias)
        return compute_results(kernels.apply_relu_feed_forward(*block, 0.0), *block)

    kernels = create_runtime().kernels
    with (
        mock.patch.object(torch, "get_num_threads", return_value=thread_count),
        mock.patch.object(feed_forward, "compress_rows", wraps=feed_forward.compress_rows) as spy,
    ):
        actual = run_block(kernels)
    assert spy.called == is_sparse
    torch.testing.assert_close(actual, run_block(Kernels()), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("up_bias", [-1, 0])
def test_dropout_uses_one_mask_in_both_passes(up_bias):
    kernels, (x, up, down) = create_runtime().kernels, create_block(150, up_bias)
    # `down` passes the first 128 activations through and ignores the others, which shows the mask.
    down.weight.data, down.bias.data = torch.eye(128, 320), torch.zeros(128)
    output = kernels.apply_relu_feed_forward(x, up, down, 0.25)
    activations = up(x).relu()[:, :128]
    assert float((output[activations > 0] == 0).float().mean()) == pytest.approx(0.25, abs=0.04)
    results = [
        (y, *torch.autograd.grad(y.square().sum(), (x, *up.parameters())))
        for y in (output, activations * (output != 0) / 0.75)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


def test_nan_activations_reach_the_output():
    x, up, down = create_block(3, -1)
    up.bias.data[200] = torch.nan
    assert create_runtime().kernels.apply_relu_feed_forward(x, up, down, 0.0).isnan().all()
