"""`preprocess` and `build-vocab` with several inputs."""

from pathlib import Path

import pytest
from helpers import write_pairs

from textsum_cli.data.shards import PreprocessedDataset


def write_week(path, name, count=40):
    return write_pairs(Path(path), [(f"{name} story {i}", f"{name} {i}") for i in range(count)])


def read_records(directory, split):
    return list(PreprocessedDataset(Path(directory)).get_split(split))


def test_each_input_keeps_the_splits_that_it_has_alone(textsum):
    paths = write_week("one.jsonl", "first"), write_week("two/train.jsonl", "second").parent
    write_week("two/test.jsonl", "unseen", 3)
    for output_name, inputs in (("a", paths[:1]), ("b", paths[1:]), ("both", paths)):
        textsum("preprocess", *inputs, "--vocab-kind", "word", "--out", output_name)
    for split in ("train", "valid", "test"):
        actual, expected = read_records("both", split), read_records("a", split)
        expected += read_records("b", split)
        assert [record.source for record in actual] == [record.source for record in expected]
        assert len({record.id for record in actual}) == len(actual)
    textsum("build-vocab", *paths, "--kind", "word")
    tokens = textsum("inspect", "vocab", "--dump").stdout
    assert "first" in tokens and "second" in tokens and "unseen" not in tokens


def test_files_that_are_named_for_splits_form_one_corpus(textsum):
    Path("train.source").write_text("a b\nc d\n")
    Path("train.target").write_text("a\nc\n")
    paths = [write_week(f"{name}.jsonl", name, 3) for name in ("extra", "dev", "test")]
    textsum("preprocess", "train.source", "train.target", *paths, "--vocab-kind", "word")
    actual = {
        split: [record.source.split()[0] for record in read_records("bin", split)]
        for split in ("train", "valid", "test")
    }
    assert actual == {
        "train": ["a", "c", *["extra"] * 3],
        "valid": ["dev"] * 3,
        "test": ["test"] * 3,
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./one.jsonl", "specified twice"),
        ("blank.jsonl", "blank.jsonl has no record with both"),
        ("missing.jsonl", "missing.jsonl does not exist"),
    ],
)
def test_an_unusable_input_is_refused(textsum, name, message):
    write_week("one.jsonl", "first")
    write_pairs(Path("blank.jsonl"), [("A story about the weather.", "")])
    assert message in textsum("preprocess", "one.jsonl", name, code=1).stderr
    assert not Path("bin").exists()
