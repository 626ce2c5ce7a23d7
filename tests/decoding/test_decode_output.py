"""The output paths, formats and per-record failures of `decode`."""

import csv
import io
import shutil
import stat

import pytest
from helpers import parse_jsonl, write_jsonl
from shell_helpers import run_shell

from textsum_cli.decoding import writers
from textsum_cli.decoding.extractive.extractor import MAX_SENTENCE_COUNT


@pytest.fixture
def decode_lead(textsum, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"source": "One. Two."}])
    return lambda *arguments, **options: textsum("decode", "--model", "lead", *arguments, **options)


@pytest.mark.parametrize(
    "arguments",
    [
        *((name,) for name in ("a.json", "a.XLSX", "a.json.gz", "a.tsv", "a.parquet", "a.txt.xz")),
        ("a.xlsx", "--format", "csv"),
        ("a.csv", "--format", "jsonl"),
        ("a.jsonl", "--format", "text"),
    ],
    ids=" ".join,
)
def test_a_suffix_of_another_format_is_rejected(decode_lead, tmp_path, arguments):
    assert "--out" in decode_lead("in.jsonl", "--out", *arguments, code=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize("arguments", [("a.ndjson",), ("a.json", "--format", "jsonl")], ids=str)
def test_other_names_for_jsonl_are_accepted(decode_lead, tmp_path, arguments):
    decode_lead("in.jsonl", "--out", *arguments)
    assert parse_jsonl((tmp_path / arguments[0]).read_text())[0]["hypothesis"] == "One. Two."


@pytest.mark.parametrize("name", ["in.jsonl", "-"])
def test_csv_has_the_columns_of_every_record(decode_lead, tmp_path, name):
    rows = [{"source": "A."}] * 60 + [{"source": "B.", "summary": "b"}, {"x": 1, "source": "C."}]
    stdin = write_jsonl(tmp_path / "in.jsonl", rows).read_text()
    output = decode_lead(name, "--format", "csv", stdin=stdin).stdout.removeprefix("\ufeff")
    header, *cells = csv.reader(io.StringIO(output))
    assert header == ["source", "summary", "x", "hypothesis", "score", "provenance"]
    assert [row[:-1] for row in cells[-2:]] == [
        ["B.", "b", "", "B.", "0.0"],
        ["C.", "", "1", "C.", "0.0"],
    ]


@pytest.mark.parametrize(
    ("input_name", "output_name"),
    [
        ("in.jsonl", "in.jsonl"),
        ("in.jsonl", "link.jsonl"),
        ("a.src", "a.tgt"),
        ("docs", "docs/a.txt"),
    ],
)
def test_an_input_is_never_overwritten(decode_lead, tmp_path, input_name, output_name):
    (tmp_path / "link.jsonl").symlink_to("in.jsonl")
    (tmp_path / "docs").mkdir()
    for name in ("a.src", "a.tgt", "docs/a.txt"):
        (tmp_path / name).write_text("Text.\n")
    expected = (tmp_path / output_name).read_bytes()
    assert "input" in decode_lead(input_name, "--out", output_name, "--overwrite", code=1).stderr
    assert (tmp_path / output_name).read_bytes() == expected


def test_an_output_inside_a_checkpoint_is_rejected(textsum, tmp_path, news_directory):
    shutil.copytree(news_directory / "checkpoints/step-00000300", tmp_path / "model")
    for flags in (("--out", "model/a.txt"), ("--attention", "model/maps")):
        assert "inside the" in textsum("decode", "-", "--model", "model", *flags, code=1).stderr


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_overwriting_keeps_the_permissions(decode_lead, tmp_path, name):
    (tmp_path / name).touch(0o600)
    decode_lead("in.jsonl", "--out", name, "--overwrite")
    assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_a_file_that_appears_during_decoding_is_not_replaced(decode_lead, tmp_path, monkeypatch):
    finalize_output = writers._ResumableFileWriter.finalize_output

    def create_file_and_finalize(self):
        (tmp_path / "a.txt").write_text("Mine.")
        finalize_output(self)

    monkeypatch.setattr(writers._ResumableFileWriter, "finalize_output", create_file_and_finalize)
    assert "a.txt exists" in decode_lead("in.jsonl", "--out", "a.txt", code=1).stderr
    assert (tmp_path / "a.txt").read_text() == "Mine."


def test_redirected_output_is_not_read_as_an_input(tmp_path):
    (tmp_path / "source.txt").write_text("One.\nTwo.\n")
    run_shell(
        """
        textsum decode source.txt --model lead > target.txt
        cp target.txt log.txt
        textsum decode source.txt --model lead --out /dev/stdout >> log.txt
        if textsum decode log.txt --model lead >> log.txt; then exit 1; fi
        """,
        tmp_path,
    )
    assert (tmp_path / "log.txt").read_text() == "One.\nTwo.\n" * 2


def test_a_record_that_the_tokenizer_cannot_read_is_skipped_and_counted(
    textsum, tmp_path, get_pretrained_directory
):
    sources = ["The first text.", "今天北京的天气很好,很多人出门。", "The third text."]
    write_jsonl(tmp_path / "in.jsonl", [{"source": text, "summary": "s"} for text in sources])
    arguments = "decode", "in.jsonl", "--model", get_pretrained_directory("t5"), "--format", "jsonl"
    result = textsum(*arguments, "--max-length", 3, code=1)
    assert "in.jsonl: Input 2" in result.stderr and "--skip-bad" in result.stderr
    result = textsum(*arguments, "--max-length", 3, "--skip-bad")
    rows = parse_jsonl(result.stdout)
    assert rows[1].pop("provenance") == rows[0]["provenance"]
    assert rows[1] == {"id": "2", "hypothesis": "", "score": 0.0, "summary": "s"}
    assert len(rows) == 3 and "1 of 3 records were invalid" in result.stderr


def test_a_record_that_an_extractive_method_rejects_is_skipped_and_counted(textsum, tmp_path):
    sources = ["It is short.", "It is. " * (MAX_SENTENCE_COUNT + 1), "It is the last."]
    write_jsonl(tmp_path / "in.jsonl", [{"source": text} for text in sources])
    result = textsum("decode", "in.jsonl", "--model", "textrank", "--skip-bad")
    assert result.lines == [sources[0], "", sources[2]]
    assert "1 of 3 records were invalid" in result.stderr


def test_inputs_that_the_model_was_trained_on_are_counted_and_marked(
    textsum, tmp_path, news_directory
):
    train, test = (
        parse_jsonl((news_directory / f"raw/{split}.jsonl").read_text())
        for split in ("train", "test")
    )
    write_jsonl(tmp_path / "in.jsonl", train[:2] + test[:3])
    arguments = "decode", "in.jsonl", "--model", news_directory / "checkpoints"
    rows = parse_jsonl(textsum(*arguments, "--format", "jsonl").stdout)
    assert [row.get("trained_on") for row in rows] == [True, True, None, None, None]
    log = textsum(*arguments).stderr
    assert "trained on 2 of 5 inputs" in log and "--model" in log.partition("Next:")[2]
