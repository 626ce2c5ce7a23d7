"""The set of sources that a checkpoint was trained on, as 8-byte hashes. It needs no torch."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from textsum_cli.checkpoints.checkpoint import (
    SOURCE_HASH_DTYPE,
    find_checkpoint,
    is_checkpoint,
    read_source_hashes,
)
from textsum_cli.checkpoints.headers import CheckpointHeader
from textsum_cli.data.overlap import hash_source


class TrainingSources:
    """Supports `source in training_sources`, ignoring case and whitespace."""

    def __init__(self, sorted_hashes: np.ndarray) -> None:
        self._hashes = sorted_hashes

    def __contains__(self, source: str) -> bool:
        source_hash = np.frombuffer(hash_source(source), SOURCE_HASH_DTYPE)[0]
        index = self._hashes.searchsorted(source_hash)
        return bool(index < len(self._hashes) and self._hashes[index] == source_hash)

    def count_trained(self, sources: Iterable[str]) -> int:
        """Return how many of `sources` were trained on. Each occurrence counts."""
        return sum(source in self for source in sources)


def read_training_sources(model_path: Path) -> TrainingSources | None:
    """Return None unless `model_path` is a run or a checkpoint that stores its source hashes."""
    if not is_checkpoint(model_path):
        return None
    directory = find_checkpoint(model_path)
    hashes = read_source_hashes(directory, CheckpointHeader.read(directory))
    return TrainingSources(hashes) if len(hashes) else None
