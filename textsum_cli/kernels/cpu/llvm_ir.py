"""LLVM vector types for the target processor, and functions that emit IR for them.

bit         31           16 15            0
fp32 lane   |     bf16     | low mantissa |
bf16 pair   |     high     |     low      |
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils, codegen

binding.initialize_native_asmparser()

# numba compiles for the host, unless NUMBA_CPU_FEATURES names another processor.
_FEATURE_LIST = config.CPU_FEATURES
if _FEATURE_LIST is None:
    _FEATURE_LIST = codegen.get_host_cpu_features()  # empty where LLVM cannot detect them
CPU_FEATURES = {name[1:] for name in _FEATURE_LIST.split(",") if name.startswith("+")}
LANES = 16 if "avx512f" in CPU_FEATURES else 8
PANEL = 2 * LANES  # columns per packed panel (NR in BLIS terms)
HAS_INTEGER_GEMM = ("avx512bw" if LANES == 16 else "avx2") in CPU_FEATURES  # int8 and int16
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in CPU_FEATURES

I32, _I16 = ir.IntType(32), ir.IntType(16)
FLOAT_VECTOR, INT_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
# Position of the upper bf16 value in a 32-bit word.
BF16_SHIFT, BF16_MASK = INT_VECTOR([16] * LANES), INT_VECTOR([-0x10000] * LANES)


def emit_splat(builder: Any, scalar: Any) -> Any:
    first_lane = builder.insert_element(
        ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0)
    )
    return builder.shuffle_vector(first_lane, first_lane, INT_VECTOR(None))


def emit_load(builder: Any, base: Any, offset: Any, pointer_type: Any) -> Any:
    """Load an fp32 vector. If the numba type `pointer_type` points to int16, convert from bf16."""
    vector_type = ir.VectorType(_I16, LANES) if pointer_type.dtype == types.int16 else FLOAT_VECTOR
    value = builder.load(
        builder.bitcast(builder.gep(base, [offset]), vector_type.as_pointer()), align=2
    )
    if vector_type is FLOAT_VECTOR:
        return value
    return builder.bitcast(builder.shl(builder.zext(value, INT_VECTOR), BF16_SHIFT), FLOAT_VECTOR)


def _emit_bf16_rounding(builder: Any, value: Any) -> Any:
    """Return 32-bit words whose upper 16 bits are `value` rounded to the nearest bf16."""
    return builder.add(builder.bitcast(value, INT_VECTOR), INT_VECTOR([0x8000] * LANES))


def emit_store(builder: Any, base: Any, offset: Any, value: Any, pointer_type: Any) -> None:
    if pointer_type.dtype == types.int16:
        bits = builder.lshr(_emit_bf16_rounding(builder, value), BF16_SHIFT)
        value = builder.trunc(bits, ir.VectorType(_I16, LANES))
    address = builder.bitcast(builder.gep(base, [offset]), value.type.as_pointer())
    builder.store(value, address, align=2)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Prefetch `address` into the L2 cache. An invalid address does not fault."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), I32(0), I32(2), I32(1)])


def emit_intrinsic(builder: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(FLOAT_VECTOR, [FLOAT_VECTOR] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, operands)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_intrinsic(builder, "fmuladd", a, b, c)


def emit_integer_dot(
    builder: Any, instructions: tuple[str, str, str], sums: list[Any], a: Any, b_vectors: list[Any]
) -> list[Any]:
    """Add the products of the broadcast word `a` and two `b_vectors` to a row's two `sums`.

    `instructions` are that of VNNI, and the multiplication and addition that replace it.
    """
    # Inline assembly, because LLVM would reassociate the additions and spill the accumulators.
    dot, multiply, add = instructions
    if HAS_VNNI:
        dot = dot if LANES == 16 else f"{{vex}} {dot}"
        code = f"{dot} $5, $4, $0\n{dot} $6, $4, $1"
        output_count, constraints = 2, "=&R,=&R,0,1,R,R,R"
    else:
        code = f"{multiply} $7, $2, $3\n{multiply} $8, $2, $2\n{add} $3, $0, $0\n{add} $2, $1, $1"
        output_count, constraints = 4, "=&R,=&R,=&R,=&R,0,1,2,R,R"
    function_type = ir.FunctionType(
        ir.LiteralStructType([INT_VECTOR] * output_count), [INT_VECTOR] * 5
    )
    operands = [*sums, *(builder.bitcast(x, INT_VECTOR) for x in (a, *b_vectors))]
    constraints = constraints.replace("R", "v" if LANES == 16 else "x")
    result = builder.asm(function_type, code, constraints, operands, side_effect=True)
    return [builder.extract_value(result, index) for index in range(2)]


def emit_bf16_pair(builder: Any, low: Any, high: Any) -> Any:
    """Round `low` and `high` to bf16, and pack one value of each into every 32-bit lane."""
    low, high = _emit_bf16_rounding(builder, low), _emit_bf16_rounding(builder, high)
    words = builder.or_(builder.lshr(low, BF16_SHIFT), builder.and_(high, BF16_MASK))
    return builder.bitcast(words, FLOAT_VECTOR)
