"""Detection of a document's format. A signature in its content takes precedence over its suffix."""

import re
import sys
from pathlib import Path

from textsum_cli.data.readers.documents.subtitles import CUE_TIMING
from textsum_cli.data.readers.plain_text import HTML_SIGNATURE
from textsum_cli.data.readers.text_io import (
    STDIN,
    get_format_suffix,
    is_regular_file,
    open_bytes,
    peek_bytes,
)

SIGNATURE_BYTES = 1024
FORMAT_BY_SUFFIX = {
    ".pdf": "PDF",
    ".docx": "DOCX",
    ".docm": "DOCX",
    ".doc": "DOC",
    **dict.fromkeys((".html", ".htm", ".xhtml"), "HTML"),
    **dict.fromkeys((".md", ".markdown"), "Markdown"),
    **dict.fromkeys((".srt", ".vtt"), "subtitles"),
}
DOCUMENT_SUFFIXES = ("", ".txt", ".text", ".story", *FORMAT_BY_SUFFIX)
# Unlike Markdown, these formats cannot also be read as one record per line.
WHOLE_FILE_SUFFIXES = tuple(x for x, name in FORMAT_BY_SUFFIX.items() if name != "Markdown")
_FORMAT_BY_SIGNATURE = {b"%PDF-": "PDF", b"PK\3\4": "DOCX", b"\xd0\xcf\x11\xe0": "DOC"}
_SUBTITLE_SIGNATURE = re.compile(rf"WEBVTT\b|\d+\s*\n(?m:{CUE_TIMING.pattern})")
_XHTML_SIGNATURE = re.compile(r"<\?xml[^>]*>\s*<(!doctype )?html", re.IGNORECASE)
_MARKDOWN_SYNTAX = re.compile(r"(\A|\n\n)(#{1,6} +[^\W\d]|```)")


def detect_binary_format(head: bytes) -> str | None:
    return next(
        (name for x, name in _FORMAT_BY_SIGNATURE.items() if head.lstrip().startswith(x)), None
    )


def _match_text_signature(text: str) -> str | None:
    head = text[:SIGNATURE_BYTES].lstrip("\ufeff \t\r\n")
    if _SUBTITLE_SIGNATURE.match(head):
        return "subtitles"
    return "HTML" if HTML_SIGNATURE.match(head) or _XHTML_SIGNATURE.match(head) else None


def detect_text_format(text: str, suffix: str) -> str:
    if (suffix_format := FORMAT_BY_SUFFIX.get(suffix)) == "Markdown":  # it may start with HTML
        return suffix_format
    is_markdown = not suffix and _MARKDOWN_SYNTAX.search(text)
    return _match_text_signature(text) or suffix_format or ("Markdown" if is_markdown else "text")


def is_formatted_document(path: Path) -> bool:
    """Return whether `path` is in a document format other than plain text, without consuming it."""
    if (suffix := get_format_suffix(path)) in FORMAT_BY_SUFFIX:
        return True
    can_peek = is_regular_file(path) or (path == STDIN and not sys.stdin.isatty())
    if suffix not in DOCUMENT_SUFFIXES or not can_peek:
        return False
    with open_bytes(path) as file:
        head = peek_bytes(file, SIGNATURE_BYTES)
    return bool(detect_binary_format(head) or _match_text_signature(head.decode(errors="ignore")))
