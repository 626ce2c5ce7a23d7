"""File format detection, and reading records from one file or from line-aligned files."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from textsum_cli.data.readers import (
    ALL_COLUMNS,
    Rows,
    arrow_tables,
    json_rows,
    legacy_formats,
    plain_text,
    tables,
    workbooks,
)
from textsum_cli.data.readers.documents.detection import WHOLE_FILE_SUFFIXES, is_formatted_document
from textsum_cli.data.readers.documents.reader import read_document
from textsum_cli.data.readers.fields import Record, get_field_names
from textsum_cli.data.readers.row_conversion import convert_rows_to_records
from textsum_cli.data.readers.text_io import (
    ENCODING_HINT,
    count_available_lines,
    get_display_name,
    get_format_suffix,
    is_regular_file,
    read_lines,
)
from textsum_cli.errors import UserError
from textsum_cli.settings import ReadSettings

RECORD_SUFFIXES = (
    *json_rows.SUFFIXES,
    *tables.SUFFIXES,
    *arrow_tables.SUFFIXES,
    *workbooks.SUFFIXES,
    ".bin",
)
SAMPLE_SIZE = 200  # the number of leading records or lines that are validated before any is used
_JSON_START = re.compile(r'(\[\s*)?\{\s*("|$)|\[$|\[\["')


class FileContent(NamedTuple):
    """The `rows` of a structured file, or the `lines` of a plain text file if `rows` is None."""

    rows: Rows | None
    unit: str = "line"  # what the row numbers count, for error messages
    lines: Iterator[str] = iter(())


def open_file(
    path: Path,
    encoding: str,
    field_names: Collection[str],
    encoding_hint: str = ENCODING_HINT,
    *,
    sheet_name: str | None = None,
    keep_all_columns: bool = True,
) -> FileContent:
    """Detect the format from the suffix, or else from the first non-blank line.

    `field_names` are the lowercase column names that identify a table's header row. Without
    `keep_all_columns`, a columnar format omits the binary and nested columns without text.
    """
    suffix, file_name = get_format_suffix(path), get_display_name(path)
    plain_text.reject_unsupported_suffix(path)
    if suffix in WHOLE_FILE_SUFFIXES:
        raise UserError(
            f"{path} is one document, and has no records or summaries. To pair documents with "
            "summaries, put them in the directories articles/ and summaries/."
        )
    if suffix == ".parquet":
        return FileContent(arrow_tables.read_parquet(path, field_names, keep_all_columns), "row")
    if suffix in arrow_tables.ARROW_SUFFIXES:
        return FileContent(arrow_tables.read_arrow(path), "row")
    if suffix in workbooks.SUFFIXES:
        return FileContent(workbooks.read_xlsx(path, field_names, sheet_name), "row")
    if suffix == ".bin" or (is_regular_file(path) and legacy_formats.is_tf_example_file(path)):
        return FileContent(legacy_formats.read_tf_examples(path, encoding), "record")
    is_json = suffix in json_rows.SUFFIXES
    if is_json and is_regular_file(path) and json_rows.is_json_document(path, encoding):
        return FileContent(json_rows.read_json_document(path, encoding, field_names), "record")
    lines = read_lines(path, encoding, encoding_hint, allow_cr_newlines=suffix in RECORD_SUFFIXES)
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    first_line, lines = head[-1].strip() if head else "", chain(head, lines)
    if is_json or (suffix not in tables.SUFFIXES and _JSON_START.match(first_line)):
        if json_rows.is_document_start(first_line):
            rows = json_rows.parse_json_document(file_name, lines, field_names)
            return FileContent(rows, "record")
        # In JSON Lines, an object whose fields are lists is one record with lists of sentences.
        allow_data_frame = suffix not in json_rows.LINE_SUFFIXES
        return FileContent(
            json_rows.parse_json_lines(file_name, lines, field_names, allow_data_frame)
        )
    if suffix not in tables.SUFFIXES or not any(map(first_line.__contains__, tables.DELIMITERS)):
        plain_text.reject_markup(path, first_line)
    if legacy_formats.is_key_value_line(first_line):
        return FileContent(legacy_formats.parse_key_value_lines(file_name, lines))
    if suffix in tables.SUFFIXES or tables.is_header(first_line, field_names):
        delimiter = "," if suffix == ".csv" else "\t"
        return FileContent(tables.parse_delimited_text(file_name, lines, field_names, delimiter))
    return FileContent(None, lines=lines)


def is_structured_file(path: Path, settings: ReadSettings) -> bool:
    """Return whether `path` contains rows with fields, rather than plain text."""
    if get_format_suffix(path) in RECORD_SUFFIXES:
        return True
    try:
        return open_file(path, settings.encoding, get_field_names(settings)).rows is not None
    except UserError:
        return False  # the error is raised again if the file is read later


def is_single_document(path: Path, settings: ReadSettings) -> bool:
    """Return whether the format of the file `path` makes it one document, without --whole-file."""
    if (suffix := get_format_suffix(path)) == ".story":
        return True
    if settings.lines:
        return suffix in WHOLE_FILE_SUFFIXES
    return is_formatted_document(path)


def read_file(
    path: Path, settings: ReadSettings, required_fields: tuple[str, ...]
) -> Iterator[Record]:
    """Yield the records of `path`. `required_fields` contains "source", "summary" or both."""
    if get_format_suffix(path) == ".story" or (
        "summary" not in required_fields and is_single_document(path, settings)
    ):
        yield read_document(path, settings)
        return
    line_count = count_available_lines(path, SAMPLE_SIZE)
    if settings.lines and get_format_suffix(path) not in RECORD_SUFFIXES:
        plain_text.reject_unsupported_suffix(path)
        rows, unit, lines = FileContent(None, lines=read_lines(path, settings.encoding))
    else:
        rows, unit, lines = open_file(
            path,
            settings.encoding,
            get_field_names(settings),
            sheet_name=settings.sheet,
            keep_all_columns="summary" not in required_fields or ALL_COLUMNS in required_fields,
        )
    if rows:
        sample_size = (
            SAMPLE_SIZE if is_regular_file(path) else 1
        )  # a pipe may block until its next row
        yield from convert_rows_to_records(
            get_display_name(path), unit, rows, settings, required_fields, sample_size
        )
    elif required_fields == ("summary",):
        yield from (
            Record(str(line_number), "", (line,)) for line_number, line in enumerate(lines, 1)
        )
    elif required_fields == ("source",):
        head = [] if settings.lines else list(islice(lines, line_count))
        plain_text.check_one_document_per_line(path, head)
        yield from (
            Record(str(line_number), line) for line_number, line in enumerate(chain(head, lines), 1)
        )
    else:
        raise UserError(
            f"{get_display_name(path)} has no summaries. Use JSON Lines, a table with a header, "
            "or a pair of aligned files such as train.source and train.target."
        )


def read_aligned_files(paths: Sequence[Path], settings: ReadSettings) -> Iterator[Record]:
    """Pair each line of `paths[0]` with the same line of the reference files `paths[1:]`.

    Trailing blank lines that are not in every file are ignored.
    """
    rows = zip_longest(*(read_lines(path, settings.encoding) for path in paths))
    for line_number, row in enumerate(rows, 1):
        if None not in row:
            yield Record(str(line_number), row[0], row[1:])
        elif any(line and line.strip() for line in row):
            line_counts = [sum(1 for _ in read_lines(path, settings.encoding)) for path in paths]
            index = next(i for i, count in enumerate(line_counts) if count != line_counts[0])
            raise UserError(
                f"{paths[0]} has {line_counts[0]} lines, but {paths[index]} has "
                f"{line_counts[index]}. Aligned files must have the same number of lines."
            )
