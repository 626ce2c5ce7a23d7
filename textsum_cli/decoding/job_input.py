"""The input of a decoding job: its records, and the properties that need a complete pass."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from textsum_cli.data.inputs import open_records
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.file_groups import create_file_group
from textsum_cli.data.readers.text_io import STDIN, get_display_name
from textsum_cli.data.shards import Manifest
from textsum_cli.decoding.formats import get_csv_fields
from textsum_cli.errors import UserError
from textsum_cli.settings import ReadSettings

_DEFAULT_SETTINGS = ReadSettings()


def update_checksum(checksum: int, record: Record) -> int:
    """Add each field of `record` that can affect the output to the CRC-32 `checksum`."""
    fields = record.id, record.source, record.title, str(record.columns), *record.references
    return zlib.crc32("\0".join((*fields, "\0")).encode(errors="replace"), checksum)


class JobInput:
    """An opened input. Iterate over it once.

    `record_count`, `checksum` and `columns` describe the complete input, if they are known.
    """

    def __init__(
        self,
        open_input: Callable[[], Iterable[Record]],
        description: str,
        path: Path | None = None,
        settings: ReadSettings = _DEFAULT_SETTINGS,
        whole_file: bool = False,
    ) -> None:
        """Read the first record, so that a wrong format or field fails before a model loads."""
        self._open_records, self.description = open_input, description
        self.path, self.settings, self.whole_file = path, settings, whole_file
        self.name = get_display_name(path) if path else description
        self.is_pipe = path is not None and (path == STDIN or not (path.is_file() or path.is_dir()))
        records = self._open_records()
        self.record_count = len(records) if isinstance(records, Sized) else None
        iterator = iter(records)
        head = list(islice(iterator, 1))
        self._records: Iterable[Record] = chain(head, iterator)
        # With the file's bytes, this determines the records. An id can contain the path.
        self._read_options = repr((settings, description, whole_file, [r.id for r in head]))
        self.checksum: int | None = None
        self.columns: list[str] = []
        self._keeps_columns = False

    @classmethod
    def from_path(
        cls, path: Path, split: str | None, whole_file: bool, settings: ReadSettings
    ) -> JobInput:
        split = split or ("test" if Manifest.exists_in(path) else None)
        name = get_display_name(path)
        open_input = partial(
            open_records, path, settings, ("source",), split, whole_file, require_split=True
        )
        description = f"the {split} split of {name}" if split else name
        return cls(open_input, description, path, settings, whole_file)

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> JobInput:
        """Return the input of `summarize`, whose ids are paths."""
        name = get_display_name(Path(records[0].id))
        description = name if len(records) == 1 else f"{len(records):,} documents"
        return cls(lambda: records, description)

    def __iter__(self) -> Iterator[Record]:
        return self._drop_unused_columns(self._records)

    def _drop_unused_columns(self, records: Iterable[Record]) -> Iterator[Record]:
        return (r if self._keeps_columns else r._replace(columns=None) for r in records)

    def keep_columns(self) -> None:
        """Keep each record's columns, which are otherwise dropped."""
        self._keeps_columns = True

    def compute_checksum(self) -> None:
        """Set `checksum`, unless the input is a pipe. A file is not parsed for this."""
        if not self.path or (self.path != STDIN and self.path.is_dir()):
            self._scan_records(self._open_records())
        elif self.path != STDIN and self.path.is_file():
            self.checksum = zlib.crc32(self._read_options.encode())
            for path in create_file_group(self.path).paths:
                with path.open("rb") as file:
                    while block := file.read(2**20):
                        self.checksum = zlib.crc32(block, self.checksum)

    def collect_columns(self) -> None:
        """Set `columns` and `checksum`, and keep each record's columns. A pipe is buffered."""
        self.keep_columns()
        if not self.is_pipe:
            self._scan_records(self._open_records())
            return
        buffered: list[Record] = []
        try:
            buffered.extend(self._records)
        except UserError as error:
            self._records = chain(buffered, _raise_on_iteration(error))
        else:
            self._records = buffered
        self._scan_records(buffered)

    def _scan_records(self, records: Iterable[Record]) -> None:
        columns: dict[str, object] = {}
        checksum = record_count = 0
        with suppress(UserError):  # raised again after the preceding records are written
            for record in self._drop_unused_columns(records):
                checksum, record_count = update_checksum(checksum, record), record_count + 1
                columns |= get_csv_fields(record) if self._keeps_columns else {}
            self.checksum, self.record_count = checksum, record_count
        self.columns = list(columns)


def _raise_on_iteration(error: UserError) -> Iterator[Record]:
    yield from ()
    raise error
