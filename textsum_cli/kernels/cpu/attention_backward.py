"""The gradients of `attention_step`'s fused attention, with one task for each document.

    each step              d_context, d_weights  ->  d_scores  ->  d_queries
    after the last step    the d_scores and queries of all steps  ->  d_keys

Additive attention uses tanh(k + q) = 1 - 2r, where r = 1 / (1 + exp(2k) * exp(2q)). Its derivative
is 4r(1 - r). The exponentials, or factors, of the keys are computed once for all steps.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, allocate_floats, to_numpy
from textsum_cli.kernels.cpu.attention_memory import (
    CpuAttentionMemory,
    compute_weighted_sum,
    concatenate_steps,
)
from textsum_cli.kernels.cpu.attention_step import (
    MAX_ADDITIVE_QUERY,
    compute_dot_scores,
    run_fused_attention,
)
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    fma,
    get_pointer,
    jit_function,
    jit_parallel,
    load,
    splat,
    store,
)
from textsum_cli.kernels.deferred import DeferredGradient
from textsum_cli.kernels.pointer import CUE_COUNT, WeightedCues
from textsum_cli.kernels.reference import Coverage

_MAX_KEY_EXPONENT = 60.0  # tanh is saturated beyond it, since 2 * query is at most 40


@jit_function
def _backpropagate_softmax(weights: Any, d_weights: Any, length: int, d_scores: Any) -> None:
    """`d_scores` contains a second part of the gradient of `weights`, and is overwritten."""
    mean = np.float32(0)
    for s in range(length):
        d_scores[s] += d_weights[s]
        mean += weights[s] * d_scores[s]
    for s in range(length):
        d_scores[s] = weights[s] * (d_scores[s] - mean)


@jit_function
def _sum_by_cue(d_scores: Any, length: int, flags: Any, stride: int, output: Any) -> None:
    for cue in range(CUE_COUNT):
        total = np.float32(0)
        for s in range(length):
            total += d_scores[s] if flags[cue * stride + s] else np.float32(0)
        output[cue] = total


@jit_function
def _backpropagate_additive_query(
    d_scores: Any, key_factors: Any, length: int, size: int, query_factors: Any, gradients: Any
) -> None:
    """Accumulate Σ d_score * r(1 - r) into `d_query`, and Σ d_score * r into `d_v`."""
    d_query, d_v = gradients
    for s in range(length):
        d_score, key = splat(d_scores[s]), get_pointer(key_factors, s * size)
        for j in range(0, size, LANES):
            r = 1.0 / fma(load(key, j), load(query_factors, j), 1.0)
            store(d_v, j, fma(d_score, r, load(d_v, j)))
            store(d_query, j, fma(d_score * r, 1.0 - r, load(d_query, j)))


@jit_parallel
def _run_backward(
    d_context: Array,
    d_weights: Array,
    weights: Array,
    keys: Array,  # their factors, in additive attention
    values: Array,
    lengths: Array,
    query_factors: Array,  # empty for dot products
    flags: Array,  # may be empty
    d_scores: Array,  # this and the next two are zero-initialized
    d_queries: Array,
    d_v: Array,  # one copy per thread
    d_cue_weights: Array,
) -> None:
    (row_count, query_count, width), size, value_size = (
        weights.shape,
        keys.shape[2],
        values.shape[2],
    )
    for thread in prange(len(d_v)):
        for row in range(np.intp(thread), row_count, len(d_v)):
            length, first_query = lengths[row], row * query_count
            row_keys = get_pointer(keys, row * keys.shape[1] * size)
            row_d_scores = get_pointer(d_scores, first_query * width)
            row_values = get_pointer(values, row * values.shape[1] * value_size)
            next_values = get_pointer(row_values, len(d_v) * values.shape[1] * value_size)
            compute_dot_scores(
                get_pointer(d_context, first_query * value_size),
                query_count,
                (row_values, row_keys, next_values),
                length,
                value_size,
                row_d_scores,
                width,
            )
            for q in range(first_query, first_query + query_count):
                d_query_scores = get_pointer(d_scores, q * width)
                _backpropagate_softmax(
                    get_pointer(weights, q * width),
                    get_pointer(d_weights, q * width),
                    length,
                    d_query_scores,
                )
                if len(flags):
                    query_flags = get_pointer(flags, q * CUE_COUNT * flags.shape[3])
                    output = get_pointer(d_cue_weights, q * CUE_COUNT)
                    _sum_by_cue(d_query_scores, length, query_flags, flags.shape[3], output)
                if len(query_factors):
                    gradients = get_pointer(d_queries, q * size), get_pointer(d_v, thread * size)
                    factors = get_pointer(query_factors, q * size)
                    _backpropagate_additive_query(
                        d_query_scores, row_keys, length, size, factors, gradients
                    )
            if not len(query_factors):
                output = get_pointer(d_queries, first_query * size)
                compute_weighted_sum(
                    row_d_scores, width, row_keys, length, size, output, size, query_count
                )


@jit_parallel
def _run_additive_key_gradient(
    d_scores: Array, query_factors: Array, key_factors: Array, v: Array, d_keys: Array
) -> None:
    """`d_scores` is [row, source, step], and is zero over padding and after a row's last step."""
    (_, width, step_count), size = d_scores.shape, len(v)
    for index in prange(len(d_scores) * width):
        row, s = np.intp(index) // width, np.intp(index) % width
        offset, end = (row * d_keys.shape[1] + s) * size, step_count
        while end and not d_scores[row, s, end - 1]:
            end -= 1
        for j in range(0, size, PANEL):
            key, d_key = get_pointer(key_factors, offset + j), get_pointer(d_keys, offset + j)
            low_sum = high_sum = splat(0.0)
            for step in range(end):
                query = get_pointer(query_factors, (row * step_count + step) * size + j)
                low = 1.0 / fma(load(key, 0), load(query, 0), 1.0)
                high = 1.0 / fma(load(key, LANES), load(query, LANES), 1.0)
                d_score = splat(d_scores[row, s, step])
                low_sum = fma(d_score * low, 1.0 - low, low_sum)
                high_sum = fma(d_score * high, 1.0 - high, high_sum)
            store(d_key, 0, low_sum * load(get_pointer(v, j), 0) * 4.0)
            store(d_key, LANES, high_sum * load(get_pointer(v, j), LANES) * 4.0)


def _compute_additive_key_gradient(contributions: list, key_factors: Array, v: Tensor) -> Tensor:
    d_scores, query_factors = (
        concatenate_steps(steps, len(key_factors)) for steps in zip(*contributions, strict=True)
    )
    d_keys = allocate_floats(*key_factors.shape)
    d_keys[:, d_scores.shape[2] :] = 0
    _run_additive_key_gradient(
        to_numpy(d_scores.mT), to_numpy(query_factors), key_factors, to_numpy(v), d_keys
    )
    return torch.from_numpy(d_keys)


class _AttendFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        v: Tensor | None,
        cue_weights: Tensor | None,
        cues: WeightedCues | None,
        memory: TrainingAttentionMemory,
        *_: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.memory, ctx.flags = memory, cues and cues.flags
        ctx.queries = queries.detach() if v is None else (2 * queries).exp_()
        context, weights = run_fused_attention(memory, ctx.queries, cues, None, memory.key_factors)
        ctx.weights = weights.detach()
        return context, weights

    @staticmethod
    def backward(ctx: Any, d_context: Tensor, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        memory, queries, v = ctx.memory, ctx.queries, ctx.memory.v
        d_scores, d_queries = torch.zeros(ctx.weights.shape), torch.zeros(queries.shape)
        d_v = torch.zeros(torch.get_num_threads(), queries.shape[2])
        d_cue_weights = torch.empty(*queries.shape[:2], CUE_COUNT)
        _run_backward(
            to_numpy(d_context),
            to_numpy(d_weights),
            to_numpy(ctx.weights),
            memory.key_array if v is None else memory.key_factors,
            memory.value_array,
            memory.length_array,
            to_numpy(queries[:0] if v is None else queries),
            np.empty((0,) * 4, np.uint8)
            if ctx.flags is None
            else to_numpy(ctx.flags).view(np.uint8),
            *map(to_numpy, (d_scores, d_queries, d_v, d_cue_weights)),
        )
        memory.value_gradient.contributions.append((ctx.weights, d_context))
        memory.fused_key_gradient.contributions.append((d_scores, queries))
        return (
            d_queries if v is None else d_queries.mul_(4 * v),
            None if v is None else -2 * d_v.sum(0),  # a query's d_scores sum to zero
            None if ctx.flags is None else d_cue_weights,
            *[None] * 4,
        )


class TrainingAttentionMemory(CpuAttentionMemory):
    """For use with gradients."""

    @cached_property
    def key_factors(self) -> Array | None:
        if self.v is None:
            return None
        exponents = torch.from_numpy(self.key_array).mul(2)
        return exponents.clamp_(-_MAX_KEY_EXPONENT, _MAX_KEY_EXPONENT).exp_().numpy()

    @cached_property
    def fused_key_gradient(self) -> DeferredGradient:
        if self.v is None or self.key_factors is None:
            return self.key_gradient
        return DeferredGradient(
            self.keys,
            partial(_compute_additive_key_gradient, key_factors=self.key_factors, v=self.v),
        )

    def attend(
        self,
        queries: Tensor,
        cues: WeightedCues | None = None,
        key_bias: Tensor | None = None,
        coverage: Coverage | None = None,
    ) -> tuple[Tensor, Tensor]:
        is_in_range = self.v is None or queries.detach().abs().max() <= MAX_ADDITIVE_QUERY
        if coverage or key_bias is not None or not is_in_range:
            return super().attend(queries, cues, key_bias, coverage)
        dependencies = self.fused_key_gradient.dependency, self.value_gradient.dependency
        return _AttendFunction.apply(
            queries.float(), self.v, cues and cues.weights, cues, self, *dependencies
        )
