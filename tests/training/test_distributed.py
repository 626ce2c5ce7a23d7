"""Several processes on the CPU, started by --devices and by torchrun."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import SMALL_MODEL_FLAGS, format_set_flags, read_json, read_metrics, write_pairs
from synthetic_news import write_corpus

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="rendezvous uses Linux's loopback interface"
)
# The last batch of an epoch has one example, which leaves the second rank with none.
SETTINGS = [
    *SMALL_MODEL_FLAGS,
    *format_set_flags({"dropout": 0, "log_every": 1, "valid_limit": 9}),
    *format_set_flags({"optimizer": "sgd", "kernels": "plain"}),
    *("--batch-size", 40, "--accumulate", 3, "--lr", 0.5, "--max-steps", 3),
]


def test_two_ranks_match_a_single_process_on_two_corpora(textsum, news_directory, tmp_path):
    write_pairs(tmp_path / "raw/train.jsonl", [(f"Rain fell {i} days.", "Rain") for i in range(20)])
    write_pairs(tmp_path / "raw/valid.jsonl", [("Rain fell all week.", "Rain")])
    write_pairs(tmp_path / "raw/test.jsonl", [("Rain fell today.", "Rain")])
    textsum("preprocess", "raw", "--vocab", news_directory / "bin")
    write_corpus(tmp_path / "news", 21)
    textsum("preprocess", "news", "--vocab", news_directory / "bin", "--out", "news-bin")
    command = "train", "news-bin", "bin", *SETTINGS
    textsum(*command, "--out", "one")
    textsum(*command, "--out", "two", "--devices", 2)
    expected, actual = (read_metrics(tmp_path / run, "valid")[-1] for run in ("one", "two"))
    assert actual["corpora"]["bin"] == pytest.approx(expected["corpora"]["bin"], rel=1e-4)
    assert read_json(tmp_path / "two/run.json")["settings"]["last_runtime"]["ranks"] == "2"
    for phase, names in (
        ("train", ["loss", "gradient_norm", "examples"]),
        ("valid", ["loss", "rouge1"]),
    ):
        expected, actual = (
            [row[name] for row in read_metrics(tmp_path / run, phase) for name in names]
            for run in ("one", "two")
        )
        assert expected and actual == pytest.approx(expected, rel=1e-4)


def test_torchrun_decoding_matches_a_single_process(textsum, news_directory, tmp_path):
    command = [
        "decode",
        str(news_directory / "bin"),
        "--split",
        "train",
        "--model",
        str(news_directory / "checkpoints"),
        *SMALL_MODEL_FLAGS[-4:],
    ]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "textsum_cli"]
    distributed_output = subprocess.check_output(
        [*torchrun, *command], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True
    )
    assert distributed_output == textsum(*command).stdout and distributed_output.count("\n") == 600


def test_killed_rank_stops_the_job_and_a_single_process_resumes_it(
    textsum, news_directory, tmp_path
):
    flags = [
        *SMALL_MODEL_FLAGS,
        "--set",
        "valid_limit=2",
        "--save-every",
        "2",
        "--max-steps",
        "100000",
    ]
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "textsum_cli",
            "train",
            news_directory / "bin",
            *flags,
            "--devices",
            "2",
        ],
        stderr=subprocess.PIPE,
        text=True,
    )
    header = tmp_path / "checkpoints/run.json"
    while not (header.exists() and read_json(header)["last"]):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    os.kill(
        int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[1]),
        signal.SIGKILL,
    )
    stderr = process.communicate(timeout=60)[1]
    assert (
        process.returncode == 1
        and "Rank 1 was terminated by SIGKILL" in stderr
        and "Traceback" not in stderr
    )
    step = int(read_json(header)["last"][5:])
    assert "Resuming" in textsum("train", news_directory / "bin", "--max-steps", step + 1).stderr
