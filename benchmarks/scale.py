"""Measure time and memory on large generated corpora, and the rejection of oversized inputs."""

import argparse
import random
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
import sentencepiece
from common import (
    CORE_COUNT,
    create_empty_directory,
    print_hardware,
    print_markdown_table,
    run_textsum,
    write_jsonl,
)
from scale_corpora import Pair, generate_chinese_pairs, generate_english_pairs, generate_words

from textsum_cli.data.vocab import normalize_text

PARTS = ("english", "chinese", "lines", "rejections")
SAMPLE_PAIR_COUNT = 100_000  # for SentencePiece's speed
TEXTSUM_PATH = Path(sys.executable).with_name("textsum")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", choices=PARTS, help="by default, all of them")
parser.add_argument("--pairs", type=int, nargs="+", help="by default, 400,000 and a larger count")
parser.add_argument("--lines", type=int, nargs="+", default=[100_000, 1_000_000])
parser.add_argument("--repeats", type=int, default=1)
parser.add_argument("--no-train", action="store_true", help="measure only preprocess")
args, work_directory, rng = parser.parse_args(), create_empty_directory("scale"), random.Random(0)


def write_corpus(directory: Path, pairs: Iterator[Pair], count: int) -> None:
    directory.mkdir()
    for split, example_count in (("train", count), ("valid", 1000), ("test", 1000)):
        with (directory / f"{split}.jsonl").open("wb") as file:
            file.writelines(
                msgspec.json.encode({"source": source, "summary": summary}) + b"\n"
                for source, summary in islice(pairs, example_count)
            )


def measure_process_tree(*arguments: object) -> tuple[float, float]:
    """Return the command's wall time, and its peak RSS in MiB including worker processes."""

    def count_resident_pages(pid: str) -> int:
        try:
            children = [
                child_pid
                for children_path in Path(f"/proc/{pid}/task").glob("*/children")
                for child_pid in children_path.read_text().split()
            ]
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) + sum(
                map(count_resident_pages, children)
            )
        except OSError:
            return 0

    start, page_counts, finished_event = time.perf_counter(), [0], threading.Event()
    process = subprocess.Popen(
        [TEXTSUM_PATH, *map(str, arguments)],
        cwd=work_directory,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def sample_memory() -> None:
        while not finished_event.wait(0.2):
            page_counts.append(count_resident_pages(str(process.pid)))

    threading.Thread(target=sample_memory, daemon=True).start()
    if process.wait():
        sys.exit(f"{arguments} failed")
    finished_event.set()
    return time.perf_counter() - start, max(page_counts) * resource.getpagesize() / 2**20


def measure_sentencepiece_throughput(pairs: Iterator[Pair]) -> float:
    """Return the pairs per second that SentencePiece encodes from memory, into NumPy arrays."""
    processor = sentencepiece.SentencePieceProcessor(
        str(work_directory / "vocab/sentencepiece.model")
    )
    texts = [normalize_text(text) for pair in islice(pairs, SAMPLE_PAIR_COUNT) for text in pair]
    start = time.perf_counter()
    for offset in range(0, len(texts), 10_000):
        batch = texts[offset : offset + 10_000]
        processor.encode(batch, num_threads=CORE_COUNT, return_type="numpy")
    return SAMPLE_PAIR_COUNT / (time.perf_counter() - start)


def measure_corpora(pairs: Iterator[Pair], counts: list[int]) -> Iterator[list[str]]:
    shutil.rmtree(work_directory / "vocab", ignore_errors=True)
    for count in counts:
        write_corpus(work_directory / "raw", pairs, count)
        if not (work_directory / "vocab").exists():
            run_textsum("build-vocab", "raw", cwd=work_directory)
        samples = []
        for _ in range(args.repeats):
            seconds, peak_rss_mib = measure_process_tree("preprocess", "raw", "--vocab", "vocab")
            percentage = 100 * count / seconds / measure_sentencepiece_throughput(pairs)
            samples.append((seconds, peak_rss_mib, percentage))
        seconds, peak_rss_mib, percentage = map(statistics.median, zip(*samples, strict=True))
        row = [f"{count:,}", f"{seconds:.1f}", f"{peak_rss_mib:.0f}", f"{percentage:.0f}%", ""]
        if not args.no_train:
            train_flags = "--max-steps", 1, "--set", "valid_limit=1", "--out", "run"
            row[-1] = f"{run_textsum('train', 'bin', *train_flags, cwd=work_directory).seconds:.1f}"
            shutil.rmtree(work_directory / "run")
        shutil.rmtree(work_directory / "raw")
        yield row


def measure_rejection(name: str) -> list[str]:
    start = time.perf_counter()
    process_result = subprocess.run(
        [TEXTSUM_PATH, "preprocess", name, "--out", "rejected"],
        cwd=work_directory,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)),
    )
    (work_directory / name).unlink()
    return [
        f"{time.perf_counter() - start:.1f}",
        process_result.stderr.splitlines()[-1][:90],
        str(process_result.returncode),
    ]


def measure_line_decoding() -> Iterator[list[str]]:
    words = generate_words(rng)
    write_jsonl(work_directory / "small.jsonl", ({"source": x, "summary": x} for x in words[:200]))
    run_textsum(
        "preprocess", "small.jsonl", "--vocab-kind", "char", "--out", "small", cwd=work_directory
    )
    model_flags = "--set embedding=8 --set hidden=32 --set decoder_hidden=32 --set valid_limit=1"
    run_textsum("train", "small", *model_flags.split(), "--max-steps", 1, cwd=work_directory)
    for count in args.lines:
        (work_directory / "lines.txt").write_text(
            "".join(f"{rng.choice(words)}\n" for _ in range(count))
        )
        search_flags = "--search", "greedy", "--max-length", 1, "--batch-size", 1024
        result = run_textsum(
            "decode", "lines.txt", *search_flags, "--out", f"{count}.hyp", cwd=work_directory
        )
        yield [f"{count:,}", f"{result.seconds:.0f}", f"{result.peak_rss_mib:.0f}"]


def measure_rejections() -> Iterator[list[str]]:
    with (work_directory / "line.jsonl").open("w") as file:
        file.writelines(['{"source": "', *["x" * 2**20] * 1024])
    nested_lists = "[" * 100_000 + "]" * 100_000
    (work_directory / "deep.jsonl").write_text(f'{{"source": {nested_lists}}}\n')
    (work_directory / "huge.bin").write_bytes((2**60).to_bytes(8, "little") + b"\n")
    return map(measure_rejection, ["line.jsonl", "deep.jsonl", "huge.bin"])


print_hardware()
parts = args.parts or PARTS
for language, generate_pairs, large_count in (
    ("english", generate_english_pairs, 4_000_000),
    ("chinese", generate_chinese_pairs, 1_000_000),
):
    if language in parts:
        header = "preprocess s", "Peak MiB", "Of SentencePiece's speed", "train of 1 step, s"
        print_markdown_table(
            [f"{language.title()} pairs", *header],
            measure_corpora(generate_pairs(), args.pairs or [400_000, large_count]),
        )
if "lines" in parts:
    print_markdown_table(["Lines decoded", "Seconds", "Peak MiB"], measure_line_decoding())
if "rejections" in parts:
    print_markdown_table(["Seconds under 2 GiB", "Message", "Status"], measure_rejections())
shutil.rmtree(work_directory)
