"""Products of a sparse matrix and a dense one, in fp32.

    offsets  | row 0: block 0 | block 1 | ... | row 1: block 0 | ... | entry count |
    indices  | the columns of row 0's nonzero entries, ascending | row 1 | ... |     values likewise

This is CSR, with one offset for each BLOCK_SIZE columns. Every kernel first copies a part of the
dense operand to a table that fits the L2 cache, because it reads the table's rows in random order.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros

from textsum_cli.kernels.cpu.arrays import Array, allocate_floats, get_matrix_storage
from textsum_cli.kernels.cpu.simd import (
    LANES,
    copy_vectors,
    find_nonzeros,
    fma,
    get_pointer,
    jit_function,
    jit_parallel,
    load,
    prefetch,
    reduce_sum,
    splat,
    store,
    transpose_block,
)

BLOCK_SIZE = 128
SLICE_SIZE = 4 * LANES  # dense columns per table. Both sizes of a weight must be multiples of it.


class SparseMatrix(NamedTuple):
    offsets: Array
    indices: Array
    values: Array
    block_count: int  # per row


@jit_function
def _compress_row(row: Any, width: int, indices: Any, values: Any) -> None:
    count = 0
    for start in range(0, width, SLICE_SIZE):
        mask = find_nonzeros(row, start, SLICE_SIZE)
        while mask:
            column = start + trailing_zeros(mask)
            indices[count], values[count] = column, row[column]
            mask, count = mask & (mask - 1), count + 1


@jit_parallel
def _run_compression(dense: Array, row_offsets: Array, indices: Array, values: Array) -> None:
    width = dense.shape[1]
    for i in prange(len(dense)):
        row, start = get_pointer(dense, i * width), row_offsets[i]
        _compress_row(row, width, get_pointer(indices, start), get_pointer(values, start))


def compress_rows(dense: Array, counts: Array) -> SparseMatrix:
    """Convert `dense`, which has `counts` [row, block] nonzero entries."""
    offsets, block_count = np.cumulative_sum(counts.ravel(), include_initial=True), counts.shape[1]
    indices, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
    _run_compression(dense, offsets[::block_count].copy(), indices, values)
    return SparseMatrix(offsets, indices, values, block_count)


@jit_function
def _copy_matrix(
    source: Any, stride: int, shape: Any, transpose: bool, target: Any, target_stride: int
) -> None:
    """Copy or transpose `source`, whose `shape` is (row count, column count)."""
    row_count, column_count = shape
    if not transpose:
        for i in range(row_count):
            for j in range(0, column_count, 16):
                prefetch(source, (i + 16) * stride + j)
                prefetch(target, (i + 16) * target_stride + j)
            row = get_pointer(source, i * stride)
            copy_vectors(row, get_pointer(target, i * target_stride), column_count)
        return
    for i in range(0, row_count, LANES):
        for j in range(0, column_count, LANES):
            block = get_pointer(source, i * stride + j)
            output = get_pointer(target, j * target_stride + i)
            transpose_block(block, stride, LANES, output, target_stride)


@jit_function
def _sum_table_rows(indices: Any, values: Any, count: int, table: Any, output: Any) -> None:
    sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
    for entry in range(count):
        row, value = get_pointer(table, indices[entry] * SLICE_SIZE), splat(values[entry])
        sum_0, sum_1 = fma(value, load(row, 0), sum_0), fma(value, load(row, LANES), sum_1)
        sum_2 = fma(value, load(row, 2 * LANES), sum_2)
        sum_3 = fma(value, load(row, 3 * LANES), sum_3)
    store(output, 0, sum_0)
    store(output, LANES, sum_1)
    store(output, 2 * LANES, sum_2)
    store(output, 3 * LANES, sum_3)


@jit_function
def _multiply_slice(sparse: Any, rows: Any, table: Any, buffer: Any, result: Any) -> None:
    """Compute the range `rows` of sparse @ table. `result` is (output, stride, is_transposed)."""
    (offsets, block_count, indices, values), (output, stride, is_transposed) = sparse, result
    for first_row in range(rows[0], rows[1], SLICE_SIZE):
        row_count = min(SLICE_SIZE, rows[1] - first_row)
        for i in range(row_count):
            start = offsets[(first_row + i) * block_count]
            count = offsets[(first_row + i + 1) * block_count] - start
            entries = get_pointer(indices, start), get_pointer(values, start)
            _sum_table_rows(*entries, count, table, get_pointer(buffer, i * SLICE_SIZE))
            # Row i of this tile's target, which is written after the loop.
            line = i * stride + first_row if is_transposed else (first_row + i) * stride
            for j in range(0, SLICE_SIZE, 16):
                prefetch(output, line + j)
        target = get_pointer(output, first_row * (1 if is_transposed else stride))
        _copy_matrix(buffer, SLICE_SIZE, (row_count, SLICE_SIZE), is_transposed, target, stride)


@jit_parallel
def _run_sparse_gemm(
    offsets: Array,
    indices: Array,
    values: Array,
    block_count: int,
    dense: Array,
    is_dense_transposed: bool,
    scratch: Array,  # [thread, K + SLICE_SIZE, SLICE_SIZE]: a table, then a tile of the output
    output: Array,
    is_output_transposed: bool,
) -> None:
    K, N = dense.shape[::-1] if is_dense_transposed else dense.shape
    M, thread_count, slice_count = len(offsets[:-1]) // block_count, len(scratch), N // SLICE_SIZE
    # The rows are divided too if there are more threads than slices.
    group_count = -(-thread_count // slice_count)
    group_size = -(-M // (group_count * SLICE_SIZE)) * SLICE_SIZE
    for thread in prange(thread_count):
        table = get_pointer(scratch, thread * (K + SLICE_SIZE) * SLICE_SIZE)
        sparse = (
            get_pointer(offsets, 0),
            block_count,
            get_pointer(indices, 0),
            get_pointer(values, 0),
        )
        for task in range(thread, slice_count * group_count, thread_count):
            column, first_row = task % slice_count * SLICE_SIZE, task // slice_count * group_size
            source = get_pointer(dense, column * (K if is_dense_transposed else 1))
            shape = (SLICE_SIZE, K) if is_dense_transposed else (K, SLICE_SIZE)
            _copy_matrix(source, dense.shape[1], shape, is_dense_transposed, table, SLICE_SIZE)
            target = get_pointer(output, column * (M if is_output_transposed else 1))
            _multiply_slice(
                sparse,
                (first_row, min(first_row + group_size, M)),
                table,
                get_pointer(table, K * SLICE_SIZE),
                (target, output.shape[1], is_output_transposed),
            )


def multiply_sparse(
    sparse: SparseMatrix, dense: torch.Tensor, transpose_output: bool = False
) -> torch.Tensor:
    """Return sparse @ dense, or its contiguous transpose. `dense` may be a transposed view."""
    (K, N), M = dense.shape, (len(sparse.offsets) - 1) // sparse.block_count
    output = allocate_floats(*((N, M) if transpose_output else (M, N)))
    scratch = allocate_floats(torch.get_num_threads(), K + SLICE_SIZE, SLICE_SIZE)
    _run_sparse_gemm(*sparse, *get_matrix_storage(dense), scratch, output, transpose_output)
    return torch.from_numpy(output)


@jit_function
def _compute_dot_product(a: Any, b: Any, size: int) -> Any:
    sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
    for j in range(0, size, SLICE_SIZE):
        sum_0 = fma(load(a, j), load(b, j), sum_0)
        sum_1 = fma(load(a, j + LANES), load(b, j + LANES), sum_1)
        sum_2 = fma(load(a, j + 2 * LANES), load(b, j + 2 * LANES), sum_2)
        sum_3 = fma(load(a, j + 3 * LANES), load(b, j + 3 * LANES), sum_3)
    return reduce_sum((sum_0 + sum_1) + (sum_2 + sum_3))


@jit_parallel
def _run_sampled_gemm(
    offsets: Array, indices: Array, a: Array, b: Array, scratch: Array, output: Array
) -> None:
    """`scratch` is [thread, BLOCK_SIZE, K + padding], for the transpose of one block of `b`."""
    (K, N), (thread_count, _, stride) = b.shape, scratch.shape
    block_count = -(-N // BLOCK_SIZE)
    for thread in prange(thread_count):
        table = get_pointer(scratch, thread * BLOCK_SIZE * stride)
        for block in range(thread, block_count, thread_count):
            first_column = block * BLOCK_SIZE
            shape = K, min(BLOCK_SIZE, N - first_column)
            _copy_matrix(get_pointer(b, first_column), N, shape, True, table, stride)
            for i in range(len(a)):
                index = i * block_count + block
                for entry in range(offsets[index], offsets[index + 1]):
                    column = get_pointer(table, (indices[entry] - first_column) * stride)
                    output[entry] = _compute_dot_product(get_pointer(a, i * K), column, K)


def multiply_sampled(pattern: SparseMatrix, a: Array, b: Array) -> Array:
    """Return the values of a @ b at the entries of `pattern`."""
    # A power-of-two stride would map all rows to the same cache sets.
    scratch = allocate_floats(torch.get_num_threads(), BLOCK_SIZE, len(b) + 16)
    output = np.empty_like(pattern.values)
    _run_sampled_gemm(pattern.offsets, pattern.indices, a, b, scratch, output)
    return output


@jit_parallel
def _run_transposition(
    offsets: Array, indices: Array, block_count: int, cursors: Array, rows: Array, order: Array
) -> None:
    """A counting sort by column. `cursors` starts as each column's offset in `rows` and `order`."""
    for block in prange(block_count):
        for i in range((len(offsets) - 1) // block_count):
            index = i * block_count + np.intp(block)
            for entry in range(offsets[index], offsets[index + 1]):
                position = cursors[indices[entry]]
                rows[position], order[position], cursors[indices[entry]] = i, entry, position + 1


def transpose_sparse(sparse: SparseMatrix, column_count: int) -> tuple[SparseMatrix, Array]:
    """Return the transpose of `sparse`, and the index in `sparse` of each of its entries."""
    counts = np.bincount(sparse.indices, minlength=column_count)
    offsets = np.cumulative_sum(counts, include_initial=True)
    rows, order = np.empty_like(sparse.indices), np.empty(len(sparse.indices), np.intp)
    _run_transposition(
        sparse.offsets, sparse.indices, sparse.block_count, offsets.copy(), rows, order
    )
    return SparseMatrix(offsets, rows, sparse.values[order], 1), order
