"""The fingerprint and settings in each output, and the lineage that each checkpoint records."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import SMALL_MODEL_FLAGS, edit_json, parse_jsonl, read_json, write_pairs

from textsum_cli import Summarizer, __version__
from textsum_cli.checkpoints.headers import Lineage
from textsum_cli.checkpoints.loading import open_model
from textsum_cli.checkpoints.pretrained import weights

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "v2-pretrained"
RUNTIME_FLAGS = SMALL_MODEL_FLAGS[-4:]
SHORT_RUN_FLAGS = (*RUNTIME_FLAGS, "--valid-every", 1, "--set", "valid_limit=1")
PAIRS = [("Floods closed the road. It rained.", "Floods"), ("Prices rose.", "Prices rose")]


def get_fingerprint(path):
    return open_model(Path(path)).fingerprint


def get_lineage(path):
    return open_model(Path(path)).lineage


def read_csv(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text("utf-8-sig"))))


def test_every_output_has_the_same_provenance(textsum, news_directory):
    run = shutil.copytree(news_directory / "checkpoints", Path("moved"))
    write_pairs(Path("in.jsonl"), PAIRS)
    command = "decode", "in.jsonl", "--model", run, *RUNTIME_FLAGS, "--beam", 2
    textsum(*command, "--out", "out.csv")
    textsum(*command, "--out", "out.jsonl", "--batch-size", 1)
    summarizer = Summarizer.load(news_directory / "checkpoints", device="cpu", precision="fp32")
    (result,) = summarizer.stream([PAIRS[0][0]], beam=2)
    expected = {
        "fingerprint": read_json(open_model(run).directory / "checkpoint.json")["checksums"][
            "model.safetensors"
        ],
        "settings": summarizer.provenance.settings | {"beam": 2, "precision": "fp32"},
        "textsum_version": __version__,
    }
    assert summarizer.provenance.settings["beam"] == 4
    assert result.provenance.settings == expected["settings"]
    assert result.provenance.fingerprint == expected["fingerprint"]
    assert [r["provenance"] for r in parse_jsonl(Path("out.jsonl").read_text())] == [expected] * 2
    assert [json.loads(row["provenance"]) for row in read_csv("out.csv")] == [expected] * 2
    assert expected["fingerprint"] in textsum("inspect", run).stdout
    csv_scores, jsonl_scores = (textsum("evaluate", f"out.{s}", "--json") for s in ("csv", "jsonl"))
    assert csv_scores.json == jsonl_scores.json


def test_an_extractive_method_is_named_and_its_csv_can_be_decoded_again(textsum):
    write_pairs(Path("in.jsonl"), PAIRS)
    textsum("decode", "in.jsonl", "--model", "lead", "--sentences", 1, "--out", "first.csv")
    textsum("decode", "first.csv", "--model", "textrank", "--words", 5, "--out", "second.csv")
    row = read_csv("second.csv")[0]
    first, second = (json.loads(row[key]) for key in ("provenance (input)", "provenance"))
    assert (first["fingerprint"], first["settings"]) == ("lead", {"sentences": 1})
    assert (second["fingerprint"], second["settings"]) == ("textrank", {"words": 5})
    assert Summarizer.load("lexrank").provenance.fingerprint == "lexrank"


def test_each_derived_checkpoint_records_its_parents(textsum, news_directory, monkeypatch):
    monkeypatch.setattr("textsum_cli.training.tuning.BONUS_STEP_SIZES", ())
    base = news_directory / "checkpoints"
    command = "train", news_directory / "bin", *SHORT_RUN_FLAGS, "--out", "child"
    textsum(*command, "--init", base, "--max-steps", 1)
    textsum(*command, "--max-steps", 2)
    textsum("average", "child", "--out", "mean")
    textsum("tune", "--model", "mean", "--examples", 1, "--out", "tuned", *RUNTIME_FLAGS)
    textsum("export", "child/last", "--out", "exported")
    steps = [get_fingerprint(f"child/step-0000000{step}") for step in (1, 2)]
    assert len({*steps, get_fingerprint(base), get_fingerprint("mean")}) == 4
    for path, expected in (
        (base, []),
        ("child/last", [get_fingerprint(base)]),
        ("mean", steps),
        ("tuned", [get_fingerprint("mean")]),
        ("exported", steps[1:]),
    ):
        assert get_lineage(path) == Lineage(__version__, expected)
    assert ", ".join(steps) in textsum("inspect", "mean").stdout


def test_an_adapter_fingerprint_covers_the_base_and_the_scale(textsum, tmp_path):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    flags = "--init", "model", "--lora-rank", 2, "--max-steps", 1, "--set", "kernels=plain"
    textsum("train", "bin", *flags, *SHORT_RUN_FLAGS, "--out", "lora")
    fingerprint = get_fingerprint("lora")
    assert fingerprint.startswith(f"{get_fingerprint('model')}+")
    textsum("export", "lora", "--out", "exported")
    assert get_lineage("exported") == Lineage(__version__, [fingerprint])
    header_path = Path("lora/step-00000001/checkpoint.json")
    edit_json(header_path, adapter=read_json(header_path)["adapter"] | {"alpha": 1.0})
    assert get_fingerprint("lora") != fingerprint


@pytest.mark.skipif(os.name == "nt", reason="st_ctime is the creation time")
def test_a_cached_fingerprint_is_reused_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "MIN_CACHED_BYTES", 0)
    model = shutil.copytree(STORED_DIRECTORY / "model", tmp_path / "model")
    expected = get_fingerprint(model)
    (cache_path,) = (tmp_path / "cache/textsum/fingerprints").iterdir()
    cache_path.write_text("0" * 16)
    assert get_fingerprint(model) == "0" * 16
    cache_path.write_text("damaged")
    assert get_fingerprint(model) == expected
    weights_path = model / "model.safetensors"
    status, content = weights_path.stat(), weights_path.read_bytes()
    weights_path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(weights_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_fingerprint(model) != expected
