"""Recovery from kills, timeouts, full disks and corrupt files."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SMALL_MODEL_FLAGS, get_last_checkpoint, read_json, read_metrics
from kills import run_kill_and_resume_test

from textsum_cli.training import loop
from textsum_cli.training.signals import Interrupted

SHORT_RUN_FLAGS = [
    *SMALL_MODEL_FLAGS,
    "--set",
    "valid_limit=4",
    "--max-steps",
    12,
    "--valid-every",
    3,
    "--keep",
    3,
]


def read_weight_bytes(run_path):
    return (get_last_checkpoint(run_path) / "model.safetensors").read_bytes()


def interrupt_at_step(monkeypatch, step):
    original = loop.Trainer._run_step

    def run_step_then_interrupt(self):
        original(self)
        if self.progress.step == step:
            raise Interrupted(2)

    monkeypatch.setattr(loop.Trainer, "_run_step", run_step_then_interrupt)


def test_killed_training_resumes_bit_for_bit(news_directory, tmp_path):
    assert run_kill_and_resume_test(news_directory / "bin", tmp_path, kills=3, steps=40) >= 3


@pytest.mark.parametrize(
    ("file", "optimizer"),
    [
        ("model.safetensors", "adamw"),
        ("optimizer.safetensors", "adagrad"),
        ("trainer.json", "adamw"),
    ],
)
def test_resuming_falls_back_from_a_truncated_checkpoint(
    textsum, news_directory, tmp_path, monkeypatch, file, optimizer
):
    command, run_path = (
        ("train", news_directory / "bin", *SHORT_RUN_FLAGS, "--set", f"optimizer={optimizer}"),
        tmp_path / "checkpoints",
    )
    textsum(*command, "--out", "uninterrupted")
    with monkeypatch.context() as patch:
        interrupt_at_step(patch, 8)
        textsum(*command, code=130)
    corrupt_path = get_last_checkpoint(run_path) / file
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-9])
    stderr = textsum(*command).stderr
    assert (
        f"step-00000008/{file}" in stderr and "Falling back to checkpoints/step-00000006" in stderr
    )
    assert (
        read_weight_bytes(run_path) == read_weight_bytes(tmp_path / "uninterrupted")
        and (run_path / "damaged-step-00000008").is_dir()
    )
    assert read_metrics(run_path, "valid") == read_metrics(tmp_path / "uninterrupted", "valid")


def test_truncated_shard_is_named_in_the_error(textsum, news_directory, tmp_path):
    shard = shutil.copytree(news_directory / "bin", tmp_path / "bin") / "train.source.bin"
    shard.write_bytes(shard.read_bytes()[:-2])
    assert "bin/train.source.bin" in textsum("train", "bin", code=1).stderr


def test_full_disk_preserves_the_last_committed_state(
    textsum, news_directory, tmp_path, monkeypatch
):
    textsum("preprocess", news_directory / "raw", "--vocab", news_directory / "bin")
    textsum("train", "bin", *SHORT_RUN_FLAGS)
    original = Path.write_bytes

    def write_until_disk_full(self, content):
        original(self, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device", str(self))

    def read_files():
        return {
            path: path.read_bytes()
            for path in tmp_path.rglob("*")
            if path.is_file() and path.parent.name != "tensorboard"
        }

    before = read_files()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_full)
        for command in (
            ["preprocess", news_directory / "raw"],
            ["train", "bin", "--max-steps", 15],
            ["decode", "--out", "a.hyp"],
        ):
            assert "No space left" in textsum(*command, code=1).stderr
    assert read_files() == before
    textsum("train", "bin", "--max-steps", 15)


def test_job_timeout_saves_without_changing_the_schedule(textsum, news_directory, tmp_path):
    textsum("train", news_directory / "bin", *SHORT_RUN_FLAGS, "--out", "uninterrupted")
    assert (
        "--job-minutes elapsed"
        in textsum(
            "train", news_directory / "bin", *SHORT_RUN_FLAGS, "--job-minutes", 0.001, code=75
        ).stderr
    )
    assert not read_json(tmp_path / "checkpoints/run.json")["finished"]
    assert (tmp_path / "checkpoints/timed-out").exists()
    textsum("train", news_directory / "bin")
    assert not (tmp_path / "checkpoints/timed-out").exists()
    assert read_weight_bytes(tmp_path / "checkpoints") == read_weight_bytes(
        tmp_path / "uninterrupted"
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])  # one differs from the auto precision
def test_resumed_run_keeps_its_precision(textsum, news_directory, tmp_path, precision):
    command = "train", news_directory / "bin", "--job-minutes", 0.001
    textsum(*command, *(precision if flag == "fp32" else flag for flag in SHORT_RUN_FLAGS), code=75)
    assert f"on cpu, {precision}" in textsum(*command, "--device", "cpu", code=75).stderr


# Runs textsum, and blocks at a fixed chunk, when the workers have started.
BLOCKING_PREPROCESS = """
import itertools, signal, time
from textsum_cli.cli.main import main
from textsum_cli.data.shards import SplitWriter

def append_rows(self, chunks, counter=itertools.count()):
    if next(counter) == 15:
        print("blocked", flush=True)
        time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore SIGINT
SplitWriter.append_rows = append_rows
main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_preprocess_preserves_the_old_bin_and_leaves_no_workers(
    textsum, news_directory, tmp_path, signal_number
):
    manifest_path = shutil.copytree(news_directory / "bin", tmp_path / "bin") / "manifest.json"
    before = manifest_path.read_bytes()
    (tmp_path / "train.jsonl").write_bytes((news_directory / "raw/train.jsonl").read_bytes() * 200)
    for split in ("valid", "test"):
        shutil.copy(news_directory / f"raw/{split}.jsonl", tmp_path)
    arguments = "preprocess", ".", "--vocab", news_directory / "bin", "--workers", "2"
    process = subprocess.Popen(
        [sys.executable, "-c", BLOCKING_PREPROCESS, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdout.readline() == "blocked\n", process.stderr.read()
    (os.kill if signal_number == signal.SIGKILL else os.killpg)(process.pid, signal_number)
    _, stderr = process.communicate(timeout=60)  # also waits for workers, which inherit the pipes
    assert process.returncode and "Traceback" not in stderr and manifest_path.read_bytes() == before
    textsum("preprocess", news_directory / "raw", "--vocab-size", 100)
    assert manifest_path.read_bytes() != before and not list(tmp_path.glob(".*"))
