"""The AMX micro-kernel for the uniform format of the int8 GEMM.

                   tmm6: 16 steps of columns 0-15   tmm7: of columns 16-31
    tmm4: rows 0-15           tmm0                         tmm1
    tmm5: rows 16-31          tmm2                         tmm3

Every tile has 16 rows of 64 bytes, so one tile of A or B covers GROUP_SIZE inputs. The panels
are those of the VNNI micro-kernel, and the results are identical to its results.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from textsum_cli.kernels.cpu.int8_microkernels import (
    GROUP_SIZE,
    HEADER_BYTES,
    STEP_BYTES,
    get_panel_bytes,
    get_row_bytes,
)
from textsum_cli.kernels.cpu.llvm_ir import CPU_FEATURES, FLOAT_VECTOR, INT_VECTOR, LANES, PANEL
from textsum_cli.kernels.cpu.simd import (
    cast_to_floats,
    fma,
    get_pointer,
    jit_function,
    jit_inline,
    load,
    prefetch,
    store,
)

HAS_AMX = LANES == 16 and {"amx-int8", "avx512vnni"} <= CPU_FEATURES
TILE_ROWS = 16  # A must be readable up to a multiple of this many rows
SUMS_SIZE = 2 * TILE_ROWS * PANEL  # 32-bit values in a thread's scratch buffer
_GROUP_BYTES = GROUP_SIZE // 4 * STEP_BYTES

# The operand of `ldtilecfg`: the palette, each tile's bytes per row, and each tile's row count.
_TILE_CONFIG = np.zeros(64, np.uint8)
_TILE_CONFIG[0], _TILE_CONFIG[16:32:2], _TILE_CONFIG[48:56] = 1, 64, TILE_ROWS


def emit_instruction(builder: Any, code: str, address: Any, stride: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [address.type, stride.type])
    builder.asm(function_type, code, "r,r,~{memory}", [address, stride], side_effect=True)


@intrinsic(prefer_literal=True)
def _execute(_: Any, code: Any, address: Any, stride: Any) -> Any:
    """Execute the assembly `code`, in which $0 is `address` and $1 is `stride`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(arguments[1], cgutils.voidptr_t)
        emit_instruction(builder, code.literal_value, pointer, arguments[2])

    return types.void(code, address, types.intp), generate_code


@intrinsic
def _convert_to_floats(_: Any, words: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(builder.bitcast(arguments[0], INT_VECTOR), FLOAT_VECTOR)

    return words(words), generate_code


@jit_inline
def configure_tiles() -> None:
    _execute("ldtilecfg ($0)", get_pointer(_TILE_CONFIG, 0), 0)


@jit_inline
def release_tiles() -> None:
    """Reset the tiles, so that a context switch need not save them."""
    _execute("tilerelease", get_pointer(_TILE_CONFIG, 0), 0)


@jit_function
def multiply_panel_amx(a: Any, panel: Any, output: Any, N: int, M: int, K: int, sums: Any) -> None:
    """Multiply M quantized rows by `panel`, and prefetch the next panel meanwhile."""
    stride, prefetch_offset = get_row_bytes(K, K), get_panel_bytes(K, K)
    prefetch_lines = _GROUP_BYTES // 64 // -(-M // (2 * TILE_ROWS)) + 1
    initial = get_pointer(panel, HEADER_BYTES)
    for first_row in range(0, M, 2 * TILE_ROWS):
        row_count, rows = min(2 * TILE_ROWS, M - first_row), get_pointer(a, first_row * stride)
        # A stride of 0 repeats the initial accumulators in every row.
        _execute("tileloadd ($0,$1,1), %tmm0\ntileloadd 64($0,$1,1), %tmm1", initial, 0)
        _execute("tileloadd ($0,$1,1), %tmm2\ntileloadd 64($0,$1,1), %tmm3", initial, 0)
        for group in range(K // GROUP_SIZE):
            upper = get_pointer(rows, group * GROUP_SIZE)
            steps = get_pointer(initial, STEP_BYTES + group * _GROUP_BYTES)
            _execute("tileloadd ($0,$1,1), %tmm4", upper, stride)
            _execute("tileloadd ($0,$1,1), %tmm6\ntdpbusd %tmm6, %tmm4, %tmm0", steps, STEP_BYTES)
            _execute("tileloadd 64($0,$1,1), %tmm7\ntdpbusd %tmm7, %tmm4, %tmm1", steps, STEP_BYTES)
            if row_count > TILE_ROWS:
                lower = get_pointer(upper, TILE_ROWS * stride)
                _execute("tileloadd ($0,$1,1), %tmm5", lower, stride)
                _execute("tdpbusd %tmm6, %tmm5, %tmm2\ntdpbusd %tmm7, %tmm5, %tmm3", lower, 0)
            for _ in range(prefetch_lines):
                prefetch(panel, prefetch_offset)
                prefetch_offset += 64
        lower_sums = get_pointer(sums, TILE_ROWS * PANEL)
        _execute("tilestored %tmm0, ($0,$1,1)\ntilestored %tmm1, 64($0,$1,1)", sums, 4 * PANEL)
        _execute(
            "tilestored %tmm2, ($0,$1,1)\ntilestored %tmm3, 64($0,$1,1)", lower_sums, 4 * PANEL
        )
        for row in range(row_count):
            scale = cast_to_floats(get_pointer(rows, row * stride + K))[0]
            target = get_pointer(output, (first_row + row) * N)
            for j in (0, LANES):
                prefetch(target, PANEL + j)
                value = _convert_to_floats(load(sums, row * PANEL + j)) * scale
                store(target, j, fma(value, load(panel, 4 * j), load(panel, STEP_BYTES + 4 * j)))
