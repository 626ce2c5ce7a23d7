"""The span cues' update and the copy head's mixture, as in kernels/pointer.py.

source                      | the | cat | the | mat |      one row of the mixture gathers
first_occurrences           |  0  |  1  |  0  |  3  |      the distinct tokens, computes on
scratch: probability, logit | the | cat | mat |            whole vectors, and scatters
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array, to_numpy
from textsum_cli.kernels.cpu.simd import (
    LANES,
    exp,
    fma,
    get_pointer,
    jit_function,
    jit_parallel,
    jit_serial,
    load,
    log,
    maximum,
    store,
)
from textsum_cli.kernels.pointer import CUE_COUNT, MIN_COPY_PROBABILITY


@jit_serial
def _run_cue_update(
    cues: Array, source: Array, tokens: Array, folded_ids: Array, length: int
) -> None:
    (slot_count, beam), stride = tokens.shape, cues.shape[3]
    for slot in range(slot_count):
        ids = get_pointer(source, slot * source.shape[1])
        for row in range(beam):
            token = tokens[slot, row]
            token = folded_ids[token] if token < len(folded_ids) else token
            unigram = get_pointer(cues, (slot * beam + row) * CUE_COUNT * stride)
            bigram, generated = get_pointer(unigram, stride), get_pointer(unigram, 2 * stride)
            # Each loop reads other rows than it writes, so that LLVM vectorizes it.
            for s in range(length - 1):
                bigram[s + 1] = unigram[s]
            for s in range(length - 1):
                unigram[s + 1] = ids[s] == token
            for s in range(length - 1):
                bigram[s + 1] &= unigram[s + 1]
                generated[s] |= unigram[s + 1]
            generated[length - 1] |= ids[length - 1] == token


@jit_function
def _index_distinct_tokens(
    first_occurrences: Any, unique_ids: Any, length: int, ids: Any, ranks: Any
) -> int:
    """Write the distinct `ids`, and each position's index into them. Return their count."""
    count = 0
    for s in range(length):
        ids[count], ranks[s] = unique_ids[s], count
        ranks[s] = ranks[first_occurrences[s]]
        count += first_occurrences[s] == s
    return count


@jit_function
def _mix_row(
    logits: Any,
    shift: float,
    attention: Any,
    length: int,
    ids: Any,
    ranks: Any,
    count: int,
    probabilities: Any,
    scores: Any,
) -> None:
    for i in range(count):
        probabilities[i], scores[i] = 0, logits[ids[i]]
    for s in range(length):
        probabilities[ranks[s]] += attention[s]
    for i in range(0, count, LANES):
        score = load(scores, i)
        larger = maximum(shift, score)
        copied = maximum(MIN_COPY_PROBABILITY, load(probabilities, i))
        total = fma(copied, exp(shift - larger), exp(score - larger))
        store(scores, i, larger + log(total))
    for i in range(count):
        logits[ids[i]] = scores[i]


@jit_parallel
def _run_mixture(
    logits: Array,
    shift: Array,
    attention: Array,
    first_occurrences: Array,
    unique_ids: Array,
    index_scratch: Array,  # [thread, 2, padded source], as is `scratch`
    scratch: Array,
) -> None:
    (slot_count, beam, length), width = attention.shape, scratch.shape[2]
    for thread in prange(len(scratch)):
        ids = get_pointer(index_scratch, 2 * thread * width)
        ranks, probabilities = get_pointer(ids, width), get_pointer(scratch, 2 * thread * width)
        for slot in range(np.intp(thread), slot_count, len(scratch)):
            offset = slot * unique_ids.shape[1]
            count = _index_distinct_tokens(
                get_pointer(first_occurrences, offset),
                get_pointer(unique_ids, offset),
                length,
                ids,
                ranks,
            )
            for row in range(slot * beam, (slot + 1) * beam):
                _mix_row(
                    get_pointer(logits, row * logits.shape[2]),
                    get_pointer(shift, row)[0],
                    get_pointer(attention, row * length),
                    length,
                    ids,
                    ranks,
                    count,
                    probabilities,
                    get_pointer(probabilities, width),
                )


def update_cues(
    cues: Tensor, source: Tensor, tokens: Tensor, folded_ids: Tensor, max_source_length: int
) -> None:
    inputs = map(to_numpy, (source, tokens, folded_ids))
    _run_cue_update(cues.numpy().view(np.uint8), *inputs, max_source_length)


def add_copy_probabilities(
    logits: Tensor, shift: Tensor, attention: Tensor, first_occurrences: Tensor, unique_ids: Tensor
) -> None:
    shape = torch.get_num_threads(), 2, attention.shape[2] + 2 * LANES
    inputs = map(to_numpy, (shift, attention, first_occurrences, unique_ids))
    _run_mixture(logits.numpy(), *inputs, np.empty(shape, np.uint32), np.zeros(shape, np.float32))
