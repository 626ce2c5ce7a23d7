"""Packing of one attention head's keys and values, and attention for a block of queries.

             float                               int8 (grouped panels of `int8_microkernels`)
    keys     [source / PANEL, head_dim, PANEL]   source / PANEL panels, with K = head_dim
    values   [source, head_dim]                  head_dim / PANEL panels, with K = source

In int8, the mean over source positions is subtracted before quantization, which reduces the
quantization error. The softmax is invariant to the keys' mean, and the values' mean is restored as
the GEMM's bias.

The functions take these tuples of pointers and sizes:

    kv        (keys, values)
    queries   (first query, row stride, query count)
    result    (first output row, row stride)
    bias      (bias row of the first query, has_bias)
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import to_numpy
from textsum_cli.kernels.cpu.attention_memory import compute_weighted_sum
from textsum_cli.kernels.cpu.int8_microkernels import (
    GROUP_SIZE,
    STEP_BYTES,
    get_panel_bytes,
    get_row_bytes,
    multiply_grouped_panel,
)
from textsum_cli.kernels.cpu.microkernels import multiply_panel
from textsum_cli.kernels.cpu.quantization import pack_grouped_panel, quantize_grouped_row
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    approximate_exp2,
    cast_to_bytes,
    copy_vectors,
    exp_nonpositive,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    load,
    load_four_vectors,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    transpose_panel,
)

QUERY_BLOCK_SIZE = 24  # queries per block; their scores stay in cache between the two GEMMs
_LOG2_E = 1 / np.log(2)


def pad_length(length: int) -> int:
    return -(-length // GROUP_SIZE) * GROUP_SIZE


def get_packed_head_size(length: int, head_dim: int, is_int8: bool) -> int:
    """Return the element count of a buffer for one head's packed keys or values."""
    if is_int8:  # the keys are larger than the values, since they have more panel headers
        return pad_length(length) // PANEL * get_panel_bytes.py_func(head_dim, GROUP_SIZE)
    return pad_length(length) * head_dim


def get_scratch_size(length: int, head_dim: int) -> int:
    """Return the size in floats of one thread's scratch buffer, for a padded `length`."""
    return (2 * QUERY_BLOCK_SIZE + PANEL) * (length + head_dim + 64)


def pad_bias_table(table: Tensor | None) -> np.ndarray:
    """Pad each row of `table` by one vector for SIMD loads. None gives an array with no rows."""
    if table is None:
        return np.empty((0, 0), dtype=np.float32)
    padded_table = np.zeros((len(table), table.shape[1] + LANES), dtype=np.float32)
    padded_table[:, :-LANES] = to_numpy(table)
    return padded_table


_pad_length_jit = jit_inline(pad_length)


@jit_function
def exponentiate_scores(row: Any, length: int, scale: float, bias: Any, has_bias: bool) -> Any:
    """Overwrite `row` with the unnormalized softmax, and return the inverse of its sum.

    `row`, and `bias` if `has_bias`, must be padded to a multiple of LANES.
    """
    end, lane_max = -(-length // LANES) * LANES, splat(-np.inf)
    for j in range(length, end):
        row[j] = -np.inf
    for j in range(0, end, LANES):
        scores = fma(load(row, j), scale, load(bias, j)) if has_bias else load(row, j) * scale
        store(row, j, scores)
        lane_max = maximum(lane_max, scores)
    row_max, lane_sums = reduce_max(lane_max), splat(0.0)
    for j in range(0, end, LANES):
        weights = exp_nonpositive(load(row, j) - row_max)
        store(row, j, weights)
        lane_sums = lane_sums + weights
    return np.float32(1) / reduce_sum(lane_sums)


def _pack_kv_float(
    k: Any, v: Any, stride: int, length: int, head_dim: int, kv: Any, scratch: Any
) -> None:
    keys, values = kv
    for s in range(0, length, PANEL):
        transpose_panel(
            get_pointer(k, s * stride),
            stride,
            length - s,
            head_dim,
            get_pointer(keys, s * head_dim),
        )
    for s in range(length):
        copy_vectors(get_pointer(v, s * stride), get_pointer(values, s * head_dim), head_dim)


@jit_inline
def _compute_mean(rows: Any, stride: int, length: int, head_dim: int, output: Any) -> None:
    for j in range(0, head_dim, LANES):
        store(output, j, splat(0.0))
    for s in range(length):
        for j in range(0, head_dim, LANES):
            store(output, j, fma(load(rows, s * stride + j), 1 / length, load(output, j)))


def _pack_kv_int8(
    k: Any, v: Any, stride: int, length: int, head_dim: int, kv: Any, scratch: Any
) -> None:
    (keys, values), mean, centered = kv, scratch, get_pointer(scratch, head_dim)
    _compute_mean(k, stride, length, head_dim, mean)
    for s in range(0, length, PANEL):
        transpose_panel(get_pointer(k, s * stride), stride, length - s, head_dim, centered)
        for d in range(head_dim):
            for j in (d * PANEL, d * PANEL + LANES):
                store(centered, j, load(centered, j) - mean[d])
        panel = get_pointer(keys, s // PANEL * get_panel_bytes(head_dim, GROUP_SIZE))
        pack_grouped_panel(centered, head_dim, GROUP_SIZE, panel)
        for lane_offset in (0, LANES):
            store(panel, STEP_BYTES + 4 * lane_offset, splat(0.0))
    _compute_mean(v, stride, length, head_dim, mean)
    padded_length = _pad_length_jit(length)
    for j in range(0, head_dim, PANEL):
        panel = get_pointer(values, j // PANEL * get_panel_bytes(padded_length, GROUP_SIZE))
        for s in range(padded_length):
            for lane_offset in (0, LANES):
                column = j + lane_offset
                residual = (
                    load(v, s * stride + column) - load(mean, column) if s < length else splat(0.0)
                )
                store(centered, s * PANEL + lane_offset, residual)
        pack_grouped_panel(centered, padded_length, GROUP_SIZE, panel)
        for lane_offset in (0, LANES):
            store(panel, STEP_BYTES + 4 * lane_offset, load(mean, j + lane_offset))


@jit_inline
def multiply_keys(
    queries: Any, keys: Any, length: int, head_dim: int, output: Any, stride: int
) -> None:
    """Compute output[query, length] = queries @ keysᵀ, for keys packed as floats."""
    q, q_stride, query_count = queries
    for j in range(0, length, PANEL):
        panel = get_pointer(keys, j * head_dim)
        multiply_panel(
            q, q_stride, panel, PANEL, get_pointer(output, j), stride, query_count, head_dim, False
        )


def _attend_float(
    queries: Any,
    kv: Any,
    length: int,
    head_dim: int,
    scale: float,
    bias: Any,
    scratch: Any,
    result: Any,
) -> None:
    query_count, (keys, values), (output, output_stride) = queries[2], kv, result
    # A power-of-two stride would map all rows to the same cache sets.
    stride = _pad_length_jit(length) + 16
    inverse_sums = get_pointer(scratch, query_count * stride)
    multiply_keys(queries, keys, length, head_dim, scratch, stride)
    for r in range(query_count):
        row = get_pointer(scratch, r * stride)
        inverse_sums[r] = exponentiate_scores(row, length, scale, get_pointer(bias[0], -r), bias[1])
    compute_weighted_sum(
        scratch, stride, values, length, head_dim, output, output_stride, query_count
    )
    for r in range(query_count):
        for j in range(r * output_stride, r * output_stride + head_dim, LANES):
            store(output, j, load(output, j) * inverse_sums[r])


@jit_function
def _quantize_softmax(row: Any, length: int, bias: Any, has_bias: bool, target: Any) -> None:
    """Quantize the softmax of the base-2 scores in `row`, which has space for whole groups."""
    end, padded_length = -(-length // LANES) * LANES, _pad_length_jit(length)
    for j in range(length, padded_length):
        row[j] = -np.inf
    if has_bias:
        for j in range(0, end, LANES):
            store(row, j, fma(load(bias, j), _LOG2_E, load(row, j)))
    even, odd = splat(-np.inf), splat(-np.inf)
    for j in range(0, padded_length, 4 * LANES):
        a, b, c, d = load_four_vectors(row, j, LANES)
        even, odd = maximum(even, maximum(a, b)), maximum(odd, maximum(c, d))
    row_max, lane_sums = reduce_max(maximum(even, odd)), splat(0.0)
    for j in range(0, padded_length, PANEL):
        a = approximate_exp2(load(row, j) - row_max)
        b = approximate_exp2(load(row, j + LANES) - row_max)
        store(row, j, a)
        store(row, j + LANES, b)
        lane_sums = lane_sums + (a + b)
    quantize_grouped_row(row, padded_length, GROUP_SIZE, 1 / reduce_sum(lane_sums), target)


def _attend_int8(
    queries: Any,
    kv: Any,
    length: int,
    head_dim: int,
    scale: float,
    bias: Any,
    scratch: Any,
    result: Any,
) -> None:
    (q, q_stride, query_count), (keys, values), (output, output_stride) = queries, kv, result
    padded_length = _pad_length_jit(length)
    stride, row_bytes = padded_length + 16, get_row_bytes(head_dim, GROUP_SIZE)
    quantized = cast_to_bytes(get_pointer(scratch, query_count * stride))
    for r in range(query_count):
        query, target = get_pointer(q, r * q_stride), get_pointer(quantized, r * row_bytes)
        quantize_grouped_row(query, head_dim, GROUP_SIZE, scale * _LOG2_E, target)
    for j in range(0, length, PANEL):
        panel = get_pointer(keys, j // PANEL * get_panel_bytes(head_dim, GROUP_SIZE))
        scores = get_pointer(scratch, j)
        multiply_grouped_panel(quantized, panel, scores, stride, query_count, head_dim, False)
    row_bytes = get_row_bytes(padded_length, GROUP_SIZE)
    for r in range(query_count):
        row, target = get_pointer(scratch, r * stride), get_pointer(quantized, r * row_bytes)
        _quantize_softmax(row, length, get_pointer(bias[0], -r), bias[1], target)
    for j in range(0, head_dim, PANEL):
        panel = get_pointer(values, j // PANEL * get_panel_bytes(padded_length, GROUP_SIZE))
        sums = get_pointer(output, j)
        multiply_grouped_panel(
            quantized, panel, sums, output_stride, query_count, padded_length, False
        )


def _create_dtype_dispatcher(float_function: Any, int8_function: Any, kv_index: int) -> Any:
    """Create a function that dispatches at compile time on the dtype of argument `kv_index`."""
    implementations = jit_function(float_function), jit_function(int8_function)

    def dispatch_call(*arguments: Any) -> None:
        raise TypeError("This function can only be called from numba-compiled code.")

    @overload(dispatch_call)
    def _(*arguments):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        implementation = implementations[1 if arguments[kv_index][0].dtype == types.uint8 else 0]
        return lambda *arguments: implementation(*arguments)

    return dispatch_call


pack_kv = _create_dtype_dispatcher(_pack_kv_float, _pack_kv_int8, 5)
attend_to_head = _create_dtype_dispatcher(_attend_float, _attend_int8, 1)
