"""Versioned JSON headers, atomic file and directory writes, and inter-process locks."""

import logging
import os
import re
import secrets
import shutil
import stat
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO, ClassVar, Self

import msgspec
lazy import filelock

from textsum_cli import platforms
from textsum_cli.errors import UserError
from textsum_cli.output_policy import (
    TEMPORARY_NAME,
    TEMPORARY_SUFFIX,
    check_replaceable,
    find_foreign_entry,
)

log = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 0.2  # a stale marker file is removed in one attempt, and locked in the next
RENAME_TIMEOUT_SECONDS = 2


class UnsupportedVersionError(UserError):
    """The file has a newer format version than this textsum supports. It is not corrupt."""


class FormatVersion(msgspec.Struct):
    format: str
    version: int


class Header(msgspec.Struct, kw_only=True):
    """The JSON file that identifies the format and describes the contents of a directory."""

    FILE: ClassVar[str]
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 2

    @classmethod
    def exists_in(cls, directory: Path) -> bool:
        """Return whether `directory` has a header in this format, not just the same file name."""
        try:
            header = msgspec.json.decode((directory / cls.FILE).read_bytes(), type=FormatVersion)
        except OSError, msgspec.DecodeError, UnicodeDecodeError:
            return False
        return header.format == cls.FORMAT

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the header in `directory`, and migrate it to the current format version."""
        path = directory / cls.FILE
        try:
            content = path.read_bytes()
            version = msgspec.json.decode(content, type=FormatVersion).version
            if version > cls.VERSION:
                raise UnsupportedVersionError(
                    f"{path} has format version {version}, but this textsum supports versions "
                    f"up to {cls.VERSION}. Upgrade textsum."
                )
            header = msgspec.json.decode(content, type=cls)
            header.migrate(version)
            return header
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            raise UserError(
                f"{directory} is not a {cls.FORMAT} directory: it has no {cls.FILE}."
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is damaged, or not a {cls.FORMAT} file: {error}.") from None

    def migrate(self, version: int) -> None:
        """Update the fields in place, from format `version` to the current format version."""

    def write(self, directory: Path) -> None:
        content = {"format": self.FORMAT, "version": self.VERSION} | msgspec.to_builtins(self)
        write_bytes_atomically(
            directory / self.FILE, msgspec.json.format(msgspec.json.encode(content)) + b"\n"
        )


def compute_checksum(path: Path) -> str:
    """Return the CRC-32 of the file `path`, in hexadecimal."""
    checksum = 0
    with path.open("rb") as file:
        try:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
        except OSError as error:
            error.filename = str(path)  # `read` does not set it
            raise
    return f"{checksum:08x}"


def verify_checksum(path: Path, expected: str | None, hint: str = "Restore it.") -> None:
    """Raise `UserError` unless `path` has the checksum `expected`. None accepts any content."""
    if expected is None:
        return
    try:
        actual = compute_checksum(path)
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {hint}") from None
    if actual != expected:
        raise UserError(f"{path} is damaged: its checksum is {actual}, not {expected}. {hint}")


def _prepare_temporary_path(path: Path) -> Path:
    """Create the parent directory of `path`, and return a unique hidden sibling path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")


def _flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        platforms.sync_file(file.fileno())


def _rename_path(source: Path, destination: Path) -> Path:
    """Like `Path.replace`, but on Windows it retries while either path is open in some process.

    Readers of a header, virus scanners and search indexers hold a file only briefly.
    """
    deadline = time.monotonic() + RENAME_TIMEOUT_SECONDS
    while platforms.IS_WINDOWS and time.monotonic() < deadline:
        with suppress(PermissionError):
            return source.replace(destination)
        time.sleep(0.02)
    return source.replace(destination)


def copy_permissions(source: Path, destination: Path, extra_mode: int = 0) -> None:
    """Give `destination` the mode, owner and group of `source`, as far as that is permitted."""
    if sys.platform == "win32":  # its only mode is read-only, which would prevent the rename
        return
    with suppress(OSError):  # `source` does not exist, or the filesystem has no modes
        status = source.stat()
        for owner in (-1, status.st_uid):  # only root can change the owner
            with suppress(OSError):
                os.chown(destination, owner, status.st_gid)
        destination.chmod(stat.S_IMODE(status.st_mode) | extra_mode)


def replace_file(temporary_path: Path, path: Path, check: Callable[[], None] | None = None) -> None:
    """Rename `temporary_path` to `path`, and keep the permissions of an existing `path`.

    `check` runs immediately before the rename, and raises if `path` must not be replaced.
    """
    _flush_to_disk(temporary_path)
    if check:
        check()
    copy_permissions(path, temporary_path)
    try:
        _rename_path(temporary_path, path)
    except PermissionError as error:
        raise UserError(_format_replace_error(path, error)) from None


def _format_replace_error(path: Path, error: OSError) -> str:
    return f"Cannot replace {path}: {error.strerror}. Check its permissions, and close it if open."


def remove_temporary_file(path: Path) -> None:
    """Delete a temporary file that this process wrote or resumed, if it exists."""
    assert path.name.startswith(".") and path.name.endswith(TEMPORARY_SUFFIX), path
    path.unlink(missing_ok=True)


def remove_empty_file(path: Path) -> None:
    """Delete the marker or lock file `path`, unless it has content."""
    with suppress(OSError):
        if not path.stat().st_size:
            path.unlink()


@contextmanager
def write_file_atomically(path: Path, check: Callable[[], None] | None = None) -> Iterator[Path]:
    """Yield a temporary path, which `replace_file` renames if the block raises no exception."""
    path = path.resolve()
    temporary_path = _prepare_temporary_path(path)
    try:
        temporary_path.touch()
        copy_permissions(path, temporary_path, stat.S_IRUSR | stat.S_IWUSR)
        yield temporary_path
        replace_file(temporary_path, path, check)
    finally:
        remove_temporary_file(temporary_path)


def write_bytes_atomically(path: Path, content: bytes) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def get_cache_directory(name: str) -> Path:
    """Return the user's directory for the cache `name`. It may not exist."""
    if directory := os.environ.get("TEXTSUM_CACHE_DIR"):
        return Path(directory, name)
    default_home = os.path.expanduser("~/.cache")  # noqa: PTH111 (Path raises without a home)
    return Path(os.environ.get("XDG_CACHE_HOME") or default_home, "textsum", name)


@contextmanager
def write_cache_file(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write `path` atomically, but without fsync: its reader must verify a checksum."""
    temporary_path = _prepare_temporary_path(path)
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        temporary_path.replace(path)
    finally:
        remove_temporary_file(temporary_path)


def remove_cache_file(path: Path) -> bool:
    """Delete `path`, and return whether it is absent. Windows cannot delete a mapped file."""
    with suppress(OSError):
        path.unlink(missing_ok=True)
        return True
    return False


@contextmanager
def write_directory_atomically(
    path: Path, header_class: type[Header] | None = None, option: str = "--out"
) -> Iterator[Path]:
    """Yield a temporary directory, which replaces `path` if the block raises no exception.

    `path` must be absent, empty, or an earlier output with the header `header_class`. That is
    checked on entry and again when replacing. `option` is named in error messages.
    """
    header_name = header_class.FILE if header_class else None
    check_replaceable(path, header_name, option)
    path = path.resolve()
    # Names cannot be compared, because the filesystem may ignore their case.
    if path.exists() and any(map(path.samefile, (Path.cwd(), *Path.cwd().parents))):
        raise UserError(
            f"Cannot replace {path}: the working directory is inside it. Specify a subdirectory."
        )
    with lock_output(path):
        remove_stale_temporaries(path.parent, re.escape(path.name))
        temporary_path = _prepare_temporary_path(path)
        temporary_path.mkdir()
        try:
            copy_permissions(path, temporary_path)
            yield temporary_path
            for entry in temporary_path.rglob("*"):
                if entry.is_file():
                    _flush_to_disk(entry)
                copy_permissions(path / entry.relative_to(temporary_path), entry)
        except BaseException:
            shutil.rmtree(temporary_path, ignore_errors=True)
            raise
        _replace_directory(temporary_path, path, header_name, option)


def _replace_directory(new_path: Path, path: Path, header_name: str | None, option: str) -> None:
    previous_path = None
    try:
        check_replaceable(path, header_name, option)
        if path.exists() and platforms.exchange_paths(new_path, path):
            previous_path = new_path
        elif path.exists():
            previous_path = _rename_path(path, _prepare_temporary_path(path))
    except (UserError, PermissionError) as error:
        message = _format_replace_error(path, error) if isinstance(error, OSError) else error
        saved_path = move_aside(new_path, f"{path.name}-new")
        raise UserError(f"{message} The new output is saved in {saved_path}.") from None
    if previous_path != new_path:
        _rename_path(new_path, path)
    if previous_path:
        _remove_detached_directory(previous_path, header_name, path.name)


def _remove_detached_directory(path: Path, header_name: str | None, original_name: str) -> None:
    """Delete the renamed directory `path`, unless a file was added since it was last checked."""
    if entry := find_foreign_entry(path, header_name):
        saved_path = move_aside(path, f"{original_name}-old")
        log.warning(f"{entry} was added to {original_name} during its removal. See {saved_path}.")
    else:
        shutil.rmtree(path, ignore_errors=True)


def remove_directory(path: Path, header_class: type[Header]) -> bool:
    """Delete `path` if textsum wrote all of it, and return whether it did.

    It is renamed first, so that `path` is never a partially deleted directory.
    """
    if path.is_symlink() or not header_class.exists_in(path) or not os.access(path, os.W_OK):
        return False
    if find_foreign_entry(path, header_class.FILE):
        return False
    try:
        detached_path = _rename_path(path, _prepare_temporary_path(path))
    except PermissionError:  # on Windows, while another process reads or maps one of its files
        return False
    _remove_detached_directory(detached_path, header_class.FILE, path.name)
    return True


def move_aside(path: Path, name: str) -> Path:
    """Rename `path` to the sibling `name`, with a numeric suffix if that exists, and return it."""
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return _rename_path(path, next(p for p in map(path.with_name, names) if not os.path.lexists(p)))


def remove_stale_temporaries(directory: Path, name_pattern: str) -> None:
    """Delete what killed processes left while writing the entries that match `name_pattern`.

    The caller must hold the lock for those entries.
    """
    for path in directory.glob(f".*{TEMPORARY_SUFFIX}"):
        if (match := TEMPORARY_NAME.fullmatch(path.name)) and re.fullmatch(name_pattern, match[1]):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold an exclusive inter-process lock for writing `path`, using a sibling lock file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.lock")
    with acquire_lock(
        lock_path, f"Another process is writing {path}. Wait for it, or choose another --out."
    ):
        try:
            yield
        finally:
            remove_empty_file(lock_path)


@contextmanager
def acquire_lock(path: Path, error_message: str) -> Iterator[None]:
    """Lock the file `path`, or raise `UserError(error_message)`.

    The operating system releases the lock if the process terminates. Without flock, the library
    uses a marker file, and can detect a terminated owner only on the same host.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # about the marker file
            lock = filelock.FileLock(path).acquire(timeout=LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise UserError(f"{error_message} If no such process exists, remove {path}.") from None
    except OSError as error:
        raise UserError(
            f"Cannot lock {path}: {error.strerror}. Specify an --out in a writable directory, on "
            "a filesystem that supports locks."
        ) from None
    with lock:
        yield
