"""The rules for what a command may replace or delete. `storage` applies them when it writes.

1. An output is not an input, does not contain one, and is not inside a checkpoint.
2. A directory is replaced or deleted only if textsum wrote every file in it.
"""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import msgspec

from textsum_cli.errors import UserError
from textsum_cli.platforms import is_file_manager_metadata, is_reserved_path, is_same_file

TEMPORARY_SUFFIX = ".partial"
CHECKPOINT_NAME = re.compile(r"step-[0-9]{8,}")
# Group 1 is the name of the file or directory that the temporary path replaces.
TEMPORARY_NAME = re.compile(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(TEMPORARY_SUFFIX)}")

_STANDARD_STREAM = Path("-")
_CHECKPOINT_HEADER = "checkpoint.json"
_VOCAB_FILES = r"(vocab\.json|sentencepiece\.model|tokenizer\.json)"
# Header file -> a pattern for the relative paths of the other entries that textsum writes.
_ENTRY_PATTERNS = {
    "vocab.json": _VOCAB_FILES,
    "manifest.json": rf"vocab(/{_VOCAB_FILES})?|(train|valid|test)\.(source|summary|notes|hashes)"
    r"\.(bin|idx)",
    _CHECKPOINT_HEADER: rf"vocab(/{_VOCAB_FILES})?|(model|optimizer)\.safetensors|trainer\.json"
    r"|sources\.bin",
    "run.json": r"\.lock|timed-out|metrics\.jsonl|tensorboard(/.*)?"
    rf"|{CHECKPOINT_NAME.pattern}(/.*)?",
    "maps.json": "",  # the header lists the files
}
# What a run directory can contain before its header is first written.
_NEW_RUN_ENTRY = re.compile(r"\.lock|\.run\.json\.[0-9a-f]{8}\.partial")


class _HeaderFields(msgspec.Struct):
    format: str
    files: list[str] = []


class _Layout(msgspec.Struct):
    """The entries that textsum writes in one directory."""

    header_name: str
    listed_names: set[str]

    def includes_entry(self, name: str) -> bool:
        """`name` is a relative path, with slashes."""
        if match := TEMPORARY_NAME.fullmatch(name):
            name = match[1]
        pattern = _ENTRY_PATTERNS[self.header_name]
        return name in self.listed_names or bool(re.fullmatch(pattern, name))


def _read_layout(directory: Path, header_names: Iterable[str] = _ENTRY_PATTERNS) -> _Layout | None:
    """Return the layout of `directory`, if one of `header_names` in it is a textsum header."""
    for name in header_names:
        try:
            header = msgspec.json.decode((directory / name).read_bytes(), type=_HeaderFields)
        except OSError, ValueError, msgspec.DecodeError:
            continue
        if header.format.startswith("textsum "):
            return _Layout(name, {name, *header.files})
    return None


def _iterate_entries(directory: Path) -> Iterator[Path]:
    """Yield all paths below `directory`. Unlike `rglob`, raise if a directory is unreadable."""
    for path in sorted(directory.iterdir()):
        yield path
        if path.is_dir(follow_symlinks=False):
            yield from _iterate_entries(path)


def find_foreign_entry(directory: Path, header_name: str | None) -> Path | None:
    """Return the relative path of an entry of `directory` that textsum did not write, if any.

    `header_name` is the header file of the expected directory type. Without that header, every
    entry is foreign.
    """
    layout = _read_layout(directory, [header_name]) if header_name else None
    for path in _iterate_entries(directory):
        relative_path = path.relative_to(directory)
        if is_file_manager_metadata(path.name) and path.is_file():
            continue
        if not layout and header_name == "run.json" and _NEW_RUN_ENTRY.fullmatch(path.name):
            continue
        is_link = path.is_symlink() or path.is_junction()
        if not layout or is_link or not layout.includes_entry(relative_path.as_posix()):
            return relative_path
    return None


def check_replaceable(directory: Path, header_name: str | None, option: str = "--out") -> None:
    """Raise `UserError` unless `directory` is absent, empty, or an output with `header_name`."""
    if not directory.exists():
        return
    hint = f"Specify a new or empty directory with {option}."
    if not directory.is_dir():
        raise UserError(f"{directory} is a file, not a directory. {hint}")
    if not os.access(directory, os.W_OK):
        raise UserError(f"{directory} is write-protected. {hint}")
    if entry := find_foreign_entry(directory, header_name):
        raise UserError(
            f"{directory} exists and contains files that this command may not replace ({entry}). "
            f"{hint}"
        )


def check_output_path(
    path: Path | None, input_paths: Iterable[Path | None], option: str = "--out"
) -> None:
    """Raise `UserError` if writing the file or directory `path` can damage an input or a model.

    A `path` of None or "-" is standard output. An input of "-" is standard input, and inputs that
    are None or do not exist, such as hub ids, are ignored.
    """
    hint = f"Specify another path with {option}."
    inputs = [input_path for input_path in input_paths if input_path]
    if path and path != _STANDARD_STREAM:
        if is_reserved_path(path):
            raise UserError(f"{path} has a name or a character that Windows reserves. {hint}")
        _check_enclosing_directories(path, hint)
    if not (status := _get_status(path or _STANDARD_STREAM, sys.stdout)):
        return
    name = "Standard output" if path in (None, _STANDARD_STREAM) else path
    for input_path in inputs:
        if stat.S_ISDIR(status.st_mode) and input_path.exists():
            resolved_path = input_path.resolve()
            candidates: Iterable[Path] = (resolved_path, *resolved_path.parents)
        elif stat.S_ISREG(status.st_mode) and status.st_size:
            candidates = _iterate_input_files(input_path)
        else:  # a pipe, a device or an empty file has no content to lose
            continue
        for candidate in candidates:
            if (other := _get_status(candidate, sys.stdin)) and is_same_file(status, other):
                raise UserError(
                    f"{name} is or contains an input of this command ({input_path}). {hint}"
                )


def _check_enclosing_directories(path: Path, hint: str) -> None:
    resolved_path = path.resolve()
    for directory in resolved_path.parents:
        layout = _read_layout(directory)
        if layout and layout.header_name == _CHECKPOINT_HEADER:
            raise UserError(f"{path} is inside the checkpoint {directory}. {hint}")
        # In lowercase, because the filesystems of Windows and macOS ignore case.
        if layout and layout.includes_entry(
            resolved_path.relative_to(directory).as_posix().lower()
        ):
            raise UserError(f"{path} is reserved for the contents of {directory}. {hint}")


def _iterate_input_files(path: Path) -> Iterator[Path]:
    """Yield `path`, and the files below it unless it is a textsum directory, which lists them."""
    yield path
    if path.is_dir() and not _read_layout(path):
        yield from path.rglob("*")


def _get_status(path: Path, stream: TextIO | None) -> os.stat_result | None:
    """Return the status of `path`, or of `stream` if `path` is "-"."""
    try:
        return os.fstat(stream.fileno()) if stream and path == _STANDARD_STREAM else path.stat()
    except OSError, ValueError:
        return None
