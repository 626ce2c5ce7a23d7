"""DOCX, HTML, Markdown, subtitles and plain text as documents, and their use by the commands."""

import gzip
import socket
import textwrap
import zipfile

import pytest
from document_helpers import (
    WORD_NAMESPACE,
    create_column,
    create_paragraph,
    create_pdf,
    create_run,
    get_sections,
    read_content,
    write_docx,
)
from helpers import parse_jsonl
from hypothesis import given
from hypothesis import strategies as st
from reader_helpers import read_splits

from textsum_cli import UserError
from textsum_cli.data.readers.documents.docx import MAX_DOCX_BYTES
from textsum_cli.data.readers.documents.reader import read_document
from textsum_cli.data.readers.file_groups import create_file_group, read_file_groups
from textsum_cli.settings import ReadSettings

FIRST = (
    "The council voted on Monday to rebuild the old bridge over the river, after engineers found "
    "cracks in two of its well-known piers and closed it to heavy traffic for the whole winter."
)
SECOND = (
    "Work will start in the spring and should take two years, during which a ferry will carry "
    "pedestrians and cyclists between the market and the station, as it did a century ago."
)
CHINESE = "市议会周一投票决定重建旧桥，工程将于明年春季开始，预计需要两年，期间由渡轮运送行人。"
PDF = create_pdf(create_column(["The bridge is closed."]))
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"


@pytest.mark.parametrize(
    "namespace", [WORD_NAMESPACE, "http://purl.oclc.org/ooxml/wordprocessingml/main"]
)
def test_docx_has_insertions_and_tables_but_no_deletions(tmp_path, namespace):
    def create_row(*cells, properties=""):
        content = "".join(f"<w:tc>{create_paragraph(cell)}</w:tc>" for cell in cells)
        return f"<w:tr><w:trPr>{properties}</w:trPr>{content}</w:tr>"

    changes = (
        f"{create_run('It costs ')}<w:del><w:r><w:delText>$5</w:delText></w:r></w:del>"
        f"<w:ins>{create_run('$4')}</w:ins><w:moveFrom>{create_run(' at most')}</w:moveFrom>"
        f"{create_run(' secretly', '<w:vanish/>')}"
    )
    rows = create_row("Year", "Cost") + create_row("2019", "3", properties="<w:del/>")
    path = write_docx(
        tmp_path / "a.docx",
        create_paragraph("Costs 1", "TOC1"),
        create_paragraph("Costs", "Custom"),
        create_paragraph(changes, properties="<w:rPr><w:del/></w:rPr>"),
        create_paragraph(f"<w:hyperlink>{create_run(' million.')}</w:hyperlink>"),
        create_paragraph("print(cost)", "Code"),
        f"<w:tbl>{rows}{create_row('2020', '4')}</w:tbl>",
        namespace=namespace,
    )
    body = "It costs $4 million.\n\nYear | Cost\n\n2020 | 4"
    assert get_sections(read_content(path)) == [("Costs", 1, body)]


def test_docx_without_heading_styles_has_bold_and_numbered_headings(tmp_path):
    texts = create_run("Plans", "<w:b/>"), FIRST, "二、进展", CHINESE
    path = write_docx(tmp_path / "a.docx", *map(create_paragraph, texts))
    assert get_sections(read_content(path)) == [("Plans", 1, FIRST), ("二、进展", 1, CHINESE)]


def test_docx_does_not_load_external_entities(tmp_path):
    (tmp_path / "other.txt").write_text("external")
    prolog = f'<!DOCTYPE d [<!ENTITY x SYSTEM "{(tmp_path / "other.txt").as_uri()}">]>'
    path = write_docx(tmp_path / "a.docx", create_paragraph("Text.&x;"), prolog=prolog)
    assert read_content(path).source == "Text."


def test_zip_bomb_is_refused_at_the_stated_limit(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.docx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("word/document.xml", "w") as part,
    ):
        part.writelines([b" " * 2**20] * (MAX_DOCX_BYTES // 2**20 + 1))
    with pytest.raises(UserError, match=r"a\.docx exceeds the limit of 128 MiB uncompressed"):
        read_content(tmp_path / "a.docx")


def test_html_keeps_the_article_and_counts_the_rest_offline(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "textsum_cli")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))
    page = f"""<!DOCTYPE html><head><title>Site</title><link rel=stylesheet href=a.css></head>
    <ul><li><a href="/">Home</a><li><a href="/news">All the latest news</a></ul>
    <div class="cookie-banner"><p>We use cookies to improve your experience.</p></div>
    <article><h1>Bridge<a href="#bridge">¶</a></h1><p>{FIRST}<sup>[1]</sup><script>x()</script>
    <pre>print(cost)</pre><p class="advert">Buy a boat today.</p>
    <h2>Plans</h2><p><del>Never. </del>{SECOND}<img src="a.png"></p>
    <table><tr><td>Cells<td>10<sup>6</sup></table><p>{FIRST}</p>
    <h2>References</h2><p>Lee, A. Bridges of the world. 1998.</p></article>
    <div id="comments"><p>I have read this twice, and I still disagree.</p></div>"""
    assert get_sections(read_content(tmp_path / "a.html", page)) == [
        ("Bridge", 1, FIRST),
        ("Plans", 2, f"{SECOND}\n\nCells | 10^6\n\n{FIRST}"),
    ]
    assert "bibliography 9" in caplog.text and "code 1" in caplog.text


def test_html_is_decoded_with_its_declared_charset(tmp_path):
    page = f'<html><meta charset="gb2312"><p>{CHINESE[:9]}\n{CHINESE[9:]}<br><br>{CHINESE}'
    record = read_content(tmp_path / "a.htm", page.encode("gb18030"))
    assert record.source == f"{CHINESE}\n\n{CHINESE}"


def test_markdown_keeps_prose_and_headings_without_markup(tmp_path):
    text = (
        "---\ntitle: Notes\n---\nAn *early* [plan](a.md) ~~failed~~ for `x`.\n\n# Bridge\n\n"
        f"- [Plans](#plans)\n\n## Plans\n\n{textwrap.fill(SECOND, 40)}\n\n```\n# code\n```\n\n"
        "## References\n\nA reference is an alias of a variable.\n\n"
        "## 参考文献\n\n张三. 桥梁. 2010."
    )
    assert get_sections(read_content(tmp_path / "a.md", text)) == [
        ("", 0, "An early plan for x."),
        ("Bridge", 1, ""),
        ("Plans", 2, SECOND),
        ("References", 2, "A reference is an alias of a variable."),
    ]


def test_rolling_subtitles_give_each_line_once_without_times_or_tags(tmp_path):
    text = (
        "WEBVTT\nKind: captions\n\nNOTE made by a machine\n\n"
        "00:00.000 --> 00:02.000 align:start\n \nthe<00:00:00.500><c> bridge</c>\n\n"
        "00:02.000 --> 00:02.010\nthe bridge\n \n\n"
        "00:02.010 --> 00:04.000\nthe bridge\nis closed\n\n"
        "cue-4\n00:04.000 --> 00:05.000\nthe bridge\nis closed to cars\n\n"
        "00:05.000 --> 00:06.000\nis closed to cars\n&amp; trucks [Music]\n"
    )
    assert read_content(tmp_path / "a.vtt", text).source == "the bridge is closed to cars & trucks"


def test_subtitles_keep_speakers_numbers_and_repetitions_after_a_pause(tmp_path):
    cues = "{\\an8}<i>It opened in</i>", "1984", "- No.", "- No.", "市议会决定", "重建旧桥。"
    text = "".join(
        f"{i + 1}\r\n00:00:{2 * i:02},000 --> 00:00:{2 * i + 1:02},000\r\n{cue}\r\n\r\n"
        for i, cue in enumerate(cues)
    )
    expected = "It opened in 1984\n\nNo.\n\nNo.市议会决定重建旧桥。"
    assert read_content(tmp_path / "a.srt", text).source == expected
    text = "WEBVTT\n\n00:00.000 --> 00:01.000\n<v Ana>Come.\n<v Ana>Now.\n<v Bo>Yes.</v>"
    assert read_content(tmp_path / "a.vtt", text).source == "Ana: Come. Now.\n\nBo: Yes."


@given(
    paragraphs=st.lists(
        st.sampled_from([FIRST, SECOND, f"{SECOND} {FIRST}"]), min_size=1, max_size=4
    ),
    width=st.integers(30, 120),
    suffix=st.sampled_from(["txt", "md"]),
)
def test_hard_wrapped_text_round_trips(tmp_path, paragraphs, width, suffix):
    text = "\n\n".join(textwrap.fill(paragraph, width) for paragraph in paragraphs)
    assert read_content(tmp_path / f"a.{suffix}", text).source == "\n\n".join(paragraphs)


def test_plain_text_has_headings_and_keeps_the_lines_of_a_dialogue(tmp_path):
    chat = "Ana: are you coming\nBo: yes at five"
    chinese = textwrap.fill(CHINESE, 16)
    text = f"Bridge\n======\n{chat}\n\n2.1 Plans\n\n{SECOND}\n\n三、进展\n\n{chinese}"
    assert get_sections(read_content(tmp_path / "a.txt", text)) == [
        ("Bridge", 1, chat),
        ("2.1 Plans", 2, SECOND),
        ("三、进展", 1, CHINESE),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.PDF", PDF),
        ("a.docx", PDF),
        ("a.txt", PDF),
        ("a", PDF),
        ("-", PDF),
        ("a.pdf.gz", gzip.compress(PDF)),
        ("a.doc", b"<html><p>The bridge is closed.</p>"),
        ("-", b"\n<!DOCTYPE html>\n<p>The bridge is closed.</p>"),
        ("a.txt", b"1\n00:00:01,000 --> 00:00:02,000\nThe bridge is closed.\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_format_is_detected_from_the_content_whatever_the_suffix(textsum, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for command in ("decode", "summarize"):
        result = textsum(command, name, "--model", "lead", stdin=content)
        assert result.lines == ["The bridge is closed."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", PDF[:60], "is damaged, or is not PDF"),
        ("a.pdf", b"", "is damaged, or is not PDF"),
        ("a.docx", b"PK\3\4" + bytes(50), "is damaged, or is not DOCX"),
        ("a.docx", OLE_SIGNATURE + "EncryptedPackage".encode("utf-16-le"), "is encrypted"),
        ("a.doc", OLE_SIGNATURE + bytes(50), "is a legacy Office file"),
        ("a.doc", b"{\\rtf1 One.}", "contains RTF markup"),
        ("a.html", b"<script>render()</script>", "contains no prose"),
        ("a.html", b"<div>" * 3000 + b"Text.", "exceeds the limit of .* 256 deep"),
        ("a.md", b"> " * 100 + b"Text.", "reaches the nesting limit of 64"),
        ("a.srt", "字幕".encode("gb18030"), "is not utf-8 text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_document_is_an_error_that_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name} {message}"):
        read_content(tmp_path / name, content)


@given(index=st.integers(0, 2000), patch=st.binary(min_size=1, max_size=8), is_pdf=st.booleans())
def test_corrupt_bytes_give_a_record_or_a_user_error(tmp_path, index, patch, is_pdf):
    path = write_docx(tmp_path / "a.docx", create_paragraph(FIRST))
    content = bytearray(PDF if is_pdf else path.read_bytes())
    content[index % len(content) : index % len(content) + len(patch)] = patch
    try:
        assert read_content(path, bytes(content)).source.encode()
    except UserError as error:
        assert str(error).startswith(str(path))


def test_directory_of_mixed_formats_is_decoded_and_bad_files_are_skipped(textsum, tmp_path):
    (tmp_path / "docs/c_files").mkdir(parents=True)
    for name, content in {"a.pdf": PDF, "b.pdf": PDF[:60], "c.md": b"Some *text*."}.items():
        (tmp_path / "docs" / name).write_bytes(content)
    command = "decode", "docs", "--model", "lead"
    assert "b.pdf is damaged" in textsum(*command, code=1).stderr
    assert textsum(*command, "--skip-bad").lines == ["The bridge is closed.", "", "Some text."]
    assert textsum("inspect", "docs/a.pdf", "--dump").json["source"] == "The bridge is closed."


def test_corpus_pairs_documents_with_summaries_by_stem(tmp_path):
    for name, content in {"articles/a.pdf": PDF, "summaries/a.txt": b"Closed"}.items():
        (tmp_path / "test" / name).parent.mkdir(parents=True)
        (tmp_path / "test" / name).write_bytes(content)
    assert read_splits(tmp_path) == {"test": ["The bridge is closed."]}


def test_a_reference_file_keeps_its_lines(tmp_path):
    reference = (
        "the council opened the bridge on monday after many years of delay\n"
        "traffic fell by 12 percent in the first week , officials said\n"
        "work starts in may"
    )
    for name, text in ("articles", "The bridge is open."), ("summaries", f"{reference}\n"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(text)
    group = create_file_group(tmp_path / "articles")
    [record] = read_file_groups([group], ReadSettings(), ("source", "summary"))
    assert record.references == (reference,)


def test_a_numbered_heading_is_not_joined_to_a_long_line_before_it(tmp_path):
    body = "本市去年新建了三座桥梁，总投资很大。市政府表示，交通拥堵明显缓解。市民对此表示满意。"
    (path := tmp_path / "report.txt").write_text(f"一、背景\n{body}\n二、计划\n{body}\n")
    record = read_document(path, ReadSettings())
    sections = [(s.heading, record.source[s.start : s.end]) for s in record.sections]
    assert sections == [("一、背景", body), ("二、计划", body)]


def test_id_key_selects_the_identifier_in_every_command(textsum, tmp_path):
    rows = "".join(f"{i},doc-{i},Story {i} is here.,Story {i}\n" for i in range(3))
    (tmp_path / "train.csv").write_text(f"id,URL,text,summary\n{rows}")
    textsum("preprocess", "train.csv", "--id-key", "url", "--vocab-kind", "word")
    decode = "decode", "train.csv", "--model", "lead", "--format", "jsonl"
    for command in (decode, ("inspect", "train.csv", "--dump")):
        output = textsum(*command, "--id-key", "url").stdout
        assert [row["id"] for row in parse_jsonl(output)] == ["doc-0", "doc-1", "doc-2"]
    hypotheses = "".join(f"doc-{i},Story {i}\n" for i in (2, 0, 1))
    (tmp_path / "out.csv").write_text(f"url,hypothesis\n{hypotheses}")
    result = textsum("evaluate", "out.csv", "--ref", "train.csv", "--id-key", "url", "--json")
    assert result.json["rouge1"]["f1"] == 100
    for command in (decode, ("preprocess", "train.csv", "--out", "other")):
        assert "The fields are id, URL" in textsum(*command, "--id-key", "key", code=1).stderr
