"""Measure `textsum serve` under load. Each mode starts its own servers on 127.0.0.1.

throughput  concurrent clients against decoding in one process; one client against a Python call
peer        latency under Poisson arrivals, against CTranslate2 int8 with dynamic batching
soak        correctness and memory with a tenth of faulty requests, then three times the capacity

The model lstm-attn is a small one that is trained on acl_titles at first use.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import uvloop
from common import (
    BENCHMARK_DIRECTORY,
    CORE_COUNT,
    DATA_DIRECTORY,
    WORK_DIRECTORY,
    format_median_and_range,
    prepare_peer_environment,
    print_hardware,
    print_markdown_table,
    read_jsonl,
    run_command,
    run_textsum,
    write_jsonl,
)
from serving_client import (
    Connection,
    Response,
    ServerProcess,
    encode_request,
    run_closed_loop,
    run_open_loop,
    start_server,
)

from textsum_cli import Summarizer
from textsum_cli.cli.process import configure_allocator, configure_garbage_collector

FRAMEWORK_PACKAGES = ("starlette", "uvicorn", "httptools", "uvloop")
RATE_MULTIPLIERS = (1, 1.5, 2, 2.5, 3, 4, 6)
SOAK_MAX_BODY_SIZE = 2**16
FAULTS = ("malformed", "invalid", "oversized", "cancelled", "cut off")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("mode", choices=["throughput", "peer", "soak"])
parser.add_argument("model", nargs="?", default="lstm-attn")
parser.add_argument("--corpus", help="default: cnndm_cased for a Hugging Face id, else acl_titles")
parser.add_argument("--count", type=int, help="requests in each run")
parser.add_argument("--clients", type=int, default=32)
parser.add_argument("--precision", help="default: int8 for a Hugging Face id, else fp32")
parser.add_argument("--threads", type=int, default=CORE_COUNT)
parser.add_argument("--timeout", type=float, default=900, help="seconds, for each run")
parser.add_argument("--repeats", type=int, default=1, help="throughput: interleaved rounds")
parser.add_argument("--latency-count", type=int, help="throughput: requests of the single client")
parser.add_argument("--rates", type=float, nargs="+", help="peer: its requests/s")
parser.add_argument(
    "--peers", nargs="+", default=["4:2", "4:1"], help="peer: each BATCH:WORKERS[:WAIT_MS] to try"
)
parser.add_argument("--max-runs", type=int, default=2, help="peer: textsum's runs for each rate")
parser.add_argument("--overload-seconds", type=float, default=10, help="soak")
args = parser.parse_args()
if args.mode == "peer" and not args.rates:
    parser.error("peer requires --rates, below the peer's throughput in pretrained.py")


class Measurement(NamedTuple):
    value: Any
    seconds: float
    cpu_seconds: float  # of the load generator


def measure_coroutine(coroutine: Coroutine) -> Measurement:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    value = uvloop.run(asyncio.wait_for(coroutine, args.timeout))
    cpu_seconds = time.process_time() - start_cpu_time
    return Measurement(value, time.perf_counter() - start_time, cpu_seconds)


def print_generator_cost(measurements: Sequence[Measurement], request_count: int) -> None:
    cpu_seconds = sum(measurement.cpu_seconds for measurement in measurements)
    fraction = cpu_seconds / sum(measurement.seconds for measurement in measurements)
    print(
        f"The load generator used {1000 * cpu_seconds / request_count:.3f} ms of CPU time per "
        f"request, {fraction:.1%} of one core.\n",
        flush=True,
    )


def prepare_small_model() -> str:
    directory = WORK_DIRECTORY / "serving-lstm-attn"
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / "bin").exists():
        run_textsum("preprocess", DATA_DIRECTORY / "acl_titles", cwd=directory)
    if not (marker_path := directory / "trained").exists():
        run_textsum("train", "bin", "--max-steps", 300, "--set", "valid_limit=100", cwd=directory)
        marker_path.touch()
    return str(directory / "checkpoints")


def start_textsum(*options: object) -> AbstractContextManager[ServerProcess]:
    command = sys.executable, "-m", "textsum_cli", "serve", "--port", 0
    return start_server(*command, *model_options, *options)


def parse_summaries(responses: Sequence[Response]) -> list[str]:
    if failed := [response for response in responses if response.status != 200]:
        sys.exit(f"{len(failed):,} requests failed. The first: {failed[0]}")
    return [json.loads(response.body)["hypothesis"] for response in responses]


def compute_percentiles(responses: Sequence[Response], *percentiles: float) -> list[float]:
    return np.percentile([response.seconds for response in responses], percentiles).tolist()


def create_arrivals(rate: float, count: int) -> list[tuple[float, bytes]]:
    """Return Poisson arrivals. Every rate has the same sequence, scaled to exactly that mean."""
    intervals = np.random.default_rng(1).exponential(size=count)
    intervals /= intervals.mean() * rate
    return list(zip(intervals.tolist(), cycle(requests), strict=False))


async def measure_single_client(port: int, summarizer: Summarizer, count: int) -> list[list[float]]:
    """Return the latencies in ms of a Python call and of a request, alternating which is first."""
    connection, latencies = await Connection.open_port(port), [[], []]
    for index, (text, request) in enumerate(
        islice(cycle(zip(texts, requests, strict=True)), count)
    ):
        for is_request in (index % 2, 1 - index % 2):
            await asyncio.sleep(0.02)  # until the other process's OpenMP threads stop spinning
            start_time = time.perf_counter()
            if is_request:
                response = await connection.send_request(request)
            else:
                list(summarizer.stream([text]))
            latencies[is_request].append(1000 * (time.perf_counter() - start_time))
        parse_summaries([response])
    connection.transport.close()
    return latencies


def run_throughput_mode() -> None:
    count = args.count or (48 if is_pretrained else 4000)
    configure_garbage_collector()  # as the decode command does
    configure_allocator()
    summarizer = Summarizer.load(model, device="cpu", precision=precision, threads=args.threads)
    summarizer.summarize([text[:200] for text in texts[:2]])
    gc.freeze()
    decode_rates, runs = [], []
    with start_textsum() as server:
        cpu_seconds = -np.array([0, server.read_cpu_seconds(), server.read_cpu_seconds(True)])
        for _ in range(args.repeats):
            cpu_seconds[0] -= time.process_time()
            start_time = time.perf_counter()
            expected = [r.best.text for r in summarizer.stream(islice(cycle(texts), count))]
            decode_rates.append(count / (time.perf_counter() - start_time))
            cpu_seconds[0] += time.process_time()
            batch = list(islice(cycle(requests), count))
            runs.append(measure_coroutine(run_closed_loop(server.port, batch, args.clients)))
        cpu_seconds += [0, server.read_cpu_seconds(), server.read_cpu_seconds(True)]
        latency_count = args.latency_count or (6 if is_pretrained else 200)
        latencies = measure_coroutine(measure_single_client(server.port, summarizer, latency_count))
    serve_rates = [count / run.seconds for run in runs]
    actual = parse_summaries(runs[-1].value)
    same_count = sum(a == b for a, b in zip(actual, expected, strict=True))
    python_ms, http_ms = latencies.value
    row = {
        "Model": f"{args.model}, {precision}",
        "decode, documents/s": format_median_and_range(decode_rates, 2),
        f"{args.clients} clients, documents/s": format_median_and_range(serve_rates, 2),
        "Ratio": f"{statistics.median(serve_rates) / statistics.median(decode_rates):.0%}",
        "Same summaries": f"{same_count:,} of {count:,}",
        "Python call, median ms": f"{statistics.median(python_ms):,.1f}",
        "One client, median ms": f"{statistics.median(http_ms):,.1f}",
        "Paired difference, ms": format_median_and_range(np.subtract(http_ms, python_ms)),
    }
    print_markdown_table(list(row), [list(row.values())])
    template = "CPU ms per document: decode {:,.2f}, serve {:,.2f}, of which HTTP {:,.2f}."
    print(template.format(*1000 * cpu_seconds / (count * args.repeats)))
    print_generator_cost(runs, count * len(runs))


def start_peer(specification: str) -> AbstractContextManager[ServerProcess]:
    python, work_directory = prepare_peer_environment("pretrained"), WORK_DIRECTORY / model_name
    pins = [f"{name}=={version(name)}" for name in FRAMEWORK_PACKAGES]
    framework_directory = WORK_DIRECTORY / "-".join(pins).replace("==", "-")
    if not framework_directory.exists():
        run_command(python, "-m", "pip", "install", "--target", framework_directory, *pins)
    if not (converted_directory := work_directory / "ctranslate2").exists():
        converter = python.with_name("ct2-transformers-converter")
        run_command(converter, "--model", model, "--output_dir", converted_directory)
    batch_size, worker_count, wait_ms = (*map(int, specification.split(":")), 0)[:3]
    job = {"model": model, "converted_directory": str(converted_directory), "device": "cpu"}
    job |= {"precision": precision, "threads": args.threads, "beam": 4, "length": None}
    job |= {"batch_size": batch_size, "worker_count": worker_count, "wait_seconds": wait_ms / 1000}
    (job_path := work_directory / "serving-job.json").write_text(json.dumps(job))
    environment = os.environ | {"PYTHONPATH": str(framework_directory)}
    return start_server(python, BENCHMARK_DIRECTORY / "serving_peer.py", job_path, env=environment)


def run_peer_mode() -> None:
    """Run the peer at each rate, then textsum at multiples of it, starting with 2."""
    count, runs, rows, conclusions = args.count or 24, [], [], []

    def measure_p95(name: str, port: int, rate: float) -> float:
        runs.append(run := measure_coroutine(run_open_loop(port, create_arrivals(rate, count))))
        word_count = statistics.mean(len(text.split()) for text in parse_summaries(run.value))
        median, p95 = compute_percentiles(run.value, 50, 95)
        rows.append([name, f"{rate:.2f}", f"{median:.2f}", f"{p95:.2f}", f"{word_count:.1f}"])
        print(*rows[-1], file=sys.stderr, flush=True)
        return p95

    peer_p95 = dict.fromkeys(args.rates, float("inf"))
    for specification in args.peers:
        with start_peer(specification) as server:
            for rate in args.rates:
                p95 = measure_p95(f"ctranslate2 {specification}", server.port, rate)
                peer_p95[rate] = min(peer_p95[rate], p95)
    with start_textsum("--beam", 4, "--set", "transformers_rules=true") as server:
        for rate in args.rates:
            index, outcomes = RATE_MULTIPLIERS.index(2), {}
            while index in range(len(RATE_MULTIPLIERS)) and len(outcomes) < args.max_runs:
                if (multiplier := RATE_MULTIPLIERS[index]) in outcomes:
                    break
                p95 = measure_p95("textsum", server.port, multiplier * rate)
                outcomes[multiplier] = p95 <= peer_p95[rate]
                index += 1 if outcomes[multiplier] else -1
            text = ", ".join(f"{'met' if outcomes[m] else 'missed'} at {m}x" for m in outcomes)
            conclusions.append(
                f"The peer's best p95 at {rate:g}/s is {peer_p95[rate]:.2f} s: {text}."
            )
    print_markdown_table(["Server", "Requests/s", "Median s", "p95 s", "Mean words"], rows)
    print(f"{count} requests in each run.", *conclusions, sep="\n")
    print_generator_cost(runs, count * len(runs))


def matches_record(response: Response, expected: dict[str, Any]) -> bool:
    """The score distinguishes documents that have the same summary."""
    actual = json.loads(response.body)
    is_same_text = response.status == 200 and actual["hypothesis"] == expected["hypothesis"]
    return is_same_text and abs(actual["score"] - expected["score"]) < 1e-3


async def send_soak_requests(
    server: ServerProcess, count: int, expected: list[dict[str, Any]]
) -> tuple[Counter, list[float]]:
    """Return the count of each (kind, outcome), and the server's RSS after each tenth."""
    outcomes, rss_samples, numbers, rng = Counter(), [], iter(range(1, count + 1)), random.Random(1)
    invalid_requests = {
        "malformed": (encode_request(b'{"source": "The'), 400),
        "invalid": (encode_request({"source": texts[0], "beam": 1000}), 422),
        "oversized": (encode_request({"source": "a" * SOAK_MAX_BODY_SIZE}), 413),
    }

    async def run_client() -> None:
        connection = await Connection.open_port(server.port)
        for number in numbers:
            index = rng.randrange(len(requests))
            kind, request = "valid" if number % 10 else rng.choice(FAULTS), requests[index]
            if kind == "valid":
                is_correct = matches_record(await connection.send_request(request), expected[index])
            elif kind in invalid_requests:
                request, status = invalid_requests[kind]
                is_correct = (await connection.send_request(request)).status == status
            else:
                connection.transport.write(request if kind == "cancelled" else request[:-5])
                await asyncio.sleep(rng.uniform(0, 0.02))  # so that some have a slot
                connection.transport.close()
                connection, is_correct = await Connection.open_port(server.port), None
            outcomes[kind, is_correct] += 1
            if number % (count // 10) == 0:
                rss_samples.append(server.read_rss_mib())
        connection.transport.close()

    await asyncio.gather(*(run_client() for _ in range(args.clients)))
    return outcomes, rss_samples


def run_soak_mode() -> None:
    count, queue_size = args.count or 100_000, 2 * args.clients
    (directory := WORK_DIRECTORY / "serving-soak").mkdir(parents=True, exist_ok=True)
    input_path = write_jsonl(directory / "input.jsonl", ({"source": text} for text in texts))
    output = run_textsum("decode", input_path, *model_options, "--format", "jsonl").stdout
    expected = [json.loads(line) for line in output.split("\n") if line]
    options = "--max-body-size", SOAK_MAX_BODY_SIZE, "--max-queue-size", queue_size
    with start_textsum(*options) as server:
        run = measure_coroutine(send_soak_requests(server, count, expected))
        outcomes, rss_samples = run.value
        print_markdown_table(
            ["Request", "Correct", "Incorrect", "Abandoned by the client"],
            (
                [kind, *(f"{outcomes[kind, outcome]:,}" for outcome in (True, False, None))]
                for kind in ("valid", *FAULTS)
            ),
        )
        print(
            f"{count / run.seconds:,.0f} requests/s. RSS after each tenth, in MiB: "
            f"{' '.join(f'{rss:.1f}' for rss in rss_samples)}. Growth after the first: "
            f"{max(rss_samples) / rss_samples[0] - 1:.1%}."
        )
        print_generator_cost([run], count)
        # With one client for each queue entry, the queue is full and nothing is refused.
        batch = list(islice(cycle(requests), max(count // 25, 2 * queue_size)))
        full = measure_coroutine(run_closed_loop(server.port, batch, queue_size))
        parse_summaries(full.value)
        rate = 3 * len(batch) / full.seconds
        arrivals = create_arrivals(rate, max(round(rate * args.overload_seconds), 1))
        overload = measure_coroutine(run_open_loop(server.port, arrivals))
    rows, error_count = [], sum(outcomes[kind, False] for kind in ("valid", *FAULTS))
    for name, phase in ((f"{queue_size} clients", full), (f"{rate:,.0f} arrivals/s", overload)):
        for status in sorted({response.status for response in phase.value}):
            responses = [response for response in phase.value if response.status == status]
            latencies = compute_percentiles(responses, 50, 95, 100)
            rows.append([name, status, f"{len(responses) / phase.seconds:,.1f}"])
            rows[-1] += [f"{1000 * seconds:,.1f}" for seconds in latencies]
        error_count += sum(
            response.status != 429 and not matches_record(response, record)
            for response, record in zip(phase.value, cycle(expected), strict=False)
        )
    print(f"With --max-queue-size {queue_size}:\n")
    print_markdown_table(["Load", "Status", "Per second", "Median ms", "p95 ms", "Max ms"], rows)
    print_generator_cost([overload], len(arrivals))
    if error_count:
        sys.exit(f"{error_count:,} responses were incorrect.")
    print("Every answer equals that of decode.")


model = prepare_small_model() if args.model == "lstm-attn" else args.model
model_name, is_pretrained = model.replace("/", "--"), not Path(model).exists()
precision = args.precision or ("int8" if is_pretrained and args.mode != "soak" else "fp32")
model_options = ["--model", model, "--device", "cpu", "--precision", precision]
model_options += ["--threads", args.threads]
corpus = args.corpus or ("cnndm_cased" if is_pretrained else "acl_titles")
texts = [row["source"] for row in read_jsonl(DATA_DIRECTORY / corpus / "test.jsonl.gz")]
texts = texts[: args.count]
requests = [encode_request({"source": text}) for text in texts]
print_hardware()
{"throughput": run_throughput_mode, "peer": run_peer_mode, "soak": run_soak_mode}[args.mode]()
