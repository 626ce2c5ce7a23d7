"""x86 vector micro-kernels for the int8 GEMM.

    row of A   | group 0: uint8 values | group 1 | ... | one fp32 scale per group | padding |
    panel of B | PANEL fp32 scales | PANEL fp32 biases | group 0 | group 1 | ... |
    group of B | initial accumulators | step 0 | step 1 | ... |
    step       | column 0: 4 x int8 | ... | column PANEL - 1: 4 x int8 |

Each group is summed in integers, and the groups' sums in fp32. In the uniform format, all of K is
one group, for which VNNI, AMX and oneDNN compute the same integers.

VNNI multiplies and accumulates bytes in one instruction. Without VNNI, pairs of bytes are
multiplied into 16-bit lanes and accumulated for a whole group before widening, which takes two
instructions instead of the usual three. Intermediate sums may wrap around, but `quantization`
scales both operands so that the final sum fits. The widening multiplies each lane by an integer,
which is a free scale for its weights.

The instructions require unsigned inputs, so A is stored with a zero point of 128, which the initial
accumulators compensate. A multiple of 128 leaves 7 bits unused, and these hold the lane's integer.
"""

from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from textsum_cli.kernels.cpu.llvm_ir import (
    FLOAT_VECTOR,
    HAS_VNNI,
    I32,
    INT_VECTOR,
    LANES,
    PANEL,
    emit_fma,
    emit_integer_dot,
    emit_prefetch,
    emit_splat,
)
from textsum_cli.kernels.cpu.microkernels import select_mr
from textsum_cli.kernels.cpu.simd import get_pointer, jit_function, jit_inline, prefetch

_INSTRUCTIONS = "vpdpbusd", "vpmaddubsw", "vpaddw"
GROUP_SIZE = 64  # inputs along K per group; K is always a multiple of it
FINE_GROUP_SIZE = 4 * LANES  # with AVX2, this halves the rounding noise for 10% more time
STEP_BYTES = 4 * PANEL  # four weights for each column of a panel
HEADER_BYTES = 2 * STEP_BYTES  # the column scales, then the biases
ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves a float's nearest integer in the low mantissa bits
MAX_MULTIPLIER = 127  # of a 16-bit lane; also the mask of its bits
_PREFETCH_DISTANCE = 3072


@jit_inline
def get_panel_bytes(K: int, group_size: int) -> int:
    return HEADER_BYTES + (K // group_size + K // 4) * STEP_BYTES


@jit_inline
def get_row_bytes(K: int, group_size: int) -> int:
    """Return the size of a quantized row with its scales, rounded up to whole cache lines."""
    return K + -(-K // (16 * group_size)) * 64


def _emit_address(builder: Any, base: Any, value_type: Any, offset: Any) -> Any:
    offset = I32(offset) if isinstance(offset, int) else offset
    return builder.bitcast(builder.gep(base, [offset]), value_type.as_pointer())


def _emit_typed_load(builder: Any, base: Any, value_type: Any, offset: Any) -> Any:
    return builder.load(_emit_address(builder, base, value_type, offset), align=1)


@intrinsic
def store_bit_fields(_: Any, target: Any, offset: Any, fields: Any) -> Any:
    """Pack 1, 2 or 4 vectors, each offset by ROUNDING_BIAS, into bit fields of 32-bit words."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bits, words = 32 // len(fields), INT_VECTOR(None)
        for i, field in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            field = builder.bitcast(field, INT_VECTOR)
            if bits == 32:
                field = builder.sub(
                    field, builder.bitcast(FLOAT_VECTOR([ROUNDING_BIAS] * LANES), INT_VECTOR)
                )
            else:
                field = builder.and_(field, INT_VECTOR([2**bits - 1] * LANES))
            words = builder.or_(words, builder.shl(field, INT_VECTOR([i * bits] * LANES)))
        builder.store(
            words, _emit_address(builder, arguments[0], INT_VECTOR, arguments[1]), align=1
        )

    return types.void(target, types.intp, fields), generate_code


def _emit_lane_mask(builder: Any, words: Any, mask: int) -> Any:
    return builder.and_(words, INT_VECTOR([(mask & 0xFFFF) * 0x10001] * LANES))


def _emit_widening(builder: Any, accumulators: Any, initial_words: Any) -> Any:
    """Convert `accumulators` to int32: the weighted sum of the two 16-bit lanes of each word."""
    if HAS_VNNI:
        return accumulators
    return builder.asm(
        ir.FunctionType(INT_VECTOR, [INT_VECTOR] * 2),
        "vpmaddwd $2, $1, $0",
        "=v,v,v" if LANES == 16 else "=x,x,x",
        [accumulators, _emit_lane_mask(builder, initial_words, MAX_MULTIPLIER)],
        side_effect=False,
    )


def _emit_step_load(builder: Any, base: Any, offset: int, vector_type: Any) -> list[Any]:
    return [_emit_typed_load(builder, base, vector_type, offset + 4 * j) for j in (0, LANES)]


def _emit_broadcast(builder: Any, base: Any, offset: Any) -> Any:
    return emit_splat(builder, _emit_typed_load(builder, base, FLOAT_VECTOR.element, offset))


def _emit_steps(builder: Any, rows: list[Any], block: Any, size: int, sums: list[Any]) -> list[Any]:
    """Add the products of `size` inputs of `rows` and the steps after `block` to `sums`."""
    for step in range(size // 4):  # unrolled, to eliminate address arithmetic
        weights = _emit_step_load(builder, block, (step + 1) * STEP_BYTES, INT_VECTOR)
        if len(rows) < 6:  # the micro-kernel is then memory-bound
            for offset in range(step * STEP_BYTES, (step + 1) * STEP_BYTES, 64):
                emit_prefetch(builder, builder.gep(block, [I32(_PREFETCH_DISTANCE + offset)]))
        for i, row in enumerate(rows):
            word = _emit_broadcast(builder, row, 4 * step)
            sums[i] = emit_integer_dot(builder, _INSTRUCTIONS, sums[i], word, weights)
    return sums


def _create_microkernel(mr: int, group_size: int | None) -> Any:
    """Create the micro-kernel for output[mr, PANEL] = (inputs @ panel) * scales + biases.

    A `group_size` of None selects the uniform format.
    """
    loop_size = group_size or GROUP_SIZE  # inputs per iteration

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        inputs, stride, panel, output, output_stride, K = arguments

        def emit_offset(base: Any, count: Any, size: int) -> Any:
            return builder.gep(base, [builder.mul(count, count.type(size))])

        def emit_grouped_sums(group: Any, rows: list[Any]) -> None:
            block = emit_offset(first_block, group, (1 + loop_size // 4) * STEP_BYTES)
            initial = _emit_step_load(builder, block, 0, INT_VECTOR)
            if not HAS_VNNI:
                initial = [_emit_lane_mask(builder, words, ~MAX_MULTIPLIER) for words in initial]
            sums = _emit_steps(builder, rows, block, loop_size, [initial] * mr)
            # Loaded again, because the accumulators have used all registers.
            initial = _emit_step_load(builder, block, 0, INT_VECTOR)
            for scales, row_sums, pointers in zip(row_scales, sums, totals, strict=True):
                scale = _emit_broadcast(builder, emit_offset(scales, group, 4), 0)
                for value, words, total in zip(row_sums, initial, pointers, strict=True):
                    value = builder.sitofp(_emit_widening(builder, value, words), FLOAT_VECTOR)
                    builder.store(emit_fma(builder, value, scale, builder.load(total)), total)

        def emit_uniform_sums(group: Any, rows: list[Any]) -> None:
            block = emit_offset(first_block, group, loop_size // 4 * STEP_BYTES)
            sums = _emit_steps(
                builder, rows, block, loop_size, [list(map(builder.load, t)) for t in totals]
            )
            for value, total in zip(chain(*sums), chain(*totals), strict=True):
                builder.store(value, total)

        row_starts = [emit_offset(inputs, stride, row) for row in range(mr)]
        row_scales = [builder.gep(start, [K]) for start in row_starts]
        output_rows = [emit_offset(output, output_stride, row) for row in range(mr)]
        for row in output_rows:  # the hardware prefetcher misses these widely strided rows
            for offset in range(2 * PANEL, 3 * PANEL, 16):
                emit_prefetch(builder, builder.gep(row, [I32(offset)]))
        first_block = builder.gep(panel, [I32(HEADER_BYTES)])
        zeros = [FLOAT_VECTOR(None)] * 2
        starts = zeros if group_size else _emit_step_load(builder, first_block, 0, INT_VECTOR)
        totals = [[cgutils.alloca_once_value(builder, x) for x in starts] for _ in range(mr)]
        with cgutils.for_range(builder, builder.udiv(K, K.type(loop_size))) as loop:
            rows = [emit_offset(start, loop.index, loop_size) for start in row_starts]
            (emit_grouped_sums if group_size else emit_uniform_sums)(loop.index, rows)
        scales, biases = (_emit_step_load(builder, panel, j, FLOAT_VECTOR) for j in (0, STEP_BYTES))
        for row, row_scale, pointers in zip(output_rows, row_scales, totals, strict=True):
            for j, value in enumerate(map(builder.load, pointers)):
                if not group_size:
                    value = builder.sitofp(value, FLOAT_VECTOR)
                    value = builder.fmul(value, _emit_broadcast(builder, row_scale, 0))
                target = _emit_address(builder, row, FLOAT_VECTOR, j * LANES)
                builder.store(emit_fma(builder, value, scales[j], biases[j]), target, align=4)

    def infer_signature(
        _: Any, a: Any, a_stride: Any, panel: Any, output: Any, output_stride: Any, K: Any
    ) -> Any:
        return types.void(a, types.intp, panel, output, types.intp, types.intp), generate_code

    return intrinsic(infer_signature)


def _create_panel_gemm(group_size: int | None) -> Any:
    fixed_size = group_size or 0
    multiply_6, multiply_4, multiply_2, multiply_1 = (
        _create_microkernel(mr, group_size) for mr in (6, 4, 2, 1)
    )

    def multiply_rows(
        a: Any, panel: Any, output: Any, N: int, M: int, K: int, prefetch_next: bool
    ) -> None:
        """Multiply M quantized rows by `panel`. `prefetch_next` refers to the following panel."""
        stride, offset = get_row_bytes(K, fixed_size or K), get_panel_bytes(K, fixed_size or K)
        prefetch_lines = offset // 64 // -(-M // 6) + 1 if prefetch_next else 0
        while M:
            mr = select_mr(M)
            if prefetch_lines < 128:  # more prefetches would stall the pipeline
                for _ in range(prefetch_lines):
                    prefetch(panel, offset)
                    offset += 64
            if mr == 6:
                multiply_6(a, stride, panel, output, N, K)
            elif mr == 4:
                multiply_4(a, stride, panel, output, N, K)
            elif mr == 2:
                multiply_2(a, stride, panel, output, N, K)
            else:
                multiply_1(a, stride, panel, output, N, K)
            a, output, M = get_pointer(a, mr * stride), get_pointer(output, mr * N), M - mr

    # numba identifies compiled functions by their qualified names.
    multiply_rows.__qualname__ = f"multiply_int8_rows_{group_size}"
    return jit_function(multiply_rows)


multiply_grouped_panel = _create_panel_gemm(GROUP_SIZE)
multiply_fine_panel = _create_panel_gemm(FINE_GROUP_SIZE)
multiply_uniform_panel = _create_panel_gemm(None)  # needs VNNI
