"""The reader for XLSX workbooks."""

import logging
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile

lazy from openpyxl import load_workbook
lazy from openpyxl.utils import range_boundaries

from textsum_cli.data.readers import (
    MAX_LABEL_WORDS,
    AmbiguousInputError,
    InvalidCell,
    Rows,
    estimate_word_count,
    tables,
)
from textsum_cli.data.readers.split_names import parse_split_name
from textsum_cli.data.readers.text_io import check_uncompressed_size, open_binary_format
from textsum_cli.errors import UserError, create_unknown_name_error, log_once

log = logging.getLogger(__name__)

SUFFIXES = (".xlsx", ".xlsm")
MAX_XLSX_BYTES = 2**31  # uncompressed; openpyxl loads the shared strings table into memory
_CHUNK_BYTES = 2**20
# XLSX writes control characters and surrogates, which XML forbids, as _xHHHH_.
_XLSX_ESCAPE = re.compile("_x((?i:00[01][0-9A-F]|D[89A-F][0-9A-F]{2}))_")
_STRICT_NAMESPACE = re.compile(rb"""(=["'])http://purl\.oclc\.org/ooxml/(\w+)/""")
_MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']\s*(?:/>|><)""")


def _convert_strict_workbook(archive: ZipFile, output_file: IO[bytes]) -> None:
    """Copy `archive` with the Transitional OOXML namespaces, the only ones that openpyxl reads."""
    with ZipFile(output_file, "w", ZIP_DEFLATED, compresslevel=1) as output_archive:
        for name in archive.namelist():
            with archive.open(name) as part, output_archive.open(name, "w") as output_part:
                # Namespaces are declared in the root element, so the first chunk has them.
                head = part.read(_CHUNK_BYTES)
                output_part.write(
                    _STRICT_NAMESPACE.sub(rb"\1http://schemas.openxmlformats.org/\2/2006/", head)
                )
                shutil.copyfileobj(part, output_part)


def _is_strict_workbook(archive: ZipFile) -> bool:
    names = (name for name in archive.namelist() if name.endswith("workbook.xml"))
    return any(_STRICT_NAMESPACE.search(archive.read(name)) for name in names)


def _contains_records(sheet: Any, field_names: Collection[str]) -> bool:
    """Return whether `sheet` has a header with `field_names`, or a multi-cell row of long text."""
    head = list(sheet.iter_rows(max_row=5 * tables.HEADER_SEARCH_ROWS, values_only=True))
    rows = [[cell for cell in row if not tables.is_blank_cell(cell)] for row in head]
    return any(
        tables.count_field_names(row, field_names)
        or (len(row) > 1 and max(map(estimate_word_count, row)) > MAX_LABEL_WORDS)
        for row in rows
    )


def _select_sheets(
    path: Path, workbook: Any, field_names: Collection[str], sheet_name: str | None
) -> list[Any]:
    """Return the requested sheet, the only visible sheet of records, or one sheet per split."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some writers store incorrect dimensions
    if sheet_name:
        if sheet_name not in sheets:
            raise UserError(f"{path}: {create_unknown_name_error('sheet', sheet_name, sheets)}")
        return [sheets[sheet_name]]
    visible_names = [name for name in sheets if sheets[name].sheet_state == "visible"]
    names = [name for name in visible_names if _contains_records(sheets[name], field_names)]
    if len(names) > 1 and not all(map(parse_split_name, names)):
        raise AmbiguousInputError(
            f"{path} has several sheets of data: {', '.join(names)}. Select one with --sheet."
        )
    names = names or (visible_names or list(sheets))[:1]
    if len(sheets) > len(names):
        log_once(log, f"{path}: reading {', '.join(names)} of its {len(sheets)} sheets.")
    return [sheets[name] for name in names]


def _get_cell_value(cell: Any, get_formula: Callable[[int, int], Any]) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return InvalidCell(value)
    if value is None and hasattr(cell, "row") and cell.data_type != "str":
        return (formula := get_formula(cell.row, cell.column)) and InvalidCell(str(formula))
    if isinstance(value, str):
        value = _XLSX_ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value if value is None or type(value) in (int, float) else str(value)


def _read_cell_values(sheet: Any, file: IO[bytes]) -> Iterator[list[Any]]:
    def read_formula_rows() -> Iterator[tuple]:
        with closing(load_workbook(file, read_only=True)) as workbook:
            formula_sheet = workbook[sheet.title]
            formula_sheet.reset_dimensions()
            yield from formula_sheet.iter_rows(values_only=True)

    formula_rows = enumerate(read_formula_rows(), 1)
    current_row: tuple[int, tuple] = 0, ()

    def get_formula(row_number: int, column_number: int) -> Any:
        """Look a cell up in a second, lazy pass without `data_only`.

        With `data_only`, a formula without a cached result is indistinguishable from an empty cell.
        """
        nonlocal current_row
        while current_row[0] < row_number:
            current_row = next(formula_rows)
        return current_row[1][column_number - 1]

    return ([_get_cell_value(cell, get_formula) for cell in row] for row in sheet.iter_rows())


def _find_merged_ranges(sheet: Any) -> dict[int, set[tuple[int, int, int]]]:
    """Map a first row number to the (first column, last column, last row) of its merged ranges.

    The ranges follow the cells in the XML, and openpyxl's read-only mode discards them.
    """
    ranges, overlap = defaultdict(set), b""
    with sheet._get_source() as part:
        while chunk := part.read(_CHUNK_BYTES):
            for reference in _MERGED_RANGE.findall(overlap + chunk):
                first_column, first_row, last_column, last_row = range_boundaries(
                    reference.decode()
                )
                ranges[first_row].add((first_column, last_column, last_row))
            overlap = chunk[-100:]
    return ranges


def _fill_merged_cells(
    rows: Iterable[list[Any]], sheet: Any, field_names: Collection[str]
) -> tables.CellRows:
    """Copy the value of each merged range, which only its first cell stores, to its other cells."""
    ranges, column_count = _find_merged_ranges(sheet), 0
    active_ranges: list[tuple[int, int, int, Any]] = []
    for row_number, row in enumerate(rows, 1):
        column_count = max(column_count, len(row))
        active_ranges = [entry for entry in active_ranges if entry[2] >= row_number]
        for first_column, last_column, last_row in ranges.pop(row_number, ()):
            value = row[first_column - 1] if first_column <= len(row) else None
            # A header that spans several columns names only the first.
            is_header = tables.count_field_names([value], field_names)
            active_ranges.append(
                (first_column, first_column if is_header else last_column, last_row, value)
            )
        # A row whose cells are all blank continues the previous record, and is not filled.
        if active_ranges and not all(map(tables.is_blank_cell, row)):
            row += [None] * (column_count - len(row))
            for first_column, last_column, _, value in active_ranges:
                for index in range(first_column - 1, min(last_column, column_count)):
                    row[index] = value
        yield row_number, row


def read_xlsx(path: Path, field_names: Collection[str], sheet_name: str | None) -> Rows:
    # openpyxl warns about unsupported styles and extensions each time it parses a worksheet.
    warnings.filterwarnings("ignore", module="openpyxl")
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(open_binary_format(path, "an XLSX workbook"))
        archive = ZipFile(file)
        check_uncompressed_size(archive.infolist(), MAX_XLSX_BYTES, str(path), "Save it as CSV.")
        if _is_strict_workbook(archive):
            file = stack.enter_context(TemporaryFile())
            _convert_strict_workbook(archive, file)
        workbook = stack.enter_context(closing(load_workbook(file, read_only=True, data_only=True)))
        sheets = _select_sheets(path, workbook, field_names, sheet_name)
        for sheet in sheets:
            cell_rows = _fill_merged_cells(_read_cell_values(sheet, file), sheet, field_names)
            split_field = {"split": sheet.title} if len(sheets) > 1 else {}
            for row_number, row in tables.parse_cell_rows(
                str(path), "row", cell_rows, field_names, pad_short_rows=True
            ):
                yield row_number, row if isinstance(row, UserError) else row | split_field
