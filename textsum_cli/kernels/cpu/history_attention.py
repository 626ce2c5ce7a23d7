"""Self-attention of a search step over each beam's history.

cache        [slot, head, position, beam, (key, value), head_dim]
ancestors    [slot, beam, position]     the beam that wrote this beam's entry at each position

Beams usually have a common prefix, which is read once for GROUP_SIZE of them.
"""

from typing import Any

import numpy as np
from numba import prange

from textsum_cli.kernels.cpu.arrays import Array
from textsum_cli.kernels.cpu.attention_head import exponentiate_scores
from textsum_cli.kernels.cpu.attention_memory import compute_dot_product
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    copy_vectors,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    jit_parallel,
    load,
    prefetch,
    reduce_sum,
    splat,
    store,
)

GROUP_SIZE = 4  # beams


@jit_inline
def compute_history_scores(
    q: Any,
    history: Any,
    next_history: Any,
    history_length: int,
    beam_size: int,
    beam_index: int,
    head_dim: int,
    output: Any,
) -> None:
    """Compute the dot products of `q` with the keys of one beam's ancestors.

    `history` is (a head's cache, a beam's ancestors). `next_history` is the same for the next task,
    plus the cache line size in elements. Beams share most ancestors, so each prefetches every
    `beam_size`-th position.
    """
    (cache, ancestors), (next_cache, next_ancestors, line_size) = history, next_history
    prefetch_position = beam_index
    for t in range(history_length):
        if t == prefetch_position:
            prefetch_position += beam_size
            for j in range(0, 2 * head_dim, line_size):
                prefetch(next_cache, (t * beam_size + next_ancestors[t]) * 2 * head_dim + j)
        output[t] = compute_dot_product(
            get_pointer(cache, (t * beam_size + ancestors[t]) * 2 * head_dim), q, head_dim
        )


@jit_inline
def sum_history_values(
    weights: Any,
    inverse_sum: float,
    history: Any,
    history_length: int,
    beam_size: int,
    head_dim: int,
    output: Any,
) -> None:
    cache, ancestors = history
    for j in range(0, head_dim, PANEL):
        # Unrolled by two positions, so that four independent accumulators hide FMA latency.
        a, b, c, d = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
        for t in range(0, history_length, 2):
            u = min(t + 1, history_length - 1)
            even_value = get_pointer(cache, ((t * beam_size + ancestors[t]) * 2 + 1) * head_dim + j)
            odd_value = get_pointer(cache, ((u * beam_size + ancestors[u]) * 2 + 1) * head_dim + j)
            odd_weight = weights[u] if u > t else np.float32(0)
            a, b = (
                fma(weights[t], load(even_value, 0), a),
                fma(weights[t], load(even_value, LANES), b),
            )
            c, d = (
                fma(odd_weight, load(odd_value, 0), c),
                fma(odd_weight, load(odd_value, LANES), d),
            )
        store(output, j, (a + c) * inverse_sum)
        store(output, j + LANES, (b + d) * inverse_sum)


@jit_function
def _count_shared_positions(ancestors: Any, stride: int, beam_count: int, length: int) -> int:
    for t in range(length):
        for beam in range(1, beam_count):
            if ancestors[beam * stride + t] != ancestors[t]:
                return t
    return length


@jit_inline
def _get_group_rows(first: Any, stride: int, count: int) -> Any:
    """Return GROUP_SIZE row pointers. Those from `count` on repeat the last row."""
    return (
        first,
        get_pointer(first, min(1, count - 1) * stride),
        get_pointer(first, min(2, count - 1) * stride),
        get_pointer(first, min(3, count - 1) * stride),
    )


@jit_function
def _compute_shared_scores(
    q: Any, history: Any, next_history: Any, length: int, beam_size: int, head_dim: int, output: Any
) -> None:
    """Like `compute_history_scores`, for the group of rows `q` and `output`."""
    (cache, ancestors), (next_cache, next_ancestors, line_size) = history, next_history
    for t in range(length):
        for j in range(0, 2 * head_dim, line_size):
            prefetch(next_cache, (t * beam_size + next_ancestors[t]) * 2 * head_dim + j)
        key = get_pointer(cache, (t * beam_size + ancestors[t]) * 2 * head_dim)
        a = b = c = d = splat(0.0)
        for j in range(0, head_dim, PANEL):
            for k in (j, j + LANES):
                value = load(key, k)
                a, b = fma(value, load(q[0], k), a), fma(value, load(q[1], k), b)
                c, d = fma(value, load(q[2], k), c), fma(value, load(q[3], k), d)
        output[0][t], output[1][t] = reduce_sum(a), reduce_sum(b)
        output[2][t], output[3][t] = reduce_sum(c), reduce_sum(d)


@jit_function
def _sum_shared_values(
    weights: Any, history: Any, length: int, beam_size: int, head_dim: int, output: Any
) -> None:
    """Write the weighted sums for the group of rows `weights` to `output` [row, head_dim]."""
    cache, ancestors = history
    for j in range(0, head_dim, PANEL):
        a = b = c = d = e = f = g = h = splat(0.0)
        for t in range(length):
            value = get_pointer(cache, ((t * beam_size + ancestors[t]) * 2 + 1) * head_dim + j)
            low, high = load(value, 0), load(value, LANES)
            a, e = fma(weights[0][t], low, a), fma(weights[0][t], high, e)
            b, f = fma(weights[1][t], low, b), fma(weights[1][t], high, f)
            c, g = fma(weights[2][t], low, c), fma(weights[2][t], high, g)
            d, h = fma(weights[3][t], low, d), fma(weights[3][t], high, h)
        for row, (low, high) in enumerate(((a, e), (b, f), (c, g), (d, h))):
            store(output, row * head_dim + j, low)
            store(output, row * head_dim + j + LANES, high)


@jit_function
def _attend_to_history(
    queries: Any,
    history: Any,
    next_history: Any,
    sizes: Any,
    bias: Any,
    scale: float,
    scratch: Any,
    output: Any,
) -> None:
    """Attend for consecutive beams. `queries` is (the first query, its beam, the beam count)."""
    (q, first_beam, beam_count), (cache, ancestors) = queries, history
    length, max_length, beam_size, head_dim, inner_size = sizes
    stride = length + LANES
    weights = _get_group_rows(scratch, stride, beam_count)
    inverse_sums = get_pointer(scratch, GROUP_SIZE * stride)
    shared_sums, shared_length = get_pointer(inverse_sums, LANES), 0
    if beam_count > 2:  # two beams would gain nothing
        shared_length = _count_shared_positions(ancestors, max_length, beam_count, length)
        rows = _get_group_rows(q, 3 * inner_size, beam_count)
        _compute_shared_scores(
            rows, history, next_history, shared_length, beam_size, head_dim, weights
        )
    offset, own_length = shared_length * beam_size * 2 * head_dim, length - shared_length
    next_cache, next_ancestors, line_size = next_history
    next_suffix = (
        get_pointer(next_cache, offset),
        get_pointer(next_ancestors, shared_length),
        line_size,
    )
    for i in range(beam_count):
        suffix = get_pointer(cache, offset), get_pointer(ancestors, i * max_length + shared_length)
        query, row = get_pointer(q, i * 3 * inner_size), get_pointer(weights[i], shared_length)
        compute_history_scores(
            query, suffix, next_suffix, own_length, beam_size, first_beam + i, head_dim, row
        )
        inverse_sums[i] = exponentiate_scores(weights[i], length, scale, bias[0], bias[1])
        result = get_pointer(output, i * inner_size)
        sum_history_values(row, inverse_sums[i], suffix, own_length, beam_size, head_dim, result)
    if shared_length:
        _sum_shared_values(weights, history, shared_length, beam_size, head_dim, shared_sums)
        for i in range(beam_count):
            for j in range(0, head_dim, LANES):
                shared, k = load(shared_sums, i * head_dim + j), i * inner_size + j
                store(output, k, fma(shared, inverse_sums[i], load(output, k)))


@jit_parallel
def run_history_attention(
    qkv: Array,
    cache: Array,
    ancestors: Array,
    positions: Array,
    bias_table: Array,
    scale: float,
    scratch: Array,
    output: Array,
) -> None:
    """Append this step's keys and values to `cache`, and attend to each beam's history.

    `bias_table` is ordered from the longest distance down to 0, and padded by one vector.
    """
    slot_count, head_count, max_length, beam_size, _, head_dim = cache.shape
    inner_size, head_stride = head_count * head_dim, max_length * beam_size * 2 * head_dim
    for thread in prange(len(scratch)):
        buffer = get_pointer(scratch, thread * scratch.shape[1])
        for task in range(thread, slot_count * head_count, len(scratch)):
            slot, head = task // head_count, task % head_count
            entries = get_pointer(cache, task * head_stride)
            next_task = min(task + len(scratch), slot_count * head_count - 1)
            next_history = (
                get_pointer(cache, next_task * head_stride),
                get_pointer(ancestors, next_task // head_count * beam_size * max_length),
                64 // cache.itemsize,
            )
            # In order: a draft's rows read the earlier ones.
            for index in range(0, qkv.shape[1], min(beam_size, GROUP_SIZE)):
                row, beam = slot * qkv.shape[1] + index, index % beam_size
                beam_count = min(GROUP_SIZE, beam_size - beam)
                length = min(positions[slot] + index // beam_size + 1, max_length)
                q = get_pointer(qkv, row * 3 * inner_size + head * head_dim)
                for i in range(beam_count):
                    key = get_pointer(q, (3 * i + 1) * inner_size)
                    entry = get_pointer(
                        entries, ((length - 1) * beam_size + beam + i) * 2 * head_dim
                    )
                    copy_vectors(key, entry, head_dim)
                    copy_vectors(
                        get_pointer(key, inner_size), get_pointer(entry, head_dim), head_dim
                    )
                bias = get_pointer(bias_table, head * bias_table.shape[1] + max_length - length)
                _attend_to_history(
                    (q, beam, beam_count),
                    (entries, get_pointer(ancestors, (slot * beam_size + beam) * max_length)),
                    next_history,
                    (length, max_length, beam_size, head_dim, inner_size),
                    (bias, len(bias_table) > 0),
                    scale,
                    buffer,
                    get_pointer(output, row * inner_size + head * head_dim),
                )
