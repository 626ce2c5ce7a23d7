"""The GEMM of one time step, which a recurrence calls from within its own thread.

    a [M, K + ROW_PADDING]  @  packed weights [K, N]  =  c [M, N + ROW_PADDING]

K and N are multiples of PANEL. The element type of the packed array selects the precision at
compile time, so that only the one in use is compiled.
"""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload

from textsum_cli.kernels.cpu.arrays import Array, allocate_aligned
from textsum_cli.kernels.cpu.gemm import pack_float_weight
from textsum_cli.kernels.cpu.int16_gemm import (
    SCRATCH_SIZE,
    get_word_count,
    multiply_int16,
    pack_int16_weight,
)
from textsum_cli.kernels.cpu.microkernels import multiply_panel, multiply_panel_bf16
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    cast_to_floats,
    get_pointer,
    load,
    pack_bf16_pair,
    store,
)

ROW_PADDING = 16  # a power-of-two row stride would map all rows to the same cache sets


def pack_recurrent_weight(weight: torch.Tensor, dtype: torch.dtype) -> Array:
    """Pack `weight` [N, K] for a GEMM in `dtype`."""
    if dtype == torch.int16:
        return pack_int16_weight(weight).reshape(-1).view(np.int32)
    is_bf16 = dtype == torch.bfloat16
    return pack_float_weight(weight, is_bf16).reshape(-1).view(np.uint32 if is_bf16 else np.float32)


def allocate_gemm_scratch(task_count: int, M: int, K: int, N: int) -> Array:
    """Return one scratch buffer for each task: a bias of N zeros, then space for packing `a`."""
    size = N + max(SCRATCH_SIZE, M * (K + ROW_PADDING))
    scratch = allocate_aligned(task_count, 4 * size).view(np.float32)
    scratch[:, :N] = 0
    return scratch


def _multiply_fp32(a, weights, c, M, K, N, scratch):  # type: ignore[no-untyped-def]
    for column in range(0, N, PANEL):
        b, output = get_pointer(weights, column * K), get_pointer(c, column)
        multiply_panel(a, K + ROW_PADDING, b, PANEL, output, N + ROW_PADDING, M, K, False)


def _multiply_bf16(a, weights, c, M, K, N, scratch):  # type: ignore[no-untyped-def]
    words, stride = get_pointer(scratch, N), K // 2 + ROW_PADDING
    for i in range(M):
        row = get_pointer(a, i * (K + ROW_PADDING))
        for k in range(0, K, PANEL):
            store(words, i * stride + k // 2, pack_bf16_pair(load(row, k), load(row, k + LANES)))
    for column in range(0, N, PANEL):
        b, output = cast_to_floats(get_pointer(weights, column * K // 2)), get_pointer(c, column)
        multiply_panel_bf16(words, stride, b, PANEL, output, N + ROW_PADDING, M, K // 2, False)


def _multiply_int16(a, weights, c, M, K, N, scratch):  # type: ignore[no-untyped-def]
    x, weight = (a, K + ROW_PADDING, False), (cast_to_floats(weights), K, N, get_word_count(K))
    result = c, N + ROW_PADDING
    multiply_int16(x, M, weight, (0, N), scratch, result, get_pointer(scratch, N))


def multiply_step(a: Any, weights: Any, c: Any, M: int, K: int, N: int, scratch: Any) -> None:
    raise TypeError("This function can only be called from numba-compiled code.")


@overload(multiply_step, jit_options={"error_model": "numpy"})
def _select_precision(a, weights, c, M, K, N, scratch):  # type: ignore[no-untyped-def]
    # numba compares this signature with the implementation's, so neither has annotations.
    return {
        types.float32: _multiply_fp32,
        types.uint32: _multiply_bf16,
        types.int32: _multiply_int16,
    }[weights.dtype]
