"""Extraction of positioned text from a PDF, with PDFium."""

import ctypes
import math
import re
import struct
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median_high
from typing import IO, Any, NamedTuple

lazy import pypdfium2
lazy import pypdfium2.raw as pdfium

from textsum_cli.data.readers.text_io import MAX_LINE_CHARACTERS
from textsum_cli.errors import UserError

MAX_PDF_PAGES = 10_000
# A gap of this many line heights ends a span. TeX's gutter between columns is 0.7 at 12 points.
_MIN_SPAN_GAP = 0.65
_RECTANGLE_LAYOUT = struct.Struct("4f")  # unpacking is faster than reading the ctypes fields
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe
# PDFium reports a line-end hyphen as U+0002, without a line break after it.
_WORD = re.compile("[^\\s\x02]+\x02?")
_LINE = re.compile(r"\S[^\r\n]*")
_BOLD_FONT = re.compile(rb"bold|black|demi|-medi|(CM|SF)BX|\.B$", re.IGNORECASE)
_MONOSPACED_FONT = re.compile(
    rb"mono(?!type)|courier|consol|menlo|monl|(CM|SF)S?L?TT", re.IGNORECASE
)
_IDEOGRAPH = re.compile("[\u3040-\u9fff]")  # many Chinese text fonts are monospaced
_LIGATURES = {
    0xFB00 + i: text for i, text in enumerate(("ff", "fi", "fl", "ffi", "ffl", "st", "st"))
}
_TRANSLATION = _LIGATURES | {2: "-"}
_TRAILING_NUMBER = re.compile(r"−?\d{1,8}(?=[.,;)]?$)")
_FOOTNOTE_ANCHOR = re.compile(r"([^\W\d]{3}|[.,;:)”’。，])$")


class Box(NamedTuple):
    """A rectangle in points, in a frame where the page's text is upright and y grows downward."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def width(self) -> float:
        return self.right - self.left

    def is_same_row(self, other: Box) -> bool:
        overlap = min(self.bottom, other.bottom) - max(self.top, other.top)
        return overlap > 0.5 * min(self.height, other.height)


@dataclass(slots=True)
class Span:
    """Consecutive words of one row, in the order of the page's content stream."""

    text: str
    box: Box
    font_size: float
    is_bold: bool
    is_monospaced: bool


class Page(NamedTuple):
    box: Box
    spans: list[Span]
    rotated_text: str  # at an angle to the rest, such as a watermark or a stamp in the margin
    has_image: bool


def _rotate_box(left: float, top: float, right: float, bottom: float, quarter_turns: int) -> Box:
    """Convert PDF coordinates, in which y grows upward, to those of `Box`."""
    top, bottom = -top, -bottom
    for _ in range(quarter_turns):
        left, top, right, bottom = top, -right, bottom, -left
    return Box(left, top, right, bottom)


class _Word(NamedTuple):
    text: str  # with its leading space
    middle_index: int
    box: Box


class _PageReader:
    def __init__(self, page: Any) -> None:
        self._page, self._text_page = page, page.get_textpage()
        self._handle = self._text_page.raw
        self._rectangle, self._matrix = pdfium.FS_RECTF(), pdfium.FS_MATRIX()
        self._font_name = ctypes.create_string_buffer(256)
        self._quarter_turns = 0

    def _get_box(self, index: int) -> Box:
        pdfium.FPDFText_GetLooseCharBox(self._handle, index, self._rectangle)
        left, top, right, bottom = _RECTANGLE_LAYOUT.unpack(self._rectangle)
        if self._quarter_turns:
            return _rotate_box(left, top, right, bottom, self._quarter_turns)
        return Box(left, -top, right, -bottom)

    def _get_direction(self, index: int) -> int:
        """Return the clockwise angle of the baseline, in multiples of 15 degrees."""
        pdfium.FPDFText_GetMatrix(self._handle, index, self._matrix)
        return round(math.degrees(math.atan2(-self._matrix.b, self._matrix.a)) / 15) % 24

    def _get_font(self, index: int) -> tuple[float, bytes]:
        pdfium.FPDFText_GetMatrix(self._handle, index, self._matrix)
        pdfium.FPDFText_GetFontInfo(self._handle, index, self._font_name, 256, None)
        scale = math.hypot(self._matrix.c, self._matrix.d)
        return pdfium.FPDFText_GetFontSize(self._handle, index) * scale, self._font_name.value

    def _create_span(self, words: list[_Word]) -> Span:
        # Three words represent the span, unless it may be a heading or code.
        samples = words[0], words[len(words) // 2], words[-1]
        sizes, names = zip(*(self._get_font(index) for _, index, _ in samples), strict=True)
        if any(all(map(font.search, names)) for font in (_BOLD_FONT, _MONOSPACED_FONT)):
            sizes, names = zip(*(self._get_font(index) for _, index, _ in words), strict=True)
        _, top, _, bottom = sorted((box for *_, box in samples), key=lambda box: box.height)[1]
        text = "".join(word.text for word in words).translate(_TRANSLATION)
        font_size = median_high(sizes)
        return Span(
            # PDFium returns a supplementary character as a surrogate pair.
            text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
            Box(
                min(box.left for *_, box in words), top, max(box.right for *_, box in words), bottom
            ),
            font_size if font_size > 2 else max(bottom - top, 2),  # Type 3 fonts have no size
            all(map(_BOLD_FONT.search, names)),
            all(map(_MONOSPACED_FONT.search, names)) and not _IDEOGRAPH.search(text),
        )

    def _format_superscript(self, word: str, start: int, box: Box) -> str:
        """Remove a trailing footnote mark, or insert a caret, so that 10^6 does not become 106."""
        if (number := _TRAILING_NUMBER.search(word)) is None:
            return word
        index, max_bottom = number.end(), box.bottom - 0.2 * box.height
        while index > number.start() and self._get_box(start + index - 1).bottom < max_bottom:
            index -= 1
        if index == number.end():
            return word
        if _FOOTNOTE_ANCHOR.search(word[:index]):
            return word[:index] + word[number.end() :]
        return f"{word[:index]}^{word[index:]}"

    def _get_characters(self) -> str:
        """Return the page's text, with one element for each character index of PDFium."""
        count = self._text_page.count_chars()
        buffer = (ctypes.c_ushort * (2 * count + 1))()
        if pdfium.FPDFText_GetText(self._handle, 0, count, buffer) == count + 1:
            text = bytes(buffer)[: 2 * count].decode("utf-16-le", "replace")
            if len(text) == count:
                return text.replace("\ufffe", "\x02")
        code_points = map(partial(pdfium.FPDFText_GetUnicode, self._handle), range(count))
        return "".join(chr(min(x, sys.maxunicode) or 0xFFFD) for x in code_points)

    def _read_spans(self, text: str, start: int, end: int) -> Iterator[Span]:
        """Split `text[start:end]`, which has one direction, at wide gaps and between rows."""
        words: list[_Word] = []
        has_ideographs = _IDEOGRAPH.search(text, start, end)
        for match in _WORD.finditer(text, start, end):
            word, (first, last) = match[0], match.span()
            box = self._get_box(first)
            if last - first > 1:
                other = self._get_box(last - 1)
                left, right = min(box.left, other.left), max(box.right, other.right)
                if other.bottom < box.bottom - 1 or word[-2].isdigit():
                    word = self._format_superscript(word, first, box)
                box = Box(left, box.top, right, box.bottom)
            if words:
                previous = words[-1].box
                gap = max(box.left - previous.right, previous.left - box.right)
                if gap > _MIN_SPAN_GAP * (box.bottom - box.top) or not (
                    box.bottom == previous.bottom or box.is_same_row(previous)
                ):
                    yield self._create_span(words)
                    words = []
                # PDFium takes the thin gap between Chinese and Latin text for a space.
                elif not (
                    has_ideographs
                    and _IDEOGRAPH.search(words[-1].text[-1] + word[0])
                    and pdfium.FPDFText_IsGenerated(self._handle, first - 1)
                ):
                    word = f" {word}"
            words.append(_Word(word, (first + last - 1) // 2, box))
        if words:
            yield self._create_span(words)

    def read_page(self) -> Page:
        text = self._get_characters()
        lines = [(self._get_direction(x.start()), *x.span()) for x in _LINE.finditer(text)]
        direction_counts: Counter[int] = Counter()
        for direction, start, end in lines:
            direction_counts[direction] += end - start
        main_direction = direction_counts.most_common(1)[0][0] if lines else 0
        self._quarter_turns = round(main_direction / 6) % 4
        spans: list[Span] = []
        rotated_lines = []
        for direction, start, end in lines:
            if direction == main_direction:
                spans += self._read_spans(text, start, end)
            else:
                rotated_lines.append(text[start:end])
        left, bottom, right, top = self._page.get_bbox()
        images = self._page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE])
        return Page(
            _rotate_box(left, top, right, bottom, self._quarter_turns),
            spans,
            " ".join(rotated_lines),
            len(spans) < 5 and next(images, None) is not None,
        )


def read_pages(file: IO[bytes]) -> list[Page]:
    pages, character_count = [], 0
    with _PDFIUM_LOCK:
        try:
            document = pypdfium2.PdfDocument(file)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
                raise UserError(
                    "is encrypted. Save a copy without the password, as with `qpdf --decrypt`."
                ) from None
            raise
        with document:
            for index in range(len(document)):
                pages.append(_PageReader(page := document[index]).read_page())
                page.close()
                character_count += sum(len(span.text) for span in pages[-1].spans)
                if len(document) > MAX_PDF_PAGES or character_count > MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"exceeds the limit of {MAX_PDF_PAGES:,} pages and "
                        f"{MAX_LINE_CHARACTERS:,} characters. Split it."
                    )
    return pages
