"""Reading bytes, text and lines from a file, a gzip file or standard input."""

import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, BinaryIO, TextIO
from zipfile import ZipInfo

from textsum_cli.errors import UserError, format_error

STDIN = Path("-")
MAX_LINE_CHARACTERS = 32_000_000
MAX_BUFFERED_BYTES = 2**29  # of a document from a pipe or a gzip file
_CHUNK_CHARACTERS = 2**15  # each read allocates this much, which a short file pays for too
ENCODING_HINT = "Specify its encoding with --encoding, such as gb18030, utf-16 or cp1252."


def get_display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a trailing .gz."""
    stem, _, suffix = path.name.lower().removesuffix(".gz").rpartition(".")
    return f".{suffix}" if stem and suffix else ""


def is_regular_file(path: Path) -> bool:
    """Return whether `path` can be read repeatedly, unlike a pipe or standard input."""
    return path != STDIN and path.is_file()


def require_input(path: Path) -> None:
    if path != STDIN and not path.exists():
        raise UserError(f"{path} does not exist.")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else opener(path, "rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(
            f"{path} is a truncated or invalid gzip file: {error}. Copy it again."
        ) from None


def peek_bytes(file: Any, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes of the binary `file` without advancing its position."""
    if isinstance(file, io.BytesIO):
        return bytes(file.getbuffer()[file.tell() :][:byte_count])
    return bytes(file.peek(byte_count)[:byte_count])


def _is_stream(file: BinaryIO) -> bool:
    """Return whether `file` is a pipe or a terminal. On Windows, those claim to be seekable."""
    try:
        return not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except OSError:  # it has no descriptor
        return not file.seekable()


def count_available_lines(path: Path, limit: int) -> int:
    """Return how many lines, up to `limit`, can be read without waiting for a writer.

    It waits for the first bytes of standard input, and must be called before that is read.
    """
    if path != STDIN or not _is_stream(sys.stdin.buffer):
        return limit
    return min(limit, len(peek_bytes(sys.stdin.buffer, sys.maxsize).splitlines()))


@contextmanager
def open_binary_format(path: Path, format_name: str) -> Iterator[BinaryIO]:
    """Open `path`, and convert any exception raised while parsing it into a UserError."""
    with open_bytes(path) as file:
        try:
            yield file
        except UserError, MemoryError:
            raise
        except Exception as error:  # the parsers raise many exception types on corrupt input
            raise UserError(
                f"{path} is corrupt, or is not {format_name} ({format_error(error)})."
            ) from None


@contextmanager
def open_seekable(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for random access. A pipe or a gzip file is read into memory."""
    try:
        with open_bytes(path) as file:
            if is_regular_file(path) and path.suffix.lower() != ".gz":
                yield file
                return
            buffer = io.BytesIO()
            while chunk := file.read(2**20):
                if buffer.write(chunk) and buffer.tell() > MAX_BUFFERED_BYTES:
                    raise UserError(
                        f"{get_display_name(path)} exceeds the limit of "
                        f"{MAX_BUFFERED_BYTES // 2**20} MiB for a piped or gzipped document."
                    )
            buffer.seek(0)
            yield buffer
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None


def check_uncompressed_size(
    entries: Iterable[ZipInfo], max_bytes: int, subject: str, hint: str
) -> None:
    """Raise UserError for a ZIP bomb. zipfile never returns more than an entry's declared size."""
    if sum(entry.file_size for entry in entries) > max_bytes:
        message = f"{subject} exceeds the limit of {max_bytes // 2**20:,} MiB uncompressed. {hint}"
        raise UserError(message.lstrip())


def _wrap_binary_file(file: Any, encoding: str, newline: str | None) -> io.TextIOWrapper:
    """Return a decoder for `file`. A byte order mark takes precedence over `encoding`."""
    marked_encoding = json.detect_encoding(peek_bytes(file, 4))
    if marked_encoding in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = marked_encoding
    try:
        return io.TextIOWrapper(file, encoding=encoding, newline=newline)
    except LookupError:
        raise UserError(f"--encoding {encoding} is not a known text encoding.") from None


def decode_text(path: Path, binary_file: IO[bytes], encoding: str) -> str:
    """Return all of `binary_file`, the seekable content of `path`, with normalized newlines."""
    binary_file.seek(0)
    file, file_name = _wrap_binary_file(binary_file, encoding, None), get_display_name(path)
    try:
        chunks = iter(partial(file.read, _CHUNK_CHARACTERS), "")
        text = "".join(islice(chunks, MAX_LINE_CHARACTERS // _CHUNK_CHARACTERS + 1))
    except UnicodeError:
        raise UserError(f"{file_name} is not {encoding} text. {ENCODING_HINT}") from None
    finally:
        file.detach()
    if "\0" in text:
        raise UserError(
            f"{file_name} contains a NUL character, so it is not {encoding} text. {ENCODING_HINT}"
        )
    if len(text) > MAX_LINE_CHARACTERS:
        raise UserError(
            f"{file_name} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters for a "
            "document."
        )
    return text


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open `path` as text. A byte order mark takes precedence over `encoding`."""
    with open_bytes(path) as binary_file:
        file = _wrap_binary_file(binary_file, encoding, "\n")
        try:
            yield file
        finally:
            if not file.closed:
                file.detach()  # closing the wrapper would also close standard input


def read_lines(
    path: Path, encoding: str, encoding_hint: str = ENCODING_HINT, allow_cr_newlines: bool = False
) -> Iterator[str]:
    """Yield the lines of `path` without their terminators.

    Only a line feed terminates a line, so that line-aligned files remain aligned. With
    `allow_cr_newlines`, a file without any line feed is split at carriage returns.
    `encoding_hint` is appended to the message of a decoding error.
    """
    line_number, file_name = 0, get_display_name(path)
    with open_text(path, encoding) as file:
        try:
            for line_number, line in enumerate(
                iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1
            ):
                if "\0" in line:
                    raise UserError(
                        f"{file_name}, line {line_number}: contains a NUL character, so the file "
                        f"is not {encoding} text. {encoding_hint}"
                    )
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{file_name}, line {line_number}: longer than the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters. Put one document on each line."
                    )
                # Concatenated files can have a byte order mark on any line.
                text = line.removeprefix("\ufeff").rstrip("\r\n")
                if line_number > 1 or line.endswith("\n") or "\r" not in text:
                    yield text
                elif allow_cr_newlines:
                    yield from text.split("\r")
                else:
                    raise UserError(
                        f"{file_name} has carriage returns but no line feed, so its line "
                        "boundaries are ambiguous. Save it with LF or CRLF line endings."
                    )
        except UnicodeError:
            raise create_encoding_error(
                path, encoding, f"line {line_number + 1}", encoding_hint
            ) from None


def create_encoding_error(
    path: Path, encoding: str, position: str, hint: str = ENCODING_HINT
) -> UserError:
    """Return the error for undecodable bytes. Buffering makes `position` a lower bound."""
    return UserError(
        f"{get_display_name(path)} is not {encoding} text (at or after {position}). {hint}"
    )
