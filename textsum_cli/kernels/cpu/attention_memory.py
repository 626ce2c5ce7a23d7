"""Single-head additive and dot-product attention, for recurrent decoders.

    keys, values [row, source, hidden]   | position 0 | ... | lengths[row] - 1 | padding    |
    scores       [row, query, source]    | score      | ... | score            | fill_value |

The kernels skip padding, and never materialize the [query, source, hidden] tensor.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, to_numpy
from textsum_cli.kernels.cpu.microkernels import multiply_panel
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    jit_parallel,
    load,
    reduce_sum,
    splat,
    store,
    tanh,
)
from textsum_cli.kernels.deferred import DeferredGradient
from textsum_cli.kernels.reference import AttentionMemory, Coverage

_BLOCK_FLOATS = 4096  # size of a block of values, which stays in the L1 cache


@jit_inline
def _compute_activation(
    key: Any, query: Any, coverage_value: Any, coverage_weight: Any, j: int
) -> Any:
    return tanh(fma(coverage_value, load(coverage_weight, j), load(key, j) + load(query, j)))


@jit_inline
def _compute_additive_score(
    key: Any, query: Any, coverage_value: Any, coverage_weight: Any, v: Any, hidden_size: int
) -> Any:
    even_sum, odd_sum = splat(0.0), splat(0.0)
    for j in range(0, hidden_size, PANEL):
        even_sum = fma(
            _compute_activation(key, query, coverage_value, coverage_weight, j),
            load(v, j),
            even_sum,
        )
        odd_sum = fma(
            _compute_activation(key, query, coverage_value, coverage_weight, j + LANES),
            load(v, j + LANES),
            odd_sum,
        )
    return reduce_sum(even_sum + odd_sum)


@jit_inline
def compute_dot_product(key: Any, query: Any, hidden_size: int) -> Any:
    even_sum, odd_sum = splat(0.0), splat(0.0)
    for j in range(0, hidden_size, PANEL):
        even_sum = fma(load(key, j), load(query, j), even_sum)
        odd_sum = fma(load(key, j + LANES), load(query, j + LANES), odd_sum)
    return reduce_sum(even_sum + odd_sum)


@jit_parallel
def _run_scores(
    queries: Array,
    keys: Array,
    v: Array,
    coverage: Array,
    lengths: Array,
    output: Array,
    fill_value: float,
) -> None:
    """Compute additive scores, or dot products if `v` is empty.

    `v[0]` is the score weight. If `coverage` is not empty, `v[1]` is the coverage weight.
    """
    query_count, hidden_size = queries.shape[1], queries.shape[2]
    for row in prange(len(queries)):
        for s in range(lengths[row]):
            key = get_pointer(keys, (row * keys.shape[1] + s) * hidden_size)
            for q in range(query_count):
                query = get_pointer(queries, (row * query_count + q) * hidden_size)
                if len(v):
                    coverage_value = coverage[row, q, s] if len(coverage) else np.float32(0)
                    coverage_weight = get_pointer(v, v.size - hidden_size)
                    output[row, q, s] = _compute_additive_score(
                        key, query, coverage_value, coverage_weight, get_pointer(v, 0), hidden_size
                    )
                else:
                    output[row, q, s] = compute_dot_product(key, query, hidden_size)
        for q in range(query_count):
            for s in range(lengths[row], output.shape[2]):
                output[row, q, s] = fill_value


@jit_parallel
def _run_additive_backward(
    grad: Array,
    queries: Array,
    keys: Array,
    v: Array,
    coverage: Array,
    lengths: Array,
    d_queries: Array,  # d_queries, d_keys and d_v are accumulated
    d_keys: Array,
    d_v: Array,  # one copy per row, to avoid a data race
    d_coverage: Array,
) -> None:
    query_count, hidden_size = queries.shape[1], queries.shape[2]
    for row in prange(len(queries)):
        score_weight, d_score_weight = get_pointer(v, 0), get_pointer(d_v, row * v.size)
        coverage_weight, d_coverage_weight = (
            get_pointer(score_weight, v.size - hidden_size),
            get_pointer(d_score_weight, v.size - hidden_size),
        )
        for s in range(lengths[row]):
            offset = (row * keys.shape[1] + s) * hidden_size
            key, d_key = get_pointer(keys, offset), get_pointer(d_keys, offset)
            for q in range(query_count):
                offset = (row * query_count + q) * hidden_size
                query, d_query = get_pointer(queries, offset), get_pointer(d_queries, offset)
                d_score, d_coverage_value = splat(grad[row, q, s]), splat(0.0)
                coverage_value = coverage[row, q, s] if len(coverage) else np.float32(0)
                for j in range(0, hidden_size, LANES):
                    activation = _compute_activation(key, query, coverage_value, coverage_weight, j)
                    d_sum = d_score * load(score_weight, j) * (1.0 - activation * activation)
                    store(d_score_weight, j, fma(d_score, activation, load(d_score_weight, j)))
                    store(d_key, j, load(d_key, j) + d_sum)
                    store(d_query, j, load(d_query, j) + d_sum)
                    if len(coverage):
                        store(
                            d_coverage_weight,
                            j,
                            fma(d_sum, coverage_value, load(d_coverage_weight, j)),
                        )
                        d_coverage_value = fma(d_sum, load(coverage_weight, j), d_coverage_value)
                if len(coverage):
                    d_coverage[row, q, s] = reduce_sum(d_coverage_value)


@jit_function
def compute_weighted_sum(
    weights: Any,
    stride: int,
    values: Any,
    length: int,
    hidden_size: int,
    output: Any,
    output_stride: int,
    row_count: int,
) -> None:
    """Compute output[row_count, hidden] = weights[row_count, length] @ values[length, hidden]."""
    kc = max(_BLOCK_FLOATS // hidden_size, 16)
    for start in range(0, length, kc):
        a, block_length = get_pointer(weights, start), min(kc, length - start)
        for j in range(0, hidden_size, PANEL):
            b, c = get_pointer(values, start * hidden_size + j), get_pointer(output, j)
            multiply_panel(
                a, stride, b, hidden_size, c, output_stride, row_count, block_length, start > 0
            )


@jit_parallel
def _run_weighted_sum(weights: Array, values: Array, lengths: Array, output: Array) -> None:
    query_count, source_length, hidden_size = weights.shape[1], weights.shape[2], values.shape[2]
    for row in prange(len(weights)):
        compute_weighted_sum(
            get_pointer(weights, row * query_count * source_length),
            source_length,
            get_pointer(values, row * values.shape[1] * hidden_size),
            lengths[row],
            hidden_size,
            get_pointer(output, row * query_count * hidden_size),
            hidden_size,
            query_count,
        )


_NO_V, _NO_COVERAGE = torch.empty(0, 0), torch.empty(0, 0, 0)


def concatenate_steps(steps: tuple[Tensor, ...], row_count: int) -> Tensor:
    """Concatenate [row, query, ...] along the queries, with zeros for rows that a step lacks."""
    if all(len(step) == row_count for step in steps):
        return torch.cat(steps, 1)
    concatenated = torch.zeros(row_count, sum(step.shape[1] for step in steps), steps[0].shape[2])
    start = 0
    for step in steps:
        concatenated[: len(step), start : start + step.shape[1]] = step
        start += step.shape[1]
    return concatenated


def _sum_outer_products(contributions: list[tuple[Tensor, Tensor]], row_count: int) -> Tensor:
    """Sum [row, query, source]ᵀ @ [row, query, hidden] over all steps, in one batched GEMM."""
    left, right = (concatenate_steps(s, row_count) for s in zip(*contributions, strict=True))
    return left.transpose(1, 2) @ right


class _ScoresFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        _: Tensor,
        v: Tensor,
        coverage: Tensor,
        memory: CpuAttentionMemory,
    ) -> Tensor:
        ctx.queries, ctx.memory = queries.detach(), memory
        ctx.v, ctx.coverage = to_numpy(v), to_numpy(coverage)
        return memory.score_queries(queries, memory.key_array, v, coverage, -np.inf)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        memory, contributions = ctx.memory, ctx.memory.key_gradient.contributions
        if memory.v is None:
            contributions.append(
                (grad.masked_fill(memory.get_padding_mask(len(grad))[:, None], 0), ctx.queries)
            )
            return memory.sum_values(grad, memory.key_array), None, None, None, None
        if not contributions:
            contributions.append(torch.zeros(memory.keys.shape))
        d_queries, d_v = torch.zeros(ctx.queries.shape), torch.zeros(len(grad), *ctx.v.shape)
        d_coverage = torch.zeros(ctx.coverage.shape)
        _run_additive_backward(
            to_numpy(grad),
            to_numpy(ctx.queries),
            memory.key_array,
            ctx.v,
            ctx.coverage,
            memory.length_array,
            d_queries.numpy(),
            contributions[0].numpy(),
            d_v.numpy(),
            d_coverage.numpy(),
        )
        return d_queries, None, d_v.sum(0), d_coverage, None


class _ReadValuesFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, _: Tensor, memory: CpuAttentionMemory) -> Tensor:
        ctx.weights, ctx.memory = weights.detach(), memory
        return memory.sum_values(weights, memory.value_array)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        memory = ctx.memory
        memory.value_gradient.contributions.append((ctx.weights, grad))
        return memory.score_queries(grad, memory.value_array, _NO_V, _NO_COVERAGE, 0.0), None, None


class CpuAttentionMemory(AttentionMemory):
    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        lengths: Tensor,
        v: Tensor | None,
        max_source_length: int,
    ) -> None:
        super().__init__(keys, values, lengths, v, max_source_length)
        self.key_array, self.value_array = to_numpy(keys), to_numpy(values)
        self._v_rows = _NO_V if v is None else v[None]
        # A finished slot's length may exceed max_source_length.
        self.length_array = np.minimum(to_numpy(lengths), max_source_length)
        self._requires_grad = torch.is_grad_enabled()
        if self._requires_grad:
            compute_gradient = partial(_sum_outer_products, row_count=len(keys))
            self.key_gradient = DeferredGradient(
                keys, compute_gradient if v is None else lambda contributions: contributions[0]
            )
            is_shared = keys is values and v is None
            self.value_gradient = (
                self.key_gradient if is_shared else DeferredGradient(values, compute_gradient)
            )

    def compute_scores(self, queries: Tensor, coverage: Coverage | None = None) -> Tensor:
        v, coverage_values = self._v_rows, _NO_COVERAGE
        if coverage:
            v, coverage_values = torch.cat([v, coverage.weight[None]]), coverage.attention_sum
        if self._requires_grad:
            return _ScoresFunction.apply(
                queries.float(), self.key_gradient.dependency, v, coverage_values, self
            )
        return self.score_queries(queries, self.key_array, v, coverage_values, -np.inf)

    def read_values(self, weights: Tensor) -> Tensor:
        if self._requires_grad:
            return _ReadValuesFunction.apply(weights, self.value_gradient.dependency, self)
        return self.sum_values(weights, self.value_array)

    def score_queries(
        self, queries: Tensor, keys: Array, v: Tensor, coverage: Tensor, fill_value: float
    ) -> Tensor:
        output = torch.empty(*queries.shape[:2], self.max_source_length)
        _run_scores(
            to_numpy(queries),
            keys,
            to_numpy(v),
            to_numpy(coverage),
            self.length_array,
            output.numpy(),
            fill_value,
        )
        return output

    def sum_values(self, weights: Tensor, values: Array) -> Tensor:
        output = torch.zeros(*weights.shape[:2], values.shape[2])
        _run_weighted_sum(to_numpy(weights), values, self.length_array, output.numpy())
        return output
