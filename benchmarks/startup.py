"""Start-up: the whole process for one article, against `python -c "import torch"`.

    python benchmarks/startup.py [--model MODEL] [--precision int8] [--repeats 5] [--cold-repeats 1]

The decoding time is that of the same article in a process that has already decoded it. A cold run
has empty caches of kernels and weights, but the model is downloaded. All runs alternate.
"""

import argparse
import os
import shutil
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from common import (
    DATA_DIRECTORY,
    ProcessResult,
    create_empty_directory,
    format_median_and_range,
    print_hardware,
    print_markdown_table,
    read_jsonl,
    run_command,
)

# The settings of each command. Those of `summarize` are from decoding/document_job.py.
DECODING_SCRIPT = """
import sys, time
from pathlib import Path
from textsum_cli import Summarizer
from textsum_cli.cli.process import configure_allocator, configure_garbage_collector
from textsum_cli.decoding.document_job import _DEFAULTS

configure_garbage_collector(), configure_allocator()
model, precision, path = sys.argv[1:]
summarizer, text = Summarizer.load(model, precision=precision), Path(path).read_text("utf-8")
summarizer.summarize([text], **_DEFAULTS)
for settings in ({}, _DEFAULTS):
    start = time.perf_counter()
    summarizer.summarize([text], **settings)
    print(time.perf_counter() - start)
"""
COMMANDS = {"decode": ["decode", "--whole-file"], "summarize": ["summarize"]}
BASELINE = "import torch", "warm"
type Key = tuple[str, str]  # a command, and "warm", "cold" or "decoding"


def print_results(seconds: dict[Key, list[float]], memory: dict[Key, float]) -> None:
    medians = {key: statistics.median(values) for key, values in seconds.items()}
    baseline = format_median_and_range(seconds[BASELINE], 2)
    print(f"import torch: {baseline} s, {memory[BASELINE]:,.0f} MiB\n")
    rows = []
    for name in COMMANDS:
        warm, decoding, cold = (name, "warm"), (name, "decoding"), (name, "cold")
        row = [name, *(format_median_and_range(seconds[key], 2) for key in (warm, decoding))]
        row.append(f"{(medians[warm] - medians[decoding]) / medians[BASELINE]:.2f}x")
        row.append(f"{medians[cold] - medians[warm]:.1f}" if cold in medians else "")
        rows.append(
            [*row, *(f"{memory[key]:,.0f}" if key in memory else "" for key in (warm, cold))]
        )
    header = ["Command", "Warm, s", "Decoding, s", "Rest / import torch", "Cold, extra s"]
    print_markdown_table([*header, "Warm, MiB", "Cold, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/bart-large-cnn")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cold-repeats", type=int, default=1)
    arguments = parser.parse_args()
    print_hardware()
    directory = create_empty_directory("startup")
    article = read_jsonl(DATA_DIRECTORY / "cnndm_cased/test.jsonl.gz")[0]["source"]
    (article_path := directory / "article.txt").write_text(article, "utf-8")
    # pip compiles bytecode on installation, and other installers leave it to the first import.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(directory / "bytecode"))

    def run_python(cache_directory: Path, *command: object) -> ProcessResult:
        caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TEXTSUM_CACHE_DIR"), str(cache_directory))
        return run_command(sys.executable, *command, **caches)

    def run_textsum(name: str, cache_directory: Path) -> ProcessResult:
        options = "--model", arguments.model, "--precision", arguments.precision
        command = "-m", "textsum_cli", *COMMANDS[name], article_path, *options
        return run_python(cache_directory, *command)

    warm_directory, cold_directory = directory / "warm", directory / "cold"
    summaries = {name: run_textsum(name, warm_directory).stdout for name in COMMANDS}
    seconds: dict[Key, list[float]] = defaultdict(list)
    memory: dict[Key, float] = {}

    def record_result(key: Key, result: ProcessResult) -> None:
        if result.stdout != summaries.get(key[0], ""):
            sys.exit(f"The summary of {key} differs from that of the first run.")
        seconds[key].append(result.seconds)
        memory[key] = result.peak_rss_mib

    for repeat in range(arguments.repeats):
        script = "-c", DECODING_SCRIPT, arguments.model, arguments.precision, article_path
        for name, line in zip(
            COMMANDS, run_python(warm_directory, *script).stdout.split(), strict=True
        ):
            seconds[name, "decoding"].append(float(line))
        for name in COMMANDS:
            record_result(BASELINE, run_python(warm_directory, "-c", "import torch"))
            record_result((name, "warm"), run_textsum(name, warm_directory))
            if repeat < arguments.cold_repeats:
                record_result((name, "cold"), run_textsum(name, cold_directory))
                shutil.rmtree(cold_directory)
    shutil.rmtree(directory)
    print_results(seconds, memory)


if __name__ == "__main__":
    main()
