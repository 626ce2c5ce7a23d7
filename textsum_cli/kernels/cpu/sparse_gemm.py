"""A linear layer for inputs that are mostly zero, as after the ReLU of a trained Transformer.

    x        | 0 | 0 | a | 0 | b | ...        output = bias + a * weights[2] + b * weights[4] + ...
    weights  [K, N / 2] words, each with the bf16 values of columns j and j + LANES

A multiplication costs about five times as much as in a dense int8 GEMM, but T5 needs only 4% of
them. The inputs and the sums are fp32.
"""

from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import (
    Array,
    ArrayState,
    allocate_aligned,
    allocate_floats,
    to_numpy,
)
from textsum_cli.kernels.cpu.llvm_ir import (
    BF16_MASK,
    BF16_SHIFT,
    FLOAT_VECTOR,
    I32,
    INT_VECTOR,
    LANES,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from textsum_cli.kernels.cpu.replay import run_kernel
from textsum_cli.kernels.cpu.simd import find_nonzeros, get_pointer, jit_function, jit_parallel

BLOCK_SIZE = 8 * LANES  # output columns per pass over the nonzero inputs


@intrinsic
def _sum_weight_rows(_: Any, inputs: Any, weights: Any, stride: Any, bias: Any, output: Any) -> Any:
    """Compute BLOCK_SIZE outputs. `inputs` is (x, the indices of its nonzeros, their count)."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, indices, count = cgutils.unpack_tuple(builder, arguments[0])
        offsets = [I32(j) for j in range(0, BLOCK_SIZE, LANES)]
        biases = [emit_load(builder, arguments[3], offset, bias) for offset in offsets]
        sums = [cgutils.alloca_once_value(builder, value) for value in biases]
        with cgutils.for_range(builder, count) as loop:
            index = builder.load(builder.gep(indices, [loop.index]))
            value = emit_splat(builder, builder.load(builder.gep(x, [index])))
            row = builder.gep(arguments[1], [builder.mul(index, arguments[2])])
            for j in range(BLOCK_SIZE // 2, BLOCK_SIZE, 16):  # the next pass's cache lines
                emit_prefetch(builder, builder.gep(row, [I32(j)]))
            for offset, low, high in zip(offsets, sums[::2], sums[1::2], strict=False):
                words = builder.bitcast(emit_load(builder, row, offset, weights), INT_VECTOR)
                halves = builder.shl(words, BF16_SHIFT), builder.and_(words, BF16_MASK)
                for half, total in zip(halves, (low, high), strict=True):
                    half = builder.bitcast(half, FLOAT_VECTOR)
                    builder.store(emit_fma(builder, value, half, builder.load(total)), total)
        for offset, total in zip(offsets, sums, strict=True):
            emit_store(builder, arguments[4], offset, builder.load(total), output)

    return types.void(inputs, weights, types.intp, bias, output), generate_code


@jit_function
def _multiply_row(x: Any, weights: Array, bias: Array, indices: Any, output: Any) -> None:
    (K, stride), count = weights.shape, np.intp(0)
    for start in range(0, K, 64):
        mask = find_nonzeros(x, start, 64)
        while mask:
            indices[count] = start + trailing_zeros(mask)
            mask, count = mask & (mask - 1), count + 1
    for j in range(0, len(bias), BLOCK_SIZE):
        columns = get_pointer(weights, j // 2)
        _sum_weight_rows(
            (x, indices, count), columns, stride, get_pointer(bias, j), get_pointer(output, j)
        )


@jit_parallel
def _run_sparse_gemm(x: Array, weights: Array, bias: Array, indices: Array, output: Array) -> None:
    (M, K), N = x.shape, len(bias)
    for thread in prange(len(indices)):
        for row in range(np.intp(thread), M, len(indices)):
            inputs, outputs = get_pointer(x, row * K), get_pointer(output, row * N)
            _multiply_row(inputs, weights, bias, get_pointer(indices, thread * K), outputs)


class SparseLinear(ArrayState):
    """Computes x @ weight.t() + bias, for N and K that are multiples of BLOCK_SIZE."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        N, K = weight.shape
        self._bias = np.zeros(N, np.float32) if bias is None else to_numpy(bias).copy()
        packed = allocate_aligned(K, 2 * N)
        pairs = torch.from_numpy(packed).view(torch.bfloat16).view(K, -1, LANES, 2)
        pairs.copy_(weight.t().unflatten(1, (-1, 2, LANES)).mT)
        self._weights = packed.view(np.float32)

    def __call__(self, x: Tensor) -> Tensor:
        K, N = len(self._weights), len(self._bias)
        inputs, output = to_numpy(x).reshape(-1, K), allocate_floats(*x.shape[:-1], N)
        indices = np.empty((torch.get_num_threads(), K), np.intp)
        run_kernel(
            _run_sparse_gemm, inputs, self._weights, self._bias, indices, output.reshape(-1, N)
        )
        return torch.from_numpy(output)
