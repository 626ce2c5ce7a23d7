"""Checks that a file is plain text, and that it has one document per line."""

import re
from itertools import pairwise
from pathlib import Path
from statistics import median

from textsum_cli.data.readers import AmbiguousInputError
from textsum_cli.data.readers.text_io import get_display_name, get_format_suffix
from textsum_cli.errors import UserError

# These are rejected, because reading them as plain text would summarize their markup.
UNSUPPORTED_SUFFIXES = (
    *(".odt", ".rtf", ".ppt", ".pptx", ".epub", ".xls", ".xlsb", ".ods"),
    *(".mht", ".mhtml", ".xml", ".sgm", ".sgml", ".rss", ".atom"),
    *(".tex", ".eml", ".ipynb", ".yaml", ".yml"),
    *(".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".pkl", ".pickle"),
)
HTML_SIGNATURE = re.compile(
    r"<(!doctype html|!--|(html|head|meta|body|article|section|div|table|h1|p)[\s>])", re.IGNORECASE
)
_MARKUP_SIGNATURE = re.compile(
    r"(?P<RTF>\{\\rtf)|(?P<PDF>%PDF-)|(?P<LaTeX>\\documentclass)|(?P<WebVTT>WEBVTT$)"
    rf"|(?P<HTML>{HTML_SIGNATURE.pattern})"
    r"|(?P<XML><(\?xml|!doctype|(doc|rss|feed)[\s>]|[\w:]+\s+xmlns))",
    re.IGNORECASE,
)
_CONVERSION_HINT = "Save it as PDF, DOCX or plain text, or its records as JSON Lines, CSV or XLSX."
# A leading quotation mark, pronoun or conjunction indicates that a line continues the previous one.
_CONTINUATION_PATTERN = re.compile(
    r"""["“]|(He|She|They|It|But|And|That|This|However)\b|他|她|此外|但|同时"""
)


def reject_unsupported_suffix(path: Path) -> None:
    if (suffix := get_format_suffix(path)) in UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"{path}: textsum does not read {suffix[1:].upper()} ({suffix}) files. "
            + _CONVERSION_HINT
        )


def reject_markup(path: Path, text: str) -> None:
    """Raise UserError if `text`, the start of the file `path`, has a markup format's signature."""
    if match := _MARKUP_SIGNATURE.match(text.lstrip()[:200].partition("\n")[0]):
        raise UserError(
            f"{get_display_name(path)} contains {match.lastgroup} markup, which textsum does not "
            f"read here. {_CONVERSION_HINT}"
        )


def is_hard_wrapped(lines: list[str]) -> bool:
    """Return whether the non-blank `lines` were broken at a fixed width, inside sentences."""
    # A percentile, because a URL or a heading may exceed the width.
    width = sorted(map(len, lines))[9 * (len(lines) - 1) // 10]
    if not (15 <= width <= 250 and any(mark in line for line in lines for mark in ".。।؟")):
        return False
    is_open = [line[-1].isalnum() or line[-1] in ",，、-" for line in lines]
    continued_count = sum(
        is_line_open and line[0].islower() and len(previous_line) > 0.6 * width
        for is_line_open, (previous_line, line) in zip(is_open, pairwise(lines), strict=False)
    )
    is_cased = any(word.istitle() for line in lines[:5] for word in line.split())
    if is_cased and 3 * continued_count >= len(lines):
        return True
    # Lowercase text and scripts without case are recognized by their line lengths alone.
    full_line_count = sum(0.75 * width < len(line) <= 1.25 * width for line in lines)
    return len(lines) > 2 and width <= 130 and 2 * min(sum(is_open), full_line_count) > len(lines)


def is_single_article(lines: list[str]) -> bool:
    """Return whether `lines` appear to be one article, rather than one document per line."""
    text_lines = [line.strip() for line in lines if line.strip()]
    if (line_count := len(text_lines)) < 2:
        return False
    break_count = sum(bool(line.strip()) and not after.strip() for line, after in pairwise(lines))
    continuation_count = sum(_CONTINUATION_PATTERN.match(line) is not None for line in text_lines)
    has_paragraph_breaks = 2 * break_count >= line_count and max(map(len, text_lines)) < 1500
    has_paragraph_per_line = (
        line_count < 150
        and median(map(len, text_lines)) < 500
        and 8 * continuation_count >= max(line_count, 9)
    )
    has_paragraphs = line_count > 2 and (has_paragraph_breaks or has_paragraph_per_line)
    return has_paragraphs or is_hard_wrapped(text_lines)


def check_one_document_per_line(path: Path, lines: list[str]) -> None:
    """Raise UserError if the first `lines` of `path` appear to be a table or one article."""
    text_lines = [line.strip() for line in lines if line.strip()]
    if len(text_lines) > 1 and 2 * sum("\t" in line for line in text_lines) > len(text_lines):
        raise AmbiguousInputError(
            f"{get_display_name(path)} has tab-separated columns, but no known header. Specify "
            "the source's column name or number with --source-key, or add --lines to read each "
            "line as a document."
        )
    if is_single_article(lines):
        raise AmbiguousInputError(
            f"{get_display_name(path)} looks like one article, rather than one document per line. "
            "Add --whole-file to read it as one document, or --lines to read each line as one."
        )
