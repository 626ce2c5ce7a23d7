"""Position encodings that are functions of the position: buckets, sinusoids and rotations."""

import math

import torch
from torch import Tensor

from textsum_cli.models.transformer.options import TransformerOptions


def compute_sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return embeddings [..., width] with all the sines before all the cosines."""
    if positions.is_mps:  # it has no float64
        return compute_sinusoids(positions.cpu(), width).to(positions.device)
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device=positions.device) / width
    angles = positions[..., None] / 10_000**exponents
    return torch.cat([angles.sin(), angles[..., : width // 2].cos()], -1).float()


def compute_rotary_frequencies(options: TransformerOptions) -> Tensor:
    """Return the angle per position of each pair of a head's dimensions."""
    head_dim, base = options.head_width, options.rotary_base
    frequencies = 1 / base ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if options.rotary_scaling == "none":
        return frequencies
    full_turn = 2 * math.pi / options.rotary_original_positions  # one rotation per context
    min_rotations, max_rotations = options.rotary_min_rotations, options.rotary_max_rotations
    if options.rotary_scaling == "llama3":  # linear in the number of rotations
        weights = (max_rotations - frequencies / full_turn) / (max_rotations - min_rotations)
    elif options.rotary_scaling == "yarn":  # linear in the index of the pair
        start, end = (
            -head_dim / 2 * math.log(rotations * full_turn, base)
            for rotations in (max_rotations, min_rotations)
        )
        start, end = max(math.floor(start), 0), min(math.ceil(end), head_dim - 1)
        weights = (torch.arange(len(frequencies)) - start) / max(end - start, 1e-3)
    else:
        weights = torch.ones(())
    return frequencies.lerp(frequencies / options.rotary_factor, weights.clamp(0, 1))


def compute_relative_buckets(
    offsets: Tensor, bucket_count: int, max_distance: int, causal: bool
) -> Tensor:
    """Map `offsets` to T5's buckets: exact for short distances, logarithmic for longer ones."""
    direction_buckets = bucket_count if causal else bucket_count // 2
    distance, exact_count = (
        (-offsets).clamp_min(0) if causal else offsets.abs(),
        direction_buckets // 2,
    )
    log_distance = (distance.clamp_min(exact_count).float() / exact_count).log() / math.log(
        max_distance / exact_count
    )
    log_buckets = (
        exact_count + (log_distance * (direction_buckets - exact_count)).long()
    ).clamp_max(direction_buckets - 1)
    return torch.where(distance < exact_count, distance, log_buckets) + (
        0 if causal else direction_buckets * (offsets > 0)
    )
