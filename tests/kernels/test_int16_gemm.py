"""The int16 GEMM: its layouts, its range, and the training gradients that it gives."""

from itertools import product
from unittest import mock

import pytest
import torch
from helpers import create_random_model, create_runtime
from model_helpers import create_random_batch

from textsum_cli.errors import UserError
from textsum_cli.kernels.cpu.int16_gemm import Int16Linear
from textsum_cli.kernels.cpu.llvm_ir import HAS_INTEGER_GEMM
from textsum_cli.training.objectives import LikelihoodObjective

pytestmark = pytest.mark.skipif(not HAS_INTEGER_GEMM, reason="requires AVX2")


def compute_row_errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize(
    ("M", "K", "N"), [(1, 1, 16), (8, 33, 17), (13, 512, 96), (97, 513, 33), (203, 1100, 210)]
)
def test_int16_gemm_is_accurate_and_independent_of_layout_threads_and_other_rows(M, K, N):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(M, K), torch.randn(N, K), torch.randn(N)
    for is_x_transposed, is_weight_transposed in product([False, True], repeat=2):
        a = x.t().contiguous().t() if is_x_transposed else x
        b = weight.t().contiguous().t() if is_weight_transposed else weight
        output = Int16Linear(b, bias)(a)
        assert compute_row_errors(output, x @ weight.t() + bias).max() < 6e-4
        with mock.patch.object(torch, "get_num_threads", return_value=7):
            assert torch.equal(Int16Linear(b, bias)(a), output)
    layer = Int16Linear(weight, bias)
    assert torch.equal(layer(x)[-1:], layer(x[-1:]))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_int16_gemm_handles_extreme_rows_and_propagates_nan(is_transposed):
    torch.manual_seed(0)
    # Rows parallel to a weight row are the worst case of Cauchy-Schwarz, and one-hot rows give the
    # largest int16 values.
    weight = torch.cat([torch.randn(16, 512).sign(), torch.eye(512)[:16], -torch.eye(512)[:16]])
    x = torch.cat([weight, weight * 1e-12, weight * 1e12, torch.zeros(2, 512)])
    x[-1, 100] = torch.nan
    if is_transposed:
        x, weight = x.t().contiguous().t(), weight.t().contiguous().t()
    output = Int16Linear(weight, None)(x)
    assert compute_row_errors(output[:-2].double(), (x @ weight.t())[:-2].double()).max() < 1e-3
    assert not output[-2].any() and output[-1].isnan().all()


@pytest.mark.parametrize("arch", ["lstm-attn", "transformer"])
def test_int16_loss_and_gradients_match_fp32(arch):
    results = []
    for precision in ("int16", "fp32"):
        model = create_random_model(arch).train()
        model.move_to_runtime(create_runtime(precision=precision))
        loss, _ = LikelihoodObjective(model)(create_random_batch()[1])
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        results.append((loss.item(), torch.cat([gradient.flatten() for gradient in gradients])))
    (loss, gradient), (expected_loss, expected_gradient) = results
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert 0 < compute_row_errors(gradient, expected_gradient) < 5e-3


def test_int16_is_refused_with_the_reference_kernels():
    with pytest.raises(UserError, match="int16 needs the tuned kernels"):
        create_runtime(precision="int16", kernels="plain")
