"""An optional on-disk cache of compiled kernels: any failure means recompiling.

It keeps numba's directory and serialization. numba's own files would miss a change in an imported
function, have no checksum, and share an index that concurrent processes can corrupt.

    MODULE.FUNCTION.KEY.nbc   | checksum of the sources and the payload | payload |
"""

import logging
import re
import sys
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite
import numba
import xxhash
from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps, loads

from textsum_cli.compilation.compiler import initialize_runtime
from textsum_cli.errors import format_error, log_once
from textsum_cli.storage import write_cache_file

log = logging.getLogger(__name__)

_KERNELS_DIRECTORY = Path(__file__).parents[1] / "kernels"
_IMPORT = re.compile(rb"^(?:lazy )?from textsum_cli\.([\w.]+) import (\([^)]*|.*)", re.MULTILINE)
_CHECKSUM_BYTES = 16


@cache
def _read_source(path: Path) -> tuple[bytes, list[Path]]:
    """Return the hash of the module `path`, and the modules that it imports if it has kernels."""
    source, candidates = path.read_bytes(), []
    if path.is_relative_to(_KERNELS_DIRECTORY) or b"textsum_cli.compilation" in source:
        for module, names in _IMPORT.findall(source):
            base = _KERNELS_DIRECTORY.parent.joinpath(*module.decode().split("."))
            if base.is_dir():
                stems = ["__init__", *re.findall(r"\w+", names.decode())]
                candidates += [base / f"{stem}.py" for stem in stems]
            else:
                candidates.append(base.with_suffix(".py"))
    return xxhash.xxh3_128_digest(source), list(filter(Path.is_file, candidates))


@cache
def _hash_sources(path: Path) -> bytes:
    """Hash the module `path` and its transitive imports."""
    hashes, pending = {}, [path]
    while pending:
        if (path := pending.pop()) not in hashes:
            hashes[path], imports = _read_source(path)
            pending += imports
    return b"".join(sorted(hashes.values()))


class _KernelCache(NullCache):
    def __init__(self, function: Callable) -> None:
        self._function = function
        # Now, because the files can be upgraded while this process runs the imported code.
        self._source_hash = _hash_sources(Path(function.__code__.co_filename))

    @cached_property
    def _numba_cache(self) -> Any:
        return FunctionCache(self._function)

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        key = self._numba_cache._index_key(signature, codegen)
        # The code's hash is omitted, so that a changed kernel replaces its file.
        key_text = f"{signature} {key[1]} {key[2][1]} {sys.implementation.cache_tag}"
        name = f"{Path(self._function.__code__.co_filename).stem}.{self._function.__name__}"
        key_hash = xxhash.xxh3_64_hexdigest(key_text.encode())
        return Path(self._numba_cache.cache_path, f"{name}.{key_hash}.nbc")

    def _compute_checksum(self, payload: bytes) -> bytes:
        versions = f"{numba.__version__} {llvmlite.__version__}".encode()
        return xxhash.xxh3_128_digest(versions + self._source_hash + payload)

    def load_overload(self, signature: Any, context: Any) -> Any:
        initialize_runtime(context)
        try:
            content = self._get_path(signature, context.codegen()).read_bytes()
        except OSError, RuntimeError:  # numba raises RuntimeError if no directory is writable
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._compute_checksum(payload):
            return None
        return self._numba_cache._impl.rebuild(context, loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            if self._numba_cache._impl.check_cachable(compiled):
                # The last item is the helpers' globals. No kernel reads them, and loading them
                # would import much of numba's compiler.
                payload = dumps((*self._numba_cache._impl.reduce(compiled)[:-1], ()))
                with write_cache_file(self._get_path(signature, compiled.codegen)) as file:
                    file.write(self._compute_checksum(payload) + payload)
        except (OSError, RuntimeError) as error:
            log.debug(format_error(error))
            log_once(
                log,
                "The kernel cache is not writable. Set NUMBA_CACHE_DIR to keep compiled kernels.",
            )


def cache_kernel(jit: Callable) -> Callable:
    """Return the decorator `jit`, with this cache in place of numba's `cache=True`."""

    def decorate(function: Callable) -> Any:
        kernel = jit(function)
        kernel._cache = _KernelCache(function)
        return kernel

    return decorate
