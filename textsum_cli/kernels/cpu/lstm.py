"""An LSTM layer whose forward and backward recurrences are one kernel call each.

    gates of one row   | i: hidden | f: hidden | g: hidden | o: hidden |   (torch's order)
    task               one direction of one group of rows, over all time steps

Tasks are independent, so threads never synchronize between steps. Padding is skipped.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from textsum_cli.kernels.cpu.arrays import Array, allocate_floats, to_numpy
from textsum_cli.kernels.cpu.linear import LinearFunction, compute_weight_gradient
from textsum_cli.kernels.cpu.recurrent_gemm import (
    ROW_PADDING,
    allocate_gemm_scratch,
    multiply_step,
    pack_recurrent_weight,
)
from textsum_cli.kernels.cpu.simd import (
    LANES,
    copy_vectors,
    fma,
    get_pointer,
    jit_inline,
    jit_parallel,
    load,
    prefetch,
    sigmoid,
    splat,
    store,
    tanh,
)
from textsum_cli.kernels.reference import State


@jit_inline
def _prefetch_range(start: Any, count: int) -> None:
    for j in range(0, count, 16):
        prefetch(start, j)


@jit_inline
def _count_active_rows(group_rows: Any, group_size: int, lengths: Any, step: int) -> int:
    active_count = 0
    while active_count < group_size and lengths[group_rows[active_count]] > step:
        active_count += 1
    return active_count


@jit_inline
def _update_cell(z: Any, x: Any, h: Any, c: Any, output: Any, hidden_size: int) -> None:
    """Update `h` and `c` of one row from the gate inputs `z + x`. `z` receives the activations."""
    for j in range(0, hidden_size, LANES):
        i = sigmoid(load(z, j) + load(x, j))
        f = sigmoid(load(z, hidden_size + j) + load(x, hidden_size + j))
        g = tanh(load(z, 2 * hidden_size + j) + load(x, 2 * hidden_size + j))
        o = sigmoid(load(z, 3 * hidden_size + j) + load(x, 3 * hidden_size + j))
        store(z, j, i)
        store(z, hidden_size + j, f)
        store(z, 2 * hidden_size + j, g)
        store(z, 3 * hidden_size + j, o)
        store(c, j, fma(f, load(c, j), i * g))
    for j in range(0, hidden_size, LANES):
        hidden = load(z, 3 * hidden_size + j) * tanh(load(c, j))
        store(h, j, hidden)
        store(output, j, hidden)


@jit_inline
def _get_group_size(groups: Array, group: int) -> int:
    return groups.shape[1] - (1 if groups[group, groups.shape[1] - 1] < 0 else 0)


@jit_parallel
def _run_forward(
    projected: Array,  # [input, direction, 4 * hidden]
    input_indices: Array,  # [batch, max_length]: rows of `projected`
    lengths: Array,
    groups: Array,  # [group, row]: batch indices, longest first, padded with -1
    weights: Array,  # packed by `pack_recurrent_weight`
    reverse_weights: Array,
    gemm_scratch: Array,
    gate_scratch: Array,  # [task, row, 4 * hidden + padding]
    hidden_scratch: Array,  # [task, row, hidden + padding]
    hidden_states: Array,  # [batch, direction, hidden]: the initial state
    cell_states: Array,  # the initial state, overwritten with the final state
    outputs: Array,  # [batch, max_length, direction * hidden]
    row_offsets: Array,  # index of each row's first token in `gates`
    gates: Array,  # [direction, token, 4 * hidden]; no tokens if no gradient is required
    previous_hidden: Array,  # [direction, token, hidden]
    previous_cells: Array,
) -> None:
    max_length, direction_count, hidden_size, token_count = (
        input_indices.shape[1],
        cell_states.shape[1],
        cell_states.shape[2],
        gates.shape[1],
    )
    for task in prange(direction_count * len(groups)):
        direction, group = np.intp(task) % direction_count, np.intp(task) // direction_count
        group_rows, active_count = (
            get_pointer(groups, group * groups.shape[1]),
            _get_group_size(groups, group),
        )
        group_gates = get_pointer(
            gate_scratch, task * gate_scratch.shape[1] * gate_scratch.shape[2]
        )
        group_hidden = get_pointer(
            hidden_scratch, task * hidden_scratch.shape[1] * hidden_scratch.shape[2]
        )
        for m in range(active_count):
            initial_state = get_pointer(
                hidden_states, (direction_count * group_rows[m] + direction) * hidden_size
            )
            copy_vectors(
                initial_state,
                get_pointer(group_hidden, m * (hidden_size + ROW_PADDING)),
                hidden_size,
            )
        for step in range(lengths[group_rows[0]]):
            active_count = _count_active_rows(
                group_rows, active_count, get_pointer(lengths, 0), step
            )
            multiply_step(
                group_hidden,
                get_pointer(reverse_weights, 0) if direction else get_pointer(weights, 0),
                group_gates,
                active_count,
                hidden_size,
                4 * hidden_size,
                get_pointer(gemm_scratch, task * gemm_scratch.shape[1]),
            )
            for m in range(active_count):
                row = group_rows[m]
                position = lengths[row] - 1 - step if direction else step
                z, h = (
                    get_pointer(group_gates, m * (4 * hidden_size + ROW_PADDING)),
                    get_pointer(group_hidden, m * (hidden_size + ROW_PADDING)),
                )
                c = get_pointer(cell_states, (direction_count * row + direction) * hidden_size)
                token = direction * token_count + row_offsets[row] + position
                if token_count:
                    copy_vectors(h, get_pointer(previous_hidden, token * hidden_size), hidden_size)
                    copy_vectors(c, get_pointer(previous_cells, token * hidden_size), hidden_size)
                x = get_pointer(
                    projected,
                    (direction_count * input_indices[row, position] + direction) * 4 * hidden_size,
                )
                output = get_pointer(
                    outputs,
                    (direction_count * (row * max_length + position) + direction) * hidden_size,
                )
                if step + 1 < lengths[row]:  # the next input is at a random address
                    index = (
                        direction_count * input_indices[row, position + 1 - 2 * direction]
                        + direction
                    )
                    _prefetch_range(
                        get_pointer(projected, index * 4 * hidden_size), 4 * hidden_size
                    )
                _update_cell(z, x, h, c, output, hidden_size)
                if token_count:
                    copy_vectors(z, get_pointer(gates, token * 4 * hidden_size), 4 * hidden_size)


@jit_inline
def backpropagate_cell(
    gates: Any, c: Any, d_output: Any, dh: Any, dc: Any, dz: Any, hidden_size: int
) -> None:
    for j in range(0, hidden_size, LANES):
        i, f = load(gates, j), load(gates, hidden_size + j)
        g, o = load(gates, 2 * hidden_size + j), load(gates, 3 * hidden_size + j)
        tanh_c = tanh(fma(f, load(c, j), i * g))
        d_hidden = load(d_output, j) + load(dh, j)
        d_cell = fma(d_hidden * o, 1.0 - tanh_c * tanh_c, load(dc, j))
        store(dc, j, d_cell * f)
        store(dz, j, d_cell * g * i * (1.0 - i))
        store(dz, hidden_size + j, d_cell * load(c, j) * f * (1.0 - f))
        store(dz, 2 * hidden_size + j, d_cell * i * (1.0 - g * g))
        store(dz, 3 * hidden_size + j, d_hidden * tanh_c * o * (1.0 - o))


@jit_parallel
def _run_backward(
    d_outputs: Array,
    lengths: Array,
    groups: Array,
    weights: Array,
    reverse_weights: Array,
    gemm_scratch: Array,
    gate_scratch: Array,
    hidden_scratch: Array,  # zero-initialized
    d_hidden_states: Array,  # receives the initial state's gradient
    d_cell_states: Array,  # the final state's gradient, overwritten with the initial state's
    row_offsets: Array,
    gates: Array,  # overwritten with their gradients
    previous_cells: Array,
) -> None:
    max_length, token_count = d_outputs.shape[1], gates.shape[1]
    direction_count, hidden_size = d_cell_states.shape[1], d_cell_states.shape[2]
    for task in prange(direction_count * len(groups)):
        direction, group = np.intp(task) % direction_count, np.intp(task) // direction_count
        group_rows, group_size = (
            get_pointer(groups, group * groups.shape[1]),
            _get_group_size(groups, group),
        )
        d_group_gates = get_pointer(
            gate_scratch, task * gate_scratch.shape[1] * gate_scratch.shape[2]
        )
        d_group_hidden = get_pointer(
            hidden_scratch, task * hidden_scratch.shape[1] * hidden_scratch.shape[2]
        )
        for step in range(lengths[group_rows[0]] - 1, -1, -1):
            active_count = _count_active_rows(group_rows, group_size, get_pointer(lengths, 0), step)
            for m in range(active_count):
                row = group_rows[m]
                position = lengths[row] - 1 - step if direction else step
                token = direction * token_count + row_offsets[row] + position
                saved_gates, dz = (
                    get_pointer(gates, token * 4 * hidden_size),
                    get_pointer(d_group_gates, m * (4 * hidden_size + ROW_PADDING)),
                )
                next_token = token + 2 * direction - 1
                _prefetch_range(get_pointer(gates, next_token * 4 * hidden_size), 4 * hidden_size)
                _prefetch_range(get_pointer(previous_cells, next_token * hidden_size), hidden_size)
                backpropagate_cell(
                    saved_gates,
                    get_pointer(previous_cells, token * hidden_size),
                    get_pointer(
                        d_outputs,
                        (direction_count * (row * max_length + position) + direction) * hidden_size,
                    ),
                    get_pointer(d_group_hidden, m * (hidden_size + ROW_PADDING)),
                    get_pointer(d_cell_states, (direction_count * row + direction) * hidden_size),
                    dz,
                    hidden_size,
                )
                copy_vectors(dz, saved_gates, 4 * hidden_size)
            multiply_step(
                d_group_gates,
                get_pointer(reverse_weights, 0) if direction else get_pointer(weights, 0),
                d_group_hidden,
                active_count,
                4 * hidden_size,
                hidden_size,
                get_pointer(gemm_scratch, task * gemm_scratch.shape[1]),
            )
        for m in range(group_size):
            initial_state = get_pointer(
                d_hidden_states, (direction_count * group_rows[m] + direction) * hidden_size
            )
            copy_vectors(
                get_pointer(d_group_hidden, m * (hidden_size + ROW_PADDING)),
                initial_state,
                hidden_size,
            )


@jit_parallel
def _sum_by_input(gates: Array, inputs: Array, projected: Array, partition_count: int) -> None:
    """Sum the gradients in `gates` into the rows `inputs` of `projected`.

    Each row belongs to one task, so the summation order is deterministic.
    """
    direction_count, token_count, gate_size = gates.shape
    for task in prange(direction_count * partition_count):
        direction, partition = np.intp(task) % direction_count, np.intp(task) // direction_count
        for row in range(partition, len(projected), partition_count):
            target = get_pointer(projected, (direction_count * row + direction) * gate_size)
            for j in range(0, gate_size, LANES):
                store(target, j, splat(0.0))
        for token in range(token_count):
            if inputs[token] % partition_count == partition:
                source = get_pointer(gates, (direction * token_count + token) * gate_size)
                target = get_pointer(
                    projected, (direction_count * inputs[token] + direction) * gate_size
                )
                for j in range(0, gate_size, LANES):
                    store(target, j, load(target, j) + load(source, j))


def _pack_weights(weights: Tensor, dtype: torch.dtype) -> tuple[Array, Array]:
    """Pack [direction, N, K]. With one direction, both results are the same array."""
    packed = [pack_recurrent_weight(weight, dtype) for weight in weights]
    return packed[0], packed[-1]


def _partition_rows(lengths: Array, direction_count: int) -> Array:
    """Assign rows to groups round-robin by descending length. Returns [group, row]."""
    group_count = min(len(lengths), max(1, torch.get_num_threads() // direction_count))
    order = np.argsort(-lengths, kind="stable")
    order = np.append(order, np.full(-len(order) % group_count, -1))
    return np.ascontiguousarray(order.reshape(-1, group_count).T)


def _allocate_scratch(groups: Array, direction_count: int, hidden_size: int) -> tuple[Array, ...]:
    shape = direction_count * groups.shape[0], groups.shape[1]
    return (
        allocate_gemm_scratch(*shape, 4 * hidden_size, 4 * hidden_size),
        to_numpy(torch.empty(*shape, 4 * hidden_size + ROW_PADDING)),
        to_numpy(torch.zeros(*shape, hidden_size + ROW_PADDING)),
    )


class _LstmFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        weights: Tensor,
        hidden_states: Tensor,
        cell_states: Tensor,
        input_indices: Tensor,
        lengths: Array,
        requires_grad: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        direction_count, _, hidden_size = weights.shape
        token_count = int(lengths.sum()) if requires_grad else 0
        groups, row_offsets = _partition_rows(lengths, direction_count), lengths.cumsum() - lengths
        outputs, cell_states = (
            torch.zeros(*input_indices.shape, direction_count * hidden_size),
            cell_states.contiguous().clone(),
        )
        gates = allocate_floats(direction_count, token_count, 4 * hidden_size)
        previous_hidden, previous_cells = allocate_floats(
            2, direction_count, token_count, hidden_size
        )
        _run_forward(
            to_numpy(projected),
            to_numpy(input_indices),
            lengths,
            groups,
            *_pack_weights(weights, dtype),
            *_allocate_scratch(groups, direction_count, hidden_size),
            to_numpy(hidden_states),
            to_numpy(cell_states),
            to_numpy(outputs),
            row_offsets,
            gates,
            previous_hidden,
            previous_cells,
        )
        ctx.saved = weights.detach(), input_indices, lengths, groups, row_offsets
        ctx.activations = gates, previous_hidden, previous_cells
        ctx.projected_shape, ctx.dtype = projected.shape, dtype
        return outputs, cell_states

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, d_cell_states: Tensor) -> tuple[Tensor | None, ...]:
        weights, input_indices, lengths, groups, row_offsets = ctx.saved
        gates, previous_hidden, previous_cells = ctx.activations
        del ctx.activations  # `gates` is overwritten, so a second backward pass must fail
        direction_count, _, hidden_size = weights.shape
        d_hidden_states, d_cell_states = (
            torch.empty(d_cell_states.shape),
            d_cell_states.contiguous().clone(),
        )
        _run_backward(
            to_numpy(d_outputs),
            lengths,
            groups,
            *_pack_weights(weights.mT, ctx.dtype),
            *_allocate_scratch(groups, direction_count, hidden_size),
            to_numpy(d_hidden_states),
            to_numpy(d_cell_states),
            row_offsets,
            gates,
            previous_cells,
        )
        d_projected = torch.empty(ctx.projected_shape)
        inputs = to_numpy(input_indices)[np.arange(input_indices.shape[1]) < lengths[:, None]]
        _sum_by_input(gates, inputs, to_numpy(d_projected), len(groups))
        operand_pairs = zip(torch.from_numpy(gates), torch.from_numpy(previous_hidden), strict=True)
        d_weights = torch.stack(
            [compute_weight_gradient(*operands, ctx.dtype) for operands in operand_pairs]
        )
        return d_projected, d_weights, d_hidden_states, d_cell_states, None, None, None, None


def run_lstm(
    layer: nn.LSTM,
    inputs: Tensor,
    input_indices: Tensor,
    lengths: Tensor,
    initial_state: State | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    # Add the biases before stacking; otherwise their gradients would alias each other.
    direction_weights = [(w_x, w_h, b_x + b_h) for w_x, w_h, b_x, b_h in layer.all_weights]
    w_input, w_hidden, bias = map(torch.stack, zip(*direction_weights, strict=True))
    projected = LinearFunction.apply(inputs, w_input.flatten(0, 1), bias.flatten(), dtype)
    shape = len(input_indices), len(w_hidden), layer.hidden_size
    h, c = (
        state.view(shape) for state in initial_state or (torch.zeros(shape), torch.zeros(shape))
    )
    outputs, cell_states = _LstmFunction.apply(
        projected, w_hidden, h, c, input_indices, to_numpy(lengths), torch.is_grad_enabled(), dtype
    )
    return outputs, cell_states.flatten(1)
