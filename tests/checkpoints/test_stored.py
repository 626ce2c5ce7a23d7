"""Backward compatibility with each released format. Never regenerate the files in tests/stored."""

import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
from helpers import edit_json, parse_jsonl, read_json

from textsum_cli.checkpoints.loading import open_model
from textsum_cli.data.vocab.loading import load_vocabulary

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
VERSIONS = [STORED_DIRECTORY / "v1", STORED_DIRECTORY / "v2"]


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_vocabularies_and_shards_are_read_completely(textsum, stored):
    assert textsum("inspect", "bin", "--dump").stdout == (stored / "examples.jsonl").read_text(
        "utf-8"
    )
    assert "bpe, 120 entries" in textsum("inspect", "bin").stdout
    words = load_vocabulary(stored / "words")
    encoded = words.encode("the unseen")
    assert (len(words), encoded.unknown_tokens, words.decode(*encoded[:2])) == (
        40,
        [" unseen"],
        "the unseen",
    )


@pytest.mark.parametrize("run", ["lstm", "transformer"])
def test_checkpoints_give_the_same_summaries(textsum, stored, run):
    actual = parse_jsonl(
        textsum("decode", "--model", run, "--precision", "fp32", "--format", "jsonl").stdout
    )
    expected = parse_jsonl((stored / f"{run}.jsonl").read_text("utf-8"))
    assert actual == [
        row | {"score": pytest.approx(row["score"], abs=1e-4), "provenance": ANY}
        for row in expected
    ]


def test_a_stored_run_resumes(textsum, stored):
    assert "Resuming" in textsum("train", "bin", "--out", "lstm", "--max-steps", 32).stderr
    assert read_json(stored / "lstm/run.json")["last"] == "step-00000032"


@pytest.mark.parametrize(
    "header",
    ["bin/manifest.json", "bin/vocab/vocab.json", "lstm/run.json", "lstm/*/checkpoint.json"],
)
def test_a_newer_format_is_rejected(textsum, stored, header):
    edit_json(next(stored.glob(header)), version=99)
    assert (
        "Upgrade textsum"
        in textsum("train", "bin", "--out", "lstm", "--max-steps", 32, code=1).stderr
    )


@pytest.fixture
def stored_pretrained(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "v2-pretrained", tmp_path, dirs_exist_ok=True)


def test_shards_with_a_pretrained_vocabulary_still_match_their_model(textsum, stored_pretrained):
    expected = (stored_pretrained / "examples.jsonl").read_text("utf-8")
    assert textsum("inspect", "bin", "--dump").stdout == expected
    fingerprint = read_json(stored_pretrained / "bin/manifest.json")["vocab_fingerprint"]
    assert open_model(stored_pretrained / "model").vocab.fingerprint == fingerprint


@pytest.mark.parametrize("run", ["fine-tuned", "bart-style"])
def test_bart_style_runs_decode_and_resume(textsum, stored_pretrained, run):
    output = textsum("decode", "--model", run, "--precision", "fp32", "--format", "jsonl").stdout
    expected = parse_jsonl((stored_pretrained / f"{run}.jsonl").read_text("utf-8"))
    assert parse_jsonl(output) == [
        row | {"score": pytest.approx(row["score"], abs=1e-4), "provenance": ANY}
        for row in expected
    ]
    assert "Resuming" in textsum("train", "bin", "--out", run, "--max-steps", 32).stderr


def test_the_stored_style_is_migrated_to_independent_options(textsum, stored_pretrained):
    run = stored_pretrained / "bart-style"
    textsum("train", "bin", "--out", run, "--max-steps", 31, "--set", "style=bart")
    run_header = read_json(run / "run.json")
    checkpoint_header = read_json(run / run_header["last"] / "checkpoint.json")
    assert run_header["version"] == checkpoint_header["version"] == 3
    for options in (run_header["settings"]["model"], checkpoint_header["options"]):
        assert "style" not in options
        assert (options["norm_type"], options["norm_epsilon"]) == ("layer", 1e-5)
