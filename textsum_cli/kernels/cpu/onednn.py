"""Linear layers on oneDNN's packed weights. All uses of torch's private CPU operators are here."""

from functools import cache

import torch
from torch.nn import functional as F

from textsum_cli.kernels.reference import Linear


def create_onednn_linear(
    weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> Linear:
    """Pack `weight` [N, K] once, and return a function from [..., K] to fp32 [..., N]."""
    operators = torch.ops.mkldnn
    packed_weight = operators._reorder_linear_weight(weight.detach().to(dtype).contiguous(), 128)
    bias = None if bias is None else bias.detach().to(dtype)
    linear_operator = operators._linear_pointwise.default
    return lambda x: linear_operator(x.to(dtype), packed_weight, bias, "none", [], "").float()


@cache
def can_use_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's operators are available for `dtype` and compute a correct result."""
    x, weight = torch.arange(24.0).view(3, 8) % 3, torch.arange(32.0).view(4, 8) % 5
    try:
        return torch.equal(
            create_onednn_linear(weight, None, dtype)(x), F.linear(x, weight).float()
        )
    except AttributeError, RuntimeError:
        return False


def create_onednn_int8_gemm(values: torch.Tensor, scales: torch.Tensor, zero_point: int) -> Linear:
    """Pack int8 `values` [N, K], and return a function from uint8 [M, K] to fp32 [M, N]."""
    packed_weight = torch.ops.onednn.qlinear_prepack(values, None)
    weight = packed_weight, scales, torch.zeros(len(scales), dtype=torch.long)
    operator = torch.ops.onednn.qlinear_pointwise.default
    return lambda x: operator(
        x.contiguous(), 1.0, zero_point, *weight, None, 1.0, 0, torch.float32, "none", [], ""
    )


def request_amx_permission() -> bool:
    """Ask the operating system for the AMX registers. Without them, an AMX instruction faults."""
    return bool(getattr(torch.cpu, "_init_amx", bool)())


def has_fast_bf16() -> bool:
    """Return whether bf16 is faster than fp32, which requires AVX-512 BF16 or AMX."""
    has_native_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    # can_use_onednn also detects a limit set with ONEDNN_MAX_CPU_ISA.
    return bool(has_native_bf16 and can_use_onednn(torch.bfloat16))
