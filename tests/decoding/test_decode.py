"""The `decode` command and the `Summarizer` API."""

import argparse
import pickle
import shutil
import textwrap
from contextlib import chdir
from itertools import islice

import pytest
import torch
from helpers import SMALL_MODEL_FLAGS, parse_jsonl, read_json, write_jsonl

from textsum_cli import Summarizer, UserError
from textsum_cli.data.readers.plain_text import is_single_article
from textsum_cli.data.readers.records import read_file
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.settings import ReadSettings

ARTICLES = [
    "Floods forced 4321 people from their homes in Glouburg on Monday.",
    "About 777 nurses in Trimouth walked out on Friday in a dispute over pay.",
]


@pytest.fixture
def decode(textsum, news_directory):
    def run_decode(*arguments, **options):
        model_flags = () if "--model" in arguments else ("--model", news_directory / "checkpoints")
        return textsum("decode", *model_flags, *arguments, **options)

    return run_decode


def test_decode_reaches_the_expected_rouge_and_logs_its_settings(textsum, news_directory):
    with chdir(news_directory):
        result = textsum("decode", "--beam", 4)
        scores = textsum("evaluate", "-", "--ref", "bin/", "--json", stdin=result.stdout).json
    assert scores["count"] == 30 and scores["rouge1"]["f1"] > 60
    best = read_json(news_directory / "checkpoints/run.json")["best"]
    assert all(part in result.stderr for part in ("test split", best, "beam=4"))


def test_raw_articles_need_only_a_checkpoint(textsum, tmp_path, news_directory):
    shutil.copytree(news_directory / "checkpoints/step-00000300", tmp_path / "model")
    (tmp_path / "articles.txt").write_text("\n".join(ARTICLES))
    write_jsonl(tmp_path / "articles.jsonl", [{"text": article} for article in ARTICLES])
    summaries = textsum("decode", "articles.txt", "--model", "model").lines
    assert summaries[0].startswith("Floods displace") and "strike in" in summaries[1]
    for name in ("articles.txt", "articles.jsonl"):
        stdin = (tmp_path / name).read_text()
        assert textsum("decode", "-", "--model", "model", stdin=stdin).lines == summaries
    assert Summarizer.load("model").summarize(ARTICLES) == summaries


def test_a_blank_input_line_gives_a_blank_output_line(decode):
    result = decode("-", stdin=f"{ARTICLES[0]}\n\n{ARTICLES[1]}\n")
    assert [bool(line) for line in result.lines] == [True, False, True]
    assert "1 of 3 sources were blank" in result.stderr and "--whole-file" not in result.stderr
    assert decode("-").stdout == ""


def test_jsonl_has_ids_scores_references_and_nbest(decode, textsum, tmp_path):
    rows = [{"id": "a", "source": ARTICLES[0], "summary": "x", "extra_summaries": ["Floods"]}]
    write_jsonl(tmp_path / "in.jsonl", rows)
    decode("in.jsonl", "--nbest", 3, "--out", "out.jsonl")
    (row,) = parse_jsonl((tmp_path / "out.jsonl").read_text())
    assert " ".join(row) == "id hypothesis score nbest summary extra_summaries provenance"
    assert row["nbest"][0] == {"hypothesis": row["hypothesis"], "score": row["score"]}
    scores = [entry["score"] for entry in row["nbest"]]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)
    assert textsum("evaluate", "out.jsonl", "--json").json["rouge1"]["recall"] == 100


def test_a_whole_file_is_decoded_as_one_document(decode, tmp_path):
    (tmp_path / "docs").mkdir()
    text = " ".join(ARTICLES * 2)
    (tmp_path / "docs/a.txt").write_text(textwrap.fill(text, 60))
    assert "--whole-file" in decode("docs/a.txt", code=1).stderr
    assert len(decode("docs/a.txt", "--lines").lines) == 5
    (summary,) = decode("docs/a.txt", "--whole-file").lines
    row = decode("docs", "--format", "jsonl").json
    assert (row["id"], row["hypothesis"]) == ("docs/a.txt", summary)
    assert decode("-", stdin=text).lines == [summary]


def test_truncations_are_counted_and_reported(decode):
    result = decode("-", "--max-length", 2, stdin=f"{ARTICLES[0]}\n{ARTICLES[1] * 200}\n")
    assert (
        "1 of 2 sources were truncated at the model's limit of 2,048 tokens: line 2"
        in result.stderr
    )
    assert "2 of 2 summaries stopped at --max-length" in result.stderr


def test_stored_length_limits_follow_the_data_and_can_be_overridden(news_directory):
    stored = read_json(news_directory / "checkpoints/step-00000300/checkpoint.json")["decode"]
    lengths = PreprocessedDataset(news_directory / "bin").get_split("train").summaries.lengths - 1
    assert lengths.min() <= stored["min_length"] < lengths.mean()
    assert lengths.mean() < stored["max_length"] <= 1.5 * lengths.max()
    summarizer = Summarizer.load(news_directory / "checkpoints/last")
    assert len(next(summarizer.stream(ARTICLES, min_length=70)).best.ids) >= 70
    assert len(next(summarizer.stream(ARTICLES, max_length=1)).best.ids) == 1
    with pytest.raises(UserError, match="more than --max-length"):
        summarizer.summarize(ARTICLES, min_length=9, max_length=3)
    with pytest.raises(UserError, match="Did you mean 'beam'"):
        summarizer.summarize(ARTICLES, beams=2)
    with pytest.raises(TypeError, match="not one string"):
        summarizer.summarize(ARTICLES[0])


def test_two_streams_of_one_summarizer_are_independent(news_directory):
    summarizer = Summarizer.load(news_directory / "checkpoints", precision="fp32")
    texts = ARTICLES * 3
    streams = summarizer.stream(texts, batch_size=2), summarizer.stream(texts[::-1], batch_size=2)
    pairs = [(a.best.text, b.best.text) for a, b in zip(*streams, strict=True)]
    expected = summarizer.summarize(texts)
    assert pairs == list(zip(expected, expected[::-1], strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--nbest", 2), "--format jsonl"),
        (("--nbest", 5, "--format", "jsonl"), "--beam"),
        (("--search", "greedy", "--beam", 4), "one beam"),
        (("--search", "bean"), "Did you mean 'beam'"),
        (("--beam", 0), "beam = '0'"),
        (("--split", "tst"), "Known: test, train, valid"),
        (("missing.txt",), "missing.txt does not exist"),
        (("--model", "missing"), "Train a model first"),
    ],
)
def test_an_invalid_argument_is_reported_and_creates_no_file(decode, tmp_path, arguments, message):
    assert message in decode("--out", "out.txt", *arguments, code=1).stderr
    assert not list(tmp_path.iterdir())


def test_a_file_is_replaced_only_with_overwrite(decode, tmp_path):
    (tmp_path / "out").write_text("existing")
    assert "--overwrite" in decode("--out", "out", code=1).stderr
    assert (tmp_path / "out").read_text() == "existing"
    decode("--out", "out", "--overwrite")
    assert (tmp_path / "out").read_text() == decode().stdout


def test_training_data_is_located_after_a_move_and_rejected_after_a_change(
    textsum, tmp_path, news_directory
):
    textsum("preprocess", news_directory / "raw", "--out", "a/bin")
    textsum("train", "a/bin", *SMALL_MODEL_FLAGS, "--max-steps", 1, "--out", "a/run")
    (tmp_path / "a").rename("b")
    assert len(textsum("decode", "--model", "b/run").lines) == 30
    textsum("preprocess", news_directory / "raw/train.jsonl", "--vocab", "b/run", "--out", "b/bin")
    assert "has changed" in textsum("decode", "--model", "b/run", code=1).stderr


def test_training_and_decoding_never_unpickle(textsum, tmp_path, news_directory, monkeypatch):
    torch.save({"args": argparse.Namespace(a=1)}, tmp_path / "model.pt")
    shutil.copytree(news_directory / "checkpoints", tmp_path / "checkpoints")
    for module, name in ((torch, "load"), (torch.serialization, "load"), (pickle, "load")):
        monkeypatch.setattr(module, name, None)
    textsum("train", news_directory / "bin", "--max-steps", 301, "--keep", 1)
    assert len(textsum("decode").lines) == 30
    checkpoint_directory = tmp_path / "checkpoints/step-00000301"
    assert {path.suffix for path in checkpoint_directory.rglob("*.*")} == {
        ".bin",  # hashes of the training sources
        ".json",
        ".safetensors",
        ".model",
    }
    assert "does not load it" in textsum("decode", "--model", "model.pt", code=1).stderr
    shutil.copy(tmp_path / "model.pt", checkpoint_directory / "model.safetensors")
    assert (
        "model.safetensors is" in textsum("decode", "--model", checkpoint_directory, code=1).stderr
    )


def test_records_before_an_invalid_one_are_written(decode):
    lines = '{"source": "a"}\n{"source": "b", "summary": "c"}\n{'
    result = decode("-", "--format", "jsonl", stdin=lines, code=1)
    assert [row.get("summary") for row in parse_jsonl(result.stdout)] == [None, "c"]
    assert "line 3" in result.stderr


def test_gzipped_output_can_be_evaluated(decode, textsum):
    decode("--out", "out.jsonl.gz")
    assert textsum("evaluate", "out.jsonl.gz", "--json").json["count"] == 30


def test_split_files_are_not_treated_as_documents(decode, tmp_path):
    (tmp_path / "test.txt").write_text("a\nb\n")
    for options in ((), ("--split", "test")):
        assert "name the file itself" in decode(".", *options, code=1).stderr.lower()


def test_single_article_detection_is_correct_on_real_corpora(corpora_directory):
    for story in (corpora_directory / "cnndm_cased/original").glob("*.story"):
        lines = story.read_text("utf-8").partition("@highlight")[0].split("\n")
        assert is_single_article(lines) and is_single_article([x for x in lines if x])
    for name in ("gigaword", "reuters21578", "csl", "acl_titles"):
        records = read_file(
            corpora_directory / name / "valid.jsonl.gz", ReadSettings(), ("source",)
        )
        assert not is_single_article([" ".join(r.source.split()) for r in islice(records, 200)])


@pytest.mark.parametrize(("argument", "expected"), [(".5", "0.5"), ("2.", "2.0"), ("+1", "1.0")])
def test_abbreviated_float_arguments_are_parsed(textsum, news_directory, argument, expected):
    result = textsum(
        "decode", "-", "--model", news_directory / "checkpoints", "--length-penalty", argument
    )
    assert f"length_penalty={expected}" in result.stderr
