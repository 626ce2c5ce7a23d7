"""Conversion of a stream of rows into records."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

from textsum_cli.data.readers import ALL_COLUMNS, AmbiguousInputError, Row, Rows
from textsum_cli.data.readers.fields import (
    FIELD_ALIASES,
    Record,
    check_source_field,
    create_field_error,
    find_extra_summary_keys,
    find_field,
    get_record_id,
    get_references,
    get_text,
    parse_list_literal,
)
from textsum_cli.data.readers.split_names import parse_split_name
from textsum_cli.errors import UserError, log_once
from textsum_cli.settings import ReadSettings

log = logging.getLogger(__name__)

# Unlike `split`, these names have other meanings, so their value must also name a split.
_SPLIT_KEY_ALIASES = ("set", "subset", "partition", "fold", "dataset", "data_split", "split_name")
_MAX_NESTING_DEPTH = 4


class _FieldKeys(NamedTuple):
    """The key of each field in a flattened row, or None if the field is absent."""

    source: str | None
    summary: str | None
    title: str | None
    split: str | None
    id: str | None  # only from --id-key


def flatten_row(row: Row) -> Row:
    """Replace each nested object by its members, with keys such as "document.text"."""
    for _ in range(_MAX_NESTING_DEPTH):
        if dict not in map(type, row.values()):
            break
        flat_row: Row = {}
        for key, value in row.items():
            if isinstance(value, dict):
                flat_row |= {f"{key}.{name}": member for name, member in value.items()}
            else:
                flat_row[key] = value
        row = flat_row
    return row


def _find_split_key(row: Row, settings: ReadSettings, location: str) -> str | None:
    if settings.split_key == "none":
        return None
    if settings.split_key:
        return find_field("split", settings.split_key, row, location)
    names = {key: key.strip().lower() for key in row}
    return next(
        chain(
            (key for key, name in names.items() if name == "split"),
            (
                key
                for key, name in names.items()
                if (name in _SPLIT_KEY_ALIASES or name.endswith(".split"))
                and parse_split_name(str(row[key]))
            ),
        ),
        None,
    )


def _resolve_field_keys(
    row: Row, settings: ReadSettings, required_fields: tuple[str, ...], location: str
) -> _FieldKeys:
    requested_keys = {"source": settings.source_key, "summary": settings.summary_key}
    if settings.title_key and settings.title_key.lower() in map(
        str.lower, (settings.summary_key or "", *settings.extra_summary_keys)
    ):
        raise UserError("--title-key names the reference summary, which would leak into the input.")
    title_key = settings.title_key and find_field("title", settings.title_key, row, location)
    # A nested source may be in any object but the summary. A nested summary is its sibling.
    parents = {key.rpartition(".")[0] for key in row} - {""}
    prefixes = [f"{key}." for key in parents if key.lower() not in FIELD_ALIASES["summary"].split()]
    keys: dict[str, str | None] = {}
    for field, other_field in (("source", "summary"), ("summary", "source")):
        reserved_keys = (
            (requested_keys[other_field] or "").lower(),
            (title_key or "").strip().lower(),
            *(map(str.lower, settings.extra_summary_keys) if field == "source" else ()),
        )
        candidates = {
            key: value
            for key, value in row.items()
            if not key or key.strip().lower() not in reserved_keys
        }
        try:
            keys[field] = find_field(field, requested_keys[field], candidates, location, prefixes)
        except UserError:
            if field in required_fields or requested_keys[field]:
                raise
            keys[field] = None
        if field in required_fields and keys[field] is None:
            raise create_field_error(field, row, location)
        prefixes = [(keys["source"] or "").rpartition(".")[0] + "."]
    id_key = settings.id_key and find_field("id", settings.id_key, row, location)
    split_key = _find_split_key(row, settings, location)
    return _FieldKeys(keys["source"], keys["summary"], title_key, split_key, id_key)


def _log_field_keys(file_name: str, keys: _FieldKeys, row: Row, settings: ReadSettings) -> None:
    mappings = [
        f"{field} from '{key}'" for field, key in keys._asdict().items() if key not in (None, field)
    ]
    if keys.summary and (extra_keys := find_extra_summary_keys(tuple(row), keys.summary, settings)):
        mappings.append(f"further references from {', '.join(map(repr, extra_keys))}")
    if mappings:
        log_once(log, f"{file_name}: reading the {' and the '.join(mappings)}.")


def _get_split_value(row: Row, key: str | None) -> str:
    return "" if key is None or (value := row.get(key)) is None else str(value).strip()


def _create_record(
    row: Row,
    columns: Row | None,
    keys: _FieldKeys,
    settings: ReadSettings,
    required_fields: tuple[str, ...],
    row_number: int,
    location: str,
) -> Record:
    source = ""
    if keys.source and "source" in required_fields:
        source = get_text(row, keys.source, location)
        if source[:1] == "[" and isinstance(sentences := parse_list_literal(source), list):
            source = "\n".join(sentences)
    has_summary = "summary" in required_fields or keys.summary in row
    record_id, has_explicit_id = get_record_id(row, row_number, keys.id)
    if keys.id and not has_explicit_id:
        raise UserError(f"{location}: the --id-key field '{keys.id}' is missing or empty.")
    return Record(
        record_id,
        source,
        get_references(row, keys.summary if has_summary else None, location, settings),
        has_explicit_id,
        get_text(row, keys.title, location) if keys.title else "",
        columns,
        "",
        _get_split_value(row, keys.split),
    )


def _is_plain_pair(row: Row, keys: _FieldKeys, settings: ReadSettings) -> bool:
    """Return whether a row with the names of `row` has only a source, one summary and an id."""
    return (
        bool(keys.source and keys.summary)
        and {keys.source, keys.summary} <= row.keys()
        and not (keys.title or keys.split or keys.id or "extra_summaries" in row)
        and not find_extra_summary_keys(tuple(row), keys.summary, settings)
    )


def _generate_records(
    file_name: str, unit: str, rows: Rows, settings: ReadSettings, required_fields: tuple[str, ...]
) -> Iterator[tuple[Record, Row | None]]:
    """Yield each record with its row, which is None for a skipped record."""
    keys, previous_names, is_nested, is_plain_pair = None, None, False, False
    keeps_columns = "summary" not in required_fields or ALL_COLUMNS in required_fields
    for row_number, row in rows:
        if is_plain_pair and isinstance(row, dict) and row.keys() == previous_names:
            assert keys and keys.source and keys.summary
            source, summary = row[keys.source], row[keys.summary]
            # The common case, without the checks for other types and for list literals.
            if type(source) is type(summary) is str and source[:1] != "[" != summary[:1]:
                record_id, has_explicit_id = get_record_id(row, row_number)
                columns = row if keeps_columns else None
                yield Record(record_id, source, (summary,), has_explicit_id, "", columns), row
                continue
        location, split = f"{file_name}, {unit} {row_number}", ""
        if not isinstance(row, UserError):
            if keys is None:
                flat_row = flatten_row(row)
                keys = _resolve_field_keys(flat_row, settings, required_fields, location)
                is_nested = any(key and key not in row for key in keys)
                for name in settings.extra_summary_keys:
                    find_field("summary", name, flat_row, location)  # raises if it is missing
                _log_field_keys(file_name, keys, flat_row, settings)
            elif row.keys() != previous_names:
                # The optional fields may first appear in a later row.
                if keys.summary is None:
                    summary_key = _resolve_field_keys(
                        flatten_row(row), settings, (), location
                    ).summary
                    keys = keys._replace(summary=summary_key)
                keys = keys._replace(split=keys.split or _find_split_key(row, settings, location))
            if row.keys() != previous_names:
                previous_names = row.keys()
                is_plain_pair = (
                    "source" in required_fields
                    and not is_nested
                    and _is_plain_pair(row, keys, settings)
                )
            try:
                fields = flatten_row(row) if is_nested else row
                columns = row if keeps_columns else None
                yield (
                    _create_record(
                        fields, columns, keys, settings, required_fields, row_number, location
                    ),
                    row,
                )
                continue
            except AmbiguousInputError:
                raise
            except UserError as error:
                row, split = error, _get_split_value(fields, keys.split)
        if not settings.skip_bad:
            raise UserError(f"{row} --skip-bad skips such records, and counts them.")
        references = ("",) if "summary" in required_fields else ()
        yield Record(str(row_number), "", references, error_message=str(row), split=split), None


def convert_rows_to_records(
    file_name: str,
    unit: str,
    rows: Rows,
    settings: ReadSettings,
    required_fields: tuple[str, ...],
    sample_size: int,
) -> Iterator[Record]:
    """Yield one record per row. `unit` is "line", "row" or "record", for error messages.

    The source field is validated on the first `sample_size` rows, before any record is yielded.
    """
    pairs = _generate_records(file_name, unit, rows, settings, required_fields)
    head: list[tuple[Record, Row | None]] = []
    deferred_error = None
    if "source" in required_fields:
        try:
            head.extend(islice(pairs, sample_size))
        except AmbiguousInputError:
            raise
        except UserError as error:  # raised after the valid records that precede it
            deferred_error = error
        sample = [record._replace(columns=row and flatten_row(row)) for record, row in head]
        check_source_field(file_name, sample, settings)
    yield from map(itemgetter(0), chain(head, pairs))
    if deferred_error:
        raise deferred_error
