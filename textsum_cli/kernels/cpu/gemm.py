"""A cache-blocked GEMM with fp32 inputs and outputs. It multiplies in fp32 or bf16.

oneDNN generates code for each new shape, and almost every batch has a new M. MKL does not use
AVX-512 on AMD processors.

    A: packed per call, MC rows at a time     B: packed once, one panel per PANEL columns
    row 0  | word 0 | word 1 | ... | pad |    word 0  | column 0 | ... | column PANEL - 1 |
    row 1  | word 0 | word 1 | ... | pad |    word 1  | column 0 | ... | column PANEL - 1 |
    ...                                       ...

A word is 32 bits: one fp32 value, or the two bf16 values at k and k + LANES. A matrix is `k_major`
if K is its first axis in memory.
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
from textsum_cli.kernels.cpu.microkernels import (
    BLOCK_BYTES,
    MAX_MR,
    get_panel_column,
    multiply_panel,
    multiply_panel_bf16,
)
from textsum_cli.kernels.cpu.replay import run_kernel
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    copy_vectors,
    get_pointer,
    jit_function,
    jit_parallel,
    load_masked,
    pack_bf16_pair,
    prefetch,
    store,
    transpose_block,
)

_KC = 32 * LANES  # words along K per block of a panel
_TRANSPOSE_BUFFER_SIZE = LANES * LANES
_MC_MULTIPLE = 96  # divisible by both MAX_MR and LANES


@jit_function
def _pack_operand(
    operand: Any,
    start: int,
    extent: int,
    word_count: int,
    target: Any,
    target_stride: int,
    transpose_buffer: Any,
    target_k_major: bool,
) -> None:
    """Pack the `extent` rows of A or columns of B that begin at `start`, with zero padding.

    `target` is [word_count, target_stride] if `target_k_major`, and otherwise [extent,
    target_stride].
    """
    source, stride, K, k_major, is_bf16 = operand
    needs_transpose, pair_offset = k_major != target_k_major, LANES * stride if k_major else LANES
    for word in range(0, word_count, LANES):
        k = 2 * word if is_bf16 else word
        for block_start in range(0, extent, LANES):
            remaining, remaining_k = extent - block_start, K - k
            offset = (
                k * stride + start + block_start if k_major else (start + block_start) * stride + k
            )
            block = get_pointer(
                target,
                word * target_stride + block_start
                if target_k_major
                else block_start * target_stride + word,
            )
            output, output_stride = (
                (transpose_buffer, LANES) if needs_transpose else (block, target_stride)
            )
            for i in range(LANES if needs_transpose or target_k_major else min(LANES, remaining)):
                low_count = (
                    (remaining if i < remaining_k else 0)
                    if k_major
                    else (remaining_k if i < remaining else 0)
                )
                value = load_masked(source, offset + i * stride, low_count)
                if is_bf16:
                    high_count = (
                        (remaining if i < remaining_k - LANES else 0)
                        if k_major
                        else (remaining_k - LANES if i < remaining else 0)
                    )
                    value = pack_bf16_pair(
                        value, load_masked(source, offset + i * stride + pair_offset, high_count)
                    )
                store(output, i * output_stride, value)
            if needs_transpose:
                transpose_block(transpose_buffer, LANES, LANES, block, target_stride)


@jit_parallel
def _pack_weight(
    weight: Array, k_major: bool, is_bf16: bool, panels: Array, transpose_buffers: Array
) -> None:
    K, N = weight.shape if k_major else weight.shape[::-1]
    panel_count, word_count = len(panels), panels.shape[1] // PANEL
    for thread in prange(len(transpose_buffers)):
        operand = get_pointer(weight, 0), weight.shape[1], K, k_major, is_bf16
        transpose_buffer, thread_index = (
            get_pointer(transpose_buffers, thread * _TRANSPOSE_BUFFER_SIZE),
            np.intp(thread),
        )
        for panel_index in range(
            thread_index * panel_count // len(transpose_buffers),
            (thread_index + 1) * panel_count // len(transpose_buffers),
        ):
            _pack_operand(
                operand,
                get_panel_column(panel_index, N),
                PANEL,
                word_count,
                get_pointer(panels, panel_index * word_count * PANEL),
                PANEL,
                transpose_buffer,
                True,
            )


@jit_function
def _multiply_block(
    x: Any,
    M: int,
    word_count: int,
    is_bf16: bool,
    panel: Any,
    bias: Any,
    accumulators: Any,
    result: Any,
) -> None:
    """Multiply the M packed rows of `x` by `panel`. `result` is (output pointer, row stride)."""
    (output, N), stride = result, word_count + LANES
    # Each micro-kernel call prefetches an equal fraction of the next KC block of the panel.
    prefetch_stride = min(16, -(-PANEL // -(-M // MAX_MR)))
    for k in range(0, word_count, _KC):
        panel_block, kc = get_pointer(panel, k * PANEL), min(_KC, word_count - k)
        for row in range(0, M, MAX_MR):
            prefetch_pattern = kc * (PANEL + row // MAX_MR * prefetch_stride), prefetch_stride
            a, c = (
                get_pointer(x, row * stride + k),
                get_pointer(accumulators, row * PANEL if word_count > _KC else 0),
            )
            mr, is_last_block = min(MAX_MR, M - row), k + kc == word_count
            for i in range(mr):
                if not k:
                    copy_vectors(bias, get_pointer(c, i * PANEL), PANEL)
                if is_last_block:
                    prefetch(output, (row + i) * N)
                    prefetch(output, (row + i) * N + PANEL - 16)
            if is_bf16:
                multiply_panel_bf16(
                    a, stride, panel_block, PANEL, c, PANEL, mr, kc, True, prefetch_pattern
                )
            else:
                multiply_panel(
                    a, stride, panel_block, PANEL, c, PANEL, mr, kc, True, prefetch_pattern
                )
            if is_last_block:
                for i in range(mr):
                    copy_vectors(
                        get_pointer(c, i * PANEL), get_pointer(output, (row + i) * N), PANEL
                    )


@jit_parallel
def _run_gemm(
    x: Array,
    k_major: bool,
    is_bf16: bool,
    panels: Array,
    bias: Array,
    scratch: Array,
    output: Array,
) -> None:
    """Compute `output` [M, N]. `scratch` is [thread, MC, packed row + padding + accumulators]."""
    (M, N), (thread_count, mc, row_size), panel_count = output.shape, scratch.shape, len(panels)
    word_count = panels.shape[1] // PANEL
    for thread in prange(thread_count):
        operand = (
            get_pointer(x, 0),
            x.shape[1],
            x.shape[0] if k_major else x.shape[1],
            k_major,
            is_bf16,
        )
        packed_x, thread_index = get_pointer(scratch, thread * mc * row_size), np.intp(thread)
        accumulators = get_pointer(packed_x, mc * (word_count + LANES))
        # Each thread gets an equal range of the M * panel_count work items, ordered by block.
        work_start, work_end = (
            thread_index * M * panel_count // thread_count,
            (thread_index + 1) * M * panel_count // thread_count,
        )
        for first_row in range(0, M, mc):
            row_count, work_offset = min(mc, M - first_row), first_row * panel_count
            first_panel, end_panel = (
                max(-((work_offset - work_start) // row_count), 0),
                min(-((work_offset - work_end) // row_count), panel_count),
            )
            if first_panel < end_panel:
                _pack_operand(
                    operand,
                    first_row,
                    row_count,
                    word_count,
                    packed_x,
                    word_count + LANES,
                    accumulators,
                    False,
                )
            for panel_index in range(first_panel, end_panel):
                panel, column = (
                    get_pointer(panels, panel_index * word_count * PANEL),
                    get_panel_column(panel_index, N),
                )
                result = get_pointer(output, first_row * N + column), N
                _multiply_block(
                    packed_x,
                    row_count,
                    word_count,
                    is_bf16,
                    panel,
                    get_pointer(bias, column),
                    accumulators,
                    result,
                )


def pack_float_weight(weight: torch.Tensor, is_bf16: bool) -> Array:
    """Pack `weight` [N, K] into [panel, word * PANEL]."""
    N, K = weight.shape
    word_count = -(-K // (2 * LANES if is_bf16 else LANES)) * LANES
    panels = allocate_aligned(-(-N // PANEL), 4 * word_count * PANEL).view(np.float32)
    transpose_buffers = allocate_floats(torch.get_num_threads(), _TRANSPOSE_BUFFER_SIZE)
    for rows in split_weight_rows(weight):
        target = panels[rows.start // PANEL : -(-rows.stop // PANEL)]
        _pack_weight(*get_matrix_storage(weight[rows]), is_bf16, target, transpose_buffers)
    return panels


class PackedLinear(ArrayState):
    """Computes x @ weight.t() + bias for N >= PANEL. Either operand may be a transposed view."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        self._output_size, self._is_bf16 = len(weight), dtype == torch.bfloat16
        self._panels = pack_float_weight(weight, self._is_bf16)
        self._word_count = self._panels.shape[1] // PANEL
        self._bias = (
            np.zeros(self._output_size, np.float32) if bias is None else to_numpy(bias).copy()
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output = allocate_floats(*x.shape[:-1], self._output_size)
        output_rows, row_size = (
            output.reshape(-1, self._output_size),
            self._word_count + LANES + PANEL,
        )
        max_mc = max(1, BLOCK_BYTES // (4 * row_size * _MC_MULTIPLE)) * _MC_MULTIPLE
        mc = min(max_mc, -(-max(1, len(output_rows)) // LANES) * LANES)
        scratch = allocate_aligned(torch.get_num_threads(), mc, 4 * row_size).view(np.float32)
        run_kernel(
            _run_gemm,
            *get_matrix_storage(x),
            self._is_bf16,
            self._panels,
            self._bias,
            scratch,
            output_rows,
        )
        return torch.from_numpy(output)
