"""Shared fixtures, and the Hypothesis profile."""

import gc
import io
import json
import logging
import os
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from helpers import SMALL_MODEL_FLAGS
from hypothesis import HealthCheck, settings
from oracle_client import ORACLE_PYTHON, Oracle
from synthetic_news import write_corpus

from textsum_cli.cli.main import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # as the command does: each collection scans torch's and numba's objects
os.fsync = lambda descriptor: None  # it matters only in a power failure, and takes milliseconds


class CommandResult(NamedTuple):
    """The exit code, standard output and standard error of a command."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def lines(self):
        return self.stdout.split("\n")[:-1]

    @property
    def json(self):
        return json.loads(self.stdout)


def run_textsum(*arguments, stdin="", code=0):
    """Run the CLI in this process, and assert that it exits with `code`.

    An uncaught exception fails the test.
    """
    stdout, stderr = io.StringIO(), io.StringIO()
    stdin_stream = io.TextIOWrapper(
        io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode())
    )
    with (
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        mock.patch.object(sys, "stdin", stdin_stream),
    ):
        try:
            with pytest.raises(SystemExit) as exit_info:
                main([str(argument) for argument in arguments])
        finally:
            logger = logging.getLogger("textsum_cli")
            logger.handlers, logger.propagate = [], True
    result = CommandResult(exit_info.value.code or 0, stdout.getvalue(), stderr.getvalue())
    assert result.exit_code == code, result.stderr
    return result


@pytest.fixture
def textsum(tmp_path):
    """`run_textsum`, with the empty `tmp_path` as the working directory."""
    with chdir(tmp_path):
        yield run_textsum


@pytest.fixture(scope="session")
def news_directory(tmp_path_factory):
    """A directory with a synthetic corpus in raw/, its bin/, and a small model in checkpoints/."""
    directory = tmp_path_factory.mktemp("news")
    write_corpus(directory / "raw", 600)
    with chdir(directory):
        run_textsum("preprocess", "raw", "--vocab-size", 400)
        run_textsum(
            "train",
            "bin",
            *SMALL_MODEL_FLAGS,
            "--max-steps",
            300,
            "--lr",
            0.02,
            "--valid-every",
            150,
        )
    return directory


@pytest.fixture(scope="session")
def corpora_directory():
    """The directory of the real corpora. Outside CI, the test is skipped if it is missing."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"CI must have the real corpora in {directory}")
        pytest.skip("the real corpora are not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def oracle():
    """A client for the reference implementation: transformers, in a separate environment."""
    if not ORACLE_PYTHON.exists():
        if os.environ.get("CI"):
            pytest.fail(f"CI must have the transformers environment at {ORACLE_PYTHON}")
        pytest.skip("transformers is not installed: run recipes/install.sh oracle")
    with Oracle() as client:
        yield client


@pytest.fixture(scope="session")
def get_pretrained_directory(oracle, tmp_path_factory):
    """A function from a model type to a directory with a tiny random Hugging Face model."""

    @cache
    def get_model_directory(model_type):
        directory = tmp_path_factory.mktemp(model_type)
        oracle.call("save_model", model_type, directory)
        return directory

    return get_model_directory
