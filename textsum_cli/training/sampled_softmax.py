"""Sampled softmax (Jean et al. 2015), with TensorFlow's log-uniform sampler and its correction."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from textsum_cli.kernels.transfer import copy_to_device


def draw_samples(vocab_size: int, sample_count: int) -> Tensor:
    """Return `sample_count` distinct ids below `vocab_size`, followed by the number of draws."""
    draws = torch.empty(0, dtype=torch.long)
    while True:
        uniform = torch.rand(max(3 * sample_count, len(draws)), dtype=torch.float64)
        draws = torch.cat(
            [draws, (uniform * math.log(vocab_size + 1)).expm1().long().clamp_max(vocab_size - 1)]
        )
        first_indices = torch.full((vocab_size,), len(draws))
        first_indices.scatter_reduce_(0, draws, torch.arange(len(draws)), "amin")
        first_indices = first_indices[first_indices < len(draws)].sort().values[:sample_count]
        if len(first_indices) == sample_count:
            return torch.cat([draws[first_indices], first_indices[-1:] + 1])


def compute_log_expected_counts(
    ids: Tensor, vocab_size: int, sample_count: int, draw_count: Tensor
) -> Tensor:
    probability = (1 / (ids.float() + 1)).log1p() / math.log(vocab_size + 1)
    expected = torch.where(
        draw_count == sample_count,
        sample_count * probability,
        -(draw_count * (-probability).log1p()).expm1(),
    )
    return expected.log()


def compute_sampled_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, samples: Tensor
) -> Tensor:
    """[token]: each target's log-probability against `samples`, the result of `draw_samples`."""
    samples, sample_count = copy_to_device(samples, targets.device), len(samples) - 1
    ids, draw_count = torch.cat([samples[:-1], targets]), samples[-1]
    # A single lookup, because each lookup allocates a gradient the size of `weight`.
    sample_weights, target_weights = F.embedding(ids, weight).split([sample_count, len(targets)])
    offsets = bias[ids] - compute_log_expected_counts(ids, len(weight), sample_count, draw_count)
    target_logits = (hidden * target_weights).sum(-1).float() + offsets[sample_count:]
    sample_logits = F.linear(hidden, sample_weights, offsets[:sample_count]).float()
    # Remove accidental hits: samples equal to the row's target.
    sample_logits = sample_logits.masked_fill_(targets[:, None] == ids[:sample_count], -torch.inf)
    return target_logits - torch.logaddexp(target_logits, sample_logits.logsumexp(-1))
