"""Compare fine-tuning throughput with transformers, or LoRA with peft, on the same batches.

The batches are from acl_titles. Each measurement runs in its own process, after one warm-up step.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import numpy as np
from common import (
    BENCHMARK_DIRECTORY,
    DATA_DIRECTORY,
    WORK_DIRECTORY,
    format_median_and_range,
    print_hardware,
    print_markdown_table,
    run_command,
    write_jsonl,
)

from textsum_cli.data.batching import BatchLimits, BatchSampler
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.data.vocab import UNK
from textsum_cli.kernels.cpu.onednn import has_fast_bf16
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.settings import RuntimeSettings

ORACLE_PYTHON = BENCHMARK_DIRECTORY.parent / ".venv-oracle/bin/python"
PEFT_PACKAGES = ("peft==0.22.0", "accelerate==1.16.0", "psutil==7.2.2")
PEFT_DIRECTORY = WORK_DIRECTORY / "-".join(PEFT_PACKAGES).replace("==", "-")
# The allocator settings that textsum applies to itself. They speed up the peer too.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--lora-rank", type=int, default=0)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--batches", type=int, default=6)
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()

if not ORACLE_PYTHON.exists():
    run_command(BENCHMARK_DIRECTORY.parent / "recipes/install.sh", "oracle")
if args.lora_rank and not PEFT_DIRECTORY.exists():  # transformers and torch are the oracle's
    pip_options = ("--no-deps", "--target", PEFT_DIRECTORY)
    run_command(sys.executable, "-m", "pip", "install", *pip_options, *PEFT_PACKAGES)
data_directory = WORK_DIRECTORY / f"fine-tuning-{Path(args.model).name}"
if not data_directory.exists():
    options = ("--vocab", args.model, "--out", data_directory)
    run_command(
        sys.executable, "-m", "textsum_cli", "preprocess", DATA_DIRECTORY / "acl_titles", *options
    )

data = PreprocessedDataset(data_directory)
split, base_ids = data.get_split("train"), data.vocab.native_ids[: data.vocab.base_size]
# transformers has no rows for the tokens that preprocess added, so it gets the unknown token.
native_ids = np.pad(base_ids, (0, len(data.vocab) - len(base_ids)), constant_values=base_ids[UNK])
sampler = BatchSampler(split, BatchLimits(args.batch_size, 4096), seed=1)
batches = [next(sampler).tolist() for _ in range(1 + args.batches)]
batch_path = write_jsonl(
    WORK_DIRECTORY / "fine-tuning-batches.jsonl",
    (
        {
            "rows": rows,
            "sources": [native_ids[split.sources[row]].tolist() for row in rows],
            "summaries": [native_ids[split.summaries[row]].tolist() for row in rows],
        }
        for rows in batches
    ),
)


def run_trainer(system, precision):
    """Return the examples per second, and the other cells of the trainer's row."""
    arguments = args.model, batch_path, args.lora_rank, precision
    if system == "textsum":
        script = BENCHMARK_DIRECTORY / "fine_tuning_job.py"
        process = run_command(sys.executable, script, *arguments, data_directory)
    else:
        script = BENCHMARK_DIRECTORY / "fine_tuning_peer.py"
        environment = ALLOCATOR_ENVIRONMENT | {"PYTHONPATH": str(PEFT_DIRECTORY)}
        process = run_command(ORACLE_PYTHON, script, *arguments, **environment)
    result = json.loads(process.stdout.splitlines()[-1])
    cells = f"{result['parameters']:,}", f"{result['loss']:.4f}", f"{process.peak_rss_mib:,.0f}"
    return sum(map(len, batches[1:])) / result["seconds"], cells


peer = "transformers with peft" if args.lora_rank else "transformers"
precisions = ["bf16", "fp32"] if has_fast_bf16() else ["fp32"]  # emulated bf16 is very slow
trainers = [("textsum", "int8")] if args.lora_rank else []
trainers += [("textsum", Runtime.from_settings(RuntimeSettings(device="cpu")).precision)]
trainers += [("textsum", "fp32")] if ("textsum", "fp32") not in trainers else []
trainers += [(peer, precision) for precision in precisions]
print_hardware()
rounds = [{trainer: run_trainer(*trainer) for trainer in trainers} for _ in range(args.repeats)]
throughputs = {trainer: [results[trainer][0] for results in rounds] for trainer in trainers}
best_peer_throughput = max(statistics.median(throughputs[peer, name]) for name in precisions)
print_markdown_table(
    ["Trainer", "Examples/s", "Speedup", "Trained parameters", "First loss", "Peak MiB"],
    (
        [
            ", ".join(trainer).replace("int8", "frozen weights in int8"),
            format_median_and_range(values, 2),
            f"{statistics.median(values) / best_peer_throughput:.2f}",
            *rounds[-1][trainer][1],
        ]
        for trainer, values in throughputs.items()
    ),
)
