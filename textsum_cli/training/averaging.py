"""Checkpoint averaging."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from textsum_cli.checkpoints.adapter_checkpoint import open_checkpoint
from textsum_cli.checkpoints.checkpoint import Checkpoint, list_checkpoints
from textsum_cli.checkpoints.headers import AdapterHeader, RunHeader
from textsum_cli.errors import UserError
from textsum_cli.models.transformer.adapters import concatenate_adapters
from textsum_cli.models.transformer.options import TRAINING_ONLY_OPTIONS
from textsum_cli.output_policy import check_output_path, check_replaceable

# The median correlation of weight matrices. Independent initializations stay near 0 in training.
MIN_CORRELATION = 0.1


def average_checkpoints(
    model_paths: Sequence[Path], last_count: int | None, output_directory: Path
) -> list[Path]:
    """Write a checkpoint with the mean weights of `model_paths`, and return the inputs' paths.

    A run directory expands to its last `last_count` checkpoints, or to all if that is None.
    """
    check_output_path(output_directory, model_paths)
    check_replaceable(output_directory, None)
    paths = [
        path
        for model in model_paths
        for path in (
            list_checkpoints(model)[-(last_count or 0) :] if RunHeader.exists_in(model) else [model]
        )
    ]
    if len(paths) < (min_count := max(2, last_count or 0)):
        raise UserError(
            f"Averaging requires {min_count} checkpoints, but found {len(paths)}. Train with a "
            "higher --keep."
        )
    checkpoints = list(map(open_checkpoint, paths))
    if any(checkpoint.header.adapter for checkpoint in checkpoints):
        weights, adapter = _average_adapters(checkpoints)
    else:
        weights, adapter = _average_weights(checkpoints), None
    source_hashes = np.unique(np.concatenate([c.read_source_hashes() for c in checkpoints]))
    # A run directory opens as its best checkpoint, the only one with the tuned length penalty.
    decode = Checkpoint.open(model_paths[-1]).decoding
    checkpoints[-1].write_variant(
        weights, source_hashes, output_directory, checkpoints, decode=decode, adapter=adapter
    )
    return [checkpoint.name for checkpoint in checkpoints]


def _average_adapters(checkpoints: list[Checkpoint]) -> tuple[dict[str, Tensor], AdapterHeader]:
    """Return one adapter whose merged weights are the mean of the checkpoints' merged weights."""
    newest, adapters = checkpoints[-1], []
    for checkpoint in checkpoints:
        adapter, expected = checkpoint.header.adapter, newest.header.adapter
        if not (adapter and expected and adapter.base.fingerprint == expected.base.fingerprint):
            other = checkpoint if expected else next(c for c in checkpoints if c.header.adapter)
            raise UserError(
                f"{other.name} and {newest.name} are not adapters of the same base model. "
                "Average checkpoints of one run, or merge them first with `textsum export`."
            )
        _check_same_settings(checkpoint, newest)
        adapters.append(adapter)
    weights = concatenate_adapters(
        [checkpoint.read_stored_weights() for checkpoint in checkpoints],
        [adapter.scale for adapter in adapters],
    )
    rank = sum(adapter.rank for adapter in adapters)
    return weights, replace(adapters[-1], rank=rank, alpha=float(rank))


def _average_weights(checkpoints: list[Checkpoint]) -> dict[str, Tensor]:
    *others, newest = checkpoints
    weights = newest.read_weights()
    sums = {
        name: tensor.to(torch.float64, copy=True)
        for name, tensor in weights.items()
        if tensor.is_floating_point()
    }
    for other in others:
        other_weights = other.read_weights()
        _check_compatibility(other, other_weights, newest, weights)
        for name, total in sums.items():
            total += other_weights[name]
    return weights | {name: (total / len(checkpoints)).float() for name, total in sums.items()}


def _check_same_settings(first: Checkpoint, second: Checkpoint) -> None:
    names = f"{first.name} and {second.name}"
    if first.vocab.fingerprint != second.vocab.fingerprint:
        raise UserError(f"{names} differ in vocabulary. Average checkpoints of one run.")
    for key, value in first.options.items():
        if value != second.options.get(key, value) and not key.endswith(TRAINING_ONLY_OPTIONS):
            raise UserError(f"{names} differ in {key}. Average checkpoints of one run.")


def _check_compatibility(
    first: Checkpoint,
    first_weights: dict[str, Tensor],
    second: Checkpoint,
    second_weights: dict[str, Tensor],
) -> None:
    """Raise `UserError` unless corresponding weights have the same function in both models."""
    names = f"{first.name} and {second.name}"
    first_shapes, second_shapes = (
        {name: tensor.shape for name, tensor in weights.items()}
        for weights in (first_weights, second_weights)
    )
    if first.vocab.fingerprint != second.vocab.fingerprint or first_shapes != second_shapes:
        raise UserError(
            f"{names} differ in vocabulary or tensor shapes. Average checkpoints of one run."
        )
    _check_same_settings(first, second)
    parent = first.directory.resolve().parent
    if parent == second.directory.resolve().parent and RunHeader.exists_in(parent):
        return
    if (correlation := compute_correlation(first_weights, second_weights)) < MIN_CORRELATION:
        raise UserError(
            f"{names} come from different initializations (their weights have a correlation of "
            f"{correlation:.2f}), so their mean is not a usable model. Average checkpoints of one "
            "run, or of runs with the same --init. Independent models can only be combined as an "
            "ensemble of their outputs: `textsum decode --model A --model B`."
        )


def compute_correlation(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """Return the median Pearson correlation of the corresponding weight matrices."""
    correlations = [
        torch.corrcoef(torch.stack((tensor.flatten(), second[name].flatten())))[0, 1].item()
        for name, tensor in first.items()
        if tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) > 1
    ]
    return median([value for value in correlations if not math.isnan(value)] or [1.0])
