"""Writing a fine-tuned model as a directory that transformers loads."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from textsum_cli.checkpoints.checkpoint import ModelSource, write_tensors
from textsum_cli.checkpoints.headers import Lineage
from textsum_cli.checkpoints.pretrained import export_tokenizer, files
from textsum_cli.checkpoints.pretrained.export_generation import create_generation_config
from textsum_cli.checkpoints.pretrained.export_weights import ExportedIds, convert_tensors
from textsum_cli.checkpoints.pretrained.families import FAMILIES, Family
from textsum_cli.checkpoints.pretrained.generation import UNSUPPORTED_KEYS
from textsum_cli.checkpoints.pretrained.model_config import ModelConfig
from textsum_cli.data.vocab.pretrained import PretrainedVocabulary
from textsum_cli.errors import UserError
from textsum_cli.models.transformer.options import TRAINING_ONLY_OPTIONS, TransformerOptions
from textsum_cli.settings import config

log = logging.getLogger(__name__)

MAX_SHARD_BYTES = 2 * 10**9  # only one shard is in memory at a time
# Keys of the original config.json that describe its files, or its replaced generation settings.
_STALE_KEYS = {
    *("_name_or_path", "auto_map", "tokenizer_class", "transformers_version", "prefix"),
    *("early_stopping", "length_penalty", "max_length", "min_length", "no_repeat_ngram_size"),
    *("forced_bos_token_id", "forced_eos_token_id", "num_beams", "repetition_penalty"),
    *("do_sample", "suppress_tokens"),
    *UNSUPPORTED_KEYS,
}


def _check_options(source: ModelSource, family: Family, model_config: ModelConfig) -> None:
    """Raise UserError unless `model_config` describes the architecture of `source`."""
    actual = config.build_settings(TransformerOptions, source.options)
    names = [] if actual.tie_embeddings else ["lm_head.weight"]
    expected = config.build_settings(TransformerOptions, family.create_options(model_config, names))
    for key, value in config.get_values(actual).items():
        if value != getattr(expected, key) and not key.endswith(TRAINING_ONLY_OPTIONS):
            raise UserError(
                f"{source.name} has {key}={value}, but its base model has "
                f"{getattr(expected, key)}. Export it with --format textsum."
            )


def _write_json(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    path.write_text(
        json.dumps(content, ensure_ascii=False, indent=indent) + "\n", "utf-8", newline="\n"
    )


def _write_shards(tensors: Iterable[tuple[str, Tensor]], directory: Path) -> None:
    shard: dict[str, Tensor] = {}
    shard_names: list[list[str]] = []

    def flush_shard() -> None:
        write_tensors(shard, directory / str(len(shard_names)), metadata={"format": "pt"})
        shard_names.append(list(shard))
        shard.clear()

    total_size = 0
    for name, tensor in tensors:
        if shard and sum(t.nbytes for t in (*shard.values(), tensor)) > MAX_SHARD_BYTES:
            flush_shard()
        shard[name] = tensor
        total_size += tensor.nbytes
    flush_shard()
    if len(shard_names) == 1:
        (directory / "0").rename(directory / files.WEIGHTS_FILES[0])
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shard_names):
        filename = f"model-{index + 1:05d}-of-{len(shard_names):05d}.safetensors"
        (directory / str(index)).rename(directory / filename)
        weight_map |= dict.fromkeys(names, filename)
    index_path = directory / f"{files.WEIGHTS_FILES[0]}{files.INDEX_SUFFIX}"
    _write_json(index_path, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def write_pretrained(source: ModelSource, model_config: ModelConfig, directory: Path) -> None:
    """Write `source` into the empty `directory`. `model_config` is that of its base model."""
    family, vocab = FAMILIES[model_config["model_type"]], source.vocab
    assert isinstance(vocab, PretrainedVocabulary)
    _check_options(source, family, model_config)
    ids = ExportedIds(vocab, source.read_tensor("embedding"))
    generation_config = create_generation_config(source.decoding, vocab, ids.start_id)
    _write_json(directory / files.GENERATION_FILE, generation_config)
    prompt = source.decoding.get("prompt") or vocab.prompt
    task = {"prompt": prompt} if prompt else {"prefix": vocab.config.task_prefix}
    for key, text in task.items():
        if text:
            log.info(f"transformers does not apply the model's {key}. Add it yourself: {text!r}")
    model_config = {key: value for key, value in model_config.items() if key not in _STALE_KEYS}
    model_config |= dict.fromkeys(model_config.keys() & {"dtype", "torch_dtype"}, "float32")
    model_config |= {"vocab_size": ids.size, "task_specific_params": {"summarization": task}}
    model_config[files.LINEAGE_KEY] = msgspec.to_builtins(Lineage.from_parents(source.fingerprint))
    if not vocab.is_decoder_only:
        model_config["decoder_start_token_id"] = ids.start_id
    _write_json(directory / files.CONFIG_FILE, model_config)
    definition = export_tokenizer.create_definition(vocab, ids.first_new_id, ids.has_new_start)
    _write_json(directory / files.TOKENIZER_FILES[0], definition, indent=None)
    _write_json(
        directory / files.TOKENIZER_CONFIG_FILE,
        export_tokenizer.create_tokenizer_config(vocab, source.max_source_length),
    )
    _write_shards(convert_tensors(source, family, ids), directory)
