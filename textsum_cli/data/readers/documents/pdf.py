"""The reader for PDF: lines are joined into paragraphs, across columns and pages."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO

from textsum_cli.data.readers.documents import CELL_SEPARATOR, Block, Omission, pdf_layout
from textsum_cli.data.readers.documents.headings import (
    ITEM_NUMBER,
    LIST_MARKER,
    can_be_heading,
    get_named_level,
    get_numbered_level,
)
from textsum_cli.data.readers.documents.line_joining import join_lines
from textsum_cli.data.readers.documents.pdf_text import Page, Span, read_pages
from textsum_cli.errors import UserError, log_once
from textsum_cli.sentences.lines import has_terminal_punctuation

log = logging.getLogger(__name__)

_SIZE_TOLERANCE = 0.07  # font sizes within this ratio are equal
_NEIGHBOR_COUNT = 6  # the lines on each side that determine a column's right edge
_MAX_INTERRUPTIONS = 40  # the paragraphs of a table or of footnotes inside one sentence
_OCR_HINT = "Run OCR on it first, as with `ocrmypdf`."
_CONTENTS_ENTRY = re.compile(r"([.·…] ?){5}[ |]*(\d+|[ivx]+)(, \d+)*$")
_CAPTION = re.compile(r"(Figure|Fig\.|Table|图|表) ?\d")
_FOOTNOTE = re.compile(r"\d{1,2} ?([A-Z]|http)|[*∗†‡①-⑳]")
_UNMAPPED_CHARACTER = re.compile("[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_FIRST_WORD = re.compile(r"[!-~]+|.")


@dataclass(slots=True)
class _Paragraph:
    lines: list[Span]
    is_open: bool = False  # whether the last line reaches the right edge of its column

    @property
    def text(self) -> str:
        return join_lines(line.text for line in self.lines)


def _is_same_size(size: float, other_size: float, tolerance: float = _SIZE_TOLERANCE) -> bool:
    return abs(size - other_size) <= tolerance * max(size, other_size)


def _get_right_edge(lines: list[Span], index: int) -> float:
    """Estimate the right edge of the column of `lines[index]` from its neighbors."""
    line = lines[index]
    neighbors = lines[max(index - _NEIGHBOR_COUNT, 0) : index + _NEIGHBOR_COUNT + 1]
    edges = sorted(
        other.box.right
        for other in neighbors
        if abs(other.box.left - line.box.left) < 4 * line.font_size
    )
    return edges[-2] if len(edges) > 4 else edges[-1]  # one line may overflow the column


def _get_pitch(line: Span, next_line: Span) -> float:
    return (next_line.box.bottom - line.box.bottom) / line.font_size


def _is_continuation(paragraph: _Paragraph, line: Span, pitch: float | None) -> bool:
    """Return whether `line` continues `paragraph`.

    `pitch` is its distance from the previous line, relative to the usual one. It is None at the
    start of a column or a page.
    """
    previous = paragraph.lines[-1]
    is_complete = has_terminal_punctuation(previous.text)
    if not is_complete and line.text[0].islower() and (paragraph.is_open or (pitch or 9) < 1.15):
        # Inline code or mathematics can change the size of a line.
        return _is_same_size(previous.font_size, line.font_size, 0.15 if pitch else _SIZE_TOLERANCE)
    if (
        not paragraph.is_open
        or not _is_same_size(previous.font_size, line.font_size)
        or previous.is_bold != line.is_bold
        or CELL_SEPARATOR in previous.text + line.text
        or LIST_MARKER.match(line.text)
        or (pitch > 1.15 if pitch else _CAPTION.match(line.text))
    ):
        return False
    is_indented = pitch and line.box.left > previous.box.left + 0.7 * line.font_size
    return not (is_complete and (is_indented or ITEM_NUMBER.match(line.text)))


def _group_paragraphs(lines_by_page: list[list[Span]], body_size: float) -> list[_Paragraph]:
    pitch_counts = Counter(
        round(pitch, 1)
        for lines in lines_by_page
        for line, next_line in pairwise(lines)
        if 0.8 < (pitch := _get_pitch(line, next_line)) < 3.5
        and not has_terminal_punctuation(line.text)
    )
    usual_pitch = pitch_counts.most_common(1)[0][0] if pitch_counts else 1.2
    paragraphs: list[_Paragraph] = []
    for lines in lines_by_page:
        for index, line in enumerate(lines):
            pitch = _get_pitch(lines[index - 1], line) / usual_pitch if index else 0
            is_title_line = (  # a centered title has no full lines
                0 < pitch < 1.15
                and line.font_size > 1.15 * body_size
                and _is_same_size(line.font_size, lines[index - 1].font_size)
                and abs(line.box.left - lines[index - 1].box.left) > 1
            )
            if paragraphs and (
                is_title_line
                or _is_continuation(paragraphs[-1], line, pitch if pitch > 0 else None)
            ):
                paragraphs[-1].lines.append(line)
            else:
                paragraphs.append(_Paragraph([line]))
            next_text = lines[index + 1].text if index + 1 < len(lines) else "continued"
            word_width = 0.55 * line.font_size * (len(_FIRST_WORD.findall(next_text)[0]) + 3)
            paragraphs[-1].is_open = (
                line.box.width > pdf_layout.MIN_COLUMN_WIDTH * line.font_size
                and line.box.right + word_width > _get_right_edge(lines, index)
            )
    return paragraphs


def _rejoin_interrupted(paragraphs: list[_Paragraph], body_size: float) -> list[_Paragraph]:
    """Move footnotes, captions and tables that interrupt a sentence to after its paragraph."""
    result: list[_Paragraph] = []
    unfinished, interruption_count = None, 0
    for paragraph in paragraphs:
        line = paragraph.lines[0]
        is_aside = (
            line.font_size < (1 - _SIZE_TOLERANCE) * body_size
            or CELL_SEPARATOR in line.text
            or _CAPTION.match(line.text)
        )
        if is_aside:
            interruption_count += 1
            result.append(paragraph)
            continue
        if (
            unfinished
            and 0 < interruption_count <= _MAX_INTERRUPTIONS
            and _is_continuation(unfinished, line, None)
        ):
            unfinished.lines += paragraph.lines
            unfinished.is_open, paragraph = paragraph.is_open, unfinished
        else:
            result.append(paragraph)
        is_complete = has_terminal_punctuation(paragraph.lines[-1].text)
        unfinished, interruption_count = None if is_complete else paragraph, 0
    return result


def _create_blocks(paragraphs: list[_Paragraph], body_size: float) -> Iterator[Block]:
    """Yield one block per paragraph. Headings are ranked by their font size."""
    is_body_bold = 2 * sum(x.lines[0].is_bold for x in paragraphs) > max(len(paragraphs), 10)
    texts = [paragraph.text for paragraph in paragraphs]
    heading_sizes = []
    for paragraph, text in zip(paragraphs, texts, strict=True):
        size, is_bold = paragraph.lines[0].font_size, all(x.is_bold for x in paragraph.lines)
        is_prominent = size > 1.12 * body_size or (
            is_bold and not is_body_bold and size > 0.85 * body_size
        )
        is_heading = get_named_level(text) or (is_prominent and can_be_heading(text))
        heading_sizes.append(round(size) if is_heading and CELL_SEPARATOR not in text else 0)
    sizes = sorted(set(heading_sizes), reverse=True)
    for paragraph, text, size in zip(paragraphs, texts, heading_sizes, strict=True):
        is_small = paragraph.lines[0].font_size < (1 - _SIZE_TOLERANCE) * body_size
        if is_small and not size and _FOOTNOTE.match(text) and CELL_SEPARATOR not in text:
            yield Block(text, omission=Omission.NOTES)
            continue
        level = max(sizes.index(size) + 1, get_numbered_level(text)) if size else 0
        yield Block(text[match.end() :] if (match := LIST_MARKER.match(text)) else text, level)


def _check_text_layer(pages: list[Page], file_name: str) -> None:
    """Raise UserError if the text is missing or unreadable, and warn if part of it is."""
    text = "".join(span.text for page in pages for span in page.spans)
    image_count = sum(page.has_image and not page.spans for page in pages)
    if not text:
        raise UserError(f"has no text layer, so it is probably a scan. {_OCR_HINT}")
    if 3 * len(_UNMAPPED_CHARACTER.findall(text)) > len(text):
        raise UserError(f"has fonts without a Unicode mapping. {_OCR_HINT}")
    if image_count:
        log_once(
            log,
            f"{file_name}: {image_count} of {len(pages)} pages have no text layer, and were left "
            f"out. {_OCR_HINT}",
            logging.WARNING,
        )


def parse_pdf(file: IO[bytes], file_name: str) -> Iterator[Block]:
    pages = read_pages(file)
    size_counts: Counter[float] = Counter()
    code_length = 0
    for span in (span for page in pages for span in page.spans):
        size_counts[round(span.font_size, 1)] += len(span.text)
        code_length += span.is_monospaced * len(span.text)
    body_size = size_counts.most_common(1)[0][0] if size_counts else 0
    is_typewritten = code_length > 0.8 * size_counts.total()
    for text in pdf_layout.remove_margin_text(pages, body_size) + [x.rotated_text for x in pages]:
        yield Block(text, omission=Omission.MARGINS)
    _check_text_layer(pages, file_name)
    lines_by_page: list[list[Span]] = []
    for page in pages:
        pdf_layout.order_columns(page.spans)
        lines_by_page.append([])
        for line in pdf_layout.merge_lines(page.spans):
            if line.is_monospaced and not is_typewritten:
                yield Block(line.text, omission=Omission.CODE)
            elif _CONTENTS_ENTRY.search(line.text[-60:]):
                yield Block(line.text.replace(" .", ""), omission=Omission.NAVIGATION)
            else:
                lines_by_page[-1].append(line)
    paragraphs = _rejoin_interrupted(_group_paragraphs(lines_by_page, body_size), body_size)
    for block in _create_blocks(paragraphs, body_size):
        yield block._replace(text=_UNMAPPED_CHARACTER.sub("", block.text))
