"""Edge cases of the optimized CPU kernels that the model tests do not cover."""

import os
import subprocess
import sys
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from helpers import create_runtime
from hypothesis import example, given
from hypothesis import strategies as st

from textsum_cli.kernels.cpu import linear, onednn, simd
from textsum_cli.kernels.cpu.gemm import PackedLinear
from textsum_cli.kernels.cpu.int16_microkernels import HAS_FAST_INT16
from textsum_cli.kernels.cpu.llvm_ir import HAS_INTEGER_GEMM
from textsum_cli.kernels.ragged import RaggedLayout
from textsum_cli.kernels.reference import Kernels, NormParameters


@numba.njit
def _compute_exp_and_tanh(x, exps, tanhs):
    for i in range(0, len(x), simd.LANES):
        simd.store(simd.get_pointer(exps, 0), i, simd.exp(simd.load(simd.get_pointer(x, 0), i)))
        simd.store(simd.get_pointer(tanhs, 0), i, simd.tanh(simd.load(simd.get_pointer(x, 0), i)))


def test_exp_and_tanh_are_accurate_and_propagate_nan():
    x = np.linspace(-79, 79, 16_000, dtype=np.float32)
    x[:3] = np.nan, -np.inf, np.inf
    exps, tanhs = np.empty_like(x), np.empty_like(x)
    _compute_exp_and_tanh(x, exps, tanhs)
    np.testing.assert_allclose(exps[3:], np.exp(x[3:].astype(np.float64)), rtol=4e-7)
    np.testing.assert_allclose(tanhs, np.tanh(x), atol=3e-7)


@given(vocab_size=st.integers(1, 300), seed=st.integers(0, 99))
def test_log_normalizer_matches_torch_for_any_vocab_size(vocab_size, seed):
    torch.manual_seed(seed)
    scores = (torch.randn(2, 3, vocab_size) * 20).masked_fill(
        torch.rand(2, 3, vocab_size) < 0.3, -torch.inf
    )
    scores[..., 0] = 0
    kernels = create_runtime().kernels
    torch.testing.assert_close(kernels.log_normalizer(scores), scores.logsumexp(-1))


@pytest.mark.parametrize("batch_size", [1, 2, 5, 8, 13])
@torch.no_grad()
def test_lstm_matches_reference_for_every_microkernel_size(batch_size):
    torch.manual_seed(batch_size)
    layer = torch.nn.LSTM(8, 64, batch_first=True, bidirectional=True)
    arguments = (
        layer,
        torch.randn(9, 8),
        torch.randint(9, (batch_size, 6)),
        torch.randint(1, 7, (batch_size,)),
    )
    torch.testing.assert_close(
        create_runtime().kernels.run_lstm(*arguments), Kernels().run_lstm(*arguments)
    )


def test_dropout_masks_are_independent_and_preserve_the_mean():
    torch.manual_seed(0)
    x = torch.ones(333, 301, requires_grad=True)
    dropped, second_sample = (create_runtime().kernels.apply_dropout(x, 0.2) for _ in range(2))
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)
    for first, second in (
        (dropped, second_sample),
        (dropped[1:], dropped[:-1]),
        (dropped.T[1:], dropped.T[:-1]),
    ):
        assert float((first + second == 0).float().mean()) == pytest.approx(0.04, abs=0.003)
    assert dropped.unique().tolist() == [0, 1.25]
    assert float((dropped == 0).float().mean()) == pytest.approx(0.2, abs=0.005)


@torch.no_grad()
def test_linear_falls_back_to_torch_without_onednn_operators(monkeypatch):
    def raise_attribute_error(*_):
        raise AttributeError

    for module in (onednn, linear):
        monkeypatch.setattr(module, "create_onednn_linear", raise_attribute_error)
    monkeypatch.setattr(linear, "_are_microkernels_faster", lambda dtype, reused: False)
    onednn.can_use_onednn.cache_clear()
    try:
        runtime = create_runtime(precision="auto")
        assert runtime.precision == ("int16" if HAS_FAST_INT16 else "fp32")
        assert runtime.kernels.linear(torch.eye(3) * 2, None)(torch.ones(1, 3)).tolist() == [
            [2] * 3
        ]
    finally:
        onednn.can_use_onednn.cache_clear()


@pytest.mark.parametrize(
    ("prefers_microkernels", "output_size", "reused", "inference", "expected"),
    [
        (True, 64, False, False, "microkernels"),
        (True, 64, True, True, "microkernels"),
        (True, 3, True, True, "torch"),
        (False, 64, True, True, "onednn"),
        (False, 3, True, True, "onednn"),
        (False, 64, True, False, "torch"),
        (False, 64, False, True, "torch"),
    ],
)
def test_gemm_backend_depends_on_processor_size_and_usage(
    monkeypatch, prefers_microkernels, output_size, reused, inference, expected
):
    monkeypatch.setattr(linear, "_are_microkernels_faster", lambda *_: prefers_microkernels)
    monkeypatch.setattr(linear, "can_use_onednn", lambda _: True)
    monkeypatch.setattr(linear, "PackedLinear", lambda *_: "microkernels")
    monkeypatch.setattr(linear, "create_onednn_linear", lambda *_: "onednn")
    gemm = linear.create_gemm(torch.ones(output_size, 8), None, torch.float32, reused, inference)
    assert ("torch" if callable(gemm) else gemm) == expected


@pytest.mark.parametrize("use_microkernels", [True, False])  # False: Arm, or bf16 with AMX
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.01)])
@pytest.mark.parametrize("shape", [(3, 40, 70), (9000, 33, 40), (5, 9000, 33), (2, 33, 3)])
def test_linear_output_and_gradients_match_reference(
    monkeypatch, use_microkernels, precision, tolerance, shape
):
    monkeypatch.setattr(linear, "_are_microkernels_faster", lambda dtype, reused: use_microkernels)
    (M, K, N), runtime = shape, create_runtime(precision=precision)
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in ((M, K), (N, K), N)]
    expected, output_gradient = Kernels().apply_linear(*inputs), torch.randn(M, N)
    with runtime.autocast():
        output = runtime.kernels.apply_linear(*inputs)
    with torch.no_grad():
        packed_output = runtime.kernels.linear(*inputs[1:])(inputs[0])
    actual_gradients, expected_gradients = (
        torch.autograd.grad(y, inputs, output_gradient) for y in (output, expected)
    )
    for a, b in zip(
        (output, packed_output, *actual_gradients),
        (expected, expected, *expected_gradients),
        strict=True,
    ):
        assert (a - b).norm() < tolerance * b.norm()


def test_auto_precision_selects_fp32_without_native_bf16():
    script = (
        "from textsum_cli.kernels.runtime import Runtime, RuntimeSettings as S;"
        "print(Runtime.from_settings(S(device='cpu', kernels='plain')).precision)"
    )
    isa_limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "default"}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | isa_limits)
        == b"fp32\n"
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.04)])
@pytest.mark.parametrize("head_dim", [64, 128])
@torch.no_grad()
def test_attention_matches_reference_at_panel_boundaries(precision, tolerance, head_dim):
    torch.manual_seed(0)
    cpu, lengths = torch.device("cpu"), torch.tensor([1, 7, 16, 33, 64, 65, 130])
    layout, slots = RaggedLayout(lengths, cpu), torch.arange(7).flip(0)
    # Trained models have a key offset common to all positions; it must not reduce precision.
    qkv = torch.randn(int(lengths.sum()), 6 * head_dim)
    qkv[:, 2 * head_dim : 4 * head_dim] += 9 * torch.randn(2 * head_dim)
    table, q = torch.randn(2, 259), torch.randn(7, 27, 2 * head_dim)

    def compute_results(kernels):
        attention = kernels.create_attention(2, head_dim, head_dim**-0.5)
        caches = [attention.allocate_source_cache(7, 130, cpu) for _ in "kv"]
        attention.store_source_kv(qkv[:, 2 * head_dim :], layout, slots, *caches)
        return (
            attention.compute_self_attention(qkv, layout, table, False, 0),
            attention.decode_cross_attention(q, *caches, lengths[slots], 130),
        )

    for actual, expected in zip(
        compute_results(create_runtime(precision=precision).kernels),
        compute_results(Kernels()),
        strict=True,
    ):
        assert ((actual - expected).norm(dim=-1) < 2 * tolerance * expected.norm(dim=-1)).all()
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("beam", [1, 2, 3, 4, 7])
@torch.no_grad()
def test_history_attention_matches_reference_for_any_common_prefix(beam):
    torch.manual_seed(beam)
    positions, prefix_lengths = torch.tensor([0, 1, 9, 17, 19]), torch.tensor([0, 1, 0, 12, 19])
    ancestors = torch.randint(beam, (5, beam, 20))
    is_shared = torch.arange(20) < prefix_lengths[:, None, None]
    ancestors = torch.where(is_shared, ancestors[:, :1], ancestors)
    ancestors[torch.arange(5), :, positions] = torch.arange(beam)
    qkv, cache = torch.randn(5, beam, 3 * 2 * 64), torch.randn(5, 2, 20, beam, 2, 64)
    table = torch.randn(2, 20)
    actual, expected = (
        kernels.create_attention(2, 64, 0.125).decode_self_attention(
            qkv, cache.clone(), ancestors, positions, table
        )
        for kernels in (create_runtime(precision="fp32").kernels, Kernels())
    )
    torch.testing.assert_close(actual, expected)


@given(
    shape=st.tuples(st.integers(1, 220), st.integers(1, 1100), st.integers(simd.PANEL, 100)),
    transposed=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    thread_count=st.integers(1, 7),
)
@example(shape=(1, 256, 37), transposed=(False, False), dtype=torch.float32, thread_count=2)
@example(shape=(7, 272, 37), transposed=(False, False), dtype=torch.float32, thread_count=2)
@example(shape=(400, 1008, 37), transposed=(False, False), dtype=torch.float32, thread_count=2)
def test_gemm_matches_torch_for_any_shape_and_layout(shape, transposed, dtype, thread_count):
    torch.manual_seed(0)
    M, K, N = shape
    x, weight = (torch.randn(n, K).to(dtype).float() for n in (M, N))
    x, weight = (
        m.t().contiguous().t() if t else m for m, t in zip((x, weight), transposed, strict=True)
    )
    with mock.patch.object(torch, "get_num_threads", return_value=thread_count):
        layer = PackedLinear(weight, bias := torch.randn(N), dtype)
        output = layer(x)
    torch.testing.assert_close(output, x @ weight.t() + bias, atol=5e-4, rtol=0)
    assert torch.equal(output[-1:], layer(x[-1:]))


@pytest.mark.parametrize("attention_type", ["self", "causal", "cross"])
def test_attention_gradients_match_reference_at_block_boundaries(attention_type):
    torch.manual_seed(0)
    lengths = torch.tensor([1, 7, 16, 33, 48, 49, 130])
    layout, source = (RaggedLayout(n, torch.device("cpu")) for n in (lengths, lengths.roll(3)))
    shapes = [(284, 128), (284, 256)] if attention_type == "cross" else [(284, 384), (2, 259)]
    a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
    output_gradient = torch.randn(284, 128)

    def compute_results(kernels, dropout=0.0, a=a, b=b):
        torch.manual_seed(1)
        attention = kernels.create_attention(2, 64, 0.125)
        if attention_type == "cross":
            output = attention.compute_cross_attention(a, layout, b, source, dropout)
        else:
            output = attention.compute_self_attention(
                a, layout, b, attention_type == "causal", dropout
            )
        return output, *torch.autograd.grad(output, (a, b), output_gradient)

    kernels = create_runtime().kernels
    torch.testing.assert_close(
        compute_results(kernels), compute_results(Kernels()), atol=1e-4, rtol=1e-4
    )
    # The dropout mask differs from torch's, so compare with a central finite difference.
    output, *grads = compute_results(kernels, 0.3)
    assert 0.2 < (output - compute_results(kernels)[0]).norm() / output.norm() < 0.7
    perturbations = [0.01 * grad.sign() * torch.rand(grad.shape) for grad in grads]
    upper, lower = (
        compute_results(kernels, 0.3, a + s * perturbations[0], b + s * perturbations[1])[0]
        for s in (1, -1)
    )
    directional_derivative = sum(
        (grad * perturbation).sum() for grad, perturbation in zip(grads, perturbations, strict=True)
    )
    torch.testing.assert_close(
        ((upper - lower) * output_gradient).sum() / 2, directional_derivative, atol=0, rtol=0.005
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 1e-3), ("bf16", 0.01)])
def test_lstm_in_low_precision_matches_reference_with_gradients(precision, tolerance):
    if precision == "int16" and not HAS_INTEGER_GEMM:
        pytest.skip("requires AVX2")
    torch.manual_seed(0)
    # With 160 units, K has two blocks in the backward pass.
    layer = torch.nn.LSTM(8, 160, batch_first=True, bidirectional=True)
    inputs, lengths = torch.randn(7, 6, 8, requires_grad=True), torch.randint(1, 7, (7,))
    runtime = create_runtime(precision=precision)
    with runtime.autocast():
        actual, _ = runtime.kernels.run_lstm(layer, inputs, None, lengths)
    expected, _ = Kernels().run_lstm(layer, inputs, None, lengths)
    output_gradient = torch.randn_like(actual)
    results = (
        (y, *torch.autograd.grad(y, (inputs, *layer.parameters()), output_gradient))
        for y in (actual, expected)
    )
    for a, b in zip(*results, strict=True):
        assert (a - b).norm() < tolerance * b.norm()


def test_residual_rms_norm_matches_reference_with_its_dropout_mask():
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in ((37, 64), (37, 64), 64)]
    residual, update, norm = *inputs[:2], NormParameters(inputs[2], None, 1e-6)
    actual = create_runtime().kernels.add_and_normalize(residual, update, norm, 0.25, False)
    mask = actual[0] != residual
    assert float(mask.float().mean()) == pytest.approx(0.75, abs=0.03)
    expected = Kernels().add_and_normalize(residual, update * mask / 0.75, norm, 0.0, False)
    output_gradients = torch.randn(2, 37, 64).unbind()
    torch.testing.assert_close(
        *((*ys, *torch.autograd.grad(ys, inputs, output_gradients)) for ys in (actual, expected))
    )


def test_additive_attention_gradients_match_reference_with_saturated_keys_and_queries():
    torch.manual_seed(0)
    keys, values, queries, v = (torch.randn(size) for size in [(3, 9, 32)] * 3 + [32])
    keys[:, 1, :4] = torch.tensor([-90.0, 90.0, 19.0, -25.0])
    queries[:, 0, :4] = torch.tensor([19.0, -19.0, -19.0, 19.0])
    queries[:, 2, 3] = 25.0  # beyond the fused kernel's range, so this step is not fused
    inputs = [tensor.requires_grad_() for tensor in (keys, values, queries, v)]
    results = []
    for kernels in (create_runtime().kernels, Kernels()):
        memory = kernels.create_memory(keys, values, torch.tensor([9, 2, 5]), v, 9)
        steps = queries[:, :2], queries[:2, 2:3], queries[:1, 3:]
        loss = sum(y.square().sum() for step in steps for y in memory.attend(step))
        results.append((loss, *torch.autograd.grad(loss, inputs)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
