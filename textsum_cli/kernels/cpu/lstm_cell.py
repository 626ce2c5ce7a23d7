"""One step of an LSTM's activations, and their gradients.

gates of one row   | i: hidden | f: hidden | g: hidden | o: hidden |   (torch's order)
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, to_numpy
from textsum_cli.kernels.cpu.lstm import backpropagate_cell
from textsum_cli.kernels.cpu.simd import (
    LANES,
    fma,
    get_pointer,
    jit_parallel,
    load,
    sigmoid,
    store,
    tanh,
)


@jit_parallel
def _run_cell(gates: Array, cell: Array, next_hidden: Array, next_cell: Array) -> None:
    size = cell.shape[1]
    for row in prange(len(cell)):
        z, c = get_pointer(gates, 4 * row * size), get_pointer(cell, row * size)
        next_h, next_c = get_pointer(next_hidden, row * size), get_pointer(next_cell, row * size)
        for j in range(0, size, LANES):
            update = sigmoid(load(z, j)) * tanh(load(z, 2 * size + j))
            store(next_c, j, fma(sigmoid(load(z, size + j)), load(c, j), update))
        for j in range(0, size, LANES):
            store(next_h, j, sigmoid(load(z, 3 * size + j)) * tanh(load(next_c, j)))


def apply_lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    size, states = cell.shape[-1], np.empty((2, *cell.shape), np.float32)
    _run_cell(to_numpy(gates).ravel(), to_numpy(cell).reshape(-1, size), *states.reshape(2, -1))
    return torch.from_numpy(states[0]), torch.from_numpy(states[1])


@jit_parallel
def _run_backward(
    gates: Array, cell: Array, d_hidden: Array, zeros: Array, d_cell: Array, d_gates: Array
) -> None:
    """`d_cell` is the next cell state's gradient, and is overwritten with that of `cell`."""
    size = len(zeros)
    for row in prange(len(cell) // size):
        offset = np.intp(row) * size
        z, dz = get_pointer(gates, 4 * offset), get_pointer(d_gates, 4 * offset)
        for j in range(0, 4 * size, LANES):  # the activations, which their gradients replace
            store(dz, j, tanh(load(z, j)) if 2 * size <= j < 3 * size else sigmoid(load(z, j)))
        dh, dc = get_pointer(d_hidden, offset), get_pointer(d_cell, offset)
        backpropagate_cell(dz, get_pointer(cell, offset), dh, get_pointer(zeros, 0), dc, dz, size)


class LstmCellFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(gates, cell)
        return apply_lstm_cell(gates, cell)

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor, d_next_cell: Tensor) -> tuple[Tensor, Tensor]:
        gates, cell = ctx.saved_tensors
        d_gates, d_cell = np.empty(gates.shape, np.float32), to_numpy(d_next_cell).copy()
        inputs = (to_numpy(tensor).ravel() for tensor in (gates, cell, d_hidden))
        _run_backward(
            *inputs, np.zeros(cell.shape[-1], np.float32), d_cell.ravel(), d_gates.ravel()
        )
        return torch.from_numpy(d_gates), torch.from_numpy(d_cell)
