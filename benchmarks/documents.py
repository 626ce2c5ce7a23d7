"""Save CNN articles with real programs, read them back, and compare them with the clean text.

Needs these Debian packages: libreoffice-writer hyphen-en-us chromium pandoc lmodern
texlive-latex-recommended.
"""

import argparse
import html
import json
import os
import shutil
import statistics
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from common import (
    DATA_DIRECTORY,
    WORK_DIRECTORY,
    create_empty_directory,
    print_markdown_table,
    read_jsonl,
    run_command,
    run_textsum,
)

from textsum_cli.data.readers.documents.reader import read_document
from textsum_cli.sentences import split_sentences
from textsum_cli.settings import ReadSettings

FORMATS = {
    "PDF, LibreOffice, one column": "office1.pdf",
    "PDF, LibreOffice, two columns, hyphenated": "office2.pdf",
    "PDF, pdfTeX, one column, hyphenated": "tex1.pdf",
    "PDF, pdfTeX, two columns, hyphenated": "tex2.pdf",
    "PDF, Chromium, two columns": "chromium.pdf",
    "DOCX, LibreOffice": "office1.docx",
    "DOCX, pandoc": "pandoc.docx",
    "HTML with navigation, pandoc": "page.html",
    "Markdown, pandoc": "pandoc.md",
    "Text wrapped at 72 columns, pandoc": "pandoc.txt",
}
HEADINGS = ("Background", "What happened next", "Reactions", "Open questions", "The outlook")
RUNNING_HEADER = "The Example Courier, weekend edition"
LONG_PAGE_COUNT = 300
# TeX converts quotation marks and dashes to their typographic forms.
TYPOGRAPHY = str.maketrans("‘’`“”–—", "'''\"\"--")

OFFICE_TEMPLATE = """<?xml version="1.0" encoding="UTF-8"?>
<office:document xmlns:office="urn:oasis:names:tc:opendocument:xmlns:office:1.0"
 xmlns:style="urn:oasis:names:tc:opendocument:xmlns:style:1.0"
 xmlns:text="urn:oasis:names:tc:opendocument:xmlns:text:1.0"
 xmlns:fo="urn:oasis:names:tc:opendocument:xmlns:xsl-fo-compatible:1.0"
 office:version="1.3" office:mimetype="application/vnd.oasis.opendocument.text">
<office:styles>
<style:style style:name="Body" style:family="paragraph">
<style:paragraph-properties fo:margin-bottom="0.2cm" fo:text-align="{alignment}"/>
<style:text-properties fo:language="en" fo:country="US" fo:hyphenate="{hyphenate}"/></style:style>
<style:style style:name="Heading_20_1" style:display-name="Heading 1" style:family="paragraph"
 style:default-outline-level="1"><style:paragraph-properties fo:margin-bottom="0.2cm"/>
<style:text-properties fo:font-size="15pt" fo:font-weight="bold"/></style:style>
</office:styles>
<office:automatic-styles><style:page-layout style:name="Page">
<style:page-layout-properties fo:page-width="21cm" fo:page-height="29.7cm" fo:margin="2cm">
<style:columns fo:column-count="{column_count}" fo:column-gap="0.6cm"/>
</style:page-layout-properties>
<style:header-style><style:header-footer-properties fo:margin-bottom="0.5cm"/></style:header-style>
<style:footer-style><style:header-footer-properties fo:margin-top="0.5cm"/></style:footer-style>
</style:page-layout></office:automatic-styles>
<office:master-styles><style:master-page style:name="Standard" style:page-layout-name="Page">
<style:header><text:p>{header}</text:p></style:header>
<style:footer><text:p>Page <text:page-number/></text:p></style:footer>
</style:master-page></office:master-styles>
<office:body><office:text>{body}</office:text></office:body></office:document>"""
TEX_TEMPLATE = r"""\documentclass[11pt,%s]{article}
\usepackage[T1]{fontenc}\usepackage{lmodern,fancyhdr,hyperref}\setcounter{secnumdepth}{0}
\pagestyle{fancy}\fancyhf{}\lhead{%s}\rhead{\thepage}\cfoot{For subscribers only}
\begin{document}
%s
\end{document}"""
PRINT_TEMPLATE = """<!DOCTYPE html><meta charset="utf-8"><title>{header}</title>
<body style="columns: 2; margin: 1cm">{body}"""
PAGE_TEMPLATE = """<!DOCTYPE html><html><head><meta charset="utf-8"><title>{header}</title>
<script>var pageViews = 1;</script></head><body>
<div class="top"><a href="/">{header}</a><ul>{links}</ul></div>
<div class="cookie-banner"><p>We use cookies to improve your experience of this site.</p></div>
<div id="wrapper"><div class="story">$body$</div>
<div class="sidebar"><h3>Most read</h3><ul>{links}</ul></div>
<div id="comments"><h3>Comments</h3><p>I have read this twice, and I still disagree.</p></div></div>
<footer><p>Copyright The Example Courier. All rights reserved.</p></footer></body></html>"""


class Paragraph(NamedTuple):
    text: str
    is_heading: bool


def create_paragraphs(source: str) -> list[Paragraph]:
    """Split `source` into paragraphs of three sentences, with a heading before every fourth."""
    paragraphs = []
    for index, sentences in enumerate(batched(split_sentences(source), 3, strict=False)):
        if index % 4 == 0:
            paragraphs.append(Paragraph(HEADINGS[index // 4 % len(HEADINGS)], True))
        paragraphs.append(Paragraph(" ".join("".join(sentences).split()), False))
    return paragraphs


def write_office_source(path: Path, paragraphs: Sequence[Paragraph], column_count: int) -> Path:
    body = "".join(
        f'<text:h text:style-name="Heading_20_1" text:outline-level="1">{text}</text:h>'
        if is_heading
        else f'<text:p text:style-name="Body">{html.escape(text)}</text:p>'
        for text, is_heading in paragraphs
    )
    alignment, hyphenate = ("start", "false") if column_count == 1 else ("justify", "true")
    path.write_text(
        OFFICE_TEMPLATE.format(
            body=body,
            header=RUNNING_HEADER,
            column_count=column_count,
            alignment=alignment,
            hyphenate=hyphenate,
        )
    )
    return path


def convert_with_office(paths: Sequence[Path], suffix: str) -> None:
    profile = f"-env:UserInstallation={(WORK_DIRECTORY / 'office-profile').as_uri()}"
    options = "--headless", "--convert-to", suffix, "--outdir", paths[0].parent
    run_command("soffice", profile, *options, *paths)


def save_article(directory: Path, index: int, paragraphs: Sequence[Paragraph]) -> None:
    """Save one article with pandoc, pdfTeX and Chromium."""
    body = "".join(
        f"<h1>{text}</h1>" if is_heading else f"<p>{html.escape(text)}</p>"
        for text, is_heading in paragraphs
    )
    source_path = directory / f"{index}-print.html"
    source_path.write_text(PRINT_TEMPLATE.format(header=RUNNING_HEADER, body=body))
    run_command(
        *("chromium", "--headless", "--no-sandbox", "--disable-background-networking"),
        f"--user-data-dir={WORK_DIRECTORY / 'chromium-profile'}",
        f"--print-to-pdf={directory}/{index}-chromium.pdf",
        source_path,
    )
    (body_path := directory / f"{index}-body.html").write_text(body)
    for name, *options in (
        ("pandoc.docx",),
        ("pandoc.md", "--to=gfm"),
        ("pandoc.txt", "--to=plain"),
        ("page.html", "--template=template.html", "--metadata=title:Page"),
    ):
        run_command("pandoc", body_path, *options, "-o", f"{index}-{name}", cwd=directory)
    tex_body = run_command("pandoc", body_path, "--to=latex").stdout
    for name, option in (("tex1", "onecolumn"), ("tex2", "twocolumn")):
        tex_path = directory / f"{index}-{name}.tex"
        tex_path.write_text(TEX_TEMPLATE % (option, RUNNING_HEADER, tex_body))
        run_command("pdflatex", "-interaction=nonstopmode", tex_path, cwd=directory)


def save_articles(directory: Path, articles: Sequence[Sequence[Paragraph]]) -> None:
    names = "World", "Politics", "Business and markets", "Ten things to do this weekend"
    links = "".join(f'<li><a href="/{i}">{name}</a></li>' for i, name in enumerate(names))
    template = PAGE_TEMPLATE.format(header=RUNNING_HEADER, links=links)
    (directory / "template.html").write_text(template)
    office_paths = []
    for index, paragraphs in enumerate(articles):
        save_article(directory, index, paragraphs)
        for count in (1, 2):
            path = directory / f"{index}-office{count}.fodt"
            office_paths.append(write_office_source(path, paragraphs, count))
    convert_with_office(office_paths, "pdf")
    convert_with_office(office_paths[::2], "docx")


def split_words(text: str) -> list[str]:
    return text.translate(TYPOGRAPHY).replace("--", "-").split()


def compare_document(path: Path, paragraphs: Sequence[Paragraph]) -> tuple[float, float, int, int]:
    """Return the word F1, the fraction of common words in order, and two heading counts.

    The counts are those of the correct and of the spurious headings.
    """
    record = read_document(path, ReadSettings())
    actual, expected = split_words(record.source), split_words(" ".join(p.text for p in paragraphs))
    common_count = (Counter(actual) & Counter(expected)).total()
    matches = SequenceMatcher(None, actual, expected, autojunk=False).get_matching_blocks()
    headings = Counter(section.heading for section in record.sections if section.heading)
    correct_count = (headings & Counter(p.text for p in paragraphs if p.is_heading)).total()
    return (
        2 * common_count / (len(actual) + len(expected)),
        sum(match.size for match in matches) / common_count,
        correct_count,
        headings.total() - correct_count,
    )


def measure_long_pdf(directory: Path, sources: Sequence[str]) -> None:
    """Print the time and memory of `textsum inspect --dump` on a two-column PDF."""
    path = directory / "long.pdf"
    if not path.exists():
        paragraphs = [paragraph for source in sources for paragraph in create_paragraphs(source)]
        page_range = json.dumps({"PageRange": {"type": "string", "value": f"1-{LONG_PAGE_COUNT}"}})
        source_path = write_office_source(path.with_suffix(".fodt"), paragraphs, 2)
        convert_with_office([source_path], f"pdf:writer_pdf_Export:{page_range}")
    start = os.times()
    result = run_textsum("inspect", path, "--dump")
    end = os.times()
    cpu_seconds = sum(end[2:4]) - sum(start[2:4])  # the user and system time of child processes
    word_count = len(json.loads(result.stdout)["source"].split())
    print(
        f"{LONG_PAGE_COUNT} pages, {word_count:,} words: {result.seconds:.1f} s, "
        f"{cpu_seconds:.1f} CPU s, {result.peak_rss_mib:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--count", type=int, default=20, help="the number of articles")
    parser.add_argument("--reuse", action="store_true", help="read the files of the last run")
    parser.add_argument("--no-long-pdf", action="store_true")
    arguments = parser.parse_args()
    if missing := [x for x in ("soffice", "chromium", "pandoc", "pdflatex") if not shutil.which(x)]:
        parser.error(f"install {', '.join(missing)}")
    rows = read_jsonl(DATA_DIRECTORY / "cnndm_cased" / f"{arguments.split}.jsonl.gz")
    articles = [create_paragraphs(row["source"]) for row in rows[: arguments.count]]
    directory = WORK_DIRECTORY / f"documents-{arguments.split}"
    if not arguments.reuse:
        save_articles(create_empty_directory(directory.name), articles)
    heading_count = sum(paragraph.is_heading for article in articles for paragraph in article)
    table = []
    for label, name in FORMATS.items():
        scores = (compare_document(directory / f"{i}-{name}", x) for i, x in enumerate(articles))
        f1, order, correct_counts, spurious_counts = zip(*scores, strict=True)
        figures = (f"{value:.4f}" for value in (statistics.mean(f1), min(f1), min(order)))
        headings = f"{sum(correct_counts)} of {heading_count}"
        table.append((label, *figures, headings, sum(spurious_counts)))
    header = "Format", "Mean F1", "Lowest F1", "Lowest order", "Headings", "Spurious headings"
    print_markdown_table(header, table)
    if not arguments.no_long_pdf:
        measure_long_pdf(directory, [row["source"] for row in rows])


if __name__ == "__main__":
    main()
