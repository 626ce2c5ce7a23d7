"""The int8 and sparse linear layers, and the selection among them."""

import numpy as np
import pytest
import torch
from helpers import create_runtime

from textsum_cli.kernels.cpu import hadamard, int8_gemm, linear, onednn
from textsum_cli.kernels.cpu.llvm_ir import HAS_INTEGER_GEMM, LANES
from textsum_cli.kernels.cpu.sparse_gemm import SparseLinear
from textsum_cli.kernels.reference import Kernels, NormParameters


def compute_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    with torch.no_grad():
        yield create_runtime(precision="int8").kernels


@pytest.mark.parametrize("K", [64, 128, 192, 1024, 2880])
@pytest.mark.parametrize("M", [1, 3, 8, 13])
def test_int8_is_accurate_and_independent_of_other_rows(kernels, M, K):
    x, weight, bias = torch.randn(M, K), torch.randn(37, K), torch.randn(37)
    layer = kernels.linear(weight, bias)
    assert compute_error(layer(x), x @ weight.t() + bias) < 0.02
    assert torch.equal(layer(x)[:1], layer(x[:1]))
    x[0, K // 2] = torch.nan
    assert layer(x)[0].isnan().all()


@pytest.mark.parametrize("is_sensitive", [False, True])
@pytest.mark.parametrize("distribution", ["dense", "outliers"])
def test_parallel_operands_do_not_overflow_the_accumulators(kernels, distribution, is_sensitive):
    # Parallel vectors stay parallel under the transform: the worst case of Cauchy-Schwarz.
    direction = torch.randn(192)
    if distribution == "outliers":
        direction[4:40:8] = 500.0
    x, weight = direction * torch.randn(13, 1), direction * torch.randn(37, 1)
    layer = kernels.create_calibrated_linear(weight, None, x, is_sensitive)
    assert compute_error(layer(x), x @ weight.t()) < 0.005


@pytest.mark.skipif(HAS_INTEGER_GEMM and LANES == 16, reason="AVX-512 has no smaller groups")
def test_a_sensitive_layer_has_the_noise_of_the_full_range(kernels):
    x, weight = torch.randn(2, 64, 576)
    layer = kernels.create_calibrated_linear(weight, None, x, is_sensitive=True)
    assert compute_error(layer(x), x @ weight.t()) < 0.0115


def test_sample_inputs_remove_the_noise_of_outlier_channels(kernels):
    magnitudes = torch.ones(256).index_fill(0, torch.tensor([3, 200]), 300.0)
    (x, sample), weight = torch.randn(2, 20, 256) * magnitudes, torch.randn(64, 256) / magnitudes
    expected = x @ weight.t()
    assert compute_error(kernels.linear(weight, None)(x), expected) > 0.1
    assert compute_error(kernels.create_calibrated_linear(weight, None, sample)(x), expected) < 0.02


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_degenerate_samples_and_columns_give_finite_scales(value):
    weight, sample = torch.ones(4, 64), torch.full((3, 64), value)
    weight[:, :40] = 0
    scales = hadamard.compute_channel_scales(weight, sample)
    assert np.isfinite(scales).all()
    assert scales.min() > 0.1


def test_onednn_backend_matches_reference(kernels, monkeypatch):
    if not onednn.can_use_onednn(torch.float32):
        pytest.skip("torch was built without oneDNN")
    create_gemm = onednn.create_onednn_int8_gemm

    def create_split_gemm(values, *arguments):
        """On x86 without VNNI, oneDNN saturates for weights of more than 7 bits."""
        low, high = (create_gemm(half, *arguments) for half in (values // 2, values - values // 2))
        return lambda x: low(x) + high(x)

    monkeypatch.setattr(onednn, "create_onednn_int8_gemm", create_split_gemm)
    x, weight, bias = torch.randn(2, 5, 192), torch.randn(37, 192), torch.randn(37)
    layer = int8_gemm.OnednnInt8Linear(weight, bias, x)
    assert compute_error(layer(x), x @ weight.t() + bias) < 0.015
    assert torch.equal(layer(x)[:1], layer(x[:1]))


@pytest.mark.parametrize(("seconds", "is_selected"), [((1, 2), True), ((1, 1.1), False)])
def test_onednn_is_selected_only_if_faster_than_fp32(monkeypatch, seconds, is_selected):
    durations = iter(seconds)
    monkeypatch.setattr(linear, "HAS_INTEGER_GEMM", False)
    monkeypatch.setattr(linear, "_passes_self_test", lambda *_: True)
    monkeypatch.setattr(linear.timeit, "repeat", lambda *_, **__: [next(durations)])
    backend = linear.select_int8_backend.__wrapped__()
    assert backend is (int8_gemm.OnednnInt8Linear if is_selected else None)


def test_a_backend_with_wrong_results_is_not_selected(monkeypatch):
    for backend in (int8_gemm.Int8Linear, int8_gemm.OnednnInt8Linear):
        monkeypatch.setattr(backend, "__call__", lambda _, x: torch.tensor(torch.nan))
    assert linear.select_int8_backend.__wrapped__() is None


@pytest.mark.parametrize(("threshold", "is_sparse"), [(1.7, True), (0.0, False)])
def test_sparse_inputs_select_the_sparse_layer(kernels, monkeypatch, threshold, is_sparse):
    monkeypatch.setattr(linear, "can_skip_zeros", lambda _: True)
    x, weight, bias = torch.randn(9, 256), torch.randn(128, 256), torch.randn(128)
    layer = kernels.create_calibrated_linear(weight, bias, (x - threshold).relu())
    assert isinstance(layer, SparseLinear) == is_sparse


def test_sparse_layer_is_exact_for_bf16_weights_at_any_density():
    torch.manual_seed(0)
    weight, bias = torch.randn(256, 384).bfloat16().float(), torch.randn(256)
    x = torch.randn(5, 384) * (torch.rand(5, 384) < torch.tensor([0, 0.01, 0.1, 0.5, 1])[:, None])
    layer = SparseLinear(weight, bias)
    torch.testing.assert_close(layer(x), x @ weight.t() + bias, atol=1e-4, rtol=1e-5)
    x[1, 383] = torch.nan
    assert layer(x).isnan().all(1).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("row_count", [3, 301])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_post_norm", [False, True])
def test_fused_norm_matches_reference(kernels, row_count, has_bias, is_post_norm):
    residual, update = torch.randn(2, row_count, 96) + 5
    norm = NormParameters(torch.randn(96), torch.randn(96) if has_bias else None, 1e-5)
    actual, expected = (
        implementation.add_and_normalize(residual, update.clone(), norm, 0.0, is_post_norm)
        for implementation in (kernels, Kernels())
    )
    torch.testing.assert_close(actual, expected)
