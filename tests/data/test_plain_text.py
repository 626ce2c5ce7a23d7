"""Text input: wrapped articles, markup, byte order marks and unquoted TSV."""

import gzip
import textwrap
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reader_helpers import DEFAULT_READ_SETTINGS, read_pairs

from textsum_cli import UserError
from textsum_cli.data.readers.plain_text import is_single_article
from textsum_cli.data.readers.records import read_file

PARAGRAPH = "The plant closes in May, and its workers will be paid until the end of June. " * 4


@pytest.mark.parametrize(
    "text",
    [
        textwrap.fill(PARAGRAPH, 72),
        textwrap.fill(PARAGRAPH, 180),
        textwrap.fill(PARAGRAPH.lower(), 60),
        f"Plant closes\n\n{textwrap.fill(PARAGRAPH * 3)}\nhttps://example.com/{'a' * 300}",
        textwrap.fill("工厂将于五月关闭，工人的工资将发到六月底。" * 8, 32),
    ],
    ids=range(5),
)
def test_wrapped_article_requires_whole_file_or_lines_option(textsum, tmp_path, text):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    command = "decode", "a.txt", "--model", "lead"
    result = textsum(*command, code=1)
    assert "--whole-file" in result.stderr and "--lines" in result.stderr and not result.stdout
    assert len(textsum(*command, "--whole-file").lines) == 1
    assert len(textsum(*command, "--lines").lines) == text.count("\n") + 1


@pytest.mark.parametrize("name", ["cnndm_cased", "acl_titles", "gigaword", "duc2004", "csl"])
def test_one_document_per_line_is_not_detected_as_an_article(corpora_directory, name):
    path = corpora_directory / name / "test.jsonl.gz"
    records = islice(read_file(path, DEFAULT_READ_SETTINGS, ("source",)), 200)
    lines = [" ".join(record.source.split()) for record in records]
    for line_count in (2, 3, 10, 200):
        assert not any(is_single_article(lines[i:][:line_count]) for i in range(0, 200, line_count))


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("RTF", "{\\rtf1\\ansi One.}"),
        ("XML", '<?xml version="1.0"?>\n<a>One.</a>'),
    ],
)
def test_markup_is_rejected_by_suffix_and_by_signature(textsum, tmp_path, suffix, content):
    for name in (f"a.{suffix}", "a.txt", "-"):
        (tmp_path / name).write_text(content)
        for options in ((), ("--whole-file",)):
            result = textsum("decode", name, "--model", "lead", *options, stdin=content, code=1)
            assert suffix in result.stderr and not result.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv.gz"])
def test_byte_order_mark_selects_the_encoding(tmp_path, encoding, name):
    content = '\ufefftext\ttitle\r\n"今天\n好"\té\r\n'.encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    for settings in ({}, {"encoding": "cp1252"}):
        assert read_pairs(tmp_path / name, **settings) == [("今天\n好", "é")]


def test_tab_separated_text_with_unknown_header_requires_source_key(textsum, tmp_path):
    (tmp_path / "a.txt").write_text("n\tpost\n1\tOne.\n")
    command = "decode", "a.txt", "--model", "lead"
    assert "--source-key" in textsum(*command, code=1).stderr
    assert textsum(*command, "--source-key", "post").lines == ["One."]


def test_quote_that_spans_complete_tsv_rows_is_rejected(tmp_path):
    (tmp_path / "a.tsv").write_text('text\ttitle\n"Unclosed quote here.\ta\nIt is 5"\tb\n')
    with pytest.raises(UserError, match=r"line 2: a quote .* closes on line 3"):
        read_pairs(tmp_path / "a.tsv")


CELL_STRATEGY = st.sampled_from(["a", '"a', 'a"', 'a "b" c', '"a" b', '"a" b "c"'])


@given(pairs=st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY), min_size=1, max_size=4))
def test_unquoted_tsv_round_trips_or_reports_the_quote(tmp_path, pairs):
    (tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in [("text", "title"), *pairs]))
    try:
        assert read_pairs(tmp_path / "a.tsv", source_key="text") == pairs
    except UserError as error:
        assert "a quote" in str(error)
