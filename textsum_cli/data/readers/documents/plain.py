"""The reader for plain text, hard-wrapped or not."""

import re
from collections.abc import Iterator
from itertools import pairwise

from textsum_cli.data.readers.documents import Block
from textsum_cli.data.readers.documents.headings import (
    ITEM_NUMBER,
    LIST_MARKER,
    can_be_heading,
    get_named_level,
    get_numbered_level,
)
from textsum_cli.data.readers.documents.line_joining import join_lines
from textsum_cli.data.readers.plain_text import is_hard_wrapped
from textsum_cli.sentences.lines import has_terminal_punctuation, split_blocks

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n|\f")
_MARKED_HEADING = re.compile(r"(#{1,6}) +(\S.*)|(.+)\n *(?:(===+)|---+)")
_SPEAKER = re.compile(r"\w[\w .]{0,24}(: |：)")
_MAX_HEADING_CHARACTERS = 80
_FULL_LINE_FRACTION = 0.75  # of the wrap width; a shorter line was not wrapped


def unwrap_paragraph(paragraph: str, wrap_width: int | None = None) -> str:
    """Remove the hard wraps of `paragraph`, and keep the line breaks of lists and dialogues.

    If the document's `wrap_width` is known, a line is also wrapped if the next word did not fit.
    """
    if "\n" not in paragraph:
        return paragraph
    groups: list[list[str]] = []
    for block in split_blocks(paragraph):
        lines = block.strip().split("\n")
        if groups and wrap_width and _is_wrapped(groups[-1][-1], lines[0], wrap_width):
            groups[-1] += lines
        else:
            groups.append(lines)
    return "\n".join(map(join_lines, groups))


def _is_wrapped(line: str, next_line: str, wrap_width: int) -> bool:
    return (
        _FULL_LINE_FRACTION * wrap_width < len(line)
        and len(line) + 1 + len(next_line.partition(" ")[0]) >= wrap_width
        and not any(pattern.match(next_line) for pattern in (LIST_MARKER, ITEM_NUMBER, _SPEAKER))
    )


def _split_at_headings(paragraph: str) -> Iterator[str]:
    """Isolate each short, numbered line after a sentence, so that unwrapping cannot join it."""
    lines, start = paragraph.split("\n"), 0
    max_length = _FULL_LINE_FRACTION * max(map(len, lines))
    for index, (previous, line) in enumerate(pairwise(lines), 1):
        is_short = len(line) <= max_length
        if is_short and has_terminal_punctuation(previous) and get_named_level(line.strip()):
            yield from ("\n".join(lines[start:index]), line.strip())
            start = index + 1
    yield "\n".join(lines[start:])


def _parse_paragraph(
    paragraph: str, next_paragraph: str, wrap_width: int | None
) -> Iterator[Block]:
    first_line, _, body = paragraph.partition("\n")
    if (match := _MARKED_HEADING.match(paragraph)) and can_be_heading(match[2] or match[3]):
        yield Block(match[2] or match[3], len(match[1] or "") or (1 if match[4] else 2))
        paragraph = paragraph[match.end() :]
    elif (
        not body
        and len(paragraph) <= _MAX_HEADING_CHARACTERS
        and can_be_heading(paragraph)
        and not (paragraph[0].islower() or paragraph.endswith((*":：",)))
        and not (has_terminal_punctuation(first_line) or _SPEAKER.match(paragraph))
        and (has_terminal_punctuation(next_paragraph) or len(next_paragraph) > 200)
    ):
        yield Block(paragraph, get_numbered_level(paragraph))
        return
    # Chinese documents often have no blank line around a numbered heading.
    lines: list[str] = []
    pieces = (unwrap_paragraph(piece, wrap_width) for piece in _split_at_headings(paragraph))
    for line in "\n".join(pieces).split("\n"):
        if level := get_named_level(line):
            yield from (Block("\n".join(lines)), Block(line, level))
            lines = []
        else:
            lines.append(line)
    yield Block("\n".join(lines))


def parse_plain_text(text: str) -> Iterator[Block]:
    lines = [line.strip() for line in text.split("\n", 2000)[:2000] if line.strip()]
    wrap_width = None
    if len(lines) > 1 and is_hard_wrapped(lines):
        wrap_width = sorted(map(len, lines))[9 * (len(lines) - 1) // 10]
    paragraphs = filter(None, map(str.strip, _PARAGRAPH_BREAK.split(text)))
    for paragraph, next_paragraph in pairwise([*paragraphs, ""]):
        yield from _parse_paragraph(paragraph, next_paragraph, wrap_width)
