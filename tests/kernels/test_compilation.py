"""The compilation of numba kernels, and their cache."""

import numba
import numpy as np
import pytest

from textsum_cli.compilation import compilation_cache
from textsum_cli.kernels.cpu.simd import jit_function, jit_parallel, jit_serial


def increment(x):
    return x + 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def count_cache_hits():
    """Return the hits of two new kernels in turn."""
    kernels = jit_serial(increment), jit_serial(increment)
    assert [kernel(1) for kernel in kernels] == [2, 2]
    return [sum(kernel.stats.cache_hits.values()) for kernel in kernels]


def test_a_damaged_or_outdated_kernel_is_compiled_again(cache_directory, monkeypatch):
    assert count_cache_hits() == [0, 1]
    (path,) = cache_directory.rglob("*.nbc")
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1  # in the machine code
    for damaged_content in (b"", content):
        path.write_bytes(damaged_content)
        assert count_cache_hits() == [0, 1]
    monkeypatch.setattr(compilation_cache, "_hash_sources", lambda path: b"changed")
    assert count_cache_hits() == [0, 1]
    assert list(cache_directory.rglob("*.nbc")) == [path]


def test_kernels_run_without_a_writable_cache(cache_directory, monkeypatch):
    def fail(*_):
        raise PermissionError("read-only file system")

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", fail)
    assert count_cache_hits() == [0, 0]


def test_the_source_hash_covers_transitive_imports_only(tmp_path, monkeypatch):
    (directory := tmp_path / "kernels").mkdir()
    monkeypatch.setattr(compilation_cache, "_KERNELS_DIRECTORY", directory)
    sources = {
        "a": "from textsum_cli.kernels import (\n    b,\n)",
        "b": "from textsum_cli.kernels.c import f",
        "c": "",
        "d": "",
    }

    def compute_hash(**changes):
        for name, source in (sources | changes).items():
            (directory / f"{name}.py").write_text(source)
        compilation_cache._read_source.cache_clear()
        return compilation_cache._hash_sources.__wrapped__(directory / "a.py")

    assert compute_hash() == compute_hash(d="x = 1") != compute_hash(c="x = 1")


def test_a_function_compiled_within_a_kernel_remains_callable(cache_directory):
    global host_function, helper
    host_function, helper = numba.njit(increment), jit_function(increment)

    @jit_parallel
    def add_two(x):
        for i in numba.prange(len(x)):
            x[i] = helper(host_function(x[i]))

    add_two(values := np.arange(3))
    assert values.tolist() == [2, 3, 4]
    assert (host_function(5), helper(5)) == (6, 6)
    assert numba.njit(lambda x: helper(host_function(x)))(5) == 7
