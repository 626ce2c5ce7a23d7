"""`decode --attention`: an SVG attention heat map for each document, and an HTML index."""

import logging
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import numpy as np

from textsum_cli.data.readers.fields import Record
from textsum_cli.reports.rendering import render_page, render_template
from textsum_cli.results import Attention, Result
from textsum_cli.storage import Header, write_directory_atomically

log = logging.getLogger(__name__)

CELL_SIZE, COPY_BAR_WIDTH, MIN_IMAGE_WIDTH = 15, 44, 560  # in pixels
PANEL_COLUMN_COUNT = 64  # a longer source wraps into several panels, stacked vertically
MAX_LABEL_LENGTH, MIN_VISIBLE_WEIGHT = 20, 0.004


class HeatMapManifest(Header):
    FILE: ClassVar[str] = "maps.json"
    FORMAT: ClassVar[str] = "textsum attention maps"

    files: list[str]


def _format_label(token: str) -> str:
    token = token.strip() or "␣"
    return token if len(token) <= MAX_LABEL_LENGTH else token[: MAX_LABEL_LENGTH - 1] + "…"


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


def _estimate_margin(labels: list[str]) -> int:
    """Return the width of the longest label plus padding, in pixels."""
    return 10 + max(sum(12 if _is_wide(c) else 8 for c in label) for label in labels)


def render_heat_map(attention: Attention) -> str:
    """Return an SVG image with a row for each summary token and a column for each source token."""
    row_labels = list(map(_format_label, attention.summary))
    copy_bar_width = 0 if attention.copy_probabilities is None else COPY_BAR_WIDTH
    left_margin = _estimate_margin(row_labels) + copy_bar_width
    panels, height = [], 22  # the caption's height
    for start in range(0, len(attention.source), PANEL_COLUMN_COUNT):
        labels = list(map(_format_label, attention.source[start : start + PANEL_COLUMN_COUNT]))
        weights = attention.weights[:, start : start + PANEL_COLUMN_COUNT]
        i, j = np.nonzero(weights >= MIN_VISIBLE_WEIGHT)
        cells = zip(i.tolist(), j.tolist(), weights[i, j].tolist(), strict=True)
        top_margin = _estimate_margin(labels) + 8
        panels.append(
            (height, top_margin, [(label, _is_wide(label[0])) for label in labels], cells)
        )
        height += top_margin + len(row_labels) * CELL_SIZE + 10
    grid_width = min(len(attention.source), PANEL_COLUMN_COUNT) * CELL_SIZE
    return render_template(
        "heat_map.svg.jinja",
        width=max(left_margin + grid_width + 10, MIN_IMAGE_WIDTH),
        height=height,
        left_margin=left_margin,
        cell_size=CELL_SIZE,
        copy_bar_width=copy_bar_width,
        copy_probabilities=attention.copy_probabilities,
        row_labels=row_labels,
        panels=panels,
    )


class HeatMapWriter:
    """Writes at most `max_count` heat maps into `directory`."""

    def __init__(self, directory: Path, max_count: int) -> None:
        self._directory, self._max_count, self.skipped_count = directory, max_count, 0
        self.entries: dict[str, tuple[str, str]] = {}  # file name -> (record id, summary)

    def write_heat_map(
        self,
        record_number: int,
        record: Record,
        result: Result,
        compute_attention: Callable[[Result], Attention],
    ) -> None:
        """Write the heat map of `result`, unless its summary is empty or the limit is reached."""
        if len(self.entries) == self._max_count:
            self.skipped_count += 1
        elif result.best.ids:
            file_name = f"{record_number:06d}.svg"  # a record id may be an invalid file name
            image = render_heat_map(compute_attention(result))
            (self._directory / file_name).write_text(image, "utf-8", newline="\n")
            self.entries[file_name] = record.id, result.best.text


@contextmanager
def open_heat_maps(directory: Path, max_count: int) -> Iterator[HeatMapWriter]:
    """Yield a writer. On exit, add the index and replace `directory` atomically."""
    with write_directory_atomically(
        directory, HeatMapManifest, "--attention"
    ) as temporary_directory:
        yield (writer := HeatMapWriter(temporary_directory, max_count))
        index_page = render_page("heat_map_index.html.jinja", entries=writer.entries)
        (temporary_directory / "index.html").write_text(index_page, "utf-8", newline="\n")
        HeatMapManifest(files=["index.html", *writer.entries]).write(temporary_directory)
    suffix = f" --attention-limit skipped {writer.skipped_count:,}." if writer.skipped_count else ""
    log.info(
        f"Wrote {len(writer.entries):,} attention maps: open {directory / 'index.html'}.{suffix}"
    )
