"""Measure a pretrained model's throughput and output agreement in several interleaved engines.

An engine is NAME:PRECISION[:BATCH[:WORKERS]], such as textsum:int8, transformers:fp32:4 or
ctranslate2:int8:4:2. Batch size 1 means one document per call. The first engine is the baseline.
An instruction model is decoded greedily, and also has llamacpp:q8_0:SLOTS and llamacpp:bf16:SLOTS.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import llama_cpp_peer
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
)

from textsum_cli.checkpoints.loading import open_model
from textsum_cli.evaluation.significance import (
    CorpusMetric,
    compute_interval,
    draw_bootstrap_scores,
)
from textsum_cli.metrics.rouge import Rouge
from textsum_cli.settings import ScoreSettings

PROMPT = "Summarize this text in two or three sentences.\n\n{source}"
RENDER_TEMPLATE = (  # in the peers' environment: prints the text before and after the document
    "import json, sys; from transformers import AutoTokenizer as T; _, model, prompt = sys.argv;"
    "text = T.from_pretrained(model).apply_chat_template([{'role': 'user', 'content': prompt}],"
    "tokenize=False, add_generation_prompt=True); print(json.dumps(text.split('{source}')))"
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("engines", nargs="+")
parser.add_argument("--count", type=int, default=64)
parser.add_argument("--beam", type=int, default=4)
parser.add_argument("--length", type=int, help="force every summary to this many tokens")
parser.add_argument("--max-length", type=int, default=96, help="for an instruction model")
parser.add_argument(
    "--server-options", default="--flash-attn on", help="further arguments of llama-server"
)
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--split", default="test")
parser.add_argument("--reuse", action="store_true", help="only score the last runs' summaries")
args = parser.parse_args()

examples = read_jsonl(DATA_DIRECTORY / f"cnndm_cased/{args.split}.jsonl.gz")[: args.count]
work_directory = WORK_DIRECTORY / args.model.replace("/", "--")
work_directory.mkdir(parents=True, exist_ok=True)
peer_python = prepare_peer_environment("pretrained")
model = open_model(Path(args.model))
instruction_settings = {}
if model.options["encoder_layers"] == 0:
    args.beam, max_length = 1, args.length or args.max_length
    template = run_command(peer_python, "-c", RENDER_TEMPLATE, args.model, PROMPT).stdout
    instruction_settings = {"prompt": PROMPT, "max_length": max_length}
    instruction_settings["template"] = before, after = json.loads(template)
    prompts = [before + example["source"] + after for example in examples]
    # An upper bound, since this tokenizer splits the template's control tokens.
    max_prompt_length = max(model.vocab.encode(prompt).full_length for prompt in prompts)
    instruction_settings["max_token_count"] = max_prompt_length + max_length
converted_directory = work_directory / "ctranslate2"
if (
    any(engine.startswith("ctranslate2") for engine in args.engines)
    and not converted_directory.exists()
):
    run_command(
        peer_python.with_name("ct2-transformers-converter"),
        "--model",
        args.model,
        "--output_dir",
        converted_directory,
    )


def measure_engine(engine: str) -> dict:
    result_path = work_directory / f"{engine}-beam{args.beam}-{len(examples)}.json"
    if args.reuse:
        return {"process_seconds": 0, "peak_rss_mib": 0, "import_mib": 0} | json.loads(
            result_path.read_text()
        )
    name, precision, *size_fields = engine.split(":")
    batch_size, worker_count = (*map(int, size_fields), None, None)[:2]
    job = {
        "engine": name,
        "precision": precision,
        "batch_size": batch_size,
        "worker_count": worker_count or 1,
    }
    job |= {
        "model": args.model,
        "converted_directory": str(converted_directory),
        "threads": CORE_COUNT,
        "beam": args.beam,
    }
    job |= {"length": args.length, "texts": [example["source"] for example in examples]}
    job |= instruction_settings
    if name == "llamacpp":
        gguf_path = llama_cpp_peer.convert_model(peer_python, args.model, precision, work_directory)
        job["server_path"] = str(llama_cpp_peer.build_server(peer_python))
        job |= {"gguf_path": str(gguf_path), "server_options": args.server_options.split()}
    (work_directory / "job.json").write_text(json.dumps(job))
    python = Path(sys.executable) if name == "textsum" else peer_python
    process_result = run_command(
        python, BENCHMARK_DIRECTORY / "pretrained_driver.py", work_directory / "job.json"
    )
    result = {
        "process_seconds": process_result.seconds,
        "peak_rss_mib": process_result.peak_rss_mib,
    } | json.loads(process_result.stdout)
    result_path.write_text(json.dumps(result))
    print(f"{engine}: {len(examples) / result['seconds']:.3f}", file=sys.stderr, flush=True)
    return result


def format_paired_intervals(texts: Sequence[str]) -> str:
    """Format the 95% bootstrap intervals of the ROUGE-1, 2 and Lsum change from the baseline."""
    system_f1, baseline_f1 = (
        rouge.score_corpus(
            zip(summaries, ([example["summary"]] for example in examples), strict=True)
        ).example_scores[..., 2]
        for summaries in (texts, baseline_texts)
    )
    differences = [CorpusMetric.from_values((system_f1 - baseline_f1)[:, i]) for i in (0, 1, 3)]
    bootstrap_scores = draw_bootstrap_scores(differences, ScoreSettings(resamples=10_000))
    return " / ".join(
        "{:+.2f} to {:+.2f}".format(*compute_interval(scores)) for scores in bootstrap_scores
    )


print_hardware()
rounds = [[measure_engine(engine) for engine in args.engines] for _ in range(args.repeats)]
rouge, baseline_texts, table_rows = Rouge(), [text for text, _ in rounds[0][0]["results"]], []
for engine, *runs in zip(args.engines, *rounds, strict=True):
    texts, lengths = zip(*runs[0]["results"], strict=True)
    agreement = rouge.score_corpus(zip(texts, ([text] for text in baseline_texts), strict=True))
    scores = rouge.score_corpus(
        zip(texts, ([example["summary"]] for example in examples), strict=True)
    ).scores
    # Ignore spaces, which differ if the tokenizer sets clean_up_tokenization_spaces.
    identical_count = sum(
        a.replace(" ", "") == b.replace(" ", "") for a, b in zip(texts, baseline_texts, strict=True)
    )
    table_rows.append(
        [
            engine,
            format_median_and_range(
                [len(examples) / measurement["seconds"] for measurement in runs], 3
            ),
            f"{statistics.median(measurement['process_seconds'] for measurement in runs):.1f}",
            f"{runs[-1]['peak_rss_mib']:,.0f} - {runs[-1]['import_mib']:,.0f}",  # with warm caches
            f"{statistics.mean(lengths):.1f}",
            f"{identical_count} of {len(examples)}, {agreement.scores['rougeL'].f1 / 100:.2f}",
            " / ".join(f"{scores[name].f1:.1f}" for name in ("rouge1", "rouge2", "rougeLsum")),
            format_paired_intervals(texts),
        ]
    )
header = [
    "Engine",
    "Documents/s",
    "Process s",
    "Peak - imports, MiB",
    "Tokens",
    "Same, ROUGE-L",
    "ROUGE-1/2/Lsum",
    "Change, 95% interval",
]
print_markdown_table(header, table_rows)
