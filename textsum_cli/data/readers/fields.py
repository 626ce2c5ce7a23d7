"""The Record type, field detection, and the conversion of field values to text."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from statistics import median
from typing import Any, NamedTuple

from textsum_cli.data.readers import (
    MAX_LABEL_WORDS,
    AmbiguousInputError,
    InvalidCell,
    Row,
    estimate_word_count,
)
from textsum_cli.errors import UserError
from textsum_cli.settings import ReadSettings

# The keys, separated by spaces, that are recognized for each field without an option.
FIELD_ALIASES = {
    "source": "source article document text body content dialogue src 正文 内容",
    "summary": "summary highlights headline title target abstract tgt 标题 摘要",
}
# Names of reference columns that may have a numeric suffix, as in summary1 and summary_2.
_NUMBERED_STEMS = ("summary", "reference", "ref", "target", "headline", "摘要")
_NUMBER_SUFFIX = re.compile(rf"({'|'.join(_NUMBERED_STEMS)})[ _.-]?(\d\d?)$")
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")
_LIST_LITERAL = re.compile(rf"\[(?:(?:{_STRING_LITERAL.pattern}),?\s*)++\]")
_URL = re.compile(r"(\w+://|www\.)\S+")
_DEFAULT_SETTINGS = ReadSettings()


class Section(NamedTuple):
    """A heading and its body, `source[start:end]`, which excludes the heading and subsections.

    The body may be empty. Text before the first heading has the heading "" and the level 0.
    """

    heading: str
    level: int
    start: int
    end: int


class Record(NamedTuple):
    """A source document with its reference summaries."""

    id: str
    source: str
    references: tuple[str, ...] = ()
    has_explicit_id: bool = False  # whether `id` is from the data, rather than a line number
    title: str = ""
    columns: Row | None = None  # the complete input row, if it was read for decoding
    error_message: str = ""  # the error message of a skipped record, whose texts are empty
    split: str = ""  # the value of the row's split field
    sections: tuple[Section, ...] = ()  # in document order; empty if there are no headings

    @property
    def summary(self) -> str:
        return self.references[0] if self.references else ""

    def get_reference_fields(self) -> dict[str, Any]:
        """Return the references as the JSON fields `summary` and `extra_summaries`."""
        fields = {"summary": self.summary} if self.references else {}
        return fields | ({"extra_summaries": self.references[1:]} if self.references[1:] else {})


def get_field_names(settings: ReadSettings) -> set[str]:
    """Return the lowercase column names by which a table's header row is detected."""
    requested_keys = settings.source_key, settings.summary_key, settings.title_key
    return {
        *" ".join(FIELD_ALIASES.values()).split(),
        *(f"{stem}{separator}1" for stem in _NUMBERED_STEMS for separator in ("", *" _-")),
        *(key.lower() for key in (*requested_keys, *settings.extra_summary_keys) if key),
    }


def _parse_key(key: str) -> tuple[str, int]:
    """Return the lowercase stem of `key`, and its number (-1 unless it is a numbered reference)."""
    name = key.strip().lower()
    match = _NUMBER_SUFFIX.search(name)
    return (name[: match.end(1)], int(match[2])) if match else (name, -1)


def _match_aliases(field: str, keys: Iterable[str], prefix: str) -> list[str]:
    """Return the `keys` that are `prefix` plus an alias of `field`.

    Only the first of several numbered reference columns is returned.
    """
    parsed_keys = {
        key: _parse_key(key.removeprefix(prefix)) for key in keys if key.startswith(prefix)
    }
    matches = {
        key: (stem, number)
        for key, (stem, number) in parsed_keys.items()
        if stem in FIELD_ALIASES[field].split()
        or (field == "summary" and number >= 0 and stem in _NUMBERED_STEMS)
    }
    # A field named `source` often contains the publisher, so only `summary` takes precedence.
    matches = {key: match for key, match in matches.items() if match[0] == "summary"} or matches
    return [
        key
        for key, (stem, number) in matches.items()
        if (stem, number) == min(match for match in matches.values() if match[0] == stem)
    ]


def find_field(
    field: str, requested_key: str | None, row: Row, location: str, prefixes: Iterable[str] = ()
) -> str | None:
    """Return the key of `row` that matches `requested_key`, or else an alias of `field`.

    If no key is an alias, try those that start with one of `prefixes`, such as "document.".
    Return None if no alias matches. Raise UserError if several keys match, or if
    `requested_key` is missing.
    """
    if requested_key in row:
        return requested_key
    if requested_key:
        matches = [key for key in row if key.strip().lower() == requested_key.lower()]
    else:
        matches = _match_aliases(field, row, "") or [
            key for prefix in prefixes for key in _match_aliases(field, row, prefix)
        ]
    if len(matches) > 1 or (requested_key and not matches):
        raise create_field_error(field, row, location)
    return matches[0] if matches else None


def create_field_error(field: str, row: Row, location: str) -> UserError:
    keys = [key if len(key) < 40 else key[:30] + "…" for key in row]
    # A long key indicates that a data row was parsed as the header.
    hint = "" if keys == list(row) else " For a table without a header, pass the column's number."
    return UserError(
        f"{location}: cannot determine which field contains the {field}. The fields are "
        f"{', '.join(keys) or 'none'}. Specify it with --{field}-key.{hint}"
    )


def get_text(row: Row, key: str, location: str) -> str:
    """Return `row[key]` as text. A list of sentences is joined by newlines, and null is ""."""
    if key not in row:
        raise UserError(f"{location}: no field '{key}'. Add it, or remove the record.")
    return _convert_to_text(row[key], key, location)


def _convert_to_text(value: Any, key: str, location: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas exports missing values as NaN
        return ""
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        return "\n".join(item for item in value if item is not None)
    if type(value) in (int, float):  # a numeric title, such as 1984
        return str(value)
    if isinstance(value, InvalidCell):
        raise UserError(
            f"{location}: '{key}' contains {str(value)[:40]}, which is an error code or a formula "
            "without a cached result. Fix it in a spreadsheet application, and save the file."
        )
    raise UserError(f"{location}: '{key}' must be a string or a list of strings.")


def parse_list_literal(value: Any) -> Any:
    """Return the list of strings that `value` spells out, or else `value`.

    Data frame libraries write a list into a table cell as JSON, or as its Python or NumPy repr.
    """
    if isinstance(value, str) and value[:1] == "[" and _LIST_LITERAL.fullmatch(value):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            try:
                items = json.loads(value)
            except ValueError:
                items = [ast.literal_eval(item) for item in _STRING_LITERAL.findall(value)]
            "".join(items).encode()  # raises for an unpaired surrogate
            return items
    return value


@lru_cache(maxsize=64)
def find_extra_summary_keys(keys: tuple[str, ...], key: str, settings: ReadSettings) -> list[str]:
    """Return the `keys` of the references after `key`: the requested or else the numbered ones."""
    if settings.summary_key:
        names = [name.lower() for name in settings.extra_summary_keys]
        matches = [other for name in names for other in keys if other.strip().lower() == name]
    else:
        stem = _parse_key(key)[0]
        matches = sorted((other for other in keys if _parse_key(other)[0] == stem), key=_parse_key)
    return [other for other in matches if other != key]


def _convert_summary(row: Row, key: str, location: str, settings: ReadSettings) -> list[str]:
    """Return the references in `row[key]`."""
    if not isinstance(items := parse_list_literal(row.get(key)), list):
        return [get_text(row, key, location)]
    texts = [text for item in items if (text := _convert_to_text(item, key, location)).strip()]
    if len(texts) > 1 and not settings.summary_list:
        raise AmbiguousInputError(
            f"{location}: '{key}' is a list of {len(texts)} items, which may be alternative "
            "references or the sentences of one summary. Specify --summary-list references or "
            "--summary-list sentences."
        )
    return texts if texts and settings.summary_list == "references" else ["\n".join(texts)]


def get_references(
    row: Row, key: str | None, location: str, settings: ReadSettings = _DEFAULT_SETTINGS
) -> tuple[str, ...]:
    """Return the references in `row[key]`, in further summary fields and in `extra_summaries`.

    Blank references are omitted, unless all are blank. If `key` is None, return ().
    """
    if key is None:
        return ()
    extra_keys = find_extra_summary_keys(tuple(row), key, settings)
    is_plain_text = isinstance(summary := row.get(key), str) and summary[:1] != "["
    if is_plain_text and not extra_keys and "extra_summaries" not in row:  # the common case
        return (row[key],)
    references = _convert_summary(row, key, location, settings)
    for extra_key in extra_keys:
        references += _convert_summary(row, extra_key, location, settings)
    if (extra_summaries := row.get("extra_summaries")) and extra_summaries != "[]":
        if not isinstance(extra_summaries := parse_list_literal(extra_summaries), list):
            raise UserError(f"{location}: 'extra_summaries' must be a list of strings.")
        references += [_convert_to_text(x, "extra_summaries", location) for x in extra_summaries]
    return tuple(filter(str.strip, references)) or (references[0],)


def get_record_id(row: Row, row_number: int, id_key: str | None = None) -> tuple[str, bool]:
    """Return (the row's id, True), or (`row_number`, False) if the row has no id."""
    for key in (id_key,) if id_key else ("id", "ID", "Id"):
        if row.get(key) not in (None, ""):
            return str(row[key]), True
    return str(row_number), False


def _is_source_metadata(record: Record) -> bool:
    """Return whether the source is a URL, or a short label beside a longer unused text field."""
    source = record.source.strip()
    if _URL.fullmatch(source):
        return True
    if (word_count := estimate_word_count(source)) > MAX_LABEL_WORDS:
        return False
    # Final punctuation indicates a short document, but also occurs in names such as "Dow Inc."
    max_word_count = max(2, word_count * (4 if source.endswith((*".!?。！？",)) else 1))
    used_text = "\n".join((*record.references, record.title))
    values = map(parse_list_literal, (record.columns or {}).values())
    texts = (
        "\n".join(x for x in value if isinstance(x, str)) if isinstance(value, list) else value
        for value in values
    )
    return any(
        estimate_word_count(text) > max_word_count and text not in used_text for text in texts
    )


def check_source_field(path: object, records: list[Record], settings: ReadSettings) -> None:
    """Raise UserError if the auto-detected source field appears to contain URLs or publishers."""
    records = [record for record in records if not record.error_message]
    if not records or settings.source_key:
        return
    sources = [record.source for record in records]
    max_field_lengths = (
        max(len(str(value)) for value in (record.columns or {"": record.summary}).values())
        for record in records
    )
    is_short = 0 < median(map(len, sources)) < min(median(max_field_lengths), 40)
    is_repeated = 4 * len(set(sources)) <= len(sources)
    if (is_short and is_repeated) or 2 * sum(map(_is_source_metadata, records)) > len(records):
        fields = f" The fields are {', '.join(records[0].columns)}." if records[0].columns else ""
        raise AmbiguousInputError(
            f"{path}: the sources, such as '{sources[0][:80]}', appear to be URLs or publishers "
            f"and not articles.{fields} Specify the article's field with --source-key."
        )
