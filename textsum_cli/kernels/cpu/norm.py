"""Layer norm and RMS norm for inference, fused with the residual addition before them.

x [row, hidden_size]   row 0 | LANES | LANES | ... |   rows are divided among threads;
                       row 1 | LANES | LANES | ... |   hidden_size % PANEL must be 0
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, allocate_floats, to_numpy
from textsum_cli.kernels.cpu.replay import run_kernel
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    fma,
    get_pointer,
    jit_function,
    jit_parallel,
    load,
    reduce_sum,
    splat,
    store,
)
from textsum_cli.kernels.reference import NormParameters

_ABSENT = np.empty(0, np.float32)
_MIN_PARALLEL_SIZE = 2**14  # fewer values take less time than starting the threads


@jit_function
def _normalize_rows(
    x: Array, residual: Array, norm: Any, output: Array, first_row: int, end_row: int
) -> None:
    weight, bias, epsilon = norm
    size, scales, offsets = len(weight), get_pointer(weight, 0), get_pointer(bias, 0)
    for start in range(first_row * size, end_row * size, size):
        row, target = get_pointer(x, start), get_pointer(output, start)
        even, odd = splat(0.0), splat(0.0)
        for j in range(0, size, PANEL):
            a, b = load(row, j), load(row, j + LANES)
            if len(residual):
                addend = get_pointer(residual, start + j)
                a, b = a + load(addend, 0), b + load(addend, LANES)
                store(row, j, a)
                store(row, j + LANES, b)
            even, odd = even + a, odd + b
        mean = reduce_sum(even + odd) / np.float32(size) if len(bias) else np.float32(0)
        even, odd = splat(0.0), splat(0.0)
        for j in range(0, size, PANEL):
            a, b = load(row, j) - mean, load(row, j + LANES) - mean
            even, odd = fma(a, a, even), fma(b, b, odd)
        inverse_rms = np.float32(1 / np.sqrt(reduce_sum(even + odd) / size + epsilon))
        for j in range(0, size, LANES):
            value = (load(row, j) - mean) * inverse_rms * load(scales, j)
            store(target, j, value + load(offsets, j) if len(bias) else value)


@jit_parallel
def _run_norm(
    x: Array,
    residual: Array,
    weight: Array,
    bias: Array,
    epsilon: float,
    output: Array,
    thread_count: int,
) -> None:
    row_count = len(x) // len(weight)
    if len(x) < _MIN_PARALLEL_SIZE:
        _normalize_rows(x, residual, (weight, bias, epsilon), output, np.intp(0), row_count)
        return
    for thread in prange(thread_count):
        first_row = np.intp(thread) * row_count // thread_count
        end_row = (np.intp(thread) + 1) * row_count // thread_count
        _normalize_rows(x, residual, (weight, bias, epsilon), output, first_row, end_row)


def normalize_rows(
    x: Tensor, norm: NormParameters, residual: Tensor | None = None, in_place: bool = False
) -> Tensor:
    """Add `residual` to `x` in place, and return the norm of the sum.

    With `residual` or `in_place`, `x` must be contiguous and fp32.
    """
    values = to_numpy(x)
    output = values if in_place else allocate_floats(*values.shape)
    run_kernel(
        _run_norm,
        values.ravel(),
        _ABSENT if residual is None else to_numpy(residual).ravel(),
        to_numpy(norm.weight),
        _ABSENT if norm.bias is None else to_numpy(norm.bias),
        norm.epsilon,
        output.ravel(),
        torch.get_num_threads(),
    )
    return x if in_place else torch.from_numpy(output)
