"""Types and buffer operations shared by the engine, the searchers and the decoders.

A slot is one index on the first axis of every decoding buffer. It holds one document and its beams.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

type Buffers = dict[str, Tensor]  # each [slot, ...]


class Capacity(NamedTuple):
    """The dimensions of the decoding buffers."""

    slots: int
    beam: int
    source: int  # maximum source length, in tokens
    summary: int  # maximum summary length, in tokens
    unknown: int  # maximum number of distinct out-of-vocabulary tokens in a source

    @classmethod
    def from_lengths(
        cls, slots: int, beam: int, source: int, summary: int, unknown: int
    ) -> Capacity:
        """Create a capacity with `source` and `unknown` padded to multiples of 32, for SIMD."""
        return cls(slots, beam, -(-source // 32) * 32, summary, (unknown // 32 + 1) * 32)


class StepScores(NamedTuple):
    """The output of a decoder step. Log-probabilities are `logits - normalizer[..., None]`."""

    logits: Tensor  # [slot, beam, vocab], fp32; the searcher may overwrite it
    normalizer: Tensor  # [slot, beam]
    attention: Tensor | None = None  # [slot, beam, max_source_length]
    copy_gate: Tensor | None = None  # [slot, beam]: the logit of p_gen


def allocate_zeros(*shape: int, device: torch.device) -> Tensor:
    """Allocate an fp32 buffer. On a CPU, its pages cost no time until they are first used."""
    if device.type != "cpu":
        return torch.zeros(shape, device=device)
    size, line_size = math.prod(shape), 16
    array = np.zeros(size + line_size, np.float32)  # numpy also requests huge pages
    start = -array.ctypes.data // array.itemsize % line_size  # aligned to a cache line
    return torch.from_numpy(array[start : start + size]).view(shape)


def _fill_array(array: np.ndarray, slots: np.ndarray, value: np.ndarray | None) -> None:
    if value is None:
        array[slots] = 0
        return
    region: tuple = (slots,)
    for length, capacity in zip(value.shape[1:], array.shape[1:], strict=True):
        if length < capacity:
            array[*region, length:] = 0
        region += (slice(length),)
    array[region] = value


def fill_slots(buffers: Buffers, slots: Tensor, values: Mapping[str, Tensor]) -> None:
    """Zero the rows `slots` of each buffer, then copy in its entry of `values`, if it has one.

    A value may be shorter than its buffer on any axis but the first.
    """
    for name, buffer in buffers.items():
        value = values[name].to(buffer.dtype) if name in values else None
        if buffer.is_cpu and buffer.dtype != torch.bfloat16:  # numpy indexes several times faster
            _fill_array(buffer.numpy(), slots.numpy(), None if value is None else value.numpy())
            continue
        buffer.index_fill_(0, slots, 0)
        if value is not None:
            destination = buffer[(slice(None), *map(slice, value.shape[1:]))]
            destination.index_copy_(0, slots, value)


def retain_slots(buffers: Buffers, slots: list[int]) -> Buffers:
    """Move row `slots[i]` of each buffer to row i in place, and return views of those rows.

    Each `slots[i]` must be i or at least `len(slots)`, so that no retained row is overwritten.
    """
    for target, source in enumerate(slots):
        if target != source:
            for buffer in buffers.values():
                buffer[target] = buffer[source]
    return {name: buffer[: len(slots)] for name, buffer in buffers.items()}
