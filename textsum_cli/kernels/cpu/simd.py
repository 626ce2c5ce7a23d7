"""An fp32 SIMD vector type for numba, with intrinsics named after the instructions they emit.

    memory              | 0 | 1 | ... | offset | ... | offset + LANES - 1 | ...
    load(base, offset)                |<---------- one register --------->|

numba does not auto-vectorize `exp`. Kernels pass raw pointers, because passing an array to a
function updates its reference count atomically. Offsets and strides count elements.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from textsum_cli.compilation.compilation_cache import cache_kernel
from textsum_cli.compilation.compiler import create_helper, create_kernel
from textsum_cli.kernels.cpu.llvm_ir import (
    FLOAT_VECTOR,
    I32,
    INT_VECTOR,
    LANES,
    PANEL,
    emit_bf16_pair,
    emit_fma,
    emit_intrinsic,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
)

# Functions that kernels call.
jit_inline = partial(create_helper, inline=True)
jit_function = create_helper
# Kernels, which Python calls. In a prange body numba eliminates `pointer[i] = x` as dead code:
# assign in a called function.
jit_serial = cache_kernel(create_kernel)
jit_parallel = cache_kernel(partial(create_kernel, parallel=True))


class _VectorType(types.Type):
    pass


vector_type = _VectorType("vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


def _create_code_generator(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a lowering function that broadcasts scalar operands, and passes them to `emit`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            value
            if operand_type == vector_type
            else emit_splat(builder, context.cast(builder, value, operand_type, types.float32))
            for value, operand_type in zip(arguments, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    return generate_code


def _create_vector_intrinsic(
    operand_count: int, emit: Callable[..., Any], result_type: Any = vector_type
) -> Any:
    """Create an intrinsic with `operand_count` operands. Scalar operands are broadcast."""
    generate_code = _create_code_generator(emit)
    signature_functions = {
        1: lambda _, a: (result_type(a), generate_code),
        2: lambda _, a, b: (result_type(a, b), generate_code),
        3: lambda _, a, b, c: (result_type(a, b, c), generate_code),
    }
    return intrinsic(signature_functions[operand_count])


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _emit_reduction(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    distance = LANES // 2
    while distance:
        swapped = builder.shuffle_vector(
            value, value, INT_VECTOR([i ^ distance for i in range(LANES)])
        )
        value = combine(builder, value, swapped)
        distance //= 2
    return builder.extract_element(value, I32(0))


def _emit_power_of_two(builder: Any, value: Any) -> Any:
    bits = builder.shl(builder.bitcast(value, INT_VECTOR), INT_VECTOR([23] * LANES))
    return builder.bitcast(bits, FLOAT_VECTOR)


def _emit_comparison(operator_name: str, builder: Any, a: Any, b: Any) -> Any:
    """Return an integer whose bit i is the result for lane i."""
    mask = builder.bitcast(builder.fcmp_ordered(operator_name, a, b), ir.IntType(LANES))
    return builder.zext(mask, cgutils.intp_t)


def _emit_exponent(builder: Any, value: Any) -> Any:
    """Return n, as a float, such that `value` / 2^n lies between the square roots of 1/2 and 2."""
    bits = builder.sub(builder.bitcast(value, INT_VECTOR), INT_VECTOR([0x3F3504F3] * LANES))
    return builder.sitofp(builder.ashr(bits, INT_VECTOR([23] * LANES)), FLOAT_VECTOR)


splat = _create_vector_intrinsic(1, lambda builder, a: a)
fma = _create_vector_intrinsic(3, emit_fma)
pack_bf16_pair = _create_vector_intrinsic(2, emit_bf16_pair)
sqrt = _create_vector_intrinsic(1, lambda builder, a: emit_intrinsic(builder, "sqrt", a))
# maximum and minimum return their second operand if either operand is NaN.
maximum = _create_vector_intrinsic(2, _emit_max)
minimum = _create_vector_intrinsic(2, _emit_min)
compare_greater = _create_vector_intrinsic(2, partial(_emit_comparison, ">"), types.intp)
compare_equal = _create_vector_intrinsic(2, partial(_emit_comparison, "=="), types.intp)
count_greater = _create_vector_intrinsic(
    2, lambda builder, a, b: builder.ctpop(_emit_comparison(">", builder, a, b)), types.intp
)
reduce_sum = _create_vector_intrinsic(
    1, lambda builder, a: _emit_reduction(builder, a, ir.IRBuilder.fadd), types.float32
)
reduce_max = _create_vector_intrinsic(
    1, lambda builder, a: _emit_reduction(builder, a, _emit_max), types.float32
)
_power_of_two = _create_vector_intrinsic(1, _emit_power_of_two)
_get_exponent = _create_vector_intrinsic(1, _emit_exponent)


def _overload_operator(operation: Callable, instruction: Callable) -> None:
    # Not numba's `overload`, which compiles a function for each pair of operand types.
    type_callable(operation)(lambda _: lambda a, b: vector_type if vector_type in (a, b) else None)
    for operand_types in [(_VectorType, types.Any), (types.Number, _VectorType)]:
        lower_builtin(operation, *operand_types)(_create_code_generator(instruction))


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def get_pointer(_: Any, buffer: Any, offset: Any) -> Any:
    """Return the address of element `offset` of `buffer`, a contiguous array or a pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base = arguments[0]
        if isinstance(buffer, types.Array):
            base = context.make_array(buffer)(context, builder, base).data
        return builder.gep(base, [arguments[1]])

    return types.CPointer(buffer.dtype)(buffer, types.intp), generate_code


@intrinsic
def load(_: Any, source: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_load(builder, arguments[0], arguments[1], source)

    return vector_type(source, types.intp), generate_code


@intrinsic
def load_masked(_: Any, source: Any, offset: Any, count: Any) -> Any:
    """Load the first `count` lanes and zero the others, without accessing their memory."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = emit_splat(builder, builder.trunc(arguments[2], I32))
        mask = builder.icmp_signed("<", INT_VECTOR(list(range(LANES))), count)
        address = builder.bitcast(
            builder.gep(arguments[0], [arguments[1]]), FLOAT_VECTOR.as_pointer()
        )
        operands = address, I32(4), mask, FLOAT_VECTOR(None)
        function_type = ir.FunctionType(FLOAT_VECTOR, [operand.type for operand in operands])
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, name), operands
        )

    return vector_type(source, types.intp, types.intp), generate_code


@intrinsic
def prefetch(_: Any, source: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, builder.gep(arguments[0], [arguments[1]]))

    return types.void(source, types.intp), generate_code


@intrinsic
def store(_: Any, target: Any, offset: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_store(builder, arguments[0], arguments[1], arguments[2], target)

    return types.void(target, types.intp, vector_type), generate_code


@intrinsic
def transpose_block(
    _: Any, source: Any, stride: Any, row_count: Any, target: Any, target_stride: Any
) -> Any:
    """Transpose a LANES x LANES block. Rows from `row_count` on repeat the last valid row."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base, source_step, valid_rows, destination, destination_step = arguments
        index_type, last_row = valid_rows.type, builder.sub(valid_rows, valid_rows.type(1))
        block = []
        for row in map(index_type, range(LANES)):
            row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
            block.append(emit_load(builder, base, builder.mul(row, source_step), source))
        bit = 1
        while bit < LANES:  # each pass swaps one bit between the row and column indices
            low_mask = INT_VECTOR([(i ^ bit) + LANES if i & bit else i for i in range(LANES)])
            high_mask = INT_VECTOR([i + LANES if i & bit else i ^ bit for i in range(LANES)])
            block = [
                builder.shuffle_vector(
                    block[i & ~bit], block[i | bit], high_mask if i & bit else low_mask
                )
                for i in range(LANES)
            ]
            bit *= 2
        for i, column in enumerate(block):
            emit_store(
                builder, destination, builder.mul(index_type(i), destination_step), column, target
            )

    return types.void(source, types.intp, types.intp, target, types.intp), generate_code


def _create_pointer_cast(element_type: Any) -> Any:
    pointer_type = types.CPointer(element_type)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(pointer_type))

    return intrinsic(lambda _, address: (pointer_type(address), generate_code))


cast_to_floats, cast_to_bytes = (
    _create_pointer_cast(types.float32),
    _create_pointer_cast(types.uint8),
)


@jit_inline
def transpose_panel(source: Any, stride: int, row_count: int, K: int, target: Any) -> None:
    """Pack up to PANEL rows of `source` [row_count, K] into `target` [K, PANEL]."""
    for lane_offset in (0, LANES):
        first_row = min(lane_offset, row_count - 1)
        for j in range(0, K, LANES):
            transpose_block(
                get_pointer(source, first_row * stride + j),
                stride,
                row_count - first_row,
                get_pointer(target, j * PANEL + lane_offset),
                PANEL,
            )


@jit_inline
def load_four_vectors(source: Any, offset: int, stride: int) -> Any:
    return (
        load(source, offset),
        load(source, offset + stride),
        load(source, offset + 2 * stride),
        load(source, offset + 3 * stride),
    )


@jit_inline
def find_nonzeros(source: Any, offset: int, count: int) -> int:
    """Return a bit mask of the nonzero values among `count` <= 64. NaN counts as nonzero."""
    mask = 0
    for j in range(0, count, LANES):
        mask |= (compare_equal(load(source, offset + j), 0.0) ^ (2**LANES - 1)) << j
    return mask


@jit_inline
def copy_vectors(source: Any, target: Any, count: int) -> None:
    for j in range(0, count, LANES):
        store(target, j, load(source, j))


# Adding this constant leaves the rounded, biased exponent in the low mantissa bits.
_EXPONENT_ROUNDING_BIAS = 1.5 * 2**23 + 127
_LOG2_E, _LN2_HIGH = 1 / math.log(2), 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


@jit_inline
def exp(x: Any) -> Any:
    return _exp_unclamped(minimum(80.0, maximum(-80.0, x)))


@jit_inline
def exp_nonpositive(x: Any) -> Any:
    """Compute exp(x) for x <= 0. Clamping at -50 prevents slow denormals in the next GEMM."""
    return _exp_unclamped(maximum(-50.0, x))


@jit_inline
def _exp_unclamped(x: Any) -> Any:
    """Compute exp(x) as 2^n times a Taylor series of the remainder r = x - n * ln(2).

    The relative error is 2e-7, and NaN propagates.
    """
    shifted = fma(x, _LOG2_E, _EXPONENT_ROUNDING_BIAS)
    n = shifted - _EXPONENT_ROUNDING_BIAS
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    polynomial = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    return fma(fma(fma(polynomial, r, 0.5), r, 1.0), r, 1.0) * _power_of_two(shifted)


@jit_inline
def log(x: Any) -> Any:
    """Compute ln(x) for 1e-37 < x < 1e37, as n * ln(2) + 2 * atanh((m - 1) / (m + 1))."""
    n = _get_exponent(x)
    m = x * _power_of_two(_EXPONENT_ROUNDING_BIAS - n)
    r = (m - 1.0) / (m + 1.0)
    square = r * r
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(n, _LN2_HIGH, fma(n, _LN2_LOW, r * series))


@jit_inline
def approximate_exp2(x: Any) -> Any:
    """Compute 2^x for x <= 0, with a relative error of 1e-4. Its square is never denormal."""
    x = maximum(-60.0, x)
    shifted = x + _EXPONENT_ROUNDING_BIAS
    r = x - (shifted - _EXPONENT_ROUNDING_BIAS)
    return fma(fma(fma(r, 0.0551716, 0.2426111), r, 0.693261), r, 0.999928) * _power_of_two(shifted)


@jit_inline
def sigmoid(x: Any) -> Any:
    return 1.0 / (exp(0.0 - x) + 1.0)


@jit_inline
def tanh(x: Any) -> Any:
    return 1.0 - 2.0 / (exp(x + x) + 1.0)
