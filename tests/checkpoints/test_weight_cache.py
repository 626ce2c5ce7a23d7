"""The cache of packed weights: its keys, its size limit, and its recovery from every failure."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import VOCAB, create_random_model, edit_json, generate_texts, read_json

from textsum_cli import Summarizer
from textsum_cli.checkpoints import array_cache, array_file, token_table_cache, weight_cache
from textsum_cli.checkpoints.array_file import ArrayGroup, map_array_file, write_array_file
from textsum_cli.checkpoints.checkpoint import ModelSource
from textsum_cli.checkpoints.loading import open_model
from textsum_cli.data.vocab.token_table import TokenTable
from textsum_cli.errors import UserError
from textsum_cli.settings import config

STORED_MODEL = Path(__file__).parents[1] / "stored/v2-pretrained/model"


class RandomSource(ModelSource):
    """A tiny Transformer that counts the reads of its tensors."""

    arch, name, fingerprint, read_count = "transformer", Path("random"), "first", 0

    def __init__(self, variant="bart", fingerprint="first"):
        super().__init__(VOCAB, 100, {"max_length": 6})
        model = create_random_model("transformer", variant)
        self.options, self._tensors = config.get_values(model.options), model.state_dict()
        self.fingerprint = fingerprint

    def read_tensor(self, name):
        self.read_count += 1
        return self._tensors[name]

    def load(self, precision="fp32", **settings):
        """Return a summarizer, and whether it read no tensor."""
        self.read_count = 0
        summarizer = Summarizer.from_source(self, device="cpu", precision=precision, **settings)
        return summarizer, self.read_count == 0

    def is_cached(self, *arguments, **settings):
        return self.load(*arguments, **settings)[1]


def decode_texts(summarizer):
    return [(r.best.ids, r.best.score) for r in summarizer.stream(generate_texts(3), beam=2)]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXTSUM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv(array_cache.SIZE_VARIABLE, raising=False)
    monkeypatch.setattr(weight_cache, "MIN_PARAMETER_COUNT", 0)
    return tmp_path / "cache/models"


@pytest.mark.parametrize(
    ("variant", "precision"),
    [("bart", "int8"), ("flan", "int8"), ("decoder-only", "int8"), ("default", "fp32")],
)
def test_cached_weights_give_identical_results(variant, precision, cache_directory):
    source = RandomSource(variant)
    expected = decode_texts(source.load(precision)[0])
    cold_read_count = source.read_count
    summarizer, _ = source.load(precision)
    assert source.read_count < cold_read_count  # oneDNN's layers are not cached
    shutil.rmtree(cache_directory, ignore_errors=True)  # which is safe while it is mapped
    assert decode_texts(summarizer) == expected


def test_uncacheable_layers_are_packed_again(monkeypatch):
    source = RandomSource("flan")
    expected = decode_texts(source.load()[0])
    monkeypatch.setattr(weight_cache, "_find_layer_classes", dict)
    summarizer, is_cached = source.load()
    assert not is_cached and decode_texts(summarizer) == expected


@pytest.fixture
def source():
    """A source that is in the cache."""
    source = RandomSource()
    source.load()
    if not source.is_cached():
        assert "avx2" not in str(source.load()[0].runtime.kernels.describe_packing())
        pytest.skip("this processor's fp32 layers are oneDNN's")
    return source


def test_each_model_precision_and_processor_has_its_own_entry(source, monkeypatch):
    assert not RandomSource(fingerprint="second").is_cached()
    assert not source.is_cached("int8")
    with monkeypatch.context() as patch:
        patch.setattr("textsum_cli.kernels.cpu.tuned.CPU_FEATURES", {"other"})
        assert not source.is_cached()
    assert source.is_cached()


def test_a_pretrained_models_key_covers_its_settings(tmp_path):
    model = shutil.copytree(STORED_MODEL, tmp_path / "model")
    original = open_model(model).describe_tensors()
    assert original == open_model(STORED_MODEL).describe_tensors()
    start_id = read_json(model / "config.json")["decoder_start_token_id"]
    (model / "generation_config.json").write_text(
        json.dumps({"decoder_start_token_id": start_id + 1})
    )
    with_start_token = open_model(model).describe_tensors()
    edit_json(model / "config.json", scale_embedding=True)
    assert len({original, with_start_token, open_model(model).describe_tensors()}) == 3


def test_a_cached_token_table_equals_the_computed_one(monkeypatch):
    monkeypatch.setattr(token_table_cache, "MIN_TOKEN_COUNT", 0)
    vocab = open_model(STORED_MODEL).vocab
    expected = token_table_cache.load_token_table(vocab)
    monkeypatch.setattr(TokenTable, "from_vocab", lambda vocab: pytest.fail("a cache miss"))
    np.testing.assert_equal(tuple(token_table_cache.load_token_table(vocab)), tuple(expected))
    vocab.fingerprint = "other"
    with pytest.raises(pytest.fail.Exception):
        token_table_cache.load_token_table(vocab)


def test_other_source_code_or_damage_replaces_the_entry(source, cache_directory, monkeypatch):
    (path,) = cache_directory.iterdir()
    monkeypatch.setattr(weight_cache, "_SOURCE_HASH", b"upgraded")
    assert [source.is_cached(), source.is_cached()] == [False, True]
    os.truncate(path, path.stat().st_size - 1)
    assert [source.is_cached(), source.is_cached()] == [False, True]
    assert list(cache_directory.iterdir()) == [path]


def test_an_array_file_is_aligned_and_detects_any_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(array_file, "_BLOCK_BYTES", 100)
    table, path = np.arange(60, dtype=np.float32).reshape(3, 20), tmp_path / "arrays"
    arrays = {"flag": np.asarray(True), "table": table, "strided": table.T, "empty": table[:0]}
    groups = {"a": ArrayGroup("type", arrays), "b": ArrayGroup("", {"shared": table})}
    write_array_file(path, b"key", groups)
    actual = map_array_file(path, b"key")
    assert actual["a"].type_name == "type"
    for name, expected in arrays.items():
        np.testing.assert_array_equal(actual["a"].arrays[name], expected, strict=True)
    address = actual["a"].arrays["table"].ctypes.data
    assert address % 64 == 0 and actual["b"].arrays["shared"].ctypes.data == address
    assert map_array_file(path, b"other key") is None
    content, damaged_path = path.read_bytes(), tmp_path / "damaged"
    for offset in range(0, len(content), 7):
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for damaged_content in (content[:offset], flipped):
            damaged_path.write_bytes(damaged_content)
            assert map_array_file(damaged_path, b"key") is None


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_the_cache_is_private_to_its_user(source, cache_directory, monkeypatch):
    (path,) = cache_directory.iterdir()
    assert (cache_directory.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert not source.is_cached()


def test_the_least_recently_used_entry_is_evicted(source, cache_directory, monkeypatch):
    (path,) = cache_directory.iterdir()
    monkeypatch.setenv(array_cache.SIZE_VARIABLE, str(2.5 * path.stat().st_size / 10**9))
    (second := RandomSource(fingerprint="second")).load()
    names = ["notes.txt", *(f".{path.name}.{digit * 8}.partial" for digit in "01")]
    foreign_path, stale_path, active_path = (cache_directory / name for name in names)
    foreign_path.touch()
    stale_path.touch()
    for entry in cache_directory.iterdir():
        os.utime(entry, (0, 1 if entry == path else 2))
    active_path.touch()
    assert source.is_cached()
    RandomSource(fingerprint="third").load()
    assert [p.exists() for p in (foreign_path, stale_path, active_path)] == [True, False, True]
    assert source.is_cached() and not second.is_cached()


@pytest.mark.parametrize("cause", ["disabled", "small model", "plain kernels"])
def test_no_cache_is_created_where_it_is_not_needed(cause, cache_directory, monkeypatch):
    if cause == "disabled":
        monkeypatch.setenv(array_cache.SIZE_VARIABLE, "0")
    if cause == "small model":
        monkeypatch.setattr(weight_cache, "MIN_PARAMETER_COUNT", 10**7)
    RandomSource().load(kernels="plain" if cause == "plain kernels" else "tuned")
    assert not cache_directory.exists()


@pytest.mark.parametrize("reason", ["exceed", "nearly full", "No space left", "Not a directory"])
def test_a_failure_to_store_is_logged(reason, cache_directory, monkeypatch, caplog):
    def fail_midway(parts):
        yield b"start"
        raise OSError(errno.ENOSPC, "No space left")

    if reason == "exceed":
        monkeypatch.setenv(array_cache.SIZE_VARIABLE, "1e-6")
    elif reason == "nearly full":
        usage = shutil.disk_usage(".")._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    elif reason == "No space left":
        monkeypatch.setattr(array_file, "_iterate_blocks", fail_midway)
    else:
        cache_directory.parent.touch()
    with caplog.at_level("INFO"):
        assert decode_texts(RandomSource().load()[0])
    assert reason in caplog.text and not list(cache_directory.glob("*"))


@pytest.mark.parametrize("value", ["10GB", "-1", "nan", "inf"])
def test_an_invalid_size_limit_is_rejected(value, monkeypatch):
    monkeypatch.setenv(array_cache.SIZE_VARIABLE, value)
    with pytest.raises(UserError, match=f"TEXTSUM_CACHE_GB is '{value}'"):
        array_cache.get_size_limit()
