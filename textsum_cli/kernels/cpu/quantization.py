"""Rounding of fp32 rows and panels to the int8 formats of `int8_microkernels`.

    K index   k        k + LANES   k + 2 * LANES   k + 3 * LANES
    word      | byte 0 | byte 1    | byte 2        | byte 3      |   packing needs no shuffle

The uniform format uses the full range. In the grouped format, two bounds keep the 16-bit
accumulators exact:

- The magnitudes of a pair of weights sum to at most 128, so `vpmaddubsw` cannot saturate.
- A lane accumulates half of a group. Each operand's L2 norm over them is at most 181, so by
  Cauchy-Schwarz the sum is at most 181² < 2^15.
"""

from typing import Any

import numpy as np

from textsum_cli.kernels.cpu.int8_microkernels import (
    MAX_MULTIPLIER,
    ROUNDING_BIAS,
    STEP_BYTES,
    get_panel_bytes,
    store_bit_fields,
)
from textsum_cli.kernels.cpu.llvm_ir import HAS_VNNI
from textsum_cli.kernels.cpu.simd import (
    LANES,
    PANEL,
    cast_to_floats,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    load,
    load_four_vectors,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    splat,
    sqrt,
    store,
)

ZERO_POINT = 128  # of a row
_MAX_NORM = 178.0  # rounding 32 values increases their norm by at most √32 / 2 < 3
_EPSILON = np.float32(1e-30)


@jit_inline
def _compute_abs(x: Any) -> Any:
    return maximum(x, 0.0 - x)


@jit_inline
def _round_values(x: Any, start: int, end: int, inverse_scale: float, row: Any) -> None:
    for j in range(start, end, 4 * LANES):
        a, b, c, d = load_four_vectors(x, j, LANES)
        fields = (
            fma(a, inverse_scale, ROUNDING_BIAS + ZERO_POINT),
            fma(b, inverse_scale, ROUNDING_BIAS + ZERO_POINT),
            fma(c, inverse_scale, ROUNDING_BIAS + ZERO_POINT),
            fma(d, inverse_scale, ROUNDING_BIAS + ZERO_POINT),
        )
        store_bit_fields(row, j, fields)


@jit_function
def quantize_uniform_row(x: Any, K: int, row: Any) -> None:
    max_squares, sum_of_squares = splat(0.0), splat(0.0)
    for j in range(0, K, 4 * LANES):
        a, b, c, d = load_four_vectors(x, j, LANES)
        a, b, c, d = a * a, b * b, c * c, d * d
        max_squares = maximum(max_squares, maximum(maximum(a, b), maximum(c, d)))
        sum_of_squares = sum_of_squares + ((a + b) + (c + d))
    scale = np.sqrt(max(reduce_max(max_squares), _EPSILON)) / np.float32(127)
    # The last term propagates a NaN from the input to the output.
    cast_to_floats(get_pointer(row, K))[0] = scale + reduce_sum(sum_of_squares) * np.float32(0)
    _round_values(x, 0, K, np.float32(1) / scale, row)


@jit_function
def quantize_grouped_row(x: Any, K: int, group_size: int, factor: float, row: Any) -> None:
    """Quantize `x * factor` into `row`."""
    scales, group_count = cast_to_floats(get_pointer(row, K)), K // group_size
    for group in range(group_count):  # a separate loop, so that consecutive groups are pipelined
        squares_ab, squares_cd, max_squares = splat(0.0), splat(0.0), splat(0.0)
        for j in range(0, group_size, 4 * LANES):
            a, b, c, d = load_four_vectors(x, group * group_size + j, LANES)
            a, b, c, d = a * a, b * b, c * c, d * d
            squares_ab, squares_cd = squares_ab + (a + b), squares_cd + (c + d)
            max_squares = maximum(max_squares, maximum(maximum(a, b), maximum(c, d)))
        sum_ab, sum_cd = reduce_sum(squares_ab), reduce_sum(squares_cd)
        squared_scale = max(
            max(sum_ab, sum_cd) * np.float32(_MAX_NORM**-2),
            reduce_max(max_squares) * np.float32(127**-2),
        )
        # The last term propagates a NaN from the input to the output.
        scales[group] = np.sqrt(max(squared_scale, _EPSILON)) + (sum_ab + sum_cd) * np.float32(0)
    for group in range(group_count):
        start = group * group_size
        _round_values(x, start, start + group_size, np.float32(1) / scales[group], row)
        scales[group] *= np.float32(factor)


@jit_inline
def _load_step(w: Any, start: int, step: int) -> Any:
    k = start + step // LANES * 4 * LANES + step % LANES
    return load_four_vectors(w, k * PANEL, LANES * PANEL)


@jit_inline
def _compute_multiplier(min_scale: Any, scale: Any) -> Any:
    """Return the smallest integer that makes `scale` at least `min_scale`."""
    if HAS_VNNI:
        return splat(1.0)
    rounded_up = (min_scale / scale + 0.5 + ROUNDING_BIAS) - ROUNDING_BIAS
    return maximum(1.0, minimum(MAX_MULTIPLIER, rounded_up))


@jit_function
def pack_grouped_panel(weights: Any, K: int, group_size: int, panel: Any) -> None:
    """Quantize `weights` [K, PANEL]. The caller writes the biases."""
    for lane_offset in (0, LANES):
        w, target = get_pointer(weights, lane_offset), get_pointer(panel, 4 * lane_offset)
        max_scale, nan_carrier = splat(_EPSILON), splat(0.0)
        for start in range(0, K, group_size):
            sum_ab, sum_cd, max_ab, max_cd = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
            for step in range(group_size // 4):
                a, b, c, d = _load_step(w, start, step)
                sum_ab, sum_cd = sum_ab + fma(a, a, b * b), sum_cd + fma(c, c, d * d)
                max_ab = maximum(max_ab, _compute_abs(a) + _compute_abs(b))
                max_cd = maximum(max_cd, _compute_abs(c) + _compute_abs(d))
            scale_ab = maximum(max_ab * (1 / 127), sqrt(sum_ab) * (1 / _MAX_NORM))
            scale_cd = maximum(max_cd * (1 / 127), sqrt(sum_cd) * (1 / _MAX_NORM))
            max_scale = maximum(max_scale, maximum(scale_ab, scale_cd))
            nan_carrier = fma(sum_ab + sum_cd, 0.0, nan_carrier)
            # The group's own bytes hold these minimum scales until the next loop.
            store(get_pointer(target, get_panel_bytes(start, group_size)), 0, scale_ab)
            store(get_pointer(target, get_panel_bytes(start, group_size)), STEP_BYTES, scale_cd)
        scale = (max_scale if HAS_VNNI else max_scale * (1 / MAX_MULTIPLIER)) + nan_carrier
        store(target, 0, scale)
        for start in range(0, K, group_size):
            block = get_pointer(target, get_panel_bytes(start, group_size))
            multiplier_ab = _compute_multiplier(load(block, 0), scale)
            multiplier_cd = _compute_multiplier(load(block, STEP_BYTES), scale)
            inverse_ab, inverse_cd = 1.0 / (scale * multiplier_ab), 1.0 / (scale * multiplier_cd)
            sum_ab, sum_cd = splat(0.0), splat(0.0)
            for step in range(group_size // 4):
                a, b, c, d = _load_step(w, start, step)
                a, b = fma(a, inverse_ab, ROUNDING_BIAS), fma(b, inverse_ab, ROUNDING_BIAS)
                c, d = fma(c, inverse_cd, ROUNDING_BIAS), fma(d, inverse_cd, ROUNDING_BIAS)
                store_bit_fields(block, (step + 1) * STEP_BYTES, (a, b, c, d))
                sum_ab = sum_ab + ((a - ROUNDING_BIAS) + (b - ROUNDING_BIAS))
                sum_cd = sum_cd + ((c - ROUNDING_BIAS) + (d - ROUNDING_BIAS))
            if HAS_VNNI:
                store_bit_fields(block, 0, (fma(sum_ab + sum_cd, -ZERO_POINT, ROUNDING_BIAS),))
            else:
                initial_ab = fma(sum_ab, -ZERO_POINT, multiplier_ab + ROUNDING_BIAS)
                initial_cd = fma(sum_cd, -ZERO_POINT, multiplier_cd + ROUNDING_BIAS)
                store_bit_fields(block, 0, (initial_ab, initial_cd))
