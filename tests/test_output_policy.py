"""Commands replace and delete only what textsum wrote, and never their inputs."""

import errno
import os
import shutil
import stat
import subprocess
import sys

import pytest
from shell_helpers import ROOT

from textsum_cli import platforms, storage
from textsum_cli.data.shards import Manifest
from textsum_cli.errors import UserError
from textsum_cli.output_policy import check_output_path

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX modes and links")


@pytest.fixture
def stored_directory(tmp_path):
    """A copy of a bin/ and of the run lstm/, and a directory of documents."""
    shutil.copytree(ROOT / "tests/stored/v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/a.txt").write_text("First sentence. Second sentence.\n")
    (tmp_path / "hard-link").hardlink_to(tmp_path / "examples.jsonl")
    (tmp_path / "symlink").symlink_to("examples.jsonl")
    (tmp_path / "checkpoint-link").symlink_to("lstm/step-00000030")
    return tmp_path


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("output_name", "input_name", "expected_message"),
    [
        ("examples.jsonl", "examples.jsonl", "an input"),
        ("bin/../examples.jsonl", "examples.jsonl", "an input"),
        ("hard-link", "examples.jsonl", "an input"),
        ("symlink", "examples.jsonl", "an input"),
        ("examples.jsonl", "symlink", "an input"),
        ("documents/a.txt", "documents", "an input"),
        ("bin", "bin/vocab", "an input"),
        ("lstm/step-00000030/new/out.txt", "examples.jsonl", "inside the checkpoint"),
        ("checkpoint-link/model.safetensors", "examples.jsonl", "inside the checkpoint"),
        ("lstm/run.json", "examples.jsonl", "reserved"),
        ("lstm/step-00000099", "lstm", "reserved"),
        ("bin/vocab", "examples.jsonl", "reserved"),
        ("bin/Manifest.JSON", "examples.jsonl", "reserved"),
        ("bin/test.notes.bin", "examples.jsonl", "reserved"),
    ],
)
def test_output_that_would_damage_an_input_is_rejected(
    stored_directory, output_name, input_name, expected_message
):
    with pytest.raises(UserError, match=expected_message):
        check_output_path(stored_directory / output_name, [stored_directory / input_name])


def test_outputs_beside_inputs_are_accepted(stored_directory):
    (stored_directory / "lstm/test.hyp").write_text("an earlier output\n")
    inputs = [None, *(stored_directory / name for name in ("lstm", "documents", "hub/id"))]
    for name in ("lstm/test.hyp", "lstm/averaged", "documents/new", "lstm.jsonl", "bin"):
        check_output_path(stored_directory / name, inputs)


def test_redirected_standard_streams_count_as_files(stored_directory, monkeypatch):
    path = stored_directory / "examples.jsonl"
    with path.open("a") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", file)
        patch.setattr(sys, "stdout", file)
        for output_path, input_path in ((None, path), (path, type(path)("-"))):
            with pytest.raises(UserError, match="an input"):
                check_output_path(output_path, [input_path])


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "vocab/notes.txt", "train.jsonl"])
def test_file_added_during_a_rewrite_is_preserved_with_both_outputs(stored_directory, name):
    directory = stored_directory / "bin"
    with (
        pytest.raises(UserError, match=rf"\({name}\).*saved in .*bin-new"),
        storage.write_directory_atomically(directory, Manifest) as temporary_directory,
    ):
        (temporary_directory / "result").write_text("new")
        (directory / name).write_text("mine")
    assert (directory / name).read_text() == "mine" and Manifest.exists_in(directory)
    assert (stored_directory / "bin-new/result").read_text() == "new"


def test_file_added_after_the_last_check_is_preserved(stored_directory, monkeypatch):
    def add_file(new_path, path):
        (path / "notes.txt").write_text("mine")
        return False

    monkeypatch.setattr(platforms, "exchange_paths", add_file)
    with storage.write_directory_atomically(stored_directory / "bin", Manifest):
        pass
    assert (stored_directory / "bin-old/notes.txt").read_text() == "mine"


def test_replacing_preserves_permissions(stored_directory):
    directory, path = stored_directory / "bin", stored_directory / "lstm.jsonl"
    expected_modes = {directory: 0o700, directory / "manifest.json": 0o640, path: 0o600}
    for entry, mode in expected_modes.items():
        entry.chmod(mode)
    with storage.write_directory_atomically(directory, Manifest) as temporary_directory:
        assert get_mode(temporary_directory) == 0o700
        (temporary_directory / "manifest.json").write_text("new")
    with storage.write_file_atomically(path) as temporary_path:
        assert get_mode(temporary_path) == 0o600
        temporary_path.write_text("new")
    assert {entry: get_mode(entry) for entry in expected_modes} == expected_modes


def test_file_check_runs_at_the_moment_of_replacing(tmp_path):
    path = tmp_path / "out.txt"

    def check_absent():
        if path.exists():
            raise UserError("exists")

    with pytest.raises(UserError), storage.write_file_atomically(path, check_absent):
        path.write_text("mine")
    assert path.read_text() == "mine" and list(tmp_path.iterdir()) == [path]


KILLED_LOCK_HOLDER = """
import errno, fcntl, os, pathlib, sys
from textsum_cli.storage import acquire_lock
def fail(*arguments): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = fail
with acquire_lock(pathlib.Path(sys.argv[1]), ""): os._exit(0)
"""


def disable_flock(monkeypatch, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_error)


def test_lock_without_flock_ends_with_its_process(tmp_path, monkeypatch):
    path = tmp_path / ".lock"
    subprocess.run([sys.executable, "-c", KILLED_LOCK_HOLDER, path], check=True)
    assert path.exists()
    disable_flock(monkeypatch, errno.ENOSYS)
    with (
        storage.acquire_lock(path, "Locked."),
        pytest.raises(UserError, match=f"Locked. .*remove {path}"),
        storage.acquire_lock(path, "Locked."),
    ):
        pass


def test_failed_lock_names_the_file_and_the_cause(tmp_path, monkeypatch):
    disable_flock(monkeypatch, errno.ENOLCK)
    with (
        pytest.raises(UserError, match=r"Cannot lock .*\.lock: No locks available"),
        storage.acquire_lock(tmp_path / ".lock", ""),
    ):
        pass
