"""What a run deletes, moves and records, and how it handles damage and exhausted memory."""

import errno
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from conftest import run_textsum
from helpers import SMALL_MODEL_FLAGS, parse_jsonl, read_json, write_pairs
from synthetic_news import write_corpus

from textsum_cli.checkpoints import checkpoint
from textsum_cli.checkpoints.headers import DataReference, RunHeader
from textsum_cli.checkpoints.training_sources import read_training_sources
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.errors import UserError
from textsum_cli.training import loop, tuning

FLAGS = [*SMALL_MODEL_FLAGS, "--set", "valid_limit=2", "--set", "beam=1", "--valid-every", 2]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    write_corpus(directory / "raw", 60)
    with chdir(directory):
        run_textsum("preprocess", "raw", "--vocab-size", 200)
        run_textsum("train", "bin", *FLAGS, "--max-steps", 6, "--keep", 3)
    return directory


@pytest.fixture
def run_path(template_directory, tmp_path):
    """A finished run with checkpoints at steps 2, 4 and 6, beside its raw/ and bin/."""
    return shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True) / "checkpoints"


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_resuming_preserves_files_that_textsum_did_not_write(textsum, run_path):
    names = [
        "step-5000/notes.txt",
        "step-1/notes.txt",
        "step-00005000/notes.txt",
        "step-00000004/notes.txt",
        "step-00000006/vocab/notes.txt",
        "step-00000008/notes.txt",
        ".download.partial",
        ".download.0123abcd.partial/notes.txt",
    ]
    for name in names:
        (run_path / name).parent.mkdir(exist_ok=True)
        (run_path / name).write_text("mine")
    shutil.copytree(run_path / "step-00000002", run_path / "step-00000900")
    (run_path / ".step-00000008.0123abcd.partial").mkdir()
    textsum("train", "bin", "--max-steps", 12, "--keep", 1)
    for name in names:
        name = name.replace("step-00000008", "uncommitted-step-00000008")
        assert (run_path / name).read_text() == "mine"
    assert (run_path / "uncommitted-step-00000900/model.safetensors").exists()
    assert not (run_path / ".step-00000008.0123abcd.partial").exists()
    best = read_json(run_path / "run.json")["best"]
    assert {path.name for path in checkpoint.list_checkpoints(run_path)} == {
        best,
        *(f"step-{step:08d}" for step in (4, 6, 12)),
    }


def test_run_started_during_tuning_is_preserved(textsum, run_path, monkeypatch):
    def start_run(objective, start):
        shutil.copytree(run_path, "x")
        return start

    monkeypatch.setattr(tuning, "optimize_bonuses", start_run)
    assert "may not replace" in textsum("tune", "--out", "x", code=1).stderr
    assert read_json(Path("x/run.json")) == read_json(run_path / "run.json")


@pytest.mark.parametrize("command", [["train", "bin"], ["average", "checkpoints"], ["tune"]])
def test_output_inside_a_checkpoint_is_rejected(textsum, run_path, command):
    output_path = run_path / "step-00000002/new"
    assert "inside the checkpoint" in textsum(*command, "--out", output_path, code=1).stderr
    assert not output_path.exists()


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "optimizer.safetensors",
        "sources.bin",
        "checkpoint.json",
        "trainer.json",
        "vocab/vocab.json",
        "vocab/sentencepiece.model",
    ],
)
def test_extending_falls_back_from_a_zeroed_file(textsum, run_path, name):
    zero_second_half(run_path / "step-00000006" / name)
    zero_second_half(run_path / "metrics.jsonl")
    (run_path / "damaged-step-00000006").mkdir()
    (run_path / "damaged-step-00000006/notes.txt").write_text("mine")
    stderr = textsum("train", "bin", "--max-steps", 7).stderr
    assert f"step-00000006/{name}" in stderr and "back to checkpoints/step-00000004" in stderr
    assert (run_path / "damaged-step-00000006/notes.txt").read_text() == "mine"
    assert (run_path / "damaged-step-00000006-2" / name).exists()


def test_damaged_best_checkpoint_is_named_and_replaced(textsum, run_path):
    run = RunHeader.read(run_path)
    run.best, run.best_score = "step-00000002", 100.0
    run.write(run_path)
    zero_second_half(run_path / "step-00000002/model.safetensors")
    expected = "step-00000002/model.safetensors is damaged: its checksum"
    for command in (["decode"], ["average", "checkpoints"]):
        assert expected in textsum(*command, code=1).stderr
    assert expected in textsum("train", "bin", "--max-steps", 7).stderr
    assert read_json(run_path / "run.json")["best"] == "step-00000007"


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.json", "sentencepiece.model"])
def test_io_error_moves_nothing(textsum, run_path, monkeypatch, name):
    original_open = Path.open

    def open_or_fail(self, *arguments, **options):
        if self.name == name and "step-00000006" in self.parts:
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(self))
        return original_open(self, *arguments, **options)

    before = sorted(run_path.iterdir()), read_json(run_path / "run.json")
    monkeypatch.setattr(Path, "open", open_or_fail)
    stderr = textsum("train", "bin", "--max-steps", 7, code=1).stderr
    assert f"{name}: Input/output error" in stderr
    assert (sorted(run_path.iterdir()), read_json(run_path / "run.json")) == before


def test_read_error_that_a_library_reports_as_a_missing_file_is_retried(
    textsum, run_path, monkeypatch
):
    def fail_once(path):
        monkeypatch.undo()
        raise FileNotFoundError(f"No such file or directory: {path}")

    monkeypatch.setattr(checkpoint, "load_file", fail_once)
    stderr = textsum("train", "bin", "--max-steps", 7).stderr
    assert "A read failed" in stderr and "Resuming from checkpoints/step-00000006" in stderr
    assert not list(run_path.glob("damaged-*"))


@pytest.mark.parametrize(
    "allocate", [lambda *_: torch.empty(2**60, dtype=torch.uint8), lambda *_: bytearray(2**60)]
)
def test_exhausted_memory_names_the_setting_and_preserves_the_run(
    textsum, run_path, monkeypatch, allocate
):
    monkeypatch.setattr(loop.Trainer, "_run_step", allocate)
    stderr = textsum("train", "bin", "--max-steps", 7, code=1).stderr
    assert "Out of memory while training. Lower --batch-tokens" in stderr
    monkeypatch.setattr(checkpoint, "load_file", allocate)
    assert "Out of memory while loading" in textsum("decode", code=1).stderr
    assert "Out of memory" in textsum("train", "bin", "--max-steps", 7, code=1).stderr
    assert read_json(run_path / "run.json")["last"] == "step-00000006"
    assert not list(run_path.glob("damaged-*"))


def test_average_rejects_other_initializations_and_accepts_a_shared_one(textsum, run_path):
    textsum("train", "bin", *FLAGS, "--max-steps", 2, "--seed", 7, "--out", "independent")
    stderr = textsum("average", "checkpoints", "independent", code=1).stderr
    assert "different initializations" in stderr and "ensemble" in stderr
    flags = "--max-steps", 2, "--seed", 7, "--set", "dropout=0", "--init", "checkpoints"
    textsum("train", "bin", *FLAGS, *flags, "--out", "continued")
    textsum("average", "checkpoints", "continued")


@pytest.mark.parametrize("name", ["averaged", "models/2027/averaged"])
def test_averaged_checkpoint_moves_with_its_bin(textsum, tmp_path, name, template_directory):
    project = shutil.copytree(template_directory, tmp_path / "project")
    textsum("average", project / "checkpoints", "--out", project / name)
    project.rename("moved")
    data = checkpoint.Checkpoint.open(Path("moved", name)).open_training_data()
    assert data.directory == tmp_path / "moved/bin"


def test_data_on_another_windows_drive_is_referenced_by_absolute_path(tmp_path, monkeypatch):
    def raise_drive_error(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", raise_drive_error)
        reference = DataReference.from_paths(tmp_path / "bin", tmp_path / "run", "")
    assert tmp_path / "run" / reference.relative_path == tmp_path / "bin"


def test_training_sources_are_inherited_by_init_average_and_tune(textsum, run_path, monkeypatch):
    old_sources = [row["source"] for row in parse_jsonl(Path("raw/train.jsonl").read_text())][:5]
    new_sources = [f"Council {index} approved the plan." for index in range(20)]
    for split in ("train", "valid", "test"):
        write_pairs(Path(f"new/{split}.jsonl"), ((source, "plan") for source in new_sources))
    textsum("preprocess", "new", "--vocab", "bin", "--out", "new-bin")
    textsum("train", "new-bin", *FLAGS, "--max-steps", 2, "--init", run_path, "--out", "continued")
    textsum("train", "new-bin", "--max-steps", 4, "--out", "continued")
    textsum("average", "continued")
    monkeypatch.setattr(tuning, "optimize_bonuses", lambda objective, start: start)
    textsum("tune", "--model", "averaged")
    unseen_sources = [
        record.source for record in PreprocessedDataset(Path("bin")).get_split("test")
    ]
    sources = [*old_sources, f" {old_sources[0].upper()}\n", *new_sources, *unseen_sources]
    assert [
        read_training_sources(Path(name)).count_trained(sources)
        for name in ("checkpoints", "continued/last", "averaged", "tuned")
    ] == [6, 26, 26, 26]
    assert read_training_sources(Path("lead")) is None


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX modes and resource limits")
def test_tensor_file_follows_the_umask_and_reports_write_errors(tmp_path):
    resource = pytest.importorskip("resource")
    path, tensors = tmp_path / "model.safetensors", {"weight": torch.zeros(2**20)}
    (tmp_path / "other").touch()
    checkpoint.write_tensors(tensors, path)
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*File too large"):
            checkpoint.write_tensors(tensors, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
