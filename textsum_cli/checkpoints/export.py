"""Exporting a trained model for transformers, or as a checkpoint without training state."""

import logging
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from textsum_cli.checkpoints.checkpoint import Checkpoint, ModelSource
from textsum_cli.checkpoints.loading import open_model
from textsum_cli.checkpoints.pretrained.export import write_pretrained
from textsum_cli.checkpoints.pretrained.model_config import ModelConfig
from textsum_cli.errors import UserError
from textsum_cli.output_policy import check_output_path, check_replaceable
from textsum_cli.storage import write_directory_atomically

log = logging.getLogger(__name__)

type ExportFormat = Literal["transformers", "textsum"]


def _read_base_config(source: ModelSource, base_path: Path) -> ModelConfig:
    base = open_model(base_path, source.vocab.language)
    if not (base.pretrained_config and base.arch == source.arch):
        raise UserError(f"--base {base_path} is not a pretrained {source.arch} model.")
    if not source.vocab.has_same_base(base.vocab):
        raise UserError(
            f"{source.name} has another vocabulary than --base {base_path}. Specify the model "
            "that it was fine-tuned from."
        )
    return base.pretrained_config


def export_model(
    model_path: Path,
    output_directory: Path,
    requested_format: ExportFormat | None = None,
    base_path: Path | None = None,
) -> ExportFormat:
    """Write the model to `output_directory`, and return the format that was used.

    `base_path` is the pretrained model, for a checkpoint that does not store its config.
    """
    check_output_path(output_directory, [model_path, base_path])
    check_replaceable(output_directory, None)
    source = open_model(model_path)
    model_config = _read_base_config(source, base_path) if base_path else source.pretrained_config
    if model_config and requested_format != "textsum":
        with write_directory_atomically(output_directory) as directory:
            write_pretrained(source, model_config, directory)
        return "transformers"
    if not isinstance(source, Checkpoint):
        raise UserError(f"{model_path} is not a textsum run or checkpoint. Omit --format.")
    message = (
        f"{source.name} does not record a pretrained base model, which the transformers format "
        "requires. If textsum 0.1 fine-tuned it, specify that model with --base."
    )
    if requested_format == "transformers":
        raise UserError(message)
    if not requested_format and source.vocab.kind == "pretrained":
        log.warning(message)
    merged = Checkpoint(source.directory, replace(source.header, adapter=None), source.vocab)
    merged.write_variant(
        source.read_weights(), source.read_source_hashes(), output_directory, [source]
    )
    return "textsum"
