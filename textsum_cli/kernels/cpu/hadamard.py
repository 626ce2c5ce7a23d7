"""A change of basis for the inputs and weights of a linear layer, which int8 rounds better.

    x   | scale, with random signs -> Hadamard transform |
                                 | random signs -> Hadamard transform |
        0                      K - P                     P            K

P is the largest power of two up to K, and the second transform exists only if P < K. The weights
get the inverse scales and the same orthogonal transforms, so every dot product is unchanged.

Rounding noise is proportional to the product of both operands' norms, which the scales minimize.
The transforms spread each outlier over many values, so that it does not determine their range.
"""

from typing import Any

import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array
from textsum_cli.kernels.cpu.llvm_ir import FLOAT_VECTOR, INT_VECTOR, LANES, emit_fma
from textsum_cli.kernels.cpu.simd import (
    get_pointer,
    jit_function,
    jit_inline,
    load,
    load_four_vectors,
    store,
)


def compute_channel_scales(weight: Tensor, sample_inputs: Tensor | None) -> Array:
    """Return the scales [K] that equalize the magnitudes of input channels and weight columns."""
    if sample_inputs is None:
        return np.ones(weight.shape[1])
    rows = weight[:: len(weight) // 8192 + 1], sample_inputs.flatten(0, -2)
    weight_power, input_power = (
        np.einsum("ij,ij->j", array, array) for array in (part.float().numpy() for part in rows)
    )
    # The floors cover channels that are zero, or that the sample happens not to activate.
    ratios = _add_floor(weight_power, 1e-3) / _add_floor(input_power, 0.1)
    return (ratios / np.median(ratios)) ** 0.25


def _add_floor(power: Array, fraction: float) -> Array:
    is_valid = (power > 0) & np.isfinite(power)
    floor = fraction * float(np.median(power[is_valid])) if is_valid.any() else 1.0
    return np.where(is_valid, power.astype(np.float64), 0) + floor


def create_factors(scales: Array, mixes_lanes: bool) -> Array:
    """Return the argument `factors` [K + P] of `transform_row`."""
    K = len(scales)
    P = 1 << K.bit_length() - 1
    signs = torch.randint(2, (K + P,), generator=torch.Generator().manual_seed(0)).numpy() * 2 - 1
    factors = np.concatenate([scales, np.ones(P)]) * signs
    factors[np.r_[:P, K : K + P]] *= (P if mixes_lanes else P // LANES) ** -0.5
    return factors.astype(np.float32)


@intrinsic
def _transform_lanes(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        for bit in (1 << i for i in range(LANES.bit_length() - 1)):
            partners = INT_VECTOR([lane ^ bit for lane in range(LANES)])
            signs = FLOAT_VECTOR([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            value = emit_fma(builder, value, signs, builder.shuffle_vector(value, value, partners))
        return value

    return vector(vector), generate_code


@jit_inline
def _store_butterfly(values: Any, output: Any, offset: int, stride: int) -> None:
    a, b, c, d = values
    a, b, c, d = a + b, a - b, c + d, c - d
    store(output, offset, a + c)
    store(output, offset + stride, b + d)
    store(output, offset + 2 * stride, a - c)
    store(output, offset + 3 * stride, b - d)


@jit_function
def _apply_hadamard(x: Any, factors: Any, P: int, mixes_lanes: bool, output: Any) -> None:
    for j in range(0, P, 4 * LANES):
        a, b, c, d = load_four_vectors(x, j, LANES)
        e, f, g, h = load_four_vectors(factors, j, LANES)
        a, b, c, d = a * e, b * f, c * g, d * h
        if mixes_lanes:
            a, b = _transform_lanes(a), _transform_lanes(b)
            c, d = _transform_lanes(c), _transform_lanes(d)
        _store_butterfly((a, b, c, d), output, j, LANES)
    stride = 4 * LANES
    while 4 * stride <= P:
        for index in range(0, P // 4, LANES):
            j = 4 * index - 3 * (index & (stride - 1))
            _store_butterfly(load_four_vectors(output, j, stride), output, j, stride)
        stride *= 4
    if stride < P:
        for j in range(0, stride, LANES):
            a, b = load(output, j), load(output, j + stride)
            store(output, j, a + b)
            store(output, j + stride, a - b)


@jit_inline
def transform_row(x: Any, K: int, factors: Array, mixes_lanes: bool, output: Any) -> None:
    """Write the transformed `x` [K] to `output`. Without `mixes_lanes`, it needs no shuffles."""
    P, factor_pointer = len(factors) - K, get_pointer(factors, 0)
    _apply_hadamard(x, factor_pointer, P, mixes_lanes, output)
    if P < K:
        for j in range(P, K, LANES):
            store(output, j, load(x, j) * load(factor_pointer, j))
        tail = get_pointer(output, K - P)
        _apply_hadamard(tail, get_pointer(factors, K), P, mixes_lanes, tail)
