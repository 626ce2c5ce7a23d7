"""Readers for JSON Lines, and for JSON documents of any size."""

import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import msgspec

from textsum_cli.data.readers import Row, Rows, json_layouts, tables
from textsum_cli.data.readers.split_names import parse_split_name
from textsum_cli.data.readers.text_io import MAX_LINE_CHARACTERS, create_encoding_error, open_text
from textsum_cli.errors import UserError

LINE_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (*LINE_SUFFIXES, ".json")
_LENIENT_DECODER = json.JSONDecoder(strict=False)  # accepts control characters in strings
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_CHUNK_CHARACTERS = 1 << 16
_FORMAT_HINT = 'Each record must be one object, such as {"source": "...", "summary": "..."}.'


def _describe_parse_error(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return f"contains an unpaired UTF-16 surrogate (U+{ord(error.object[error.start]):04X})"
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return f"not valid JSON ({getattr(error, 'msg', error)})"


def _reject_unpaired_surrogates(value: Any) -> Any:
    """Return `value`, or raise UnicodeEncodeError if a string in it is not encodable as UTF-8."""
    msgspec.json.encode(value)
    return value


def _parse_line(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:  # the json module is slower, but accepts NaN and unescaped tabs
        return _reject_unpaired_surrogates(_LENIENT_DECODER.decode(line))


def _parse_lines(file_name: str, lines: Iterable[str]) -> Rows:
    """Yield one row per non-blank line."""
    for line_number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        try:
            row, message = _parse_line(line), "not a JSON object"
        except (ValueError, RecursionError) as error:
            row, message = None, _describe_parse_error(error)
        if not isinstance(row, dict):
            row = UserError(f"{file_name}, line {line_number}: {message}. {_FORMAT_HINT}")
        yield line_number, row


def parse_json_lines(
    file_name: str, lines: Iterable[str], field_names: Collection[str], allow_data_frame: bool
) -> Rows:
    """Yield one row per non-blank line, or the records that the only line contains."""
    rows = _parse_lines(file_name, lines)
    if not (head := [*islice(rows, 1)]):
        return
    # Look ahead only for a possible container, because a pipe blocks until its next line.
    if isinstance(value := head[0][1], dict):
        extract_records = partial(
            json_layouts.extract_records, value, file_name, field_names, True, allow_data_frame
        )
        try:
            is_container = extract_records() is not None
        except UserError:  # raised again below, if the line is the only one
            is_container = True
        head += islice(rows, is_container)
        if is_container and len(head) == 1:
            yield from _convert_values(file_name, extract_records() or (), field_names)
            return
    yield from chain(head, rows)


def is_document_start(line: str) -> bool:
    """Return whether the first `line` of JSON text starts an array or a multi-line object."""
    return line.startswith("[") or line.endswith(("[", "{", ","))


def is_json_document(path: Path, encoding: str) -> bool:
    """Return whether the JSON file `path` must be parsed by value, rather than by line."""
    with open_text(path, encoding) as file:
        try:
            line = file.read(1000).lstrip()
            if not line.startswith("[") and "\n" not in line:
                line += file.readline(MAX_LINE_CHARACTERS)
        except UnicodeError:
            raise create_encoding_error(path, encoding, "line 1") from None
    return len(line) > MAX_LINE_CHARACTERS or is_document_start(
        re.split("[\r\n]", line, maxsplit=1)[0].strip()
    )


class _StreamingParser:
    """An iterable of the records in JSON text, which buffers one value at a time.

    ijson is not a substitute: it rejects NaN and unescaped tabs, which exported data often
    contains, and its C backend silently replaces unpaired surrogates.
    """

    def __init__(
        self, file_name: str, read_text: Callable[[int], str], field_names: Collection[str]
    ) -> None:
        self._file_name, self._read_text, self._field_names = file_name, read_text, field_names
        self._buffer, self._offset = "", 0

    def _fill_buffer(self) -> bool:
        """Read another chunk. Return False at the end of the file or at the length limit."""
        self._buffer, self._offset = self._buffer[self._offset :], 0
        if len(self._buffer) > MAX_LINE_CHARACTERS:
            return False
        self._buffer += (chunk := self._read_text(max(_CHUNK_CHARACTERS, len(self._buffer))))
        return bool(chunk)

    def _peek_character(self) -> str:
        """Skip separators and return the next character, or "" at the end of the file."""
        while True:
            self._offset = _SEPARATORS.match(self._buffer, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def _consume_character(self, character: str) -> bool:
        if is_match := self._peek_character() == character:
            self._offset += 1
        return is_match

    def _parse_value(self) -> Any:
        self._peek_character()
        while True:
            try:
                value, end = _LENIENT_DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError:
                if not self._fill_buffer():
                    raise
                continue
            length = end - self._offset
            # A number at the end of the buffer may continue in the next chunk.
            is_cut = type(value) in (int, float) and end + 2 >= len(self._buffer)
            if not (is_cut and self._fill_buffer()):
                self._offset += length
                return _reject_unpaired_surrogates(value)

    def _parse_elements(self) -> Iterator[Any]:
        while not self._consume_character("]"):
            yield self._parse_value()

    def _parse_large_wrapper(self, error: Exception) -> Iterator[Any]:
        """Stream the records of an object that exceeds the buffer. Raise `error` if it has none."""
        keys: list[str] = []
        while not self._consume_character("}"):
            if not isinstance(key := self._parse_value(), str) or not self._consume_character(":"):
                raise error
            is_streamed = json_layouts.is_wrapper_key(key) and self._consume_character("[")
            if is_streamed or (
                json_layouts.is_object_list(member := self._parse_value())
                and tables.count_field_names(member[0], self._field_names)
            ):
                keys.append(key)
                if len(keys) > 1 and not all(map(parse_split_name, keys)):
                    raise json_layouts.create_several_lists_error(self._file_name, keys)
                if not is_streamed:
                    raise error
                yield from (json_layouts.add_split_field(x, key) for x in self._parse_elements())
        if not keys:
            raise error

    def __iter__(self) -> Iterator[Any]:
        for value_index in count():
            if not self._peek_character():
                return
            if self._consume_character("["):
                for element in self._parse_elements():
                    if value_index and not isinstance(element, dict):
                        raise UserError(f"{self._file_name} has several arrays. {_FORMAT_HINT}")
                    yield element
                continue
            try:
                value = self._parse_value()
            except json.JSONDecodeError as error:
                if len(self._buffer) <= MAX_LINE_CHARACTERS or not self._consume_character("{"):
                    raise
                yield from self._parse_large_wrapper(error)
                continue
            records = None
            if isinstance(value, dict):
                is_only_value = value_index == 0 and not self._peek_character()
                records = json_layouts.extract_records(
                    value, self._file_name, self._field_names, is_only_value
                )
            yield from [value] if records is None else records


def _convert_values(file_name: str, values: Iterable[Any], field_names: Collection[str]) -> Rows:
    """Yield one row per value. A string is a source, and arrays are the rows of a table."""

    def create_error(record_number: int) -> UserError:
        return UserError(f"{file_name}, record {record_number}: not a JSON object. {_FORMAT_HINT}")

    numbered_values = enumerate(values, 1)
    for record_number, value in numbered_values:
        if record_number == 1 and isinstance(value, list):
            cell_rows = (
                (number, cells if isinstance(cells, list) else create_error(number))
                for number, cells in chain([(1, value)], numbered_values)
            )
            yield from tables.parse_cell_rows(file_name, "record", cell_rows, field_names)
        else:
            row: Row = {"source": value} if isinstance(value, str) else value
            yield record_number, row if isinstance(row, dict) else create_error(record_number)


def _parse_document(
    file_name: str, read_text: Callable[[int], str], field_names: Collection[str]
) -> Rows:
    record_number = 0
    values = _StreamingParser(file_name, read_text, field_names)
    try:
        for record_number, row in _convert_values(file_name, values, field_names):
            yield record_number, row
    except UnicodeDecodeError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{file_name}, record {record_number + 1}: {_describe_parse_error(error)}, or longer "
            f"than {MAX_LINE_CHARACTERS:,} characters. {_FORMAT_HINT}"
        ) from None


def parse_json_document(file_name: str, lines: Iterator[str], field_names: Collection[str]) -> Rows:
    """Yield one row per record of the JSON document in `lines`."""

    def read_text(min_length: int) -> str:
        chunk = io.StringIO()
        for line in lines:
            chunk.write(line + "\n")
            if chunk.tell() >= min_length:
                break
        return chunk.getvalue()

    return _parse_document(file_name, read_text, field_names)


def read_json_document(path: Path, encoding: str, field_names: Collection[str]) -> Rows:
    """Yield one row per record of the JSON file `path`, whose lines may have any length."""
    with open_text(path, encoding) as file:
        try:
            yield from _parse_document(str(path), file.read, field_names)
        except UnicodeDecodeError:
            raise create_encoding_error(path, encoding, "line 1") from None
