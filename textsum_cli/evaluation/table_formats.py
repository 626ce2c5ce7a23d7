"""A table of systems as text, Markdown, LaTeX or CSV. Each format escapes the systems' names."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rich.cells import cell_len

from textsum_cli.data.readers.formula_escaping import escape_formula
from textsum_cli.evaluation.results import get_signature_keys
from textsum_cli.evaluation.system_table import Cell, SystemTable, format_score
from textsum_cli.evaluation.tables import format_signatures

# Control characters, line separators, bidirectional overrides and undecodable bytes of a path.
_UNPRINTABLE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202d\u202e\ud800-\udfff]")
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be arguments of the preceding \\.
    | {character: f"{{{character}}}" for character in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",  # the default text font has no straight double quote
        "±": r"$\pm$",
        "†": r"$\dagger$",
        "\ufffd": "?",
    }
)
_CSV_FIELDS = ("std", "best", "difference", "p", "adjusted_p", "significant")


def _replace_unprintable(text: str) -> str:
    return _UNPRINTABLE_CHARACTER.sub("\ufffd", text)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", _replace_unprintable(text))


def _escape_latex(text: str) -> str:
    escaped = _replace_unprintable(text).translate(_LATEX_ESCAPES)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # doubled, these form ligatures


class CellStyle(NamedTuple):
    """The markup of one format. The templates take a formatted number."""

    escape_text: Callable[[str], str]
    best_template: str = "{}"
    best_suffix: str = ""
    deviation_template: str = " ± {}"
    significance_mark: str = "†"
    digit_padding: str = ""  # aligns the decimal points of a column

    def format_cell(self, cell: Cell, column_width: int) -> str:
        mean = format_score(cell.mean)
        return (
            self.digit_padding * (column_width - len(mean))
            + (self.best_template.format(mean) if cell.best else mean)
            + ("" if cell.std is None else self.deviation_template.format(format_score(cell.std)))
            + self.best_suffix * cell.best
            + self.significance_mark * cell.significant
        )


def format_rows(table: SystemTable, style: CellStyle) -> list[list[str]]:
    """Return the header and then the row of each system."""
    columns = [["System", *(style.escape_text(row.system.name) for row in table.rows)]]
    if table.has_several_runs:
        columns.append(["Runs", *(str(len(row.system.runs)) for row in table.rows)])
    for name, label in table.column_labels.items():
        cells = [row.cells[name] for row in table.rows]
        width = max(len(format_score(cell.mean)) for cell in cells)
        columns.append([label, *(style.format_cell(cell, width) for cell in cells)])
    return list(map(list, zip(*columns, strict=True)))


def _pad_rows(rows: list[list[str]]) -> list[list[str]]:
    """Pad each column to one width in terminal cells, of which a Chinese character takes two."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        [text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        for row in rows
    ]


def _format_text(table: SystemTable) -> Iterator[str]:
    style = CellStyle(_replace_unprintable, best_suffix="*", digit_padding=" ")
    yield from ("  ".join(row).rstrip() for row in _pad_rows(format_rows(table, style)))
    yield ""
    yield from map(style.escape_text, table.format_notes("*"))
    yield from format_signatures(table.signatures)


def _format_markdown(table: SystemTable) -> Iterator[str]:
    header, *rows = _pad_rows(format_rows(table, CellStyle(_escape_markdown, "**{}**")))
    for row in header, ["-" * len(label) for label in header], *rows:
        yield f"| {' | '.join(row)} |"
    yield ""
    yield from map(_escape_markdown, table.format_notes("Bold"))
    yield ""
    yield from format_signatures(table.signatures, "- {}: `{}`")


def _format_latex(table: SystemTable) -> Iterator[str]:
    """Yield a `table` environment that requires no package, except for a name's script."""
    style = CellStyle(
        _escape_latex,
        best_template=r"\textbf{{{}}}",
        deviation_template=r"{{\scriptsize$\,\pm\,${}}}",
        significance_mark=r"$^\dagger$",
        digit_padding=r"\phantom{0}",
    )
    header, *rows = _pad_rows(format_rows(table, style))
    yield from format_signatures(table.signatures, "% {}: {}")
    if any(character > "\xff" for row in rows for character in row[0]):
        yield r"% The names require a font for their script. Chinese: xelatex, \usepackage{ctex}"
    yield from (r"\begin{table}", r"\centering", r"\small", r"\setlength{\tabcolsep}{4pt}")
    yield from (rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\hline")
    yield from (" & ".join(header) + r" \\", r"\hline")
    yield from (" & ".join(row) + r" \\" for row in rows)
    yield from (r"\hline", r"\end{tabular}")
    caption = "\n".join(map(_escape_latex, table.format_notes("Bold")))
    yield from (rf"\caption{{{caption}}}", r"\end{table}")


def _format_csv(table: SystemTable) -> Iterator[str]:
    """Yield one record for each system, with unrounded numbers and the marks as columns."""
    evaluation, records = table.evaluation, []
    for system, cells in table.rows:
        record: dict[str, Any] = {
            "system": escape_formula(_replace_unprintable(system.name)),
            "runs": len(system.runs),
            "count": len(evaluation.examples),
            "trained_on": max(run.trained_count for run in system.runs),
        }
        record |= {name: cell.mean for name, cell in cells.items()}
        for name, cell in cells.items():
            record |= {f"{name}_{field}": getattr(cell, field) for field in _CSV_FIELDS}
        records.append(record | get_signature_keys(table.signatures))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    yield buffer.getvalue().removesuffix("\n")


_FORMATTERS = {
    "text": _format_text,
    "markdown": _format_markdown,
    "latex": _format_latex,
    "csv": _format_csv,
}


def format_system_table(table: SystemTable, table_format: str) -> str:
    return "\n".join(_FORMATTERS[table_format](table))
