"""Measure forgetting in continued training, on a new corpus alone and mixed with the old one.

The old corpus is csl_3k (computer science). The new one is csl (all disciplines), whose valid split
is divided into 800 training and 200 validation pairs. All runs are limited by steps, and use one
thread, so the scores are repeatable on one processor.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from common import (
    DATA_DIRECTORY,
    create_empty_directory,
    print_markdown_table,
    read_jsonl,
    run_textsum,
    write_jsonl,
)

from textsum_cli import Summarizer
from textsum_cli.checkpoints.loading import open_model
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.training.validation import decode_and_score

NEW_VALID_COUNT, OLD_STEP_COUNT = 200, 500
RUNTIME_FLAGS = "--device", "cpu", "--precision", "fp32", "--threads", 1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, help="steps of each continued run (default: train's)")
parser.add_argument("--seed", type=int, default=1, help="of the continued runs")
parser.add_argument("--split", choices=["valid", "test"], default="test")
parser.add_argument("--work-directory", type=Path, help="reuse the finished runs in it")
args = parser.parse_args()
directory = (args.work_directory or create_empty_directory("continued-training")).resolve()


def prepare_new_corpus() -> Path:
    (raw_directory := directory / "new-raw").mkdir(parents=True, exist_ok=True)
    pairs = read_jsonl(DATA_DIRECTORY / "csl/valid.jsonl.gz")
    write_jsonl(raw_directory / "train.jsonl", pairs[NEW_VALID_COUNT:])
    write_jsonl(raw_directory / "valid.jsonl", pairs[:NEW_VALID_COUNT])
    write_jsonl(raw_directory / "test.jsonl", read_jsonl(DATA_DIRECTORY / "csl/test.jsonl.gz"))
    return raw_directory


def train_model(name: str, *arguments: object) -> str:
    run_textsum("train", *arguments, *RUNTIME_FLAGS, "--out", name, cwd=directory)
    return name


def compute_rouge1(run_name: str, data_name: str) -> float:
    model = open_model(directory / run_name)
    summarizer = Summarizer.from_source(model, device="cpu", precision="fp32", threads=1)
    records = list(PreprocessedDataset(directory / data_name).get_split(args.split))
    return decode_and_score(summarizer, records, {}).metrics["rouge1"]


def check_resume_after_kill() -> bool:
    """Whether a run that gets SIGKILL after a checkpoint resumes to the same weights."""
    work_directory = create_empty_directory("continued-training-kill")
    arguments = [directory / "old-bin", directory / "new-bin", "--init", directory / "old"]
    arguments += ["--max-steps", 16, "--save-every", 5, "--set", "valid_limit=4"]
    expected_path, actual_path = work_directory / "uninterrupted", work_directory / "killed"
    train_model(str(expected_path), *arguments)
    command = [sys.executable, "-m", "textsum_cli", "train", *arguments, *RUNTIME_FLAGS]
    with subprocess.Popen(
        list(map(str, [*command, "--out", actual_path])), stderr=subprocess.DEVNULL
    ) as process:
        while not (actual_path / "step-00000010").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    if (actual_path / "step-00000016").exists():
        sys.exit("The run finished before it was killed.")
    train_model(str(actual_path), *arguments)
    return open_model(actual_path).fingerprint == open_model(expected_path).fingerprint


new_raw_directory = prepare_new_corpus()
run_textsum("preprocess", DATA_DIRECTORY / "csl_3k", "--out", "old-bin", cwd=directory)
train_model("old", "old-bin", "--max-steps", OLD_STEP_COUNT, "--valid-every", OLD_STEP_COUNT)
run_textsum("preprocess", new_raw_directory, "--vocab", "old", "--out", "new-bin", cwd=directory)
flags = ["--init", "old", "--seed", args.seed, *(["--max-steps", args.count] if args.count else [])]
runs = {
    "before": "old",
    "new alone": train_model(f"alone-{args.seed}", "new-bin", *flags),
    "old and new": train_model(f"mixed-{args.seed}", "old-bin", "new-bin", *flags),
}
print_markdown_table(
    ["Training", f"ROUGE-1, old {args.split}", f"ROUGE-1, new {args.split}"],
    (
        [label, *(f"{compute_rouge1(name, data):.2f}" for data in ("old-bin", "new-bin"))]
        for label, name in runs.items()
    ),
)
print(f"A killed mixed run resumes to the same weights: {check_resume_after_kill()}")
