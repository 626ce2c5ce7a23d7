"""A GEMM with fp32 inputs and outputs that multiplies in int16, for processors without bf16.

    A: packed per call, _MC rows of one block at a time    [row, ROW_STRIDE]
    B: packed once                                         [block, panel, word_count + 1, PANEL]

K is divided into equal blocks of at most 512 values. In each block, every row of A and every column
of B is scaled to a Euclidean norm of _PACKED_NORM. Each value then fits 16 bits, and each dot
product fits 32 bits by the Cauchy-Schwarz inequality. The relative error of the result is about
3e-4, where that of bf16 is 2e-3. A row's result depends neither on other rows nor on the threads.

A matrix is `k_major` if K is its first axis in memory. `int16_microkernels` has the packed layouts.
"""

from typing import Any

import numpy as np
import torch
from numba import prange

from textsum_cli.kernels.cpu.arrays import (
    Array,
    ArrayState,
    allocate_aligned,
    allocate_floats,
    get_matrix_storage,
    split_weight_rows,
    to_numpy,
)
from textsum_cli.kernels.cpu.int16_microkernels import (
    MAX_WORD_COUNT,
    ROW_STRIDE,
    multiply_1_row,
    multiply_2_rows,
    multiply_4_rows,
    multiply_6_rows,
    pack_int16_pair,
)
from textsum_cli.kernels.cpu.microkernels import select_mr
from textsum_cli.kernels.cpu.replay import run_kernel
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    jit_parallel,
    load,
    load_masked,
    prefetch,
    reduce_sum,
    splat,
    sqrt,
    store,
    transpose_block,
)

_MC = 96  # rows of A that stay in the L2 cache; a multiple of PANEL and of MR
_PACKED_NORM = 32_700.0  # below 2^15, with a margin for rounding errors
_MIN_SQUARED_NORM = 1e-30  # exceeds the sum of a block's squares that underflow
_PREFETCH_ROW_COUNT = 16  # hardware prefetchers do not follow a long stride
SCRATCH_SIZE = 2 * _MC * ROW_STRIDE  # floats per thread: packed rows, then a temporary buffer


@jit_inline
def get_word_count(K: int) -> int:
    """Return the words per block, for the fewest equal blocks that cover K."""
    block_count = -(-K // (2 * MAX_WORD_COUNT))
    return -(-K // (block_count * PANEL)) * LANES


@jit_inline
def _load_padded(source: Any, offset: int, count: int) -> Any:
    return load(source, offset) if count >= LANES else load_masked(source, offset, max(count, 0))


@jit_function
def _pack_rows(
    source: Any, stride: int, row_count: int, depth: int, word_count: int, target: Any
) -> None:
    """Pack `source` [row_count, depth] as rows of A."""
    for i in range(row_count):
        row, packed_row = get_pointer(source, i * stride), get_pointer(target, i * ROW_STRIDE)
        low_sums, high_sums = splat(_MIN_SQUARED_NORM), splat(0.0)
        for k in range(0, depth, PANEL):
            prefetch(row, 4 * stride + k)
            low, high = (
                _load_padded(row, k, depth - k),
                _load_padded(row, k + LANES, depth - k - LANES),
            )
            low_sums, high_sums = fma(low, low, low_sums), fma(high, high, high_sums)
        scale = np.sqrt(reduce_sum(low_sums + high_sums)) * np.float32(1 / _PACKED_NORM)
        packed_row[word_count] = scale
    # A separate loop, so that the latencies of the rows' square roots and divisions overlap.
    for i in range(row_count):
        row, packed_row = get_pointer(source, i * stride), get_pointer(target, i * ROW_STRIDE)
        multiplier = splat(np.float32(1) / packed_row[word_count])
        for k in range(0, 2 * word_count, PANEL):
            low, high = (
                _load_padded(row, k, depth - k),
                _load_padded(row, k + LANES, depth - k - LANES),
            )
            store(packed_row, k >> 1, pack_int16_pair(low * multiplier, high * multiplier))


@jit_function
def _pack_columns(
    source: Any, stride: int, column_count: int, depth: int, word_count: int, target: Any
) -> None:
    """Pack `source` [depth, column_count] as consecutive panels of B."""
    panel_count, panel_size = -(-column_count // PANEL), (word_count + 1) * PANEL
    scales = get_pointer(target, word_count * PANEL)  # first the squared norms, then multipliers
    for panel in range(panel_count):
        for j in range(panel * panel_size, panel * panel_size + PANEL, LANES):
            store(scales, j, splat(_MIN_SQUARED_NORM))
    for start in range(0, depth, LANES):
        for panel in range(panel_count):
            offset, count = start * stride + panel * PANEL, column_count - panel * PANEL
            sums = get_pointer(scales, panel * panel_size)
            low_sums, high_sums = load(sums, 0), load(sums, LANES)
            for _ in range(min(LANES, depth - start)):
                prefetch(source, offset + _PREFETCH_ROW_COUNT * stride + PANEL - 1)
                low = _load_padded(source, offset, count)
                high = _load_padded(source, offset + LANES, count - LANES)
                low_sums, high_sums = fma(low, low, low_sums), fma(high, high, high_sums)
                offset += stride
            store(sums, 0, low_sums)
            store(sums, LANES, high_sums)
    for panel in range(panel_count):
        for j in range(panel * panel_size, panel * panel_size + PANEL, LANES):
            store(scales, j, _PACKED_NORM / sqrt(load(scales, j)))
    for word in range(word_count):
        k = 2 * word - word % LANES
        low_count, high_count = column_count * (k < depth), column_count * (k + LANES < depth)
        for panel in range(panel_count):
            for lane in (0, LANES):
                j, index = panel * PANEL + lane, panel * panel_size + lane
                low = _load_padded(source, k * stride + j, low_count - j)
                high = _load_padded(source, (k + LANES) * stride + j, high_count - j)
                multiplier = load(scales, index)
                words = pack_int16_pair(low * multiplier, high * multiplier)
                store(target, index + word * PANEL, words)
    for panel in range(panel_count):
        for j in range(panel * panel_size, panel * panel_size + PANEL, LANES):
            store(scales, j, 1.0 / load(scales, j))


@jit_function
def _transpose_rows(rows: Any, row_count: int, word_count: int, panel: Any) -> None:
    """Convert up to PANEL packed `rows` to a panel, whose other columns repeat the last row."""
    for lane in range(0, PANEL, LANES):
        first_row = min(lane, row_count - 1)
        for word in range(0, word_count, LANES):
            source = get_pointer(rows, first_row * ROW_STRIDE + word)
            target = get_pointer(panel, word * PANEL + lane)
            transpose_block(source, ROW_STRIDE, row_count - first_row, target, PANEL)
    for j in range(PANEL):
        panel[word_count * PANEL + j] = rows[min(j, row_count - 1) * ROW_STRIDE + word_count]


@jit_function
def _transpose_panels(panels: Any, row_count: int, word_count: int, rows: Any) -> None:
    """Convert `row_count` columns of consecutive `panels` to packed rows, with their scales."""
    for row in range(0, row_count, LANES):
        source = get_pointer(panels, row // PANEL * (word_count + 1) * PANEL + row % PANEL)
        for word in range(0, word_count + 1, LANES):
            target = get_pointer(rows, row * ROW_STRIDE + word)
            transpose_block(get_pointer(source, word * PANEL), PANEL, LANES, target, ROW_STRIDE)


@jit_parallel
def _pack_weight(
    weight: Array, k_major: bool, first_panel: int, panels: Array, scratch: Array
) -> None:
    """Pack all of `weight` into `panels`, starting at `first_panel` of each block."""
    K, N = weight.shape if k_major else weight.shape[::-1]
    block_count, panel_count, word_count = len(panels), panels.shape[1], panels.shape[2] - 1
    width = _MC if k_major else PANEL  # columns per task
    strip_count, thread_count = -(-N // width), len(scratch)
    for thread in prange(thread_count):
        rows, task_count = get_pointer(scratch, thread * SCRATCH_SIZE), block_count * strip_count
        thread_index = np.intp(thread)
        for task in range(
            thread_index * task_count // thread_count,
            (thread_index + 1) * task_count // thread_count,
        ):
            block, column = task // strip_count, task % strip_count * width
            k, count = 2 * block * word_count, min(width, N - column)
            depth, panel = min(2 * word_count, K - k), first_panel + column // PANEL
            target = get_pointer(panels, (block * panel_count + panel) * (word_count + 1) * PANEL)
            if k_major:
                source = get_pointer(weight, k * N + column)
                _pack_columns(source, N, count, depth, word_count, target)
            else:
                _pack_rows(get_pointer(weight, column * K + k), K, count, depth, word_count, rows)
                _transpose_rows(rows, count, word_count, target)


@jit_function
def _multiply_panel(rows: Any, row_count: int, panel: Any, word_count: int, result: Any) -> None:
    """`result` is (output, its row stride, addend, its row stride)."""
    output, stride, addend, addend_stride = result
    row, prefetch_offset, panel_size = 0, 0, (word_count + 1) * PANEL
    while row < row_count:
        mr, a = select_mr(row_count - row), get_pointer(rows, row * ROW_STRIDE)
        c = get_pointer(output, row * stride)
        tile = c, stride, get_pointer(addend, row * addend_stride), addend_stride
        for i in range(mr):
            prefetch(c, i * stride + 2 * PANEL - 1)
        # Each call prefetches another part of the next panel.
        next_panel = get_pointer(panel, panel_size + prefetch_offset)
        prefetch_offset += 4 * word_count if prefetch_offset + 4 * word_count < panel_size else 0
        if mr == 6:
            multiply_6_rows(a, panel, word_count, tile, next_panel)
        elif mr == 4:
            multiply_4_rows(a, panel, word_count, tile, next_panel)
        elif mr == 2:
            multiply_2_rows(a, panel, word_count, tile, next_panel)
        else:
            multiply_1_row(a, panel, word_count, tile, next_panel)
        row += mr


@jit_function
def multiply_int16(
    x: Any, M: int, weight: Any, columns: Any, bias: Any, result: Any, scratch: Any
) -> None:
    """Compute the range `columns` of M rows of x @ weight + bias, in the calling thread.

    `x` is (pointer, stride, k_major), `weight` is (packed pointer, K, N, word_count), and `result`
    is (pointer, stride). `columns` starts at a multiple of PANEL, and `bias` is padded to one.
    """
    (source, stride, k_major), (panels, K, N, word_count) = x, weight
    (output, output_stride), temporary = result, get_pointer(scratch, _MC * ROW_STRIDE)
    for first_row in range(0, M, _MC):
        row_count = min(_MC, M - first_row)
        for k in range(0, K, 2 * word_count):
            depth = min(2 * word_count, K - k)
            if k_major:
                block = get_pointer(source, k * stride + first_row)
                _pack_columns(block, stride, row_count, depth, word_count, temporary)
                _transpose_panels(temporary, row_count, word_count, scratch)
            else:
                for row in range(0, row_count, LANES):  # so that the second pass reads from L1
                    block = get_pointer(source, (first_row + row) * stride + k)
                    target, count = get_pointer(scratch, row * ROW_STRIDE), row_count - row
                    _pack_rows(block, stride, min(LANES, count), depth, word_count, target)
            block_offset = k // (2 * word_count) * -(-N // PANEL) * PANEL
            for column in range(columns[0], columns[1], PANEL):
                panel = get_pointer(panels, (block_offset + column) * (word_count + 1))
                c, width = get_pointer(output, first_row * output_stride + column), N - column
                column_bias = get_pointer(bias, column)
                # A partial panel is computed in `temporary`, so that it stays within its row.
                tile, tile_stride = (c, output_stride) if width >= PANEL else (temporary, PANEL)
                if k and width < PANEL:
                    _copy_columns(c, output_stride, tile, tile_stride, row_count, width)
                addend, addend_stride = (tile, tile_stride) if k else (column_bias, 0)
                operands = tile, tile_stride, addend, addend_stride
                _multiply_panel(scratch, row_count, panel, word_count, operands)
                if width < PANEL:
                    _copy_columns(tile, tile_stride, c, output_stride, row_count, width)


@jit_function
def _copy_columns(
    source: Any, stride: int, target: Any, target_stride: int, row_count: int, width: int
) -> None:
    for i in range(row_count):
        for j in range(width):
            target[i * target_stride + j] = source[i * stride + j]


@jit_parallel
def _run_gemm(
    x: Array, k_major: bool, panels: Array, bias: Array, scratch: Array, output: Array
) -> None:
    (M, N), thread_count, panel_count = output.shape, len(scratch), panels.shape[1]
    K, stride, word_count = x.shape[0] if k_major else x.shape[1], x.shape[1], panels.shape[2] - 1
    for thread in prange(thread_count):
        weight, thread_index = (get_pointer(panels, 0), K, N, word_count), np.intp(thread)
        # Each thread gets an equal range of the M * panel_count work items, ordered by block.
        work_start = thread_index * M * panel_count // thread_count
        work_end = (thread_index + 1) * M * panel_count // thread_count
        for first_row in range(0, M, _MC):
            row_count, work_offset = min(_MC, M - first_row), first_row * panel_count
            first_panel = max(-((work_offset - work_start) // row_count), 0)
            end_panel = min(-((work_offset - work_end) // row_count), panel_count)
            if first_panel < end_panel:
                multiply_int16(
                    (get_pointer(x, first_row * (1 if k_major else stride)), stride, k_major),
                    row_count,
                    weight,
                    (first_panel * PANEL, end_panel * PANEL),
                    get_pointer(bias, 0),
                    (get_pointer(output, first_row * N), N),
                    get_pointer(scratch, thread * SCRATCH_SIZE),
                )


def _allocate_scratch() -> Array:
    return allocate_aligned(torch.get_num_threads(), 4 * SCRATCH_SIZE).view(np.float32)


def pack_int16_weight(weight: torch.Tensor) -> Array:
    """Pack `weight` [N, K], which may be a transposed view."""
    N, K = weight.shape
    word_count = get_word_count.py_func(K)
    panels = allocate_aligned(-(-K // (2 * word_count)), -(-N // PANEL), word_count + 1, 4 * PANEL)
    panels, scratch = panels.view(np.float32), _allocate_scratch()
    for rows in split_weight_rows(weight):
        _pack_weight(*get_matrix_storage(weight[rows]), rows.start // PANEL, panels, scratch)
    return panels


class Int16Linear(ArrayState):
    """Computes x @ weight.t() + bias. Either operand may be a transposed view."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._output_size, self._panels = len(weight), pack_int16_weight(weight)
        self._bias = np.zeros(self._panels.shape[1] * PANEL, np.float32)
        if bias is not None:
            self._bias[: len(bias)] = to_numpy(bias)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output = allocate_floats(*x.shape[:-1], self._output_size)
        output_rows = output.reshape(-1, self._output_size)
        run_kernel(
            _run_gemm,
            *get_matrix_storage(x),
            self._panels,
            self._bias,
            _allocate_scratch(),
            output_rows,
        )
        return torch.from_numpy(output)
