"""The rows of timings.py for preprocessing, training, evaluation and pretrained models."""

import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch
from common import prepare_peer_environment, write_jsonl
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors.torch import load_file, save_file
from timing_inputs import (
    Workload,
    get_cached_path,
    load_pairs,
    prepare_hypotheses,
    prepare_jsonl,
    prepare_model,
    prepare_shards,
    prepare_training_shards,
    prepare_vocab,
    run_cached_command,
)
from timing_tables import Row, create_command_case, create_script_case

T5_MODEL, INSTRUCTION_MODEL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKEN_COUNT = 20
ONE_STEP_FLAGS = "--max-steps", 1, "--set", "valid_limit=1"
READ_ROWS_SCRIPT = "import json, sys; rows = list(map(json.loads, open(sys.argv[1])))"
SENTENCEPIECE_SCRIPT = f"""{READ_ROWS_SCRIPT}
import io, os, sentencepiece as sp
texts = [text for row in rows for text in (row["source"], row["summary"])]
if len(sys.argv) > 2:
    sp.SentencePieceProcessor(sys.argv[2] + "/sentencepiece.model").encode(
        texts, num_threads=os.process_cpu_count()
    )
else:
    sp.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=io.BytesIO(), model_type="bpe", minloglevel=2,
        vocab_size=4000, hard_vocab_limit=False, max_sentence_length=100_000,
    )
"""
ROUGE_SCRIPT = f"""{READ_ROWS_SCRIPT}
from rouge_score.rouge_scorer import RougeScorer
scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
for path in sys.argv[2:]:
    rows += map(json.loads, open(path))
for row in rows:
    scorer.score(row["summary"], row["hypothesis"])
"""
SACREBLEU_SCRIPT = f"""{READ_ROWS_SCRIPT}
import sacrebleu
for score_corpus in sacrebleu.corpus_bleu, sacrebleu.corpus_chrf:
    score_corpus([row["hypothesis"] for row in rows], [[row["summary"] for row in rows]])
"""
COPY_WEIGHTS_SCRIPT = """
import pathlib, sys
from safetensors.torch import load_file, save_file
save_file(load_file(next(pathlib.Path(sys.argv[1]).rglob("model.safetensors"))), "copy")
"""
GENERATE_SCRIPT = f"""{READ_ROWS_SCRIPT}
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[2], padding_side="left")
chats = [[{{"role": "user", "content": "Summarize: " + row["source"]}}] for row in rows]
inputs = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
)
model = AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype="float32")
tokenizer.batch_decode(model.generate(**inputs, max_new_tokens={NEW_TOKEN_COUNT}))
"""
_IMPORT_TORCH = "`import torch`", create_script_case("import torch")


def _prepare_half(index: int, workload: Workload) -> Path:
    pairs = load_pairs(workload)[index::2] or load_pairs(workload)
    return get_cached_path(f"{workload}-{index}.jsonl", lambda path: write_jsonl(path, pairs))


def list_data_rows() -> Iterator[Row]:
    start_case = create_script_case("pass")
    yield Row("`--help`", create_command_case("--help"), "Python", start_case, has_workload=False)
    yield Row("`list`", create_command_case("list"), *_IMPORT_TORCH, has_workload=False)
    yield Row(
        "`build-vocab`",
        create_command_case("build-vocab", prepare_jsonl, "--size", 4000),
        "SentencePiece",
        create_script_case(SENTENCEPIECE_SCRIPT, prepare_jsonl),
    )
    for name, inputs in (
        ("`preprocess --vocab`", [prepare_jsonl]),
        ("`preprocess --vocab`, two inputs", [partial(_prepare_half, i) for i in range(2)]),
    ):
        yield Row(
            name,
            create_command_case("preprocess", *inputs, "--vocab", prepare_vocab),
            "SentencePiece",
            create_script_case(SENTENCEPIECE_SCRIPT, prepare_jsonl, prepare_vocab),
        )


def list_training_rows() -> Iterator[Row]:
    def get_model(_: Workload) -> Path:
        return prepare_model("lstm-attn")

    def get_shards(workload: Workload) -> Path:
        return prepare_shards(workload, get_model(workload))

    def get_abs_model(_: Workload) -> Path:
        return prepare_model("abs")

    yield Row(
        "`train`, one step",
        create_command_case("train", prepare_shards, *ONE_STEP_FLAGS),
        *_IMPORT_TORCH,
        compiles_kernels=True,
    )
    mixture = lambda _: prepare_training_shards(), get_shards
    yield Row(
        "`train OLD NEW --init RUN`, one step",
        create_command_case("train", *mixture, "--init", get_model, *ONE_STEP_FLAGS),
        *_IMPORT_TORCH,
    )
    copy_baseline = "safetensors' load and save"
    for name, model in (("average", get_abs_model), ("export", get_model)):
        yield Row(
            f"`{name}`",
            create_command_case(name, model, "--out", "output"),
            copy_baseline,
            create_script_case(COPY_WEIGHTS_SCRIPT, model),
            has_workload=False,
        )
    yield Row(
        "`tune`, 10 examples",
        create_command_case("tune", "--model", get_abs_model, "--examples", 10, "--out", "output"),
        *_IMPORT_TORCH,
        compiles_kernels=True,
        has_workload=False,
    )


def list_evaluation_rows() -> Iterator[Row]:
    create_case = partial(create_command_case, "evaluate", prepare_hypotheses)
    rouge_case = create_script_case(ROUGE_SCRIPT, prepare_hypotheses)
    yield Row("`evaluate`", create_case(), "rouge-score", rouge_case)
    yield Row(
        "`evaluate --metrics bleu,chrf`",
        create_case("--metrics", "bleu,chrf"),
        "sacrebleu",
        create_script_case(SACREBLEU_SCRIPT, prepare_hypotheses),
    )
    other_system = partial(prepare_hypotheses, length_ratio=1.0)
    yield Row(
        "`evaluate --compare HYP2`",
        create_case("--compare", other_system),
        "rouge-score on both",
        create_script_case(ROUGE_SCRIPT, prepare_hypotheses, other_system),
    )
    for options in (
        "--split-sentences",
        "--metrics rouge,unsupported --per-example scores.jsonl",
        "--metrics all --report report.html",
    ):
        yield Row(
            f"`evaluate {options}`", create_case(*options.split()), "`evaluate`", create_case()
        )
    model_case = create_case("--model", lambda _: prepare_model("lstm-attn"))
    yield Row("`evaluate --model RUN`", model_case, "`evaluate`", create_case())


@cache
def _locate_t5(_: Workload | None = None) -> Path:
    disable_progress_bars()
    patterns = ["*.json", "spiece.model", "model.safetensors"]
    return Path(snapshot_download(T5_MODEL, allow_patterns=patterns, ignore_patterns="onnx/*"))


def _write_pickled_model(directory: Path) -> None:
    directory.mkdir()
    for path in (*_locate_t5().glob("*.json"), _locate_t5() / "spiece.model"):
        path.copy(directory / path.name)
    torch.save(load_file(_locate_t5() / "model.safetensors"), directory / "pytorch_model.bin")


def _write_peft_adapter(directory: Path) -> None:
    """Write an adapter of rank 8 for each attention projection. Its update is zero."""
    directory.mkdir()
    factors = {}
    for name, weight in load_file(_locate_t5() / "model.safetensors").items():
        if name.endswith((".q.weight", ".k.weight", ".v.weight", ".o.weight")):
            prefix = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{prefix}.lora_A.weight"] = torch.randn(8, weight.shape[1])
            factors[f"{prefix}.lora_B.weight"] = torch.zeros(len(weight), 8)
    save_file(factors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": T5_MODEL}
    (directory / "adapter_config.json").write_text(json.dumps(config))


def list_pretrained_rows() -> Iterator[Row]:
    decode_flags = prepare_jsonl, "--search", "greedy", "--max-length", NEW_TOKEN_COUNT, "--model"
    create_decode_case = partial(create_command_case, "decode", *decode_flags)
    yield Row(
        "`decode --prompt`, SmolLM2-135M",
        create_decode_case(INSTRUCTION_MODEL, "--prompt", "Summarize: {source}"),
        "transformers",
        create_script_case(
            GENERATE_SCRIPT,
            prepare_jsonl,
            INSTRUCTION_MODEL,
            python=lambda _: prepare_peer_environment("pretrained"),
        ),
        compiles_kernels=True,
    )
    for name, get_model in (
        ("`pytorch_model.bin`", lambda _: get_cached_path("t5-bin", _write_pickled_model)),
        ("a PEFT adapter", lambda _: get_cached_path("t5-peft", _write_peft_adapter)),
    ):
        case, baseline = (create_decode_case(x, "--min-length", 0) for x in (get_model, T5_MODEL))
        yield Row(
            f"`decode`, t5-small from {name}",
            case,
            "from safetensors",
            baseline,
            has_workload=False,
            compiles_kernels=True,
        )
    train_flags = "--init", T5_MODEL, *ONE_STEP_FLAGS, "--set", "max_length=8"
    get_shards = partial(prepare_shards, vocab=T5_MODEL)
    yield Row(
        "`train --lora-rank 8`, t5-small, one step",
        create_command_case("train", get_shards, *train_flags, "--lora-rank", 8),
        "without adapters",
        create_command_case("train", get_shards, *train_flags),
        compiles_kernels=True,
    )

    def get_lora_run(workload: Workload) -> Path:
        arguments = "train", get_shards(workload), *train_flags, "--lora-rank", 8
        return run_cached_command("t5-lora", *arguments)

    yield Row(
        "`export`, t5-small with adapters",
        create_command_case("export", get_lora_run),
        "safetensors' load and save",
        create_script_case(COPY_WEIGHTS_SCRIPT, _locate_t5),
        has_workload=False,
    )
