"""Page layout analysis: running headers and footers, columns, and lines."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise

from textsum_cli.data.readers.documents import CELL_SEPARATOR
from textsum_cli.data.readers.documents.headings import LIST_MARKER
from textsum_cli.data.readers.documents.pdf_text import Box, Page, Span
from textsum_cli.sentences.lines import has_terminal_punctuation

_MAX_MARGIN_ROWS = 3  # at each of the top and the bottom of a page
_MARGIN_FRACTION = 0.2  # of the page height, in which a header or a footer can be
_UNIQUE_MARGIN_FRACTION = 0.15  # the same, for one that does not repeat
MIN_COLUMN_WIDTH = 9  # in font sizes; a narrower column belongs to a table
_MIN_COLUMN_LINES = 3
_MAX_GUTTERS = 4
_PAGE_NUMBER = re.compile(
    r"[-–—\s]*(page |p\. ?|第 ?)?(\d{1,4}|[ivx]{1,6})( ?(of|/) ?\d+| ?页.{0,10})?[-–—\s]*",
    re.IGNORECASE,
)

type Row = list[Span]


def _group_rows(spans: list[Span]) -> list[Row]:
    """Group `spans` by vertical position, from the top, across all columns."""
    rows: list[Row] = []
    for span in sorted(spans, key=lambda span: span.box.bottom):
        if rows and span.box.is_same_row(rows[-1][0].box):
            rows[-1].append(span)
        else:
            rows.append([span])
    return rows


def _get_row_key(row: Row) -> str:
    """Return the text of `row` without the numbers that may differ between pages."""
    if len(row) > 3:  # the rows of a numeric table must not be equal
        return " ".join(span.text for span in row)
    return " ".join(sorted(re.sub(r"\d+", "0", span.text) for span in row))


def _get_position(row: Row, page: Page) -> int:
    return round((row[0].box.bottom - page.box.top) / 4)


def _find_edge_rows(page: Page, rows: list[Row]) -> Iterator[list[tuple[Row, bool]]]:
    """Yield the rows near the top and near the bottom, each from the outside inward.

    Each row has a flag for whether at least a blank line separates it from the next row inward.
    """
    margin = _MARGIN_FRACTION * page.box.height
    for ordered_rows in (rows, rows[::-1]):
        edge_rows = []
        for row, inner_row in zip(
            ordered_rows[:_MAX_MARGIN_ROWS], [*ordered_rows[1:], None], strict=False
        ):
            box = row[0].box
            distance = (
                box.top - page.box.top if ordered_rows is rows else page.box.bottom - box.bottom
            )
            if distance > margin:
                break
            inner_box = inner_row[0].box if inner_row else page.box._replace(top=float("inf"))
            gap = max(inner_box.top - box.bottom, box.top - inner_box.bottom)
            edge_rows.append((row, gap > 0.9 * row[0].font_size))
        yield edge_rows


def remove_margin_text(pages: list[Page], body_size: float) -> list[str]:
    """Remove running headers, footers and page numbers from `pages`, and return their texts."""
    rows_by_page = [_group_rows(page.spans) for page in pages]
    edges_by_page = [list(_find_edge_rows(*x)) for x in zip(pages, rows_by_page, strict=True)]
    key_counts: Counter[tuple[str, int]] = Counter()
    # The count of pages on which a position has running text, and a detached row.
    attached_counts: Counter[int] = Counter()
    detached_counts: Counter[int] = Counter()
    for page, edges in zip(pages, edges_by_page, strict=True):
        for edge_rows in edges:
            for index, (row, is_detached) in enumerate(edge_rows):
                position = _get_position(row, page)
                key_counts.update((_get_row_key(row), position + x) for x in (-1, 0, 1))
                counts = detached_counts if is_detached and not index else attached_counts
                counts.update((position - 1, position, position + 1))

    def is_margin_row(row: Row, is_detached: bool, is_outermost: bool, page: Page) -> bool:
        position, font_size = _get_position(row, page), max(span.font_size for span in row)
        page_count = key_counts[_get_row_key(row), position]
        if font_size > 1.15 * body_size:  # numbered chapter headings also repeat
            return page_count > max(2, 0.8 * len(pages)) and not any(map(str.isdigit, row[0].text))
        if page_count >= (2 if is_detached else max(2, 0.4 * len(pages))):
            return True
        if not is_detached or not is_outermost:
            return False
        if any(_PAGE_NUMBER.fullmatch(span.text) for span in (row[0], row[-1])) and len(row) <= 3:
            return len(row) == 1 or not row[-1].is_bold  # a heading also starts with a number
        # The text changes with the chapter, or the document has one page.
        is_short = sum(span.box.width for span in row) < 0.55 * page.box.width
        distance = min(row[0].box.top - page.box.top, page.box.bottom - row[0].box.bottom)
        if distance > _UNIQUE_MARGIN_FRACTION * page.box.height or LIST_MARKER.match(row[0].text):
            return False
        is_prose = any(has_terminal_punctuation(x.text) or x.text[0].islower() for x in row)
        if detached_counts[position] >= max(3, 4 * attached_counts[position]):
            return not is_prose and not row[0].is_bold
        return is_short and not (is_prose or row[0].is_bold or attached_counts[position])

    texts = []
    for page, edges in zip(pages, edges_by_page, strict=True):
        removed_ids: set[int] = set()
        for edge_rows in edges:
            for index, (row, is_detached) in enumerate(edge_rows):
                if not is_margin_row(row, is_detached, index == 0, page):
                    break
                removed_ids.update(map(id, row))
        texts += [span.text for span in page.spans if id(span) in removed_ids]
        page.spans[:] = [span for span in page.spans if id(span) not in removed_ids]
    return texts


def _is_text_column(spans: list[Span]) -> bool:
    """Return whether `spans` are wide lines that continue each other, unlike a table's cells."""
    lines = [span for span in spans if span.box.width > MIN_COLUMN_WIDTH * span.font_size]
    continuation_count = sum(x.text[0].isalpha() and not x.text[0].isupper() for x in lines)
    return len(lines) >= max(_MIN_COLUMN_LINES, len(spans) / 4) and 3 * continuation_count > len(
        lines
    )


def order_columns(spans: list[Span]) -> None:
    """Reorder, in place, the spans of text columns that the content stream draws across.

    Most producers draw column by column. Their order stays, since it also covers figures.
    """
    wide_spans = [span for span in spans if span.box.width > MIN_COLUMN_WIDTH * span.font_size]
    edge_counts = Counter(int(span.box.left) for span in wide_spans)
    edges = [
        x for x, count in edge_counts.most_common(_MAX_GUTTERS + 1) if count >= _MIN_COLUMN_LINES
    ]
    indices = range(len(spans))
    for gutter in sorted((edge - 2 for edge in edges), reverse=True):
        # A span that crosses the gutter, such as a title, separates two bands of columns.
        from_top = sorted(indices, key=lambda index: spans[index].box.bottom)
        is_crossing = [span.box.left < gutter < span.box.right for span in spans]
        bands = groupby(from_top, is_crossing.__getitem__)
        for band in [sorted(band) for is_separator, band in bands if not is_separator]:
            is_right = [spans[index].box.left >= gutter for index in band]
            left = [spans[index] for index in band if spans[index].box.left < gutter]
            right = [spans[index] for index in band if spans[index].box.left >= gutter]
            switch_count = sum(a != b for a, b in pairwise(is_right))
            if (
                switch_count > _MIN_COLUMN_LINES
                and _is_text_column(left)
                and _is_text_column(right)
            ):
                for index, span in zip(band, left + right, strict=True):
                    spans[index] = span


def _merge_spans(spans: list[Span]) -> Span:
    main_span = max(spans, key=lambda span: len(span.text))
    # Justification stretches the spaces of a line equally, but those after punctuation more.
    gaps = [b.box.left - a.box.right for a, b in pairwise(spans) if a.text[-1] not in ".,:;!?"]
    gaps = [gap for gap in gaps if gap > 0.6 * main_span.font_size]
    is_table_row = max(gaps, default=0) > 3 * main_span.font_size or (
        len(gaps) > 1
        and (
            max(gaps) > 1.2 * min(gaps)
            or 2 * sum(any(map(str.isdigit, span.text)) for span in spans) > len(spans)
        )
    )
    return Span(
        (CELL_SEPARATOR if is_table_row else " ").join(span.text for span in spans),
        Box(spans[0].box.left, main_span.box.top, spans[-1].box.right, main_span.box.bottom),
        main_span.font_size,
        all(span.is_bold for span in spans if len(span.text) > 3) and main_span.is_bold,
        all(span.is_monospaced for span in spans),
    )


def merge_lines(spans: list[Span]) -> list[Span]:
    """Merge consecutive spans of one row into one span."""
    lines: list[list[Span]] = []
    for span in spans:
        if lines and span.box.is_same_row(box := lines[-1][-1].box) and span.box.left > box.left:
            lines[-1].append(span)
        else:
            lines.append([span])
    return [line[0] if len(line) == 1 else _merge_spans(line) for line in lines]
