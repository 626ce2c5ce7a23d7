"""Row-wise kernels over logits: log-sum-exp, cross-entropy and top-k.

row   | block: 4 vectors | block | ... | remainder: vocab_size % _BLOCK_SIZE |
      |<--------- SIMD loop --------->|<----------- scalar loop ----------->|
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros

from textsum_cli.kernels.cpu.arrays import Array, to_numpy
from textsum_cli.kernels.cpu.linear import compute_weight_gradient, create_gemm
from textsum_cli.kernels.cpu.simd import (
    LANES,
    compare_equal,
    compare_greater,
    count_greater,
    exp_nonpositive,
    get_pointer,
    jit_function,
    jit_inline,
    jit_parallel,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

_BLOCK_SIZE = 4 * LANES


@jit_inline
def _load_block_max(row: Any, j: int) -> Any:
    partial_max = maximum(load(row, j), load(row, j + LANES))
    return maximum(partial_max, maximum(load(row, j + 2 * LANES), load(row, j + 3 * LANES)))


@jit_inline
def _compute_log_sum_exp(row: Any, vocab_size: int) -> Any:
    vectorized_end = vocab_size - vocab_size % _BLOCK_SIZE
    lane_max = splat(-np.inf)
    for j in range(0, vectorized_end, _BLOCK_SIZE):
        lane_max = maximum(lane_max, _load_block_max(row, j))
    row_max = reduce_max(lane_max)
    for j in range(vectorized_end, vocab_size):
        row_max = max(row_max, row[j])
    lane_sums = splat(0.0)
    for j in range(0, vectorized_end, LANES):
        lane_sums = lane_sums + exp_nonpositive(load(row, j) - row_max)
    row_sum = reduce_sum(lane_sums)
    for j in range(vectorized_end, vocab_size):
        row_sum += np.exp(row[j] - row_max)
    return row_max + np.log(row_sum)


@jit_parallel
def _run_log_normalizer(logits: Array, output: Array) -> None:
    for i in prange(len(logits)):
        output[i] = _compute_log_sum_exp(get_pointer(logits, i * logits.shape[1]), logits.shape[1])


@jit_inline
def _compute_row_loss(row: Any, vocab_size: int, target: int) -> Any:
    """Return the log-probability of `target`, and overwrite `row` with softmax minus one-hot."""
    normalizer = _compute_log_sum_exp(row, vocab_size)
    log_prob = row[target] - normalizer
    for j in range(0, vocab_size - LANES + 1, LANES):
        store(row, j, exp_nonpositive(load(row, j) - normalizer))
    for j in range(vocab_size - vocab_size % LANES, vocab_size):
        row[j] = np.exp(row[j] - normalizer)
    row[target] -= 1
    return log_prob


@jit_parallel
def _run_loss(logits: Array, targets: Array, output: Array) -> None:
    vocab_size = logits.shape[1]
    for i in prange(len(logits)):
        output[i] = _compute_row_loss(get_pointer(logits, i * vocab_size), vocab_size, targets[i])


@jit_inline
def _count_greater(values: Any, count: int, value: Any) -> int:
    greater_count = 0
    for j in range(0, count, LANES):
        greater_count += count_greater(load(values, j), value)
    return greater_count


@jit_function
def _find_threshold(
    row: Any, block_count: int, k: int, block_maxima: Any, group_maxima: Any, group_count: int
) -> Any:
    """Return a lower bound of the k-th largest score: the k-th largest maximum of disjoint groups.

    `block_maxima` receives one vector for each block.
    """
    for j in range(0, group_count, LANES):
        store(group_maxima, j, splat(-np.inf))
    group = 0
    for block in range(block_count):
        lane_max = _load_block_max(row, block * _BLOCK_SIZE)
        store(block_maxima, block * LANES, lane_max)
        store(group_maxima, group, maximum(lane_max, load(group_maxima, group)))
        group = group + LANES if group + LANES < group_count else 0
    below, threshold = np.float32(-np.inf), np.float32(np.inf)
    for j in range(group_count):  # bisection, with the maxima as pivots
        pivot = group_maxima[j]
        if (below < pivot) & (pivot < threshold):
            if _count_greater(group_maxima, group_count, pivot) < k:
                threshold = pivot
            else:
                below = pivot
    has_k_finite = _count_greater(group_maxima, group_count, below) >= k
    return threshold if has_k_finite else np.float32(-np.inf)


@jit_function
def _select_row_top_k(
    row: Any, vocab_size: int, k: int, values: Any, indices: Any, scratch: Any, candidate_ids: Any
) -> None:
    """Collect the few scores that reach a threshold, and rank each by counting the greater ones.

    Of equal scores, the first precedes. A rank without a finite score gets -inf and index 0.
    """
    block_count, candidates = vocab_size // _BLOCK_SIZE, get_pointer(scratch, vocab_size)
    group_count = (2 * k // _BLOCK_SIZE + 1) * _BLOCK_SIZE
    threshold, count = _find_threshold(row, block_count, k, scratch, candidates, group_count), 0
    for block in range(block_count + 1):
        if block < block_count and reduce_max(load(scratch, block * LANES)) < threshold:
            continue
        start, mask, tie_mask = block * _BLOCK_SIZE, 0, 0
        if block < block_count:
            for j in range(0, _BLOCK_SIZE, LANES):
                mask |= compare_greater(load(row, start + j), threshold) << j
                tie_mask |= compare_equal(load(row, start + j), threshold) << j
        else:
            for j in range(vocab_size - start):
                mask |= (row[start + j] > threshold) << j
                tie_mask |= (row[start + j] == threshold) << j
        mask |= tie_mask if count < k and threshold > -np.inf else 0
        while mask:
            token = start + trailing_zeros(mask)
            candidates[count], candidate_ids[count] = row[token], token
            count, mask = count + 1, mask & (mask - 1)
    store(candidates, count, splat(-np.inf))
    for rank in range(k):
        values[rank], indices[rank] = -np.inf, 0
    for i in range(count):
        rank = _count_greater(candidates, count, candidates[i])
        while rank < k and values[rank] > -np.inf:
            rank += 1
        if rank < k:
            values[rank], indices[rank] = candidates[i], candidate_ids[i]


@jit_parallel
def _run_top_k(
    scores: Array, values: Array, indices: Array, scratch: Array, index_scratch: Array
) -> None:
    (row_count, vocab_size), k, thread_count = scores.shape, values.shape[1], len(scratch)
    for thread in prange(thread_count):
        start, end = np.intp(thread) * row_count, (np.intp(thread) + 1) * row_count
        for i in range(start // thread_count, end // thread_count):
            _select_row_top_k(
                get_pointer(scores, i * vocab_size),
                vocab_size,
                k,
                get_pointer(values, i * k),
                get_pointer(indices, i * k),
                get_pointer(scratch, thread * scratch.shape[1]),
                get_pointer(index_scratch, thread * index_scratch.shape[1]),
            )


def compute_log_normalizer(logits: torch.Tensor) -> torch.Tensor:
    output = torch.empty(logits.shape[:-1])
    _run_log_normalizer(to_numpy(logits.flatten(0, -2)), output.view(-1).numpy())
    return output


def select_top_k(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    *shape, vocab_size = scores.shape
    values, indices = np.empty((*shape, k), np.float32), np.empty((*shape, k), np.int64)
    thread_count = torch.get_num_threads()
    _run_top_k(
        to_numpy(scores).reshape(-1, vocab_size),
        values.reshape(-1, k),
        indices.reshape(-1, k),
        np.empty((thread_count, 2 * (vocab_size + k + _BLOCK_SIZE)), np.float32),
        np.empty((thread_count, vocab_size + _BLOCK_SIZE), np.int32),
    )
    return torch.from_numpy(values), torch.from_numpy(indices)


class TargetLogProbs(torch.autograd.Function):
    """The output layer fused with the log-softmax at `targets`.

    The logits are overwritten with their gradient. The backward pass applies the per-row `grad` to
    the small [row, hidden] operands instead of that [row, vocab] buffer.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        targets: torch.Tensor,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        ctx.dtype, output = dtype, torch.empty(len(hidden))
        logits = create_gemm(weight, bias, ctx.dtype)(hidden)
        _run_loss(logits.numpy(), to_numpy(targets), output.numpy())
        ctx.saved = hidden.detach(), weight.detach(), logits
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden, weight, d_logits), scale = ctx.saved, -grad[:, None]
        _, needs_d_weight, needs_d_bias, *_ = ctx.needs_input_grad
        return (
            create_gemm(weight.t(), None, ctx.dtype)(d_logits) * scale,
            compute_weight_gradient(d_logits, hidden * scale, ctx.dtype)
            if needs_d_weight
            else None,
            -grad @ d_logits if needs_d_bias else None,
            None,
            None,
        )
