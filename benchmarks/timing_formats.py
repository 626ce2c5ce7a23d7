"""The rows of timings.py for input formats: a writer for each, and a minimal reading script."""

import csv
import ctypes
import html
import json
import struct
import textwrap
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pypdfium2
import pypdfium2.raw as pdfium
from common import write_jsonl
from documents import PAGE_TEMPLATE, RUNNING_HEADER, Paragraph, create_paragraphs
from timing_inputs import Pairs, Workload, get_cached_path, load_pairs, load_sources
from timing_tables import Row, create_command_case, create_script_case

from textsum_cli.data.readers.legacy_formats import build_example_class

WORD_NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
PDF_LINES_PER_PAGE = 55


def _write_delimited(separator: str, path: Path, rows: Pairs) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])


def _write_xlsx(path: Path, rows: Pairs) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in [rows[0], *(row.values() for row in rows)]:
        sheet.append(list(row))
    workbook.save(path)


def _write_aligned(path: Path, rows: Pairs) -> None:
    for field, suffix in (("source", ".source"), ("summary", ".target")):
        lines = (" ".join(row[field].split()) + "\n" for row in rows)
        path.with_suffix(suffix).write_text("".join(lines), "utf-8")


def _write_directory(suffix: str, template: str, path: Path, rows: Pairs) -> None:
    path.mkdir()
    for index, row in enumerate(rows):
        (path / f"{index}{suffix}").write_text(template.format(**row), "utf-8")


def _write_tf_examples(path: Path, rows: Pairs) -> None:
    with path.open("wb") as file:
        for row in rows:
            example = build_example_class()()
            for key, text in zip((b"article", b"abstract"), row.values(), strict=True):
                example.features.feature.add(key=key).value.bytes_list.value.append(text.encode())
            file.write(struct.pack("<q", example.ByteSize()) + example.SerializeToString())


def _write_arrow(path: Path, rows: Pairs) -> None:
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


def _write_dataset(path: Path, rows: Pairs) -> None:
    """Write the directory of `datasets.Dataset.save_to_disk`."""
    path.mkdir()
    _write_arrow(path / (name := "data-00000-of-00001.arrow"), rows)
    (path / "state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))
    (path / "dataset_info.json").write_text("{}")


def _write_json(convert_rows: Callable[[Pairs], object], path: Path, rows: Pairs) -> None:
    path.write_text(json.dumps(convert_rows(rows)))


def _convert_to_columns(rows: Pairs) -> object:
    """Convert at most 5,000 rows, since 10,000 long ones exceed the size limit of a data frame."""
    return {key: {index: row[key] for index, row in enumerate(rows[:5000])} for key in rows[0]}


def _write_nested(path: Path, rows: Pairs) -> None:
    write_jsonl(path, ({"document": {"text": x["source"]}, "summary": x["summary"]} for x in rows))


def _write_utf16(path: Path, rows: Pairs) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-16")


_READ_JSONL = "json", "import json; list(map(json.loads, path.open()))"
_READ_JSON = "json", "import json; json.load(path.open())"
_READ_DIRECTORY = "reading", "[p.read_text() for p in path.iterdir()]"
_READ_ARROW = "import pyarrow as pa; pa.ipc.open_stream({}).read_all().to_pylist()"
# The name, the suffix and the writer of each format, and the name and the code of its baseline.
RECORD_FORMATS = (
    ("JSON Lines", "jsonl", write_jsonl, *_READ_JSONL),
    ("JSON Lines, nested fields", "nested.jsonl", _write_nested, *_READ_JSONL),
    (
        *("JSON Lines, UTF-16", "utf16.jsonl", _write_utf16, "json"),
        "import json; list(map(json.loads, path.open(encoding='utf-16')))",
    ),
    ("JSON array", "json", partial(_write_json, list), *_READ_JSON),
    ("JSON wrapper", "wrapper.json", partial(_write_json, lambda x: {"data": x}), *_READ_JSON),
    (
        "pandas JSON, up to 5,000",
        "columns.json",
        partial(_write_json, _convert_to_columns),
        *_READ_JSON,
    ),
    (
        *("CSV", "csv", partial(_write_delimited, ","), "csv"),
        "import csv; list(csv.DictReader(path.open()))",
    ),
    (
        *("TSV", "tsv", partial(_write_delimited, "\t"), "csv"),
        "import csv; list(csv.DictReader(path.open(), delimiter='\\t'))",
    ),
    (
        *("XLSX", "xlsx", _write_xlsx, "openpyxl"),
        "import openpyxl; list(openpyxl.load_workbook(path, True).active.values)",
    ),
    (
        *("Parquet", "parquet", lambda path, x: pq.write_table(pa.Table.from_pylist(x), path)),
        *("pyarrow", "import pyarrow.parquet as pq; pq.ParquetFile(path).read().to_pylist()"),
    ),
    ("Arrow", "arrow", _write_arrow, "pyarrow", _READ_ARROW.format("path")),
    (
        *("Hugging Face data set", "dataset", _write_dataset, "pyarrow"),
        _READ_ARROW.format("next(path.glob('*.arrow'))"),
    ),
    (
        *("Aligned text", "source", _write_aligned, "reading"),
        "list(zip(path.open(), path.with_suffix('.target').open()))",
    ),
    ("Text files", "texts", partial(_write_directory, ".txt", "{source}"), *_READ_DIRECTORY),
    (
        *("`.story` files", "stories"),
        partial(_write_directory, ".story", "{source}\n\n@highlight\n\n{summary}\n"),
        *_READ_DIRECTORY,
    ),
    ("tf.Example", "bin", _write_tf_examples, "reading", "path.read_bytes()"),
)


def _prepare_records(suffix: str, write_rows: Callable, workload: Workload) -> Path:
    return get_cached_path(f"{workload}.{suffix}", lambda p: write_rows(p, load_pairs(workload)))


def list_record_rows() -> Iterator[Row]:
    for name, suffix, write_rows, baseline_name, code in RECORD_FORMATS:
        get_path = partial(_prepare_records, suffix, write_rows)
        script = f"import pathlib, sys; path = pathlib.Path(sys.argv[1]); {code}"
        case = create_command_case("inspect", get_path)
        yield Row(name, case, baseline_name, create_script_case(script, get_path))


def _write_pdf(path: Path, paragraphs: list[Paragraph]) -> None:
    """Write pages of one column, with a running header and a page number."""
    document = pypdfium2.PdfDocument.new()
    lines = [
        (line, is_heading)
        for text, is_heading in paragraphs
        for line in (*textwrap.wrap(text, 100), "")
    ]
    for number, page_lines in enumerate(batched(lines, PDF_LINES_PER_PAGE, strict=False), 1):
        page = document.new_page(612, 792)
        items = [(RUNNING_HEADER, False, 765), (str(number), False, 25)]
        items += [(*line, 725 - 12 * index) for index, line in enumerate(page_lines) if line[0]]
        for text, is_heading, y in items:
            font, size = (b"Helvetica-Bold", 13) if is_heading else (b"Helvetica", 10)
            item = pdfium.FPDFPageObj_NewTextObj(document, font, size)
            buffer = ctypes.create_string_buffer(f"{text}\0".encode("utf-16-le"))
            pdfium.FPDFText_SetText(item, ctypes.cast(buffer, pdfium.FPDF_WIDESTRING))
            pdfium.FPDFPageObj_Transform(item, 1, 0, 0, 1, 72, y)
            pdfium.FPDFPage_InsertObject(page, item)
        page.gen_content()
    document.save(path)


def _write_docx(path: Path, paragraphs: list[Paragraph]) -> None:
    """Write a formatted run for every eight words, as in a document that was edited in Word."""
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{"Heading1" if is_heading else "Normal"}"/></w:pPr>'
        + "".join(
            f'<w:r><w:rPr><w:sz w:val="22"/></w:rPr><w:t xml:space="preserve">'
            f"{html.escape(' '.join(words))} </w:t></w:r>"
            for words in batched(text.split(), 8, strict=False)
        )
        + "</w:p>"
        for text, is_heading in paragraphs
    )
    styles = "".join(
        f'<w:style w:styleId="{name}"><w:name w:val="{name}"/></w:style>'
        for name in ("Heading1", "Normal")
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (("document", f"<w:body>{body}</w:body>"), ("styles", styles)):
            xml = f'<w:{name} xmlns:w="{WORD_NAMESPACE}">{content}</w:{name}>'
            archive.writestr(f"word/{name}.xml", xml)


def _write_html(path: Path, paragraphs: list[Paragraph]) -> None:
    links = "".join(f'<li><a href="/{index}">Section {index}</a></li>' for index in range(20))
    body = "".join(
        f"<h2>{text}</h2>" if is_heading else f"<p>{html.escape(text)}</p>"
        for text, is_heading in paragraphs
    )
    page = PAGE_TEMPLATE.format(header=RUNNING_HEADER, links=links)
    path.write_text(page.replace("$body$", body), "utf-8")


def _write_wrapped(heading_prefix: str, path: Path, paragraphs: list[Paragraph]) -> None:
    blocks = (heading_prefix * x.is_heading + textwrap.fill(x.text, 72) for x in paragraphs)
    path.write_text("\n\n".join(blocks), "utf-8")


def _write_subtitles(header: str, separator: str, path: Path, paragraphs: list[Paragraph]) -> None:
    def format_time(seconds: int) -> str:
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{separator}000"

    lines = [line for text, _ in paragraphs for line in textwrap.wrap(text, 42)]
    cues = (
        f"{index + 1}\n{format_time(3 * index)} --> {format_time(3 * index + 3)}\n"
        + "\n".join(cue_lines)
        for index, cue_lines in enumerate(batched(lines, 2, strict=False))
    )
    path.write_text(header + "\n\n".join(cues), "utf-8")


_READ_CUES = "re", "import re", r"re.sub(r'(?m)^\d+\n.* --> .*\n', '', path.read_text())"
# The name and the writer for each suffix, and the name, the import and the code of its baseline.
DOCUMENT_FORMATS = {
    "pdf": (
        *("PDF", _write_pdf, "PDFium's text", "import pypdfium2"),
        "[page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(path)]",
    ),
    "docx": (
        *("DOCX", _write_docx, "lxml's text", "import lxml.etree, zipfile"),
        "list(lxml.etree.fromstring(zipfile.ZipFile(path).read('word/document.xml')).itertext())",
    ),
    "html": (
        *("HTML", _write_html, "trafilatura", "import trafilatura"),
        "trafilatura.extract(path.read_text(), include_comments=False)",
    ),
    "md": (
        *("Markdown", partial(_write_wrapped, "## "), "markdown-it-py"),
        "import markdown_it; parser = markdown_it.MarkdownIt()",
        "parser.render(path.read_text())",
    ),
    "txt": ("Wrapped text", partial(_write_wrapped, ""), "reading", "pass", "path.read_text()"),
    "srt": ("SRT", partial(_write_subtitles, "", ","), *_READ_CUES),
    "vtt": ("WebVTT", partial(_write_subtitles, "WEBVTT\n\n", "."), *_READ_CUES),
}


def prepare_documents(suffix: str, workload: Workload) -> Path:
    """Return a directory with a file for each source, or with one for a `joined` workload."""

    def write_documents(directory: Path) -> None:
        directory.mkdir()
        articles = list(map(create_paragraphs, load_sources(workload)))
        if workload.kind == "joined":
            articles = [[paragraph for article in articles for paragraph in article]]
        for index, paragraphs in enumerate(articles):
            DOCUMENT_FORMATS[suffix][1](directory / f"{index}.{suffix}", paragraphs)

    return get_cached_path(f"{workload}-{suffix}", write_documents)


def list_document_rows() -> Iterator[Row]:
    for suffix, (name, _, baseline_name, setup, code) in DOCUMENT_FORMATS.items():
        get_path = partial(prepare_documents, suffix)
        script = f"import pathlib, sys; {setup}\nfor path in pathlib.Path(sys.argv[1]).iterdir(): "
        case = create_command_case("inspect", get_path)
        yield Row(name, case, baseline_name, create_script_case(script + code, get_path))
