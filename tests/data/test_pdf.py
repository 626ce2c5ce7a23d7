"""PDF: hyphenation, columns, running headers, headings and unreadable files."""

import textwrap
from itertools import chain

import pytest
from document_helpers import PdfText, create_column, create_pdf, get_sections, read_content

from textsum_cli import UserError
from textsum_cli.data.readers.documents import pdf_text

TEXT = (
    "The council voted on Monday to rebuild the old bridge over the river, after engineers found "
    "cracks in two of its piers and closed it to heavy traffic. Work will start in the spring and "
    "should take two years, during which a ferry will carry pedestrians and cyclists between the "
    "market and the station. Shop owners on both banks have asked for lower rents until it reopens."
)
LINES = textwrap.wrap(TEXT, 40)


@pytest.fixture
def read_pdf(tmp_path):
    return lambda *pages: read_content(tmp_path / "a.pdf", create_pdf(*pages))


def test_line_end_hyphen_is_removed_unless_the_word_is_a_compound(read_pdf):
    lines = [
        "The firm has become an important inter-",
        "national supplier, and it is now a well-",
        "known employer that helps many lower-",
        "income families and the wider Anglo-",
        "French community of the region.",
    ]
    assert read_pdf(create_column(lines)).source == (
        "The firm has become an important international supplier, and it is now a well-known "
        "employer that helps many lower-income families and the wider Anglo-French community of "
        "the region."
    )


@pytest.mark.parametrize("is_drawn_across", [False, True])
def test_two_columns_are_read_column_by_column(read_pdf, is_drawn_across):
    texts = create_column(LINES[:5]) + create_column(LINES[5:], x=280)
    if is_drawn_across:
        texts.sort(key=lambda text: text.y)
    title = PdfText("The bridge will be rebuilt after all", 150, 170, size=18)
    assert get_sections(read_pdf([title, *texts])) == [(title.text, 1, TEXT)]


def test_running_header_and_page_number_do_not_interrupt_a_sentence(read_pdf, caplog):
    caplog.set_level("INFO", "textsum_cli")
    pages = [
        [
            PdfText("Annual report of the city.", 72, 40),
            *create_column(lines, y=80),
            PdfText(f"Page {number} of 2", 290, 760),
        ]
        for number, lines in enumerate((LINES[:5], LINES[5:]), 1)
    ]
    assert read_pdf(*pages).source == TEXT
    assert "running headers and page numbers 18" in caplog.text


def test_footnote_and_caption_do_not_interrupt_a_sentence(read_pdf):
    footnote = PdfText("1 See the minutes of the meeting.", 72, 500, size=8)
    caption = PdfText("Figure 1: The bridge.", 72, 170)
    record = read_pdf([*create_column(LINES[:5]), footnote], [caption, *create_column(LINES[5:])])
    assert record.source == f"{TEXT}\n\n{caption.text}"


def test_code_contents_watermark_and_bibliography_are_left_out(read_pdf):
    page = [
        PdfText("Plans . . . . . . . . . . 1", 72, 165),
        PdfText("Plans", 72, 185, size=14),
        *create_column(LINES),
        PdfText("print(cost)", 72, 340, font="Courier"),
        PdfText("DRAFT", 200, 600, size=60, rotation="0.7 0.7 -0.7 0.7"),
        PdfText("Costs", 72, 380, font="Helvetica-Bold"),
        PdfText("They are unknown.", 72, 400),
        PdfText("References", 72, 440, size=14),
        PdfText("Lee, A. Bridges. 1998.", 72, 460),
    ]
    assert get_sections(read_pdf(page)) == [("Plans", 1, TEXT), ("Costs", 2, "They are unknown.")]


def test_table_is_read_by_row(read_pdf):
    rows = [("Year", "Cost"), ("2019", "41"), ("2020", "45"), ("2021", "52"), ("2022", "60")]
    cells = (
        create_column(column, x=72 + 200 * i) for i, column in enumerate(zip(*rows, strict=True))
    )
    record = read_pdf(sorted(chain(*cells), key=lambda text: text.y))
    assert record.source.split("\n\n") == [" | ".join(row) for row in rows]


def test_exponent_is_not_merged_into_its_base(read_pdf):
    page = [PdfText("10", 72, 200), PdfText("6", 83.1, 196, size=7), PdfText(" cells.", 87, 200)]
    assert read_pdf(page).source == "10^6 cells."


def test_rotated_page_is_read_upright(read_pdf):
    page = [PdfText(line, 200 + 12 * i, 600, rotation="0 1 -1 0") for i, line in enumerate(LINES)]
    assert read_pdf(page).source == TEXT


def test_chinese_lines_are_joined_without_spaces(read_pdf):
    text = "市议会周一投票决定重建旧桥，工程将于明年春季开始，预计需要两年，期间由渡轮运送行人。"
    page = [PdfText("一、概况", 72, 180), *create_column(textwrap.wrap(text, 16))]
    record = read_pdf([*page, PdfText("第１页", 290, 760)])
    assert get_sections(record) == [("一、概况", 1, text)]


def test_scanned_pdf_is_an_error_that_names_the_text_layer(textsum, tmp_path):
    (tmp_path / "scan.pdf").write_bytes(create_pdf([], []))
    result = textsum("decode", "scan.pdf", "--model", "lead", code=1)
    assert "scan.pdf has no text layer" in result.stderr and not result.stdout


def test_scanned_pages_among_text_pages_are_counted(read_pdf, caplog):
    assert read_pdf(create_column(LINES), []).source == TEXT
    assert "1 of 2 pages have no text layer" in caplog.text


def test_encrypted_pdf_is_an_error_that_names_the_cause(tmp_path):
    key = "ab" * 32
    trailer = f"/ID [<00> <00>] /Encrypt <</Filter/Standard /V 1 /R 2 /P -4 /O <{key}> /U <{key}>>>"
    with pytest.raises(UserError, match=r"a\.pdf is encrypted"):
        read_content(tmp_path / "a.pdf", create_pdf(create_column(LINES), trailer=trailer))


def test_page_limit_is_stated(read_pdf, monkeypatch):
    monkeypatch.setattr(pdf_text, "MAX_PDF_PAGES", 1)
    with pytest.raises(UserError, match="limit of 1 pages"):
        read_pdf(create_column(LINES), create_column(LINES))
