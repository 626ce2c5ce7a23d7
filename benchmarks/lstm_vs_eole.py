"""Compare the training and beam-4 decoding throughput of the eole-rnn preset with Eole's."""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import eole_peer
from common import (
    CORE_COUNT,
    DATA_DIRECTORY,
    create_empty_directory,
    format_median_and_range,
    prepare_peer_environment,
    print_hardware,
    print_markdown_table,
    read_jsonl,
    run_command,
    run_textsum,
)

lazy from textsum_cli import Summarizer
lazy from textsum_cli.data.vocab import MODEL_FILE, normalize_text
lazy from textsum_cli.kernels.cpu.onednn import has_fast_bf16
lazy from textsum_cli.kernels.runtime import Runtime
lazy from textsum_cli.settings import RuntimeSettings

BATCH_SIZE, BEAM_SIZE, SUMMARY_LENGTH, DROPOUT = 32, 4, 20, 0.1
WARMUP_STEPS = 2
PEER_BATCH_SIZES = (4, 8, 16, 32)


def measure_textsum_training(work_directory: Path, steps: int, seed: int) -> tuple[float, float]:
    """Return the examples per second that `train` logs after warm-up, and its peak RSS in MiB."""
    run_directory = work_directory / f"run-{seed}"
    options = ["--preset", "eole-rnn", "--device", "cpu", "--threads", CORE_COUNT, "--seed", seed]
    options += ["--max-steps", WARMUP_STEPS + steps, "--valid-every", 10**6, "--out", run_directory]
    process_result = run_textsum(
        "train", work_directory / "bin", *options, "--set", "log_every=1", "--set", "valid_limit=1"
    )
    rows = [row for row in read_jsonl(run_directory / "metrics.jsonl") if row["kind"] == "train"]
    first_record, last_record = rows[WARMUP_STEPS - 1], rows[-1]
    throughput = (last_record["examples"] - first_record["examples"]) / (
        last_record["seconds"] - first_record["seconds"]
    )
    return throughput, process_result.peak_rss_mib


def measure_textsum_decoding(model: str, texts_path: str) -> None:
    """Print textsum's documents per second, timed like the peer: end to end, after a warm-up."""
    texts = json.loads(Path(texts_path).read_text())
    summarizer = Summarizer.load(model, device="cpu", threads=CORE_COUNT)
    settings = {"beam": BEAM_SIZE, "min_length": SUMMARY_LENGTH, "max_length": SUMMARY_LENGTH}
    list(summarizer.stream(texts[:8], **settings))
    start = time.perf_counter()
    lengths = [len(result.best.ids) for result in summarizer.stream(texts, **settings)]
    seconds = time.perf_counter() - start
    assert lengths == [SUMMARY_LENGTH] * len(texts)
    print(len(texts) / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY / "acl_titles")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12, help="timed training steps of the peer")
    parser.add_argument("--documents", type=int, default=256)
    parser.add_argument("--trial-documents", type=int, default=64, help="to tune the peer with")
    parser.add_argument("--decode-worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.decode_worker:
        return measure_textsum_decoding(*args.decode_worker)

    print_hardware()
    python = prepare_peer_environment("eole", eole_peer.EOLE_REQUIREMENT, version="3.11")
    work_directory = create_empty_directory("lstm")
    run_textsum("preprocess", args.data, "--preset", "eole-rnn", "--out", work_directory / "bin")
    train_records = read_jsonl(args.data / "train.jsonl.gz")
    pairs = [
        (normalize_text(row["source"]), normalize_text(row["summary"])) for row in train_records
    ]
    eole_peer.write_corpus(
        python, work_directory / "eole", pairs, work_directory / "bin/vocab" / MODEL_FILE
    )
    texts = [normalize_text(row["source"]) for row in read_jsonl(args.data / "valid.jsonl.gz")]
    texts = texts[: args.documents]
    (work_directory / "texts.json").write_text(json.dumps(texts))

    peer_limits = {"threads": CORE_COUNT, "timeout": 1800}
    train_peer = partial(
        eole_peer.train_model, python, work_directory / "eole", dropout=DROPOUT, **peer_limits
    )
    decode_with_peer = partial(
        eole_peer.decode_texts,
        python,
        work_directory / "eole",
        beam=BEAM_SIZE,
        length=SUMMARY_LENGTH,
        **peer_limits,
    )
    # Without bf16 hardware, Eole's bf16 is emulated and much slower than fp32.
    precisions = ["bf16", "fp32"] if has_fast_bf16() else ["fp32"]
    textsum_name = f"textsum {Runtime.from_settings(RuntimeSettings(device='cpu')).precision}"
    throughputs: dict[tuple[str, str], list[float]] = defaultdict(list)
    peak_memory: dict[tuple[str, str], float] = {}

    def record_measurement(task: str, engine: str, throughput: float, peak_rss_mib: float) -> None:
        throughputs[task, engine].append(throughput)
        peak_memory[task, engine] = max(peak_rss_mib, peak_memory.get((task, engine), 0))
        print(f"{task}, {engine}: {throughput:.1f}", file=sys.stderr, flush=True)

    models = {}
    for seed in range(1, args.repeats + 1):
        for precision in precisions:
            result = train_peer(
                precision=precision,
                batch_size=BATCH_SIZE,
                steps=args.steps,
                warmup_steps=WARMUP_STEPS,
                seed=seed,
            )
            models[precision] = result.model
            record_measurement(
                "train", f"Eole {precision}", result.examples_per_second, result.peak_rss_mib
            )
        record_measurement(
            "train", textsum_name, *measure_textsum_training(work_directory, 4 * args.steps, seed)
        )

    def run_decode_trial(
        configuration: tuple[str, int, int], sample_texts: list[str]
    ) -> eole_peer.DecodeResult:
        precision, batch_size, workers = configuration
        settings = {"precision": precision, "batch_size": batch_size, "workers": workers}
        return decode_with_peer(models[precision], sample_texts, **settings)

    configurations = list(product(precisions, PEER_BATCH_SIZES, {1, CORE_COUNT}))
    trial_rates = {}
    for configuration in configurations:
        trial = run_decode_trial(configuration, texts[: args.trial_documents])
        trial_rates[configuration] = trial.documents_per_second
        print(f"trial, Eole {configuration}: {trial.documents_per_second:.1f}", file=sys.stderr)
    best_configuration = max(configurations, key=trial_rates.__getitem__)
    for _ in range(args.repeats):
        decode_result = run_decode_trial(best_configuration, texts)
        name = "Eole {}, batch {}, {} workers".format(*best_configuration)
        record_measurement(
            "decode", name, decode_result.documents_per_second, decode_result.peak_rss_mib
        )
        process_result = run_command(
            sys.executable,
            __file__,
            "--decode-worker",
            work_directory / "run-1",
            work_directory / "texts.json",
        )
        record_measurement(
            "decode", textsum_name, float(process_result.stdout), process_result.peak_rss_mib
        )

    rows = []
    for (task, engine), values in throughputs.items():
        ratio = statistics.median(throughputs[task, textsum_name]) / statistics.median(values)
        rows.append(
            [
                task,
                engine,
                format_median_and_range(values),
                f"{peak_memory[task, engine]:,.0f}",
                "" if engine == textsum_name else f"{ratio:.1f}x",
            ]
        )
    print_markdown_table(["Task", "Engine", "Examples/s", "Peak MiB", "textsum's speedup"], rows)
    print(f"Eole's start-up, to a loaded model: {decode_result.startup_seconds:.1f} s")


if __name__ == "__main__":
    main()
