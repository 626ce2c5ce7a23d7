"""The forward pass of single-head attention: scores, biases, softmax and context in one task.

    keys [source, hidden]      queries [query, hidden]      weights [query, source]
    | key s     |              | query q     |              | (q, s)     | (q, s + 1)     |
    | key s + 1 |              | ...         |     ->       | ...        | ...            |
                               | query q + 3 |              | (q + 3, s) | (q + 3, s + 1) |

A task is one document, so a memory that is both keys and values is read from main memory once.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, allocate_floats, to_numpy
from textsum_cli.kernels.cpu.attention_memory import CpuAttentionMemory, compute_weighted_sum
from textsum_cli.kernels.cpu.simd import (
    LANES,
    exp,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    jit_parallel,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from textsum_cli.kernels.pointer import BIGRAM_WEIGHT, CUE_COUNT, WeightedCues
from textsum_cli.kernels.reference import Coverage

_MIN_EXPONENT = -72.0  # below the copy head's minimum probability, and above denormal weights
# `exp` clamps 2 * key at 80. With a query below this bound, tanh is saturated there anyway.
MAX_ADDITIVE_QUERY = 20.0
_PREFETCH_DISTANCE, _LINE_SIZE = 6, 16  # in source positions; floats in a cache line
_NO_V, _NO_KEY_BIAS = np.empty(0, np.float32), np.empty((0, 0), np.float32)
_NO_CUES = np.empty((0, 0, 0), np.float32), np.empty((0, 0, 0, 0), np.uint8)


@jit_inline
def _prefetch_position(memory: Any, s: int, length: int, size: int) -> None:
    """Prefetch a later key, and value `s`. `memory` is (keys, values, the next task's keys).

    A short source ends before the hardware prefetcher reaches its speed.
    """
    keys, values, next_keys = memory
    ahead = s + _PREFETCH_DISTANCE
    key = get_pointer(
        keys if ahead < length else next_keys, (ahead - length * (ahead >= length)) * size
    )
    for j in range(0, size, _LINE_SIZE):
        prefetch(key, j)
        prefetch(values, s * size + j)


@jit_inline
def _multiply_four_rows(rows: Any, a: Any, b: Any, size: int) -> Any:
    """Return the dot products of four consecutive `rows` with `a`, and then with `b`."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0.0)
    for j in range(0, size, LANES):
        x, y = load(a, j), load(b, j)
        r0, r1 = load(rows, j), load(rows, size + j)
        r2, r3 = load(rows, 2 * size + j), load(rows, 3 * size + j)
        a0, a1, a2, a3 = fma(r0, x, a0), fma(r1, x, a1), fma(r2, x, a2), fma(r3, x, a3)
        b0, b1, b2, b3 = fma(r0, y, b0), fma(r1, y, b1), fma(r2, y, b2), fma(r3, y, b3)
    return (
        (reduce_sum(a0), reduce_sum(a1), reduce_sum(a2), reduce_sum(a3)),
        (reduce_sum(b0), reduce_sum(b1), reduce_sum(b2), reduce_sum(b3)),
    )


@jit_function
def compute_dot_scores(
    queries: Any, query_count: int, memory: Any, length: int, size: int, scores: Any, stride: int
) -> None:
    keys = memory[0]
    for s in range(0, length, 2):
        _prefetch_position(memory, s, length, size)
        _prefetch_position(memory, s + 1, length, size)
        next_s = min(s + 1, length - 1)
        key, next_key = get_pointer(keys, s * size), get_pointer(keys, next_s * size)
        for q in range(0, query_count - 3, 4):
            first, second = _multiply_four_rows(get_pointer(queries, q * size), key, next_key, size)
            for i in range(4):
                scores[(q + i) * stride + s] = first[i]
                scores[(q + i) * stride + next_s] = second[i]
        for q in range(query_count & ~3, query_count):
            lane_sums = next_lane_sums = splat(0.0)
            for j in range(0, size, LANES):
                query = load(queries, q * size + j)
                lane_sums = fma(query, load(key, j), lane_sums)
                next_lane_sums = fma(query, load(next_key, j), next_lane_sums)
            scores[q * stride + s] = reduce_sum(lane_sums)
            scores[q * stride + next_s] = reduce_sum(next_lane_sums)


@jit_function
def _compute_additive_scores(
    query_factors: Any,
    query_count: int,
    memory: Any,
    length: int,
    size: int,
    scores: Any,
    stride: int,
    v: Any,
    key_factors: Any,
    has_key_factors: bool,
) -> None:
    """Compute v · tanh(key + query) from `query_factors` = exp(2 * query).

    tanh(k + q) = 1 - 2 / (1 + exp(2k) * exp(2q)), so all queries share a key's exponentials.
    If `has_key_factors`, `keys` already contains them.
    """
    keys = memory[0]
    for s in range(length):
        _prefetch_position(memory, s, length, size)
        if has_key_factors:
            key_factors = get_pointer(keys, s * size)
        else:
            for j in range(0, size, LANES):
                store(key_factors, j, exp(load(keys, s * size + j) * 2.0))
        for q in range(query_count):
            lane_sums = splat(0.0)
            for j in range(0, size, LANES):
                denominator = fma(load(key_factors, j), load(query_factors, q * size + j), 1.0)
                lane_sums = lane_sums + load(v, j) * (1.0 / denominator - 0.5)
            scores[q * stride + s] = -2 * reduce_sum(lane_sums)


@jit_function
def _add_cues(scores: Any, length: int, weights: Any, cues: Any, cue_stride: int) -> None:
    w0, w1, w2, zero = weights[0], weights[1], weights[2], np.float32(0)
    for s in range(length):
        bias = (w0 if cues[s] else zero) + (w1 if cues[cue_stride + s] else zero)
        scores[s] += bias + (w2 if cues[2 * cue_stride + s] else zero)


@jit_function
def _add_key_bias(scores: Any, length: int, key_bias: Any) -> None:
    for s in range(length):
        scores[s] += key_bias[s]


@jit_function
def _apply_softmax(scores: Any, length: int, width: int, scratch: Any) -> None:
    """Replace the first `length` scores by their softmax, and the rest up to `width` by 0."""
    store(scratch, length - length % LANES, splat(-np.inf))
    for s in range(length):
        scratch[s] = scores[s]
    lane_max, lane_sums = splat(-np.inf), splat(0.0)
    for s in range(0, length, LANES):
        lane_max = maximum(lane_max, load(scratch, s))
    row_max = reduce_max(lane_max)
    for s in range(0, length, LANES):
        weights = exp(maximum(_MIN_EXPONENT, load(scratch, s) - row_max))
        lane_sums = lane_sums + weights
        store(scratch, s, weights)
    scale = np.float32(1) / reduce_sum(lane_sums)
    for s in range(length):
        scores[s] = scratch[s] * scale
    for s in range(length, width):
        scores[s] = 0


@jit_parallel
def _run_attention(
    queries: Array,
    keys: Array,
    has_key_factors: bool,
    values: Array,
    lengths: Array,
    v: Array,  # empty for dot products
    key_bias: Array,  # may be empty, as may the next two
    cue_weights: Array,
    cues: Array,
    scratch: Array,  # [thread, row of scores or of a key]
    weights: Array,
    context: Array,
) -> None:
    row_count, query_count, size = queries.shape
    width, value_size, cue_stride = weights.shape[2], values.shape[2], cues.shape[3]
    for thread in prange(len(scratch)):
        scratch_row = get_pointer(scratch, thread * scratch.shape[1])
        for row in range(np.intp(thread), row_count, len(scratch)):  # rows are sorted by length
            length, first_query = lengths[row], row * query_count
            row_queries = get_pointer(queries, first_query * size)
            row_keys = get_pointer(keys, row * keys.shape[1] * size)
            row_values = get_pointer(values, row * values.shape[1] * value_size)
            memory = (
                row_keys,
                row_values,
                get_pointer(row_keys, len(scratch) * keys.shape[1] * size),
            )
            scores = get_pointer(weights, first_query * width)
            if len(v):
                _compute_additive_scores(
                    row_queries,
                    query_count,
                    memory,
                    length,
                    size,
                    scores,
                    width,
                    get_pointer(v, 0),
                    scratch_row,
                    has_key_factors,
                )
            else:
                compute_dot_scores(row_queries, query_count, memory, length, size, scores, width)
            for q in range(first_query, first_query + query_count):
                query_scores = get_pointer(weights, q * width)
                if len(key_bias):
                    row_bias = get_pointer(key_bias, row * key_bias.shape[1])
                    _add_key_bias(query_scores, length, row_bias)
                if len(cues):
                    query_weights = get_pointer(cue_weights, q * CUE_COUNT)
                    query_cues = get_pointer(cues, q * CUE_COUNT * cue_stride)
                    _add_cues(query_scores, length, query_weights, query_cues, cue_stride)
                _apply_softmax(query_scores, length, width, scratch_row)
            compute_weighted_sum(
                scores,
                width,
                row_values,
                length,
                value_size,
                get_pointer(context, first_query * value_size),
                value_size,
                query_count,
            )


@jit_function
def _average_continuations(
    cues: Any, cue_stride: int, values: Any, length: int, size: int, output: Any
) -> None:
    total_weight = np.float32(0)
    for s in range(length):
        if cues[s]:
            weight = np.float32(1 + BIGRAM_WEIGHT * cues[cue_stride + s])
            total_weight += weight
            for j in range(0, size, LANES):
                store(output, j, fma(weight, load(values, s * size + j), load(output, j)))
    for j in range(0, size, LANES):
        store(output, j, load(output, j) / maximum(total_weight, 1.0))


@jit_parallel
def _run_continuations(cues: Array, values: Array, lengths: Array, output: Array) -> None:
    (row_count, query_count, size), cue_stride = output.shape, cues.shape[3]
    for q in prange(row_count * query_count):
        row = np.intp(q) // query_count
        _average_continuations(
            get_pointer(cues, q * CUE_COUNT * cue_stride),
            cue_stride,
            get_pointer(values, row * values.shape[1] * size),
            lengths[row],
            size,
            get_pointer(output, q * size),
        )


def run_fused_attention(
    memory: CpuAttentionMemory,
    queries: Tensor,
    cues: WeightedCues | None,
    key_bias: Tensor | None,
    key_factors: Array | None = None,
) -> tuple[Tensor, Tensor]:
    """Additive attention takes exp(2 * query) as `queries`, and optionally exp(2 * key)."""
    shape, width = queries.shape[:2], memory.max_source_length
    weights = allocate_floats(*shape, width)
    context = np.zeros((*shape, memory.value_array.shape[2]), np.float32)
    _run_attention(
        to_numpy(queries),
        memory.key_array if key_factors is None else key_factors,
        key_factors is not None,
        memory.value_array,
        memory.length_array,
        _NO_V if memory.v is None else to_numpy(memory.v),
        _NO_KEY_BIAS if key_bias is None else to_numpy(key_bias),
        *((to_numpy(cues.weights), to_numpy(cues.flags).view(np.uint8)) if cues else _NO_CUES),
        allocate_floats(torch.get_num_threads(), max(width, queries.shape[2]) + 2 * LANES),
        weights,
        context,
    )
    return torch.from_numpy(context), torch.from_numpy(weights)


class FusedAttentionMemory(CpuAttentionMemory):
    """For use without gradients."""

    def attend(
        self,
        queries: Tensor,
        cues: WeightedCues | None = None,
        key_bias: Tensor | None = None,
        coverage: Coverage | None = None,
    ) -> tuple[Tensor, Tensor]:
        if coverage or not (self.v is None or queries.abs().max() <= MAX_ADDITIVE_QUERY):
            return super().attend(queries, cues, key_bias, coverage)
        factors = queries if self.v is None else (2 * queries.float()).exp_()
        return run_fused_attention(self, factors, cues, key_bias)

    def read_continuation(self, cues: Tensor) -> Tensor:
        output = np.zeros((*cues.shape[:2], self.value_array.shape[2]), np.float32)
        flags = to_numpy(cues).view(np.uint8)
        _run_continuations(flags, self.value_array, self.length_array, output)
        return torch.from_numpy(output)
