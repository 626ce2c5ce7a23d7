"""Length-bucketed batches, in an order determined only by the seed and the epoch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from textsum_cli.data.shards import Split

# Examples sorted by length together. A larger bucket reduces padding, but also randomness.
BUCKET_SIZE = 4096


class BatchLimits(NamedTuple):
    """The maximum numbers of examples and of padded tokens per batch. None means unlimited."""

    max_examples: int | None
    max_tokens: int | None


def get_usable_rows(split: Split) -> np.ndarray:
    """Return the indices of the examples whose source and summary are both non-empty."""
    return np.flatnonzero((split.sources.lengths > 0) & (split.summaries.lengths > 0))


def split_into_batches(split: Split, rows: np.ndarray, limits: BatchLimits) -> list[np.ndarray]:
    """Sort the indices `rows` by source length, and partition them into batches within `limits`.

    An example that exceeds `limits.tokens` forms a batch of size 1.
    """
    rows = rows[np.argsort(split.sources.lengths[rows], kind="stable")]
    source_lengths, summary_lengths = split.sources.lengths[rows], split.summaries.lengths[rows]
    batches = []
    start = 0
    while start < len(rows):
        batch_size = limits.max_examples or len(rows)
        if limits.max_tokens:
            batch_size = min(batch_size, limits.max_tokens // int(source_lengths[start]) + 1)
            window = slice(start, start + batch_size)
            padded_lengths = source_lengths[window] + np.maximum.accumulate(summary_lengths[window])
            token_counts = padded_lengths * np.arange(1, len(padded_lengths) + 1)
            batch_size = max(1, int(np.searchsorted(token_counts, limits.max_tokens, side="right")))
        batches.append(rows[start : start + batch_size])
        start += batch_size
    return batches


class BatchSampler:
    """An infinite iterator over batches of row indices. `epoch` and `cursor` are its full state."""

    def __init__(
        self, split: Split, limits: BatchLimits, seed: int, epoch: int = 0, cursor: int = 0
    ) -> None:
        self._split, self._limits, self._seed = split, limits, seed
        self.epoch, self.cursor = epoch, cursor
        self._batches = self._build_epoch_batches()

    def _select_epoch_rows(self) -> np.ndarray:
        return get_usable_rows(self._split)

    def _build_epoch_batches(self) -> list[np.ndarray]:
        rng = np.random.default_rng([self._seed, self.epoch])
        rows = rng.permutation(self._select_epoch_rows())
        batches = [
            batch
            for bucket in np.array_split(rows, max(1, len(rows) // BUCKET_SIZE))
            for batch in split_into_batches(self._split, bucket, self._limits)
        ]
        return [batches[i] for i in rng.permutation(len(batches))]

    def __next__(self) -> np.ndarray:
        if self.cursor >= len(self._batches):
            self.epoch, self.cursor = self.epoch + 1, 0
            self._batches = self._build_epoch_batches()
        self.cursor += 1
        return self._batches[self.cursor - 1]


def count_batches(split: Split, limits: BatchLimits) -> int:
    """Return a deterministic estimate of the number of batches per epoch."""
    rows = get_usable_rows(split)
    sample = rows[:: max(1, len(rows) // BUCKET_SIZE)]
    return len(split_into_batches(split, sample, limits)) * len(rows) // len(sample)


def pad_rows(rows: Sequence[np.ndarray], padding_value: int) -> np.ndarray:
    """Right-pad `rows` into an int64 array of shape [len(rows), max_length]."""
    padded = np.full((len(rows), max(map(len, rows))), padding_value, dtype=np.int64)
    for padded_row, row in zip(padded, rows, strict=True):
        padded_row[: len(row)] = row
    return padded
