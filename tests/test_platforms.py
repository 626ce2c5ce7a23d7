"""The documented rules of Windows and macOS, simulated on this system."""

import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numba
import psutil
import pytest
import torch
from helpers import SMALL_MODEL_FLAGS, create_runtime, parse_jsonl
from shell_helpers import ROOT

from textsum_cli import platforms, storage
from textsum_cli.cli import launch
from textsum_cli.data import parallel
from textsum_cli.data.readers.file_groups import list_visible_paths
from textsum_cli.data.readers.text_io import STDIN, count_available_lines
from textsum_cli.data.shards import Manifest, PreprocessedDataset
from textsum_cli.errors import UserError
from textsum_cli.output_policy import check_output_path
from textsum_cli.training.signals import StopSignals

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulates the rules on Linux")

TRAIN_FLAGS = [*SMALL_MODEL_FLAGS, "--set", "valid_limit=2", "--save-every", 1, "--keep", 1]
DEVICE_STATUS = os.stat_result([0o010000, *[0] * 9])  # of a pipe on Windows


@pytest.fixture
def windows(monkeypatch):
    """Select the Windows code, and forbid renaming or deleting what is open or mapped."""

    def forbid_open_paths(function):
        def run_checked(*paths, **options):
            in_use = [file.path for file in psutil.Process().open_files()]
            in_use += [
                line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()
            ]
            for path in (Path(path).absolute() for path in paths if isinstance(path, Path)):
                if any(f"{name}/".startswith(f"{path}/") for name in in_use):
                    raise PermissionError(errno.EACCES, "Access is denied", str(path))
            return function(*paths, **options)

        return run_checked

    monkeypatch.setattr(platforms, "IS_WINDOWS", True)
    monkeypatch.setattr(storage, "RENAME_TIMEOUT_SECONDS", 0)
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(Path, name, forbid_open_paths(getattr(Path, name)))


@pytest.fixture
def bin_directory(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/v1/bin", tmp_path / "bin")


def test_commands_close_their_files_before_renaming_or_deleting(
    windows, textsum, news_directory, tmp_path
):
    for _ in range(2):
        textsum("preprocess", news_directory / "raw", "--vocab", news_directory / "bin")
    textsum("train", "bin", *TRAIN_FLAGS, "--max-steps", 2)
    assert "not pruned" not in textsum("train", "bin", "--max-steps", 4).stderr
    assert len(list(tmp_path.glob("checkpoints/step-*"))) <= 2
    for name in ("test.hyp", "test.hyp", "test.hyp.gz"):
        textsum("decode", "bin", "--model", "lead", "--out", name, "--overwrite")
    (tmp_path / "bad.jsonl").write_text("{")
    textsum("decode", "bad.jsonl", "--model", "lead", "--out", "bad.hyp", code=1)
    assert not list(tmp_path.glob(".*.partial"))


def test_a_directory_in_use_is_kept_with_its_replacement(windows, bin_directory):
    split = PreprocessedDataset(bin_directory).get_split("train")
    assert len(split.sources[0]) and not storage.remove_directory(bin_directory, Manifest)
    with (
        pytest.raises(UserError, match=r"Cannot replace .*bin: Access is denied.*bin-new"),
        storage.write_directory_atomically(bin_directory, Manifest) as temporary_directory,
    ):
        (temporary_directory / "result").write_text("new")
    assert Manifest.exists_in(bin_directory)
    assert (bin_directory.parent / "bin-new/result").read_text() == "new"


def test_replacing_a_file_waits_for_its_reader(windows, tmp_path, monkeypatch):
    (path := tmp_path / "run.json").write_text("old")
    with path.open() as reader:
        with pytest.raises(UserError, match="close it if open"):
            storage.write_bytes_atomically(path, b"new")
        monkeypatch.setattr(storage, "RENAME_TIMEOUT_SECONDS", 60)
        monkeypatch.setattr(storage.time, "sleep", lambda _: reader.close())
        storage.write_bytes_atomically(path, b"new")
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["aux", "run:1/out.txt", "what?.txt", "out."])
def test_reserved_names_are_rejected_only_on_windows(name, monkeypatch, textsum):
    check_output_path(Path(name), [])
    monkeypatch.setattr(platforms, "IS_WINDOWS", True)
    with pytest.raises(UserError, match="Windows reserves"):
        check_output_path(Path(name), [])
    check_output_path(Path("C:/my runs/out.txt"), [])


def test_file_manager_metadata_is_neither_read_nor_protected(bin_directory):
    expected = list_visible_paths(bin_directory)
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "._manifest.json", "vocab/.DS_Store"):
        (bin_directory / name).write_bytes(b"\0")
    assert list_visible_paths(bin_directory) == expected
    assert storage.remove_directory(bin_directory, Manifest) and not bin_directory.exists()


def test_paths_without_inode_numbers_are_not_standard_output(tmp_path, monkeypatch):
    (tmp_path / "a.txt").touch()
    with monkeypatch.context() as patch:
        for name in ("stat", "fstat"):
            patch.setattr(os, name, lambda *_, **__: DEVICE_STATUS)
        actual = list_visible_paths(tmp_path)
    assert actual == [tmp_path / "a.txt"]


def test_decomposed_file_names_pair_with_composed_ones(textsum, tmp_path):
    for directory, form in (("articles", "NFD"), ("summaries", "NFC")):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / unicodedata.normalize(form, "café.txt")).write_text(directory)
    result = textsum("decode", ".", "--model", "lead", "--format", "jsonl")
    assert [row["summary"] for row in parse_jsonl(result.stdout)] == ["summaries"]


def test_stored_relative_paths_have_slashes_and_survive_another_drive(monkeypatch):
    monkeypatch.setattr(platforms, "os", SimpleNamespace(path=platforms.ntpath, sep="\\"))
    path = Path("C:/data/bin")
    assert platforms.format_relative_path(path, Path("C:/runs")) == "../data/bin"
    assert platforms.format_relative_path(path, Path("D:/runs")) == "C:/data/bin"


def test_suggested_commands_are_quoted_for_cmd(windows):
    assert platforms.format_command(["a\\b", "my data", 4]) == 'a\\b "my data" 4'


def test_a_pipe_that_claims_to_be_seekable_is_not_read_ahead(monkeypatch):
    class WindowsPipe(io.BufferedReader):
        def seekable(self):
            return True

    read_descriptor, write_descriptor = os.pipe()
    with (
        WindowsPipe(io.FileIO(read_descriptor)) as pipe,
        io.FileIO(write_descriptor, "w") as writer,
    ):
        writer.write(b"one\ntwo\n")
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe))
        assert count_available_lines(STDIN, 100) == 2


def test_einval_is_a_broken_pipe_only_if_standard_output_is_a_pipe(windows, monkeypatch, tmp_path):
    error = OSError(errno.EINVAL, "Invalid argument")
    with (tmp_path / "out").open("w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        is_broken_for_file = platforms.is_broken_pipe(error)
        patch.setattr(os, "fstat", lambda _: DEVICE_STATUS)
        assert platforms.is_broken_pipe(error) and not is_broken_for_file
        assert not platforms.is_broken_pipe(OSError(errno.EINVAL, "Invalid argument", "a?b"))


def test_ctrl_break_requests_a_stop(monkeypatch):
    monkeypatch.setattr(signal, "SIGBREAK", signal.SIGWINCH, raising=False)  # ignored by default
    with StopSignals() as signals:
        signal.raise_signal(signal.SIGBREAK)
    assert signals.stop_reason == signal.SIGBREAK


@pytest.mark.parametrize(("is_windows", "expected"), [(True, []), (False, [signal.SIGTERM])])
def test_ctrl_c_does_not_terminate_ranks_on_windows(monkeypatch, is_windows, expected):
    monkeypatch.setattr(platforms, "IS_WINDOWS", is_windows)
    sent_signals, exit_codes = [], iter([None])

    def poll_process():
        if (exit_code := next(exit_codes, 130)) is None:
            signal.raise_signal(signal.SIGINT)
        return exit_code

    process = SimpleNamespace(poll=poll_process, send_signal=sent_signals.append)
    process.kill = process.wait = lambda: None
    assert launch._supervise_processes([process]) == 130 and sent_signals == expected


def test_a_worker_outlives_its_parent_only_briefly_on_windows(windows, monkeypatch):
    with subprocess.Popen(["sleep", "0.05"]) as parent, monkeypatch.context() as patch:
        patch.setattr(os, "getppid", lambda: parent.pid)
        patch.setattr(os, "_exit", sys.exit)
        with pytest.raises(SystemExit):
            parallel._exit_when_orphaned(parent.pid)
        assert not psutil.pid_exists(parent.pid)


def test_macos_flushes_the_drive_cache_or_else_calls_fsync(monkeypatch):
    calls = []

    def run_fcntl(descriptor, command):
        calls.append(command)
        if descriptor == 2:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(platforms, "IS_MACOS", True)
    monkeypatch.setattr(platforms, "fcntl", SimpleNamespace(F_FULLFSYNC="full", fcntl=run_fcntl))
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    platforms.sync_file(1), platforms.sync_file(2)
    assert calls == ["full", "full", "fsync"]


def test_threads_take_turns_on_the_workqueue_layer(monkeypatch):
    kernels, has_entered = create_runtime().kernels, threading.Event()
    monkeypatch.setattr(numba, "threading_layer", lambda: "workqueue")

    def enter_kernels():
        with kernels.use_threads(torch.get_num_threads()):
            has_entered.set()

    with kernels.use_threads(torch.get_num_threads()):
        (thread := threading.Thread(target=enter_kernels)).start()
        assert not has_entered.wait(0.05)
    thread.join()
    assert has_entered.is_set()
