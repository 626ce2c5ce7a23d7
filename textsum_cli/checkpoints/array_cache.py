"""A bounded, optional cache of arrays that are derived from a model: any failure is a miss."""

import logging
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from textsum_cli.checkpoints.array_file import ArrayGroup, map_array_file, write_array_file
from textsum_cli.errors import UserError
from textsum_cli.output_policy import TEMPORARY_NAME
from textsum_cli.storage import get_cache_directory, remove_cache_file

log = logging.getLogger(__name__)

SIZE_VARIABLE, DEFAULT_SIZE_GB = "TEXTSUM_CACHE_GB", 10
STALE_TEMPORARY_SECONDS = 600  # without a write, after which its process is taken to be killed
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.arrays")


def hash_source_code(*patterns: str) -> bytes:
    """Hash the files of this package that match the glob `patterns`.

    Call it on import, because the files can be upgraded while a server runs the imported code.
    """
    digest = xxhash.xxh3_128()
    for pattern in patterns:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            digest.update(path.read_bytes())
    return digest.digest()


def get_size_limit() -> int:
    """Return the maximum size of the cache in bytes. 0 disables it."""
    text = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_SIZE_GB)
    with suppress(ValueError, OverflowError):
        if (limit := int(float(text) * 10**9)) >= 0:
            return limit
    raise UserError(
        f"{SIZE_VARIABLE} is '{text}'. Set it to a number of gigabytes, or to 0 for no cache."
    )


class CacheEntry:
    """The file for `description`. With another `version` it is a miss, and is then replaced."""

    def __init__(self, description: str, version: bytes) -> None:
        name = xxhash.xxh3_128_hexdigest(ascii(description).encode())
        self._path = get_cache_directory("models") / f"{name}.arrays"
        self._key = version + name.encode()

    def load_groups(self) -> dict[str, ArrayGroup] | None:
        if groups := map_array_file(self._path, self._key):
            with suppress(OSError):
                os.utime(self._path)  # the time of the last use, for eviction
        return groups

    def save_groups(self, groups: dict[str, ArrayGroup], content_name: str) -> None:
        """Store `groups`, or log why `content_name` cannot be stored."""
        sizes = {a.ctypes.data: a.nbytes for _, arrays in groups.values() for a in arrays.values()}
        size, limit, directory = sum(sizes.values()), get_size_limit(), self._path.parent
        reason = None
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            if size > limit:
                reason = f"the size exceeds {SIZE_VARIABLE}={limit / 10**9:g}"
            elif shutil.disk_usage(directory).free < 2 * size:  # never fill the disk
                reason = "the disk is nearly full"
            else:
                remove_cache_file(self._path)
                _evict_files(directory, limit - size)
                write_array_file(self._path, self._key, groups)
                _evict_files(directory, limit)  # other processes may have written meanwhile
        except OSError as error:
            reason = error.strerror
        if reason:
            log.info(
                f"Cannot cache {content_name} ({size / 10**6:,.0f} MB) in {directory}: {reason}. "
                f"Set TEXTSUM_CACHE_DIR to move the cache, or {SIZE_VARIABLE} to change its size."
            )


def _evict_files(directory: Path, max_size: int) -> None:
    """Delete stale temporary files, and the least recently used files beyond `max_size` bytes."""
    entries = []
    for path in directory.iterdir():
        temporary_match = TEMPORARY_NAME.fullmatch(path.name)
        if _FILE_NAME.fullmatch(temporary_match[1] if temporary_match else path.name):
            with suppress(FileNotFoundError):  # another process deleted it
                status = path.stat()
                if not temporary_match:
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif status.st_mtime < time.time() - STALE_TEMPORARY_SECONDS:
                    remove_cache_file(path)
    total_size = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total_size > max_size and remove_cache_file(path):
            total_size -= size
