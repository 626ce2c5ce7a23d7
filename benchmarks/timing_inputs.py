"""The workloads of timings.py, and the inputs and models that it caches between runs."""

import shutil
from collections.abc import Callable
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from common import DATA_DIRECTORY, WORK_DIRECTORY, read_jsonl, run_textsum, write_jsonl
from filelock import FileLock

CACHE_DIRECTORY = WORK_DIRECTORY / "timings-cache"
# `joined` is long documents too, all in one file.
CORPORA = {"short": "gigaword", "long": "cnndm_cased", "joined": "cnndm_cased"}

type Pairs = list[dict[str, str]]


class Workload(NamedTuple):
    document_count: int
    kind: str  # a key of CORPORA

    @classmethod
    def from_name(cls, name: str) -> Workload:
        count, _, kind = name.partition("-")
        if kind not in CORPORA:
            raise ValueError(kind)
        return cls(int(count), kind)

    def __str__(self) -> str:
        return f"{self.document_count}-{self.kind}"


@cache
def load_pairs(workload: Workload) -> Pairs:
    rows = cycle(read_jsonl(DATA_DIRECTORY / CORPORA[workload.kind] / "valid.jsonl.gz"))
    return [
        {key: row[key] for key in ("source", "summary")}
        for row in islice(rows, workload.document_count)
    ]


def load_sources(workload: Workload) -> list[str]:
    return [pair["source"] for pair in load_pairs(workload)]


def get_cached_path(name: str, write_path: Callable[[Path], object]) -> Path:
    """Return the path of the file or directory `name`. Call `write_path` unless it is cached."""
    path, marker_path = CACHE_DIRECTORY / name / name, CACHE_DIRECTORY / name / ".complete"
    with FileLock(CACHE_DIRECTORY / f"{name}.lock"):
        if not marker_path.exists():
            shutil.rmtree(path.parent, ignore_errors=True)
            path.parent.mkdir()
            write_path(path)
            marker_path.touch()
    return path


def run_cached_command(name: str, *arguments: object) -> Path:
    """Return the --out directory of a textsum command."""
    return get_cached_path(name, lambda path: run_textsum(*arguments, "--out", path))


def prepare_jsonl(workload: Workload) -> Path:
    return get_cached_path(f"{workload}.jsonl", lambda p: write_jsonl(p, load_pairs(workload)))


def prepare_hypotheses(workload: Workload, length_ratio: float = 1.5) -> Path:
    """Return records whose hypothesis is a source prefix, `length_ratio` times the reference."""
    rows = (
        pair | {"hypothesis": pair["source"][: int(length_ratio * len(pair["summary"]))]}
        for pair in load_pairs(workload)
    )
    return get_cached_path(f"{workload}-{length_ratio}.jsonl", lambda p: write_jsonl(p, rows))


def prepare_vocab(workload: Workload) -> Path:
    input_path = prepare_jsonl(workload)
    return run_cached_command(f"{workload}-vocab", "build-vocab", input_path, "--size", 4000)


def prepare_shards(workload: Workload, vocab: object = None) -> Path:
    """Return the shards of `workload` for the model `vocab`, or else for its own vocabulary."""
    name = f"{workload}-shards-{Path(str(vocab)).name if vocab else 'own'}"
    vocab = vocab or prepare_vocab(workload)
    return run_cached_command(name, "preprocess", prepare_jsonl(workload), "--vocab", vocab)


def prepare_training_shards(vocab_kind: str = "bpe") -> Path:
    arguments = "preprocess", DATA_DIRECTORY / "gigaword/valid.jsonl.gz", "--vocab-kind", vocab_kind
    return run_cached_command(f"gigaword-{vocab_kind}", *arguments)


def prepare_model(name: str) -> Path:
    """Train until the model emits end tokens. Viterbi needs a small vocabulary and window."""
    if name == "windowed":
        options = [prepare_training_shards("char"), "--arch", "abs", "--set", "window=1"]
    else:
        options = [prepare_training_shards(), "--arch", name]
    options += ["--max-steps", 100, "--save-every", 50, "--set", "valid_limit=10"]
    return run_cached_command(name, "train", *options)
