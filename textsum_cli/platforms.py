"""The rules of Windows and macOS that differ from Linux's, for files, signals and commands."""

import errno
import ntpath
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
lazy import ctypes
lazy import fcntl
lazy import shlex
lazy import signal
lazy import subprocess

IS_WINDOWS, IS_MACOS = sys.platform == "win32", sys.platform == "darwin"

_FILE_MANAGER_NAMES = {".ds_store", "icon\r", "thumbs.db", "desktop.ini"}
_AT_FDCWD = -100  # Linux's
_RENAME_EXCHANGE = 2  # macOS's RENAME_SWAP has the same value


def is_file_manager_metadata(name: str) -> bool:
    """Return whether `name` is a file that macOS or Windows adds to a directory by itself."""
    return name.lower() in _FILE_MANAGER_NAMES or name.startswith("._")


def is_same_file(first: os.stat_result, second: os.stat_result) -> bool:
    """Like `os.path.samestat`, but false for inode 0, which Windows gives all pipes and devices."""
    return first.st_ino != 0 and os.path.samestat(first, second)


def is_reserved_path(path: Path) -> bool:
    """Return whether Windows forbids creating `path`, as in `a?b`, `a:b`, `aux` or `a.`."""
    return IS_WINDOWS and ntpath.isreserved(path) and not path.exists()  # NUL exists


def is_broken_pipe(error: OSError) -> bool:
    """Return whether `error` is Windows' report of a closed standard output, which is EINVAL."""
    if IS_WINDOWS and error.errno == errno.EINVAL and not error.filename:
        with suppress(OSError, ValueError):
            return not (sys.stdout.isatty() or os.fstat(sys.stdout.fileno()).st_ino)
    return False


def sync_file(descriptor: int) -> None:
    """Write a file's data to the disk. On macOS, `fsync` leaves it in the drive's cache."""
    if IS_MACOS and sys.platform != "win32":  # the second test is for mypy
        with suppress(OSError):  # network filesystems may lack it
            fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009 (only on macOS)
            return
    os.fsync(descriptor)


def exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths atomically, and return whether the system and the filesystem support that."""
    if IS_WINDOWS:
        return False
    library = ctypes.CDLL(None)
    with suppress(AttributeError):
        if IS_MACOS:
            return not library.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE)
        return not library.renameat2(
            _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
        )
    return False


def list_stop_signals() -> list[int]:
    """Windows cannot send SIGTERM to a handler. Its equivalent is SIGBREAK, from Ctrl-Break."""
    names = "SIGINT", "SIGTERM", "SIGBREAK"
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def format_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, with the slashes that every system accepts."""
    try:
        return os.path.relpath(path, start).replace(os.sep, "/")
    except ValueError:  # Windows has no relative path between drives
        return path.as_posix()


def format_command(arguments: Iterable[object]) -> str:
    """Join `arguments`, quoted for the shell. cmd.exe does not accept single quotes."""
    words = list(map(str, arguments))
    return subprocess.list2cmdline(words) if IS_WINDOWS else shlex.join(words)
