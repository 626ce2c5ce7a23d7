"""The int8 micro-kernels for other instruction sets: compiled, and run under emulation."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="requires an x86-64 processor"
)

AVX2 = "+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
AMX = f"{AVX512},+avx512vnni,+amx-tile,+amx-int8"

ASSEMBLY_SCRIPT = """
import sys, numba
from textsum_cli.kernels.cpu import amx, int8_microkernels
microkernel = int8_microkernels._create_microkernel(2, 64 if sys.argv[1] == "grouped" else None)

def multiply(a, stride, panel, output, N, K):
    microkernel(a, stride, panel, output, N, K)
    if amx.HAS_AMX:
        amx.configure_tiles()
        amx.multiply_panel_amx(a, panel, output, N, stride, K, output)
        amx.release_tiles()

kernel = numba.njit("void(CPointer(u1), intp, CPointer(u1), CPointer(f4), intp, intp)")(multiply)
print(kernel.inspect_asm(kernel.signatures[0]))
"""


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.mark.parametrize(
    ("cpu_name", "features", "layout", "instructions"),
    [
        ("skylake-avx512", AVX512, "grouped", {"vpmaddubsw\t%zmm": 64}),
        ("alderlake", f"{AVX2},+avxvnni", "grouped", {"{vex}\tvpdpbusd\t%ymm": 64}),
        ("sapphirerapids", AMX, "uniform", {"vpdpbusd\t%zmm": 64, "tdpbusd\t%tmm": 4}),
    ],
)
def test_int8_microkernel_compiles_to_the_expected_instructions(
    cpu_name, features, layout, instructions
):
    assembly = run_python(
        "-c", ASSEMBLY_SCRIPT, layout, NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=features
    )
    for instruction, count in instructions.items():
        assert assembly.count(instruction) >= count


def test_int8_gemm_is_correct_with_emulated_vnni_and_amx(tmp_path):
    script = Path(__file__).with_name("emulated_instructions.py")
    result = json.loads(run_python(script, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_OPT="1"))
    assert result["error"] < 0.012
    assert result["grouped_error"] < 0.02
    assert result["equals_vnni"]
    assert result["instructions"] == [
        "ldtilecfg",
        "tdpbusd",
        "tileloadd",
        "tilerelease",
        "tilestored",
    ]
