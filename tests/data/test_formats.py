"""Reading delimited text, XLSX, Parquet, JSON documents, tf.Example records and directories."""

import csv
import gzip
import io
import json
import struct

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import parse_jsonl, write_jsonl, write_pairs
from hypothesis import given
from hypothesis import strategies as st
from reader_helpers import read_pairs, read_splits

from textsum_cli import UserError
from textsum_cli.data.readers import json_rows

PAIRS = [('He said, "no; never"\nand left.', "No"), ("今天\t天气|很好", "晴"), ("=1+1", "1984")]
CELL_STRATEGY = st.text('ab ,;|\t"\n好', min_size=1, max_size=8).filter(
    lambda cell: cell == cell.strip()
)
# One length-prefixed tf.Example: abstract = "<s> a </s>" and article = "<s> a b </s>".
TF_EXAMPLE_RECORD = bytes.fromhex(
    "3b000000000000000a390a1a0a086162737472616374120e0a0c0a0a3c733e2061203c2f733e"
    "0a1b0a0761727469636c6512100a0e0a0c3c733e20612062203c2f733e"
)


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


@given(
    pairs=st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY), max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    title_rows=st.sampled_from([[], [["Summary"]], [["Export, May"], []], [["", "", ""]]]),
    header=st.sampled_from(
        [["n", "source", "summary"], ["", " Body ", "HEADLINE"], ["号", "正文", "标题"]]
    ),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    bom=st.sampled_from(["", "\ufeff"]),
    is_gzipped=st.booleans(),
)
def test_delimited_text_round_trips_in_every_dialect(
    tmp_path, pairs, delimiter, title_rows, header, quoting, bom, is_gzipped
):
    rows = [*title_rows, header, *([7, *pair] for pair in pairs), [], ["", "", ""]]
    content = (bom + format_csv(rows, delimiter=delimiter, quoting=quoting)).encode()
    path = tmp_path / ("a.TSV.gz" if is_gzipped else "a.csv")
    path.write_bytes(gzip.compress(content) if is_gzipped else content)
    assert read_pairs(path) == pairs


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.tsv",
            'text\ttitle\n"Go," he said\tb\n"open\tc\nd\t5" nail\n',
            [('"Go," he said', "b"), ('"open', "c"), ("d", '5" nail')],
        ),
        ("a.tsv", 'text\ttitle\na\t"open\nb\tc\n', [("a", '"open'), ("b", "c")]),
        ("a.csv", "sep=;\rtext;title\ra, b;c\r", [("a, b", "c")]),
        ("a.csv", 'text, title,\na, "b, c",\ntext, title,\nd,e\n', [("a", "b, c"), ("d", "e")]),
        ("a.txt", "text\ttitle\n" + "x" * 200_000 + "\tb\n", [("x" * 200_000, "b")]),
        ("a.json", '{\n "data": [{"text": "a", "title": ["b"]}]\n}', [("a", "b")]),
        (
            "a.txt",
            "article=<d> <s> x = 1 . </s> <s> y </s> </d>\tabstract=<s> b </s>\n",
            [("x = 1 .\ny", "b")],
        ),
        (
            "a.story",
            "One.\r\n\r\nTwo.\r\n\r\n@highlight\r\n\r\nA\r\n\r\n@highlight\r\n\r\nB",
            [("One.\n\nTwo.", "A\nB")],
        ),
    ],
    ids=range(8),
)
def test_format_variants_are_parsed(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert read_pairs(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,title\na,b\nc,d,e\n", "line 3: 3 fields"),
        ('text,title\na,"b\nc,d\n', "line 2: a quoted field"),
        ("text,title\na\n", "line 2: no field 'title'"),
        ("text,text,title\na,b,c\n", "--source-key"),
        ("x" * 50 + ",b\nc,d\n", "column's number"),
    ],
)
def test_malformed_table_error_reports_the_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_pairs(tmp_path / "a.csv")


def test_headerless_table_is_read_by_column_number_and_encoding(tmp_path):
    (tmp_path / "a.tsv").write_bytes("晴\t今天天气很好\n".encode("gb18030"))
    assert read_pairs(tmp_path / "a.tsv", source_key="2", summary_key="1", encoding="gb18030") == [
        ("今天天气很好", "晴")
    ]
    with pytest.raises(UserError, match=r"a.tsv is not utf-8.*--encoding"):
        read_pairs(tmp_path / "a.tsv")


@given(
    pairs=st.lists(st.tuples(st.text(), st.text()), max_size=5), indent=st.sampled_from([None, 2])
)
def test_json_array_is_parsed_across_chunk_boundaries(tmp_path, monkeypatch, pairs, indent):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", 7)
    text = json.dumps(
        [{"text": source, "title": summary} for source, summary in pairs], indent=indent
    )
    (tmp_path / "a.json").write_text(text)
    assert read_pairs(tmp_path / "a.json") == pairs
    (tmp_path / "a.json").write_text(text[:-1])
    with pytest.raises(UserError, match=f"record {len(pairs) + 1}"):
        read_pairs(tmp_path / "a.json")


def test_json_array_accepts_the_extensions_of_python_json(tmp_path):
    (tmp_path / "a.json").write_text(
        f'[{{"text": "a\tb", "title": NaN}}, {{"text": 1.50, "title": {10**30}}},]\n'
        '\ufeff{"text": "NaN", "title": -Infinity}',
        "utf-16",
    )
    expected = [("a\tb", ""), ("1.5", str(10**30)), ("NaN", "-inf")]
    assert read_pairs(tmp_path / "a.json", encoding="utf-16") == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [("\\ud83d", "unpaired UTF-16 surrogate"), ("x" * 1000, "longer than 100 characters")],
    ids=["surrogate", "length_limit"],
)
def test_json_array_error_reports_record_number(tmp_path, monkeypatch, source, message):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", 7)
    monkeypatch.setattr(json_rows, "MAX_LINE_CHARACTERS", 100)
    (tmp_path / "a.json").write_text(f'[{{"text": "a", "title": "b"}}, {{"text": "{source}"}}]')
    with pytest.raises(UserError, match=f"record 2: .*{message}"):
        read_pairs(tmp_path / "a.json")


def test_xlsx_reader_selects_the_only_sheet_with_a_header(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this file"])
    sheet = workbook.create_sheet("data")
    for row in [["May"], [], ["Text", "Title"], *PAIRS[:2], ["a_x000D_\nb", 1984], ["alone"]]:
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert read_pairs(tmp_path / "a.xlsx") == [*PAIRS[:2], ("a\r\nb", "1984"), ("alone", "")]
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="several sheets"):
        read_pairs(tmp_path / "a.xlsx")


def test_document_directories_are_read_and_validated(tmp_path):
    for name, text in {
        "train/a.story": "A\n@highlight\nB",
        "test/articles/1.txt": "C\nD",
        "test/summaries/1.txt": "E",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert read_splits(tmp_path) == {"train": ["A"], "test": ["C\nD"]}
    for unexpected_file in ("test/articles/2.txt", "train/scan.pdf"):
        (tmp_path / unexpected_file).write_text("x")
        with pytest.raises(UserError, match=unexpected_file.split("/")[-1]):
            read_splits(tmp_path)
        (tmp_path / unexpected_file).unlink()


def test_tf_example_records_are_read_and_validated(tmp_path):
    (tmp_path / "data").write_bytes(TF_EXAMPLE_RECORD * 2)
    assert read_pairs(tmp_path / "data") == [("a b", "a")] * 2
    for invalid_record, message in (
        (TF_EXAMPLE_RECORD[:-1], "truncated"),
        (struct.pack("<q", 2**60), "declares a length"),
        (b"\1" + bytes(7) + b"\xff", "not a tf.Example"),
    ):
        (tmp_path / "data").write_bytes(TF_EXAMPLE_RECORD + invalid_record)
        with pytest.raises(UserError, match=f"record 2 .*{message}"):
            read_pairs(tmp_path / "data")


SAMPLE_FILES = {
    "a.bin": TF_EXAMPLE_RECORD * 2,
    "a.csv": format_csv([("text", "title"), *PAIRS]).encode(),
    "a.tsv": format_csv([("text", "title"), *PAIRS], delimiter="\t").encode(),
    "a.json": json.dumps(
        [{"text": source, "title": [summary]} for source, summary in PAIRS]
    ).encode(),
    "a.txt": b"article=<s> a </s>\tabstract=<s> b </s>\n" * 2,
    "a.xlsx": b"PK\3\4" + bytes(40),
    "a.parquet": b"PAR1" + bytes(40) + b"PAR1",
}


@pytest.mark.parametrize("name", SAMPLE_FILES)
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, 150),
            st.integers(0, 3),
            st.sampled_from([*(bytes([byte]) for byte in b'\0\r\n\t",[]{}\\=\xff'), b""]),
        ),
        max_size=4,
    )
)
def test_corrupt_file_yields_strings_or_raises_user_error(tmp_path, name, edits):
    content = bytearray(SAMPLE_FILES[name])
    for offset, length, replacement in edits:
        content[offset : offset + length] = replacement
    (tmp_path / name).write_bytes(content)
    try:
        assert all(isinstance(text, str) for pair in read_pairs(tmp_path / name) for text in pair)
    except UserError as error:
        assert name in str(error)


def test_skip_bad_skips_and_counts_malformed_records(textsum, tmp_path):
    (tmp_path / "a.csv").write_text("text,title\nOne.,b\nTwo,too,many\nThree.,d\n")
    assert "a.csv, line 3" in textsum("preprocess", "a.csv", code=1).stderr
    result = textsum("preprocess", "a.csv", "--skip-bad")
    assert ["skipped", "(--skip-bad)", "1"] in map(
        str.split, result.lines
    ) and "line 3" in result.stderr
    result = textsum("decode", "a.csv", "--model", "lead", "--skip-bad")
    assert result.lines == ["One.", "", "Three."] and "1 of 3 records were invalid" in result.stderr
    (tmp_path / "a.csv").write_text("text,n\nTwo,too,many\nOne.,1\n")
    lines = textsum(
        "decode", "a.csv", "--model", "lead", "--skip-bad", "--format", "csv"
    ).stdout.split()
    assert lines[0] == "\ufefftext,n,hypothesis,score,provenance"
    assert [line.partition(',"')[0] for line in lines[1:]] == [",,,0.0", "One.,1,One.,0.0"]


def test_duplicates_and_train_test_overlap_are_reported(textsum, tmp_path):
    write_pairs(tmp_path / "raw/train.jsonl", [("One two", "a"), ("one  two", "b"), ("three", "c")])
    write_pairs(tmp_path / "raw/valid.jsonl", [("four", "a")])
    write_pairs(tmp_path / "raw/test.jsonl", [("THREE", "a"), ("five", "b")])
    result = textsum("preprocess", "raw")
    counts = {" ".join(line.split()[:-3]): line.split()[-3:] for line in result.lines}
    assert counts["duplicate sources (kept)"] == ["1", "0", "0"]
    assert counts["sources also in train"] == ["0", "0", "1"]
    assert "1 of the 2 test sources are also in train" in result.stderr


def test_csv_output_preserves_columns_and_escapes_formulas(textsum, tmp_path):
    rows = [
        ["Score", "正文", "标题", "n"],
        ["@me", "=SUM(A1) went up.", "up", "-5"],
        ["", 'A "b",\nc.', "晴", "x"],
    ]
    (tmp_path / "a.csv").write_text(format_csv(rows), "utf-8")
    textsum("decode", "a.csv", "--model", "lead", "--out", "b.csv")
    assert (tmp_path / "b.csv").read_bytes().startswith(b"\xef\xbb\xbfScore (input),")
    with (tmp_path / "b.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[:-1] for row in csv.reader(file)][1:] == [
            ["'@me", "'=SUM(A1) went up.", "up", "-5", "'=SUM(A1) went up.", "0.0"],
            [*rows[2], 'A "b", c.', "0.0"],
        ]
    assert textsum("evaluate", "b.csv", "--ref", "a.csv", "--json").json["rouge1"]["recall"] == 50


def test_decode_rejects_publisher_field_as_source(textsum, tmp_path):
    write_jsonl(
        tmp_path / "a.jsonl", [{"source": "CNN", "story": f"Story number {i}."} for i in range(9)]
    )
    assert "--source-key" in textsum("decode", "a.jsonl", "--model", "lead", code=1).stderr
    result = textsum(
        "decode", "a.jsonl", "--model", "lead", "--source-key", "story", "--format", "jsonl"
    )
    assert parse_jsonl(result.stdout)[8]["hypothesis"] == "Story number 8."


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", "id\ttext\n1\tTask, document, and example.\n", ["Task, document, and example."]),
        ("a.csv", ",text,type\n0,One.,article\n", ["One."]),
        ("a.txt", "Article ID\ttext\n7\tOne.\n", ["One."]),
        ("a.txt", "Plain text, title, and more.\n", ["Plain text, title, and more."]),
        ("a.csv", 'text\nOne.\n""\n\nTwo.\n', ["One.", "", "Two."]),
        ("articles.txt", "He said “We won.” They left.\n", ["He said “We won.” They left."]),
    ],
    ids=range(6),
)
def test_decode_distinguishes_tables_from_plain_text(textsum, tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, "utf-8")
    (tmp_path / "summaries.txt").touch()  # the shell creates it for `> summaries.txt`
    assert textsum("decode", name, "--model", "lead").lines == expected


def test_multiple_references_round_trip_through_csv(textsum, tmp_path):
    write_jsonl(
        tmp_path / "a.jsonl", [{"source": "One.", "summary": "x", "extra_summaries": ["one"]}]
    )
    textsum("decode", "a.jsonl", "--model", "lead", "--out", "a.csv")
    assert textsum("evaluate", "a.csv", "--json").json["rouge1"]["f1"] == 100


def test_parquet_reader_accepts_nanosecond_timestamps_and_binary_text(textsum, tmp_path):
    timestamps = pa.array([1700000000123456789], pa.timestamp("ns"))
    columns = {
        "id": [b"k1"],
        "source": ["文本".encode()],
        "timestamps": timestamps,
        "image": [b"\xff"],
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert textsum("inspect", "in.parquet", "--dump").json == {"id": "k1", "source": "文本"}


def test_xlsx_error_cells_and_uncached_formulas_are_rejected(textsum, tmp_path):
    workbook = openpyxl.Workbook()
    rows = [["source", "note"], ["Good _xD83D__xde00_ news", "#N/A"], ["=A2", None], ["#N/A", "=1"]]
    for row in rows:
        workbook.active.append(row)
    workbook.active["B3"].number_format = "0.00"  # styled, but empty
    workbook.save(tmp_path / "in.xlsx")
    result = textsum("decode", "in.xlsx", "--model", "lead", "--skip-bad")
    assert (
        result.lines == ["Good 😀 news", "", ""]
        and "2 of 3" in result.stderr
        and "=A2" in result.stderr
    )


def test_inspect_detects_tf_example_file_with_bin_suffix(textsum, tmp_path):
    (tmp_path / "train.bin").write_bytes(TF_EXAMPLE_RECORD)
    assert textsum("inspect", "train.bin", "--dump").json["source"] == "a b"


def test_split_file_is_detected_among_many_documents(textsum, tmp_path):
    for index in range(120):
        (tmp_path / f"{index}.txt").write_text("An article.")
    assert "120 records" in textsum("inspect", ".").stdout
    (tmp_path / "train.txt").write_text("source\tsummary\nText\tGist\n")
    assert "1 records" in textsum("inspect", ".").stdout
