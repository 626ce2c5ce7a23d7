"""`train BIN1 BIN2 ...`: one vocabulary, weighted sampling, validation on each, and resuming."""

import shlex
import shutil
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from conftest import run_textsum
from helpers import (
    SMALL_MODEL_FLAGS,
    generate_texts,
    get_last_checkpoint,
    parse_jsonl,
    read_json,
    read_metrics,
    write_pairs,
)

from textsum_cli.checkpoints.loading import open_model
from textsum_cli.data.batching import BatchLimits
from textsum_cli.data.mixture import TrainingData
from textsum_cli.data.shards import PreprocessedDataset

FLAGS = (*SMALL_MODEL_FLAGS, "--set", "kernels=plain", "--batch-size", 8)
DECODE_FLAGS = ("--precision", "fp32", "--device", "cpu", "--set", "kernels=plain")
# The pair count, the words that each summary adds, and the words that occur only in sources.
CORPORA = {"old": (64, "", "鲲 鹏"), "new": (16, "鲲 鹏", "快 甲"), "newer": (4, "快 鹏", "乙 鲲")}


def create_pairs(name, split):
    count, summary_words, source_words = CORPORA[name]
    seed = 3 * list(CORPORA).index(name) + ("train", "valid", "test").index(split)
    texts = generate_texts(count if split == "train" else 2 + len(name) % 2, seed, max_length=8)
    return [
        (f"{text} w{seed} {source_words}", f"{summary_words} {text.split()[0]}") for text in texts
    ]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """The run `base` on `old`, and the corpora `new` and `newer`, which each extend its tokens."""
    directory = tmp_path_factory.mktemp("mixture")
    with chdir(directory):
        for name in CORPORA:
            for split in ("train", "valid", "test"):
                write_pairs(Path(f"raw-{name}/{split}.jsonl"), create_pairs(name, split))
        Path("words").write_text("\n".join(f"w{i}" for i in range(70)))
        run_textsum("preprocess", "raw-old", "--vocab", "words", "--out", "old")
        run_textsum("train", "old", *FLAGS, "--max-steps", 2, "--out", "base")
        for name in ("new", "newer"):
            run_textsum("preprocess", f"raw-{name}", "--vocab", "base", "--out", name)
    return directory


@pytest.fixture(autouse=True)
def copy_template(template_directory, tmp_path, textsum):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)


def open_mixture(*names):
    return TrainingData([PreprocessedDataset(Path(name)) for name in names])


def run_suggested_command(textsum, message, *flags):
    return textsum(*shlex.split(message.rpartition(": textsum ")[2]), *flags)


def test_mixed_ids_equal_those_of_encoding_with_the_union_vocabulary():
    data = open_mixture(*CORPORA)
    pairs = [pair for name in CORPORA for pair in create_pairs(name, "train")]
    assert {" 鲲", " 鹏", " 快"} <= set(data.vocab.added_tokens)
    assert len(data.train_split) == len(pairs)
    for row, (source_text, summary_text) in enumerate(pairs):
        source = data.vocab.encode_source(source_text)
        summary = data.vocab.encode_summary(summary_text, 99, source)
        assert data.train_split.sources[row].tolist() == source.ids.tolist()
        assert data.train_split.get_summary_tokens(row).tolist() == summary.ids.tolist()


@pytest.mark.parametrize(("weights", "fraction"), [(None, 1 / 3), ((1, 3), 0.75), ((99, 1), 0.01)])
def test_each_corpus_has_its_fraction_and_is_read_evenly(weights, fraction):
    data, limits = open_mixture("old", "new"), BatchLimits(8, None)
    sampler = data.create_sampler(weights, limits, 1, 0, 0)
    rows = np.concatenate([next(sampler) for _ in range(500)])
    assert (rows >= 64).mean() == pytest.approx(fraction, abs=0.002)
    counts = Counter(rows.tolist())
    for corpus_rows in (range(64), range(64, 80)):
        assert np.ptp([counts[row] for row in corpus_rows]) <= 1
    next(sampler)
    resumed = data.create_sampler(weights, limits, 1, sampler.epoch, sampler.cursor)
    assert all(np.array_equal(next(resumed), next(sampler)) for _ in range(30))


def test_validation_reports_each_corpus_and_selects_by_their_mean(textsum):
    flags = *FLAGS, "--init", "base", "--max-steps", 4, "--valid-every", 2, "--set", "best_by=loss"
    log = textsum("train", "old", "newer", *flags).stderr
    assert "newer: 4 pairs, sampled as 20.0%" in log and log.count("  newer: loss") == 2
    assert "min_length=1 max_length=6 " in log  # the minimum of old, and the maximum of newer
    rows = read_metrics(Path("checkpoints"), "valid")
    for row in rows:
        old, newer = row["corpora"]["old"], row["corpora"]["newer"]
        assert row["loss"] == pytest.approx((old["loss"] + newer["loss"]) / 2)
        assert row["examples"] == old["examples"] + newer["examples"]
    best_row = min(rows, key=lambda row: row["loss"])
    assert read_json(Path("checkpoints/run.json"))["best_score"] == -best_row["loss"]
    for name in ("old", "newer"):
        textsum("decode", name, "--split", "valid", *DECODE_FLAGS, "--out", f"{name}.jsonl")
        actual = textsum("evaluate", f"{name}.jsonl", "--json").json["rouge1"]["f1"]
        assert actual == pytest.approx(best_row["corpora"][name]["rouge1"], abs=0.01)


def test_decode_reads_the_first_corpus_and_knows_the_sources_of_all(textsum):
    textsum("train", "new", "old", *FLAGS, "--max-steps", 2, "--save-every", 1)
    textsum("average", "checkpoints", "--out", "nested/mean")
    result = textsum("decode", "--model", "nested/mean", *DECODE_FLAGS, "--format", "jsonl")
    assert "first corpus" in result.stderr and str(Path("old").resolve()) in result.stderr
    assert [row["summary"] for row in parse_jsonl(result.stdout)] == [
        summary for _, summary in create_pairs("new", "test")
    ]
    write_pairs(Path("in.jsonl"), [create_pairs(name, "train")[0] for name in CORPORA])
    rows = parse_jsonl(textsum("decode", "in.jsonl", *DECODE_FLAGS, "--format", "jsonl").stdout)
    assert [row.get("trained_on") for row in rows] == [True, True, None]


def test_a_run_that_lost_its_last_steps_resumes_to_the_same_weights(textsum):
    command = "train", *CORPORA, *FLAGS, "--init", "base", "--corpus-weights", "1,.5,2"
    textsum(*command, "--max-steps", 25, "--save-every", 13)
    run = Path("checkpoints")
    expected = open_model(run / "last").fingerprint
    shutil.rmtree(get_last_checkpoint(run))
    header = (run / "run.json").read_text()
    (run / "run.json").write_text(header.replace('"25 steps, end of schedule"', "null"))
    assert (
        "corpus_weights" in textsum("train", *CORPORA, "--corpus-weights", "1,1,1", code=1).stderr
    )
    assert "in that order" in textsum("train", *reversed(CORPORA), code=1).stderr
    result = textsum("train", *CORPORA, "--set", "kernels=plain")
    assert "Resuming from checkpoints/step-00000013" in result.stderr
    assert open_model(run / "last").fingerprint == expected


def test_new_data_in_a_used_run_suggests_a_command_that_continues_on_both(textsum):
    message = textsum("train", "new", "--out", "base", code=1).stderr
    assert message.endswith("textsum train old new --init base --out base-2\n")
    run_suggested_command(textsum, message, *FLAGS, "--max-steps", 1)
    assert " 鲲" in open_model(Path("base-2")).vocab.tokens
    log = textsum("preprocess", "raw-newer", "--vocab", "base-2", "--out", "newer").stderr
    assert log.endswith("Next: textsum train old new newer --init base-2 --out base-3\n")


@pytest.mark.parametrize("init_flags", [(), ("--init", "base")])
def test_another_vocabulary_is_refused_with_a_command_that_fixes_it(textsum, init_flags):
    rows = "".join(f"第{i}篇 w1,标题 w1\n" for i in range(20))
    Path("my data.csv").write_text(f"甲,乙\n{rows}", "gb18030")
    read_flags = "--encoding", "gb18030", "--source-key", "甲", "--summary-key", "乙"
    textsum("preprocess", "my data.csv", *read_flags, "--vocab-kind", "char", "--out", "own")
    assert "--init base" in textsum("train", "own", "--out", "base", code=1).stderr
    command = "train", "old", "own", *init_flags, *FLAGS, "--max-steps", 1
    run_suggested_command(textsum, textsum(*command, code=1).stderr)
    textsum(*command)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["old", "./old"], "contain the same data"),
        (["old", "new", "--corpus-weights", "1"], "has 1 values, expected 2"),
        (["old", "new", "--corpus-weights", "1,0"], "Cannot use corpus_weights = '1,0'"),
        (["old", "new", "--set", "corpus_weights=a,b"], "Cannot use corpus_weights = 'a,b'"),
    ],
)
def test_invalid_mixtures_are_refused(textsum, arguments, message):
    assert message in textsum("train", *arguments, code=1).stderr
