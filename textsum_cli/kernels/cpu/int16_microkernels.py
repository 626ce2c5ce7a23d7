"""x86 micro-kernels for one block along K of the int16 GEMM.

    row of A   | word 0 | word 1 | ... | fp32 scale | padding to ROW_STRIDE |
    panel of B | word 0: PANEL columns | word 1 | ... | PANEL fp32 scales |

A word is 32 bits: the two int16 values at k and k + LANES. `vpmaddwd` and `vpaddd` multiply and
accumulate both, and VNNI does so in one instruction. Both variants compute the same integers.
"""

from typing import Any

from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from textsum_cli.kernels.cpu.llvm_ir import (
    FLOAT_VECTOR,
    HAS_INTEGER_GEMM,
    HAS_VNNI,
    I32,
    INT_VECTOR,
    LANES,
    PANEL,
    emit_fma,
    emit_integer_dot,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
)

_INSTRUCTIONS = "vpdpwssd", "vpmaddwd", "vpaddd"
# Without VNNI, the two instructions only match fp32's throughput with AVX-512, which has two vector
# ports, and on these processors, which have one port for integer multiplication.
_SINGLE_MULTIPLIER_CPUS = ("haswell", "broadwell", "bdver4", "znver1", "znver2")
HAS_FAST_INT16 = HAS_INTEGER_GEMM and (
    HAS_VNNI or (LANES == 8 and binding.get_host_cpu_name() not in _SINGLE_MULTIPLIER_CPUS)
)
MAX_WORD_COUNT = 256  # per block, so that a panel stays in the L1 cache
ROW_STRIDE = MAX_WORD_COUNT + 16
UNROLL_FACTOR = 4  # words per loop iteration


@intrinsic
def pack_int16_pair(_: Any, low: Any, high: Any) -> Any:
    """Round the vectors `low` and `high`, and pack one value of each into every 32-bit lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Adding 1.5 * 2^23 leaves the nearest integer in the low mantissa bits.
        low, high = (
            builder.bitcast(builder.fadd(value, FLOAT_VECTOR([1.5 * 2**23] * LANES)), INT_VECTOR)
            for value in arguments
        )
        low = builder.and_(low, INT_VECTOR([0xFFFF] * LANES))
        words = builder.or_(low, builder.shl(high, INT_VECTOR([16] * LANES)))
        return builder.bitcast(words, FLOAT_VECTOR)

    return low(low, high), generate_code


def _create_microkernel(mr: int) -> Any:
    """Create the function that computes c[mr, PANEL] = a @ b + addend.

    `result` is (c, its row stride, addend, its row stride). Each loop iteration prefetches one
    cache line, starting at `prefetch_address`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, word_count, result, prefetch_address = arguments
        c, c_stride, addend, addend_stride = cgutils.unpack_tuple(builder, result)
        index_type, pointer_type = word_count.type, signature.args[0]

        def emit_address(base: Any, index: Any, stride: int) -> Any:
            return builder.gep(base, [builder.mul(index, index_type(stride))])

        def emit_load_pair(base: Any, offset: int) -> list[Any]:
            return [emit_load(builder, base, I32(offset + j), pointer_type) for j in (0, LANES)]

        def emit_broadcast(base: Any, offset: int) -> Any:
            return emit_splat(builder, builder.load(builder.gep(base, [I32(offset)])))

        accumulators = [
            [cgutils.alloca_once_value(builder, INT_VECTOR(None)) for _ in range(2)]
            for _ in range(mr)
        ]
        iteration_count = builder.udiv(word_count, index_type(UNROLL_FACTOR))
        with cgutils.for_range(builder, iteration_count) as loop:
            a_words = emit_address(a, loop.index, UNROLL_FACTOR)
            b_words = emit_address(b, loop.index, UNROLL_FACTOR * PANEL)
            emit_prefetch(builder, emit_address(prefetch_address, loop.index, 16))
            for word in range(UNROLL_FACTOR):
                b_vectors = emit_load_pair(b_words, word * PANEL)
                for row, pointers in enumerate(accumulators):
                    a_vector = emit_broadcast(a_words, row * ROW_STRIDE + word)
                    sums = [builder.load(pointer) for pointer in pointers]
                    sums = emit_integer_dot(builder, _INSTRUCTIONS, sums, a_vector, b_vectors)
                    for value, pointer in zip(sums, pointers, strict=True):
                        builder.store(value, pointer)
        column_scales = emit_load_pair(emit_address(b, word_count, PANEL), 0)
        for row, pointers in enumerate(accumulators):
            row_scale = emit_broadcast(builder.gep(a, [word_count]), row * ROW_STRIDE)
            addends = emit_load_pair(emit_address(addend, addend_stride, row), 0)
            for j, pointer in enumerate(pointers):
                value = builder.fmul(builder.sitofp(builder.load(pointer), FLOAT_VECTOR), row_scale)
                value = emit_fma(builder, value, column_scales[j], addends[j])
                output = emit_address(c, c_stride, row)
                emit_store(builder, output, I32(j * LANES), value, pointer_type)

    def infer_signature(
        _: Any, a: Any, b: Any, word_count: Any, result: Any, prefetch_address: Any
    ) -> Any:
        return types.void(a, b, types.intp, types.Tuple([a, types.intp] * 2), b), generate_code

    return intrinsic(infer_signature)


multiply_6_rows, multiply_4_rows, multiply_2_rows, multiply_1_row = map(
    _create_microkernel, (6, 4, 2, 1)
)
