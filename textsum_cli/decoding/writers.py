"""The writers of `decode`: a stream, or a resumable file that is renamed on completion."""

import copy
import gzip
import logging
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import TextIO

import msgspec
from msgspec.structs import replace

from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.text_io import STDIN
from textsum_cli.decoding.job_input import update_checksum
from textsum_cli.decoding.statistics import DecodeStatistics
from textsum_cli.errors import UserError
from textsum_cli.output_policy import TEMPORARY_SUFFIX
from textsum_cli.platforms import sync_file
from textsum_cli.storage import (
    copy_permissions,
    lock_output,
    remove_temporary_file,
    replace_file,
    write_bytes_atomically,
    write_file_atomically,
)

log = logging.getLogger(__name__)

COMMIT_INTERVAL_SECONDS = 2
_DESCRIPTOR_PATH = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")


class JobIdentity(msgspec.Struct, frozen=True):
    """What must be unchanged for a job to resume."""

    version: str = ""
    model: str = ""
    settings: str = ""
    columns: str = ""  # the header of the output
    input: int | None = None  # the checksum of all records; None permits changes to unwritten ones


class StreamWriter:
    """Writes to a text stream, and flushes after each row."""

    is_resumable = False

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.is_terminal = stream, stream.isatty()

    def skip_written_records(
        self, identity: JobIdentity, records: Iterator[Record]
    ) -> DecodeStatistics:
        """Consume the `records` that an earlier run of this job wrote; return their statistics."""
        return DecodeStatistics()

    def write_row(self, text: str, record: Record, statistics: DecodeStatistics) -> None:
        """Write `text`, the output for `record`. `statistics` already include that record."""
        self.stream.write(text)
        self.stream.flush()


class _ResumeMarker(msgspec.Struct, frozen=True):
    """Describes the committed prefix of a partial file."""

    identity: JobIdentity = JobIdentity()
    record_count: int = msgspec.field(name="records", default=0)
    byte_count: int = msgspec.field(name="size", default=0)
    checksum: int = 0  # of the written records
    statistics: DecodeStatistics = msgspec.field(default_factory=DecodeStatistics)


class _ResumableFileWriter(StreamWriter):
    """Appends to a hidden partial file, and periodically commits a resume marker beside it."""

    is_terminal, is_resumable = False, True

    def __init__(self, path: Path, overwrite: bool, restart: bool) -> None:
        self._path, self._overwrite, self._restart = path, overwrite, restart
        self._marker, self._has_started = _ResumeMarker(), False
        self._partial_path, self._marker_path = (
            path.with_name(f".{path.name}{infix}{TEMPORARY_SUFFIX}") for infix in ("", ".mark")
        )
        self._file = self._partial_path.open("ab")
        copy_permissions(path, self._partial_path, 0o600)
        with suppress(FileNotFoundError, msgspec.DecodeError):
            marker = msgspec.json.decode(self._marker_path.read_bytes(), type=_ResumeMarker)
            if marker.byte_count <= self._file.tell():
                self._marker = marker
        self._last_commit_time = time.monotonic()

    def skip_written_records(
        self, identity: JobIdentity, records: Iterator[Record]
    ) -> DecodeStatistics:
        marker = self._marker
        # Without an input checksum, a mismatch is found only after `records` are consumed.
        is_verified = identity.input is not None and marker.identity == identity
        if self._restart or (self._overwrite and not is_verified):
            marker = _ResumeMarker()
        if marker.record_count:
            self._check_same_job(identity, islice(records, marker.record_count))
            log.info(f"Resuming {self._path} after {marker.record_count:,} summaries.")
        self._marker, self._has_started = replace(marker, identity=identity), True
        self._commit_marker()  # first, so that a stale marker never describes new content
        self._file.truncate(marker.byte_count)
        return copy.copy(marker.statistics)

    def _check_same_job(self, identity: JobIdentity, written_records: Iterator[Record]) -> None:
        stored = self._marker.identity
        if stored.version != identity.version:
            mismatch = "another version of textsum"
        elif stored.model != identity.model:
            mismatch = f"another model ({stored.model})"
        elif stored.settings != identity.settings:
            mismatch = f"other settings ({stored.settings})"
        elif (
            stored.columns != identity.columns
            or stored.input not in (None, identity.input)
            or self._marker.checksum != reduce(update_checksum, written_records, 0)
        ):
            mismatch = "other input"
        else:
            return
        raise UserError(
            f"{self._path} was started with {mismatch}. Repeat that job unchanged to resume it, "
            "or add --overwrite to restart."
        )

    def write_row(self, text: str, record: Record, statistics: DecodeStatistics) -> None:
        # A single assignment keeps the marker consistent if KeyboardInterrupt is raised.
        self._marker = _ResumeMarker(
            self._marker.identity,
            self._marker.record_count + 1,
            self._marker.byte_count + self._file.write(text.encode()),
            update_checksum(self._marker.checksum, record),
            copy.copy(statistics),
        )
        if time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS:
            self._commit_marker()

    def _commit_marker(self) -> None:
        self._file.flush()
        sync_file(self._file.fileno())
        write_bytes_atomically(self._marker_path, msgspec.json.encode(self._marker))
        self._last_commit_time = time.monotonic()

    def finalize_output(self) -> None:
        """Rename or compress the partial file to the output path."""
        self._commit_marker()
        self._file.close()

        def check_destination() -> None:
            _check_replaceable(self._path, self._overwrite)

        if self._path.suffix.lower() == ".gz":
            with (
                write_file_atomically(self._path, check_destination) as path,
                path.open("wb") as file,
                # Without a name and a timestamp, equal content gives an identical file.
                gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed,
                self._partial_path.open("rb") as uncompressed,
            ):
                shutil.copyfileobj(uncompressed, compressed)
        else:
            replace_file(self._partial_path, self._path, check_destination)
        self._remove_temporary_files()

    def close_after_error(self, error: BaseException) -> None:
        """Commit the written rows for a later resume, or remove the partial file if it has none."""
        if self._file.closed:  # all rows are committed, and only the rename failed
            return
        if self._has_started and isinstance(error, UserError):
            # The user must be able to fix the record that failed, and then resume.
            identity = replace(self._marker.identity, input=None)
            self._marker = replace(self._marker, identity=identity)
        with suppress(OSError), self._file:  # on a full disk, the previous marker stays valid
            if not self._marker.record_count:
                self._file.close()  # Windows cannot delete an open file
                self._remove_temporary_files()
            elif self._has_started:
                self._commit_marker()

    def _remove_temporary_files(self) -> None:
        remove_temporary_file(self._marker_path)
        remove_temporary_file(self._partial_path)


def _check_replaceable(path: Path, overwrite: bool) -> None:
    if path.exists() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists. Specify another file, or add --overwrite.")


@contextmanager
def open_writer(
    path: Path | None, overwrite: bool, restart: bool = False
) -> Iterator[StreamWriter]:
    """Open a writer for `path`, or for standard output if `path` is None or "-".

    `overwrite` replaces a finished file, and the partial file of a different job. `restart`
    also discards the partial file of the same job.
    """
    if path is None or path == STDIN:
        yield StreamWriter(sys.stdout)
    elif _DESCRIPTOR_PATH.fullmatch(str(path)) or (path.exists() and not path.is_file()):
        with path.open("a", encoding="utf-8", newline="\n") as file:
            yield StreamWriter(file)
    else:
        _check_replaceable(path, overwrite)
        with lock_output(path := path.resolve()):
            writer = _ResumableFileWriter(path, overwrite, restart)
            try:
                yield writer
                writer.finalize_output()
            except BaseException as error:
                writer.close_after_error(error)
                raise
