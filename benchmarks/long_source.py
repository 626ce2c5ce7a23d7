"""Measure the peak memory of decoding one long source with a 1.5-billion-parameter model.

The model has the shape of Qwen2.5-1.5B, random bf16 weights and SmolLM2's tokenizer.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from common import DATA_DIRECTORY, WORK_DIRECTORY, read_jsonl, run_textsum, write_jsonl
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from tokenizers import Tokenizer

TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, KV_WIDTH, FEED_FORWARD, LAYER_COUNT, VOCAB_SIZE = 1536, 256, 8960, 28, 151_936
CONFIG = {
    **{"model_type": "qwen2", "hidden_size": WIDTH, "intermediate_size": FEED_FORWARD},
    **{"num_hidden_layers": LAYER_COUNT, "num_attention_heads": 12, "num_key_value_heads": 2},
    **{"vocab_size": VOCAB_SIZE, "max_position_embeddings": 32_768, "rope_theta": 1e6},
    **{"tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2, "hidden_act": "silu"},
}


def list_tensor_shapes() -> dict[str, tuple[int, ...]]:
    layer = {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
    for name, size in (("q", WIDTH), ("k", KV_WIDTH), ("v", KV_WIDTH)):
        layer[f"self_attn.{name}_proj.weight"] = size, WIDTH
        layer[f"self_attn.{name}_proj.bias"] = (size,)
    layer["self_attn.o_proj.weight"] = WIDTH, WIDTH
    layer["mlp.gate_proj.weight"] = layer["mlp.up_proj.weight"] = FEED_FORWARD, WIDTH
    layer["mlp.down_proj.weight"] = WIDTH, FEED_FORWARD
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, WIDTH), "model.norm.weight": (WIDTH,)}
    return shapes | {
        f"model.layers.{i}.{name}": shape
        for i in range(LAYER_COUNT)
        for name, shape in layer.items()
    }


def build_model(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER_MODEL, name), directory / name)
    # Unused tokens, so that the whole embedding table is part of the vocabulary.
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"unused{i}": i for i in range(len(vocab), VOCAB_SIZE)}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    torch.manual_seed(0)
    tensors = {
        name: torch.empty(shape).uniform_(-0.03, 0.03).add_("norm" in name).bfloat16()
        for name, shape in list_tensor_shapes().items()
    }
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(CONFIG))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=16_000)
parser.add_argument("--precision", default="int8")
args = parser.parse_args()

model_directory = WORK_DIRECTORY / "long-source-model"
if not (model_directory / "config.json").exists():
    build_model(model_directory)
tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json")).compile()
articles = read_jsonl(DATA_DIRECTORY / "cnndm_cased/valid.jsonl.gz")[:200]
ids = tokenizer.encode("\n\n".join(article["source"] for article in articles)).ids[: args.tokens]
input_path = write_jsonl(WORK_DIRECTORY / "long-source.jsonl", [{"source": tokenizer.decode(ids)}])
result = run_textsum(
    *("decode", input_path, "--model", model_directory, "--precision", args.precision),
    *("--max-length", 32, "--format", "jsonl"),
)
print(result.stdout.strip())
print(f"{len(ids):,} tokens: {result.seconds:.0f} s, peak {result.peak_rss_mib:,.0f} MiB")
