"""Fused activation kernels, several times faster than torch's on a CPU.

x [row, hidden_size]   row 0 | LANES | LANES | ... |   rows are divided among threads;
                       row 1 | LANES | LANES | ... |   hidden_size % LANES must be 0
"""

from typing import Any

import torch
from numba import prange

from textsum_cli.kernels.cpu.arrays import Array, allocate_floats, to_numpy
from textsum_cli.kernels.cpu.replay import run_kernel
from textsum_cli.kernels.cpu.simd import (
    LANES,
    exp_nonpositive,
    fma,
    get_pointer,
    jit_parallel,
    load,
    maximum,
    sigmoid,
    store,
)


@jit_parallel
def _run_gelu(x: Array) -> None:
    """Compute GELU in place as max(x, 0) - |x| * Q(|x|), where Q is the normal tail probability.

    Q uses Abramowitz and Stegun 26.2.17, whose error is below 1e-7.
    """
    for i in prange(len(x)):
        row = get_pointer(x, i * x.shape[1])
        for j in range(0, x.shape[1], LANES):
            value = load(row, j)
            magnitude = maximum(value, 0.0 - value)
            t = 1.0 / fma(magnitude, 0.2316419, 1.0)
            polynomial = fma(
                fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782
            )
            density = exp_nonpositive(fma(magnitude * magnitude, -0.5, -0.9189385332))
            store(
                row,
                j,
                maximum(0.0, value) - magnitude * t * fma(polynomial, t, 0.319381530) * density,
            )


def apply_gelu(x: torch.Tensor) -> torch.Tensor:
    values = to_numpy(x)
    run_kernel(_run_gelu, values.reshape(-1, x.shape[-1]))
    return torch.from_numpy(values)


@jit_parallel
def _run_gated_silu(x: Array, output: Array) -> None:
    width = output.shape[1]
    for i in prange(len(x)):
        row, output_row = get_pointer(x, i * 2 * width), get_pointer(output, i * width)
        for j in range(0, width, LANES):
            gate = load(row, j)
            store(output_row, j, gate * sigmoid(gate) * load(row, width + j))


def apply_gated_silu(x: torch.Tensor) -> torch.Tensor:
    width = x.shape[-1] // 2
    output = allocate_floats(*x.shape[:-1], width)
    run_kernel(_run_gated_silu, to_numpy(x).reshape(-1, 2 * width), output.reshape(-1, width))
    return torch.from_numpy(output)


@jit_parallel
def _run_gated_silu_backward(x: Array, grad: Array, d_x: Array) -> None:
    width = grad.shape[1]
    for i in prange(len(x)):
        row, d_row = get_pointer(x, i * 2 * width), get_pointer(d_x, i * 2 * width)
        for j in range(0, width, LANES):
            gate = load(row, j)
            probability = sigmoid(gate)
            scaled_grad = load(get_pointer(grad, i * width), j) * probability
            store(d_row, j, scaled_grad * load(row, width + j) * fma(gate, 1.0 - probability, 1.0))
            store(d_row, width + j, scaled_grad * gate)


class GatedSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return apply_gated_silu(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        x = to_numpy(ctx.saved_tensors[0])
        d_x = allocate_floats(*x.shape)
        _run_gated_silu_backward(*(a.reshape(-1, a.shape[-1]) for a in (x, to_numpy(grad), d_x)))
        return torch.from_numpy(d_x)
