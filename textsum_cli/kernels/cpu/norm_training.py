"""RMS norm with gradients, optionally fused with the residual addition and dropout before it.

    forward    total = residual + dropout(update)           normalized = rms_norm(total)
    backward   d_residual = d_total + the norm's gradient   d_update = dropout(d_residual)

Each pass reads its rows from memory once. hidden_size % LANES must be 0.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, allocate_floats, to_numpy
from textsum_cli.kernels.cpu.dropout import apply_chunk_dropout, generate_seed
from textsum_cli.kernels.cpu.norm import normalize_rows
from textsum_cli.kernels.cpu.simd import (
    LANES,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    jit_parallel,
    load,
    reduce_sum,
    splat,
    store,
)
from textsum_cli.kernels.reference import NormParameters

_ABSENT = np.empty(0, np.float32)


@jit_inline
def _compute_inverse_rms(row: Any, hidden_size: int, epsilon: float) -> Any:
    squares = splat(0.0)
    for j in range(0, hidden_size, LANES):
        squares = fma(load(row, j), load(row, j), squares)
    return 1 / np.sqrt(reduce_sum(squares) / hidden_size + epsilon)


@jit_parallel
def _run_forward(
    residual: Array,
    update: Array,
    weight: Array,
    epsilon: float,
    seed: int,
    dropout: float,
    total: Array,
    normalized: Array,
) -> None:
    size = len(weight)
    for i in prange(len(total) // size):
        offset = np.intp(i) * size
        row, output = get_pointer(total, offset), get_pointer(normalized, offset)
        apply_chunk_dropout(get_pointer(update, offset), row, size, seed, np.intp(i), dropout)
        for j in range(0, size, LANES):
            store(row, j, load(row, j) + load(get_pointer(residual, offset), j))
        inverse_rms = _compute_inverse_rms(row, size, epsilon)
        for j in range(0, size, LANES):
            store(output, j, load(row, j) * inverse_rms * load(get_pointer(weight, 0), j))


@jit_function
def _backpropagate_row(
    row: Any, weight: Any, size: int, epsilon: float, grad: Any, d_row: Any, d_weight: Any
) -> None:
    inverse_rms, lane_sums = _compute_inverse_rms(row, size, epsilon), splat(0.0)
    for j in range(0, size, LANES):
        weight_term = load(grad, j) * load(row, j) * inverse_rms
        store(d_weight, j, load(d_weight, j) + weight_term)
        lane_sums = fma(weight_term, load(weight, j), lane_sums)
    projection = reduce_sum(lane_sums) * inverse_rms / size
    for j in range(0, size, LANES):
        d_normalized = load(grad, j) * load(weight, j) - load(row, j) * projection
        store(d_row, j, d_normalized * inverse_rms)


@jit_parallel
def _run_backward(
    x: Array,
    weight: Array,
    epsilon: float,
    grad: Array,
    d_x: Array,
    d_weight: Array,  # [thread, hidden_size], accumulated
    d_total: Array,  # empty for a norm alone, which does not use the remaining arguments
    seed: int,
    dropout: float,
    d_update: Array,
) -> None:
    (thread_count, size), row_count = d_weight.shape, len(x) // len(weight)
    for thread in prange(thread_count):
        index, d_w = np.intp(thread), get_pointer(d_weight, thread * size)
        for i in range(index * row_count // thread_count, (index + 1) * row_count // thread_count):
            row, d_row = get_pointer(x, i * size), get_pointer(d_x, i * size)
            grad_row = get_pointer(grad, i * size)
            _backpropagate_row(row, get_pointer(weight, 0), size, epsilon, grad_row, d_row, d_w)
            if len(d_total):
                for j in range(0, size, LANES):
                    store(d_row, j, load(d_row, j) + load(get_pointer(d_total, i * size), j))
                apply_chunk_dropout(d_row, get_pointer(d_update, i * size), size, seed, i, dropout)


def _compute_gradients(ctx: Any, grad: Tensor, *residual_arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the gradients of the norm's input and of its weight."""
    x, weight, flat_grad = (to_numpy(tensor).ravel() for tensor in (*ctx.saved_tensors, grad))
    d_x, d_weight = allocate_floats(*grad.shape), torch.zeros(torch.get_num_threads(), len(weight))
    _run_backward(
        x, weight, ctx.epsilon, flat_grad, d_x.ravel(), d_weight.numpy(), *residual_arguments
    )
    return torch.from_numpy(d_x), d_weight.sum(0)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return normalize_rows(x, NormParameters(weight, None, epsilon))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_compute_gradients(ctx, grad, _ABSENT, 0, 0.0, _ABSENT), None


class ResidualRmsNorm(torch.autograd.Function):
    """Returns `total` and `normalized`."""

    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float, dropout: float
    ) -> tuple[Tensor, ...]:
        ctx.epsilon, ctx.mask = epsilon, (generate_seed() if dropout else 0, float(dropout))
        outputs = [allocate_floats(*residual.shape) for _ in range(2)]
        inputs = (to_numpy(tensor).ravel() for tensor in (residual, update, weight))
        _run_forward(*inputs, epsilon, *ctx.mask, *map(np.ravel, outputs))
        total, normalized = map(torch.from_numpy, outputs)
        ctx.save_for_backward(total, weight)
        return total, normalized

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_update = allocate_floats(*grad.shape)
        d_residual, d_weight = _compute_gradients(
            ctx, grad, to_numpy(d_total).ravel(), *ctx.mask, d_update.ravel()
        )
        return d_residual, torch.from_numpy(d_update), d_weight, None, None
