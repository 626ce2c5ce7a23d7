"""The ReLU feed-forward block in training: down(dropout(relu(up(x)))).

    x [token, width]  --up-->  activations [token, size]  --down-->  output [token, width]

In t5-small, about 4% of the activations are nonzero, and their gradient is zero elsewhere too. Five
of the block's six GEMMs are then sparse products with the same result. Only `up` is always dense.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, to_numpy
from textsum_cli.kernels.cpu.dropout import generate_seed, get_mask_parameters, is_retained
from textsum_cli.kernels.cpu.linear import compute_weight_gradient, create_gemm
from textsum_cli.kernels.cpu.llvm_ir import CPU_FEATURES
from textsum_cli.kernels.cpu.simd import get_pointer, jit_function, jit_parallel
from textsum_cli.kernels.cpu.sparse import (
    BLOCK_SIZE,
    SparseMatrix,
    compress_rows,
    multiply_sampled,
    multiply_sparse,
    transpose_sparse,
)


def get_max_density(dtype: torch.dtype) -> float:
    """Return the fraction of nonzero activations up to which sparse products are faster."""
    if dtype == torch.bfloat16:
        return 0.03 if "amx-bf16" in CPU_FEATURES else 0.1
    return 0.2


@jit_function
def _activate_block(values: Any, start: int, end: int, mask_parameters: Any) -> Any:
    key, threshold, scale = mask_parameters
    count = np.int32(0)
    for j in range(start, end):
        is_nonzero = (not values[j] <= 0) & is_retained(key, threshold, j)  # NaN is nonzero
        values[j] = values[j] * scale if is_nonzero else np.float32(0)
        count = np.int32(count + np.int32(is_nonzero))
    return count


@jit_parallel
def _run_activation(x: Array, seed: int, probability: float, counts: Array) -> None:
    """Apply ReLU and dropout in place, and count the nonzero values of each row and block."""
    size = x.shape[1]
    for i in prange(len(x)):
        row, parameters = get_pointer(x, i * size), get_mask_parameters(seed, i, probability)
        for block in range(counts.shape[1]):
            end = min((block + 1) * BLOCK_SIZE, size)
            counts[i, block] = _activate_block(row, block * BLOCK_SIZE, end, parameters)


@jit_parallel
def _run_activation_backward(activations: Array, scale: float, grad: Array) -> None:
    for i in prange(len(grad)):
        for j in range(grad.shape[1]):
            grad[i, j] *= np.float32(scale) if activations[i, j] else np.float32(0)


class ReluFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up_weight: Tensor,
        up_bias: Tensor | None,
        down_weight: Tensor,
        down_bias: Tensor | None,
        dropout: float,
        dtype: torch.dtype,
    ) -> Tensor:
        activations = create_gemm(up_weight, up_bias, dtype)(x)
        counts = np.empty((len(x), -(-len(up_weight) // BLOCK_SIZE)), np.intp)
        seed = generate_seed() if dropout else 0
        _run_activation(activations.numpy(), seed, float(dropout), counts)
        ctx.scale, ctx.dtype = 1 / (1 - dropout), dtype
        if counts.sum() > get_max_density(dtype) * activations.numel():
            ctx.save_for_backward(x, up_weight, down_weight, activations)
            return create_gemm(down_weight, down_bias, dtype)(activations)
        sparse = compress_rows(activations.numpy(), counts)
        ctx.save_for_backward(x, up_weight, down_weight, *map(torch.from_numpy, sparse[:3]))
        ctx.block_count = sparse.block_count
        output = multiply_sparse(sparse, down_weight.t())
        return output if down_bias is None else output.add_(down_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, up_weight, down_weight, *saved = ctx.saved_tensors
        _, _, needs_d_up_bias, _, needs_d_down_bias, *_ = ctx.needs_input_grad
        if len(saved) == 1:
            d_hidden = create_gemm(down_weight.t(), None, ctx.dtype)(grad)
            _run_activation_backward(to_numpy(saved[0]), ctx.scale, d_hidden.numpy())
            d_x = create_gemm(up_weight.t(), None, ctx.dtype)(d_hidden)
            d_up_weight = compute_weight_gradient(d_hidden, x, ctx.dtype)
            d_down_weight = compute_weight_gradient(grad, saved[0], ctx.dtype)
            d_up_bias = d_hidden.sum(0) if needs_d_up_bias else None
        else:
            offsets, indices, values = map(to_numpy, saved)
            sparse, grad = (
                SparseMatrix(offsets, indices, values, ctx.block_count),
                grad.contiguous(),
            )
            d_values = multiply_sampled(sparse, to_numpy(grad), to_numpy(down_weight)) * ctx.scale
            transposed, order = transpose_sparse(sparse, len(up_weight))
            d_x = multiply_sparse(sparse._replace(values=d_values), up_weight)
            d_up_weight = multiply_sparse(
                transposed._replace(values=d_values[order]), x.contiguous()
            )
            d_down_weight = multiply_sparse(transposed, grad, transpose_output=True)
            d_up_bias = (
                torch.from_numpy(np.bincount(indices, d_values, len(up_weight))).float()
                if needs_d_up_bias
                else None
            )
        d_down_bias = grad.sum(0) if needs_d_down_bias else None
        return d_x, d_up_weight, d_up_bias, d_down_weight, d_down_bias, None, None
