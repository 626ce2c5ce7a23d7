"""A file of arrays that is mapped into memory, and rejected whole if any byte is wrong.

| checksum of the key and the rest | header size | JSON header | array | array | ...

Each array starts at a multiple of 64 bytes, for SIMD loads, which safetensors does not guarantee.
"""

import math
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from textsum_cli.storage import write_cache_file

_CHECKSUM_BYTES, _PREFIX_BYTES, _ALIGNMENT = 16, 24, 64
# Linux caches a write of an aligned block as one huge page, which saves the GEMMs TLB misses.
_BLOCK_BYTES = 2**21


class ArrayGroup(NamedTuple):
    type_name: str  # tells the reader what to build from `arrays`
    arrays: dict[str, np.ndarray]


class _ArrayInfo(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the end of the header


type _Header = dict[str, tuple[str, dict[str, _ArrayInfo]]]


def _serialize_groups(groups: dict[str, ArrayGroup]) -> list[np.ndarray]:
    """Return the file's bytes after the checksum, in parts. A shared array is stored once."""
    header: _Header = {}
    offsets: dict[tuple, int] = {}
    parts, size = [], 0
    for name, (type_name, arrays) in groups.items():
        header[name] = type_name, {}
        for array_name, array in arrays.items():
            identity = array.ctypes.data, array.shape, array.strides, array.dtype
            if identity not in offsets:
                offsets[identity], padding = size, np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)
                parts += [array.ravel().view(np.uint8), padding]
                size += array.nbytes + len(padding)
            info = _ArrayInfo(array.dtype.str, array.shape, offsets[identity])
            header[name][1][array_name] = info
    text = msgspec.json.encode(header)
    text += b" " * (-(_PREFIX_BYTES + len(text)) % _ALIGNMENT)
    return [np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8), *parts]


def _iterate_blocks(parts: list[np.ndarray]) -> Iterator[memoryview]:
    """Yield the concatenation of `parts` in blocks, which share one buffer."""
    block, size = np.empty(_BLOCK_BYTES, np.uint8), 0
    for part in parts:
        while count := min(len(part), _BLOCK_BYTES - size):
            block[size : size + count], part, size = part[:count], part[count:], size + count
            if size == _BLOCK_BYTES:
                yield block.data
                size = 0
    yield block[:size].data


def write_array_file(path: Path, key: bytes, groups: dict[str, ArrayGroup]) -> None:
    """Write `groups` atomically, so that only the current user can read them, with `key`."""
    parts, checksum = _serialize_groups(groups), xxhash.xxh3_128(key)
    for part in parts:
        checksum.update(part.data)
    with write_cache_file(path, 0o600) as file:
        file.writelines(_iterate_blocks([np.frombuffer(checksum.digest(), np.uint8), *parts]))


def map_array_file(path: Path, key: bytes) -> dict[str, ArrayGroup] | None:
    """Return the groups, or None if `path` is unreadable, damaged, or of another key or user.

    The arrays are copy-on-write, since numba compiles a kernel again for read-only arrays.
    """
    try:
        with path.open("rb") as file:
            if sys.platform != "win32" and os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError, ValueError:  # an empty file cannot be mapped
        return None
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            content.madvise(mmap.MADV_HUGEPAGE)
    checksum = xxhash.xxh3_128(key)
    checksum.update(memoryview(content)[_CHECKSUM_BYTES:])
    if checksum.digest() != content[:_CHECKSUM_BYTES]:
        return None
    start = _PREFIX_BYTES + int.from_bytes(content[_CHECKSUM_BYTES:_PREFIX_BYTES], "little")

    def view_array(info: _ArrayInfo) -> np.ndarray:
        array = np.frombuffer(content, info.dtype, math.prod(info.shape), start + info.offset)
        return array.reshape(info.shape)

    header = msgspec.json.decode(content[_PREFIX_BYTES:start], type=_Header)
    return {
        name: ArrayGroup(type_name, {key: view_array(info) for key, info in infos.items()})
        for name, (type_name, infos) in header.items()
    }
