"""Reading a file in any document format as one record."""

import codecs
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from textsum_cli.data.readers import arrow_tables, legacy_formats, plain_text, workbooks
from textsum_cli.data.readers.documents import Block, Omission, detection
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.text_io import (
    decode_text,
    get_display_name,
    get_format_suffix,
    open_seekable,
    require_input,
)
from textsum_cli.errors import UserError, format_error, log_once
from textsum_cli.settings import ReadSettings
lazy from textsum_cli.data.readers.documents.assembly import assemble_document
lazy from textsum_cli.data.readers.documents.docx import parse_docx
lazy from textsum_cli.data.readers.documents.markup import parse_html, parse_markdown
lazy from textsum_cli.data.readers.documents.pdf import parse_pdf
lazy from textsum_cli.data.readers.documents.plain import parse_plain_text
lazy from textsum_cli.data.readers.documents.subtitles import parse_subtitles

log = logging.getLogger(__name__)

_DECLARED_CHARSET = re.compile(rb"""<meta\s[^<>]*?charset=["']?([\w-]+)""", re.IGNORECASE)
# Browsers decode these encodings as their supersets, and pages rely on that.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "iso8859-1": "cp1252", "ascii": "cp1252"}
_ENCRYPTED_STREAM_NAME = "EncryptedPackage".encode("utf-16-le")


def _read_text(path: Path, file: IO[bytes], encoding: str) -> str:
    """Decode `file`. If the default of UTF-8 fails, use the charset that a page declares."""
    try:
        return decode_text(path, file, encoding)
    except UserError:
        file.seek(0)
        if encoding == "utf-8" and (match := _DECLARED_CHARSET.search(file.read(2**16))):
            with suppress(LookupError):
                name = codecs.lookup(match[1].decode()).name
                return decode_text(path, file, _SUPERSETS.get(name, name))
        raise


def _parse_text(text: str, format_name: str) -> Iterable[Block]:
    """Unlike a table of functions, this imports only the parser that it needs."""
    match format_name:
        case "HTML":
            return parse_html(text)
        case "Markdown":
            return parse_markdown(text)
        case "subtitles":
            return parse_subtitles(text)
    return parse_plain_text(text)


def _parse_binary(file: IO[bytes], format_name: str, file_name: str) -> Iterable[Block]:
    if format_name == "PDF":
        return parse_pdf(file, file_name)
    if format_name == "DOCX":
        return parse_docx(file)
    # An encrypted DOCX has the same container as a legacy document.
    if any(_ENCRYPTED_STREAM_NAME in chunk for chunk in iter(lambda: file.read(2**20), b"")):
        raise UserError("is encrypted. Save a copy without the password.")
    raise UserError("is a legacy Office file, such as Word 97-2003 (.doc). Save it as DOCX or PDF.")


def _parse_file(
    path: Path, settings: ReadSettings, is_reference: bool = False
) -> tuple[Record, Counter[Omission]]:
    """Return the record of `path`, and the count of omitted words for each reason."""
    plain_text.reject_unsupported_suffix(path)
    suffix, file_name = get_format_suffix(path), get_display_name(path)
    if suffix in (*arrow_tables.SUFFIXES, *workbooks.SUFFIXES):
        raise UserError(f"{path} is a table, not a document. Read its records with decode.")
    with open_seekable(path) as file:
        text, format_name = (
            None,
            detection.detect_binary_format(file.read(detection.SIGNATURE_BYTES)),
        )
        if format_name is None:
            format_name = detection.FORMAT_BY_SUFFIX.get(suffix)
            try:
                text = _read_text(path, file, settings.encoding)
                format_name = detection.detect_text_format(text, suffix)
            except UserError:
                if format_name not in ("PDF", "DOCX"):
                    raise
        if text is not None and format_name in ("text", "DOC"):
            plain_text.reject_markup(path, text)
            if suffix == ".story":
                story = legacy_formats.parse_story(text)
                return Record(path.name.partition(".")[0], *story, has_explicit_id=True), Counter()
        if is_reference and text is not None and format_name in ("text", "Markdown"):
            return Record(path.as_posix(), text.removesuffix("\n"), has_explicit_id=True), Counter()
        file.seek(0)
        try:
            if text is not None and format_name not in ("PDF", "DOCX"):
                blocks = list(_parse_text(text, format_name))
            else:
                blocks = list(_parse_binary(file, format_name, file_name))
        except UserError as error:  # a parser's message is a predicate without its subject
            raise UserError(f"{file_name} {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # the parsers raise many exception types on corrupt input
            raise UserError(
                f"{file_name} is damaged, or is not {format_name} ({format_error(error)}). "
                "Copy or export it again."
            ) from None
    source, sections, omitted_counts = assemble_document(blocks)
    if not source and format_name not in ("text", "Markdown"):
        raise UserError(f"{file_name} contains no prose that can be read as {format_name}.")
    return Record(path.as_posix(), source, has_explicit_id=True, sections=sections), omitted_counts


def _log_omissions(name: object, omitted_counts: Counter[Omission]) -> None:
    if omitted_counts:
        counts = ", ".join(f"{reason} {count:,}" for reason, count in omitted_counts.most_common())
        log_once(log, f"{name}: left out {omitted_counts.total():,} words ({counts}).")


def read_document(path: Path, settings: ReadSettings) -> Record:
    """Read a whole file, or standard input, as one record, and log what was left out.

    A .story file also supplies a reference. Raise UserError if the file is unreadable.
    """
    require_input(path)
    record, omitted_counts = _parse_file(path, settings)
    _log_omissions(get_display_name(path), omitted_counts)
    return record


def read_documents(
    paths: list[Path], settings: ReadSettings, is_reference: bool = False
) -> Iterator[Record]:
    """Yield one record for each of the `paths` in a directory, and log the total left out.

    With `is_reference`, text is verbatim, because its lines are the sentences of ROUGE-Lsum.
    """
    total_counts: Counter[Omission] = Counter()
    for path in paths:
        try:
            record, omitted_counts = _parse_file(path, settings, is_reference)
            total_counts += omitted_counts
        except UserError as error:
            if not settings.skip_bad:
                raise UserError(f"{error} --skip-bad skips such files, and counts them.") from None
            record = Record(path.as_posix(), "", has_explicit_id=True, error_message=str(error))
        yield record
    _log_omissions(paths and paths[0].parent, total_counts)
