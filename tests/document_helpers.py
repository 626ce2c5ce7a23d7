"""Helpers that write minimal PDF and DOCX files, and read documents."""

import zipfile
from typing import NamedTuple

from reader_helpers import DEFAULT_READ_SETTINGS

from textsum_cli.data.readers.documents.reader import read_document

PDF_FONTS = ("Helvetica", "Helvetica-Bold", "Courier")
WORD_NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
WORD_STYLES = (
    '<w:style w:styleId="1"><w:name w:val="heading 1"/></w:style>'
    '<w:style w:styleId="Custom"><w:name w:val="Mine"/><w:basedOn w:val="1"/></w:style>'
    '<w:style w:styleId="TOC1"><w:name w:val="toc 1"/></w:style>'
    '<w:style w:styleId="Code"><w:name w:val="Source Code"/></w:style>'
)


class PdfText(NamedTuple):
    """A string on a page of 612 by 792 points. `y` is its baseline's distance from the top."""

    text: str
    x: float
    y: float
    size: float = 10
    font: str = "Helvetica"
    rotation: str = "1 0 0 1"


def create_column(lines, x=72, y=200, **style):
    return [PdfText(line, x, y + 12 * index, **style) for index, line in enumerate(lines)]


def _encode_text(item):
    if item.text.isascii():
        font, string = item.font, item.text.encode().hex()
    else:
        font, string = "Song", item.text.encode("utf-16-be").hex()
    matrix = f"{item.rotation} {item.x} {792 - item.y}"
    return f"BT /{font} {item.size} Tf {matrix} Tm <{string}> Tj ET"


def create_pdf(*pages, trailer=""):
    """Return a PDF that draws each page's texts in order. An empty page has an image instead."""
    fonts = "".join(f"/{x} <</Type/Font /Subtype/Type1 /BaseFont/{x}>>" for x in PDF_FONTS) + (
        "/Song <</Type/Font /Subtype/Type0 /BaseFont/STSong-Light /Encoding/UniGB-UCS2-H "
        "/DescendantFonts [<</Type/Font /Subtype/CIDFontType0 /BaseFont/STSong-Light "
        "/CIDSystemInfo <</Registry(Adobe) /Ordering(GB1) /Supplement 2>> >>] >>"
    )
    page_references = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<</Type/Catalog /Pages 2 0 R>>",
        f"<</Type/Pages /Count {len(pages)} /Kids [{page_references}]>>",
    ]
    for page in pages:
        content = "\n".join(map(_encode_text, page)) or (
            "612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS/G ID x EI"
        )
        objects += [
            f"<</Type/Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents {len(objects) + 2} 0 R "
            f"/Resources <</Font <<{fonts}>> >> >>",
            f"<</Length {len(content)}>>\nstream\n{content}\nendstream",
        ]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, definition in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{definition}\nendobj\n"
    dictionary = f"<</Size {len(objects) + 1} /Root 1 0 R {trailer}>>"
    return f"{body}{table}trailer\n{dictionary}\nstartxref\n{len(body)}\n%%EOF\n".encode()


def create_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def create_paragraph(content, style="", properties=""):
    runs = content if content.startswith("<") else create_run(content)
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/>{properties}</w:pPr>{runs}</w:p>'


def write_docx(path, *elements, namespace=WORD_NAMESPACE, prolog=""):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        body = f"<w:body>{''.join(elements)}</w:body>"
        document = f'{prolog}<w:document xmlns:w="{namespace}">{body}</w:document>'
        archive.writestr("word/document.xml", document)
        styles = f'<w:styles xmlns:w="{namespace}">{WORD_STYLES}</w:styles>'
        archive.writestr("word/styles.xml", styles)
    return path


def read_content(path, content=None):
    """Return the record of `path`, after writing the bytes or string `content` to it."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_document(path, DEFAULT_READ_SETTINGS)


def get_sections(record):
    return [(x.heading, x.level, record.source[x.start : x.end]) for x in record.sections]
