"""The reference implementations of the span cues' update and of the copy head's mixture."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

CUE_COUNT = 3  # follows the last token; follows the last bigram; occurs in the summary
BIGRAM_WEIGHT = 3.0  # in a continuation, the extra weight of a position that has the second cue
MIN_COPY_PROBABILITY = 1e-30  # keeps the logarithm and its gradient finite if nothing is copied


class WeightedCues(NamedTuple):
    """Adds the weight of each cue that a source position has to its attention score."""

    weights: Tensor  # [row, query, cue]
    flags: Tensor  # [row, query, cue, at least max_source_length], bool


def fold_case(ids: Tensor, folded_ids: Tensor) -> Tensor:
    """Look up `ids` in the table `folded_ids`. Out-of-vocabulary ids do not change."""
    vocab_size = len(folded_ids)
    return torch.where(ids < vocab_size, folded_ids[ids.clamp_max(vocab_size - 1)], ids)


def update_cues(
    cues: Tensor, source: Tensor, tokens: Tensor, folded_ids: Tensor, max_source_length: int
) -> None:
    cues = cues[..., :max_source_length]
    matches = source[:, None, :max_source_length] == fold_case(tokens, folded_ids)[..., None]
    continuations = F.pad(torch.stack([matches, matches & cues[:, :, 0]], 2), (1, -1))
    cues.copy_(torch.cat([continuations, (matches | cues[:, :, 2])[:, :, None]], 2))


def add_copy_probabilities(
    logits: Tensor, shift: Tensor, attention: Tensor, first_occurrences: Tensor, unique_ids: Tensor
) -> None:
    first_positions, ids = (
        index[:, None, : attention.shape[2]].expand_as(attention)
        for index in (first_occurrences, unique_ids)
    )
    copy_probs = torch.zeros_like(attention).scatter_add_(2, first_positions, attention)
    copy_scores = copy_probs.clamp_min_(MIN_COPY_PROBABILITY).log_().add_(shift[..., None])
    logits.scatter_(2, ids, torch.logaddexp(logits.gather(2, ids), copy_scores))
