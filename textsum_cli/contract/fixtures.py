"""The small vocabulary, random texts and reference results that the contract checks use."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from textsum_cli.data.vocab import EOS, ListVocabulary
from textsum_cli.models.base import Batch, Model
from textsum_cli.training.objectives import compute_log_probs

CPU = torch.device("cpu")
WORDS = [f"w{i}" for i in range(70)] + ["W0", "W1"]
VOCAB = ListVocabulary([f" {word}" for word in WORDS], "spaces")


def generate_text(rng: random.Random, length: int) -> str:
    """Return `length` words, of which about one in nine is out of the vocabulary."""
    return " ".join(rng.choices(WORDS + ["rare1", "rare2", "rare3"] * 3, k=length))


def generate_texts(count: int, seed: int = 0, max_length: int = 40) -> list[str]:
    rng = random.Random(seed)
    return [generate_text(rng, rng.randint(1, max_length)) for _ in range(count)]


def create_random_batch() -> tuple[list[tuple[np.ndarray, np.ndarray]], Batch]:
    """Return pairs of source and target ids with various lengths, and their batch."""
    rng, pairs = random.Random(1), []
    for source_length, summary_length in [(9, 4), (40, 1), (1, 7), (35, 7), (12, 3), (70, 5)]:
        source = VOCAB.encode(generate_text(rng, source_length))
        summary = VOCAB.encode(
            generate_text(rng, summary_length), unknown_tokens=source.unknown_tokens
        )
        pairs.append((source.ids, np.append(summary.ids, EOS)))
    return pairs, Batch.from_pairs(pairs, len(VOCAB), CPU)


@torch.no_grad()
def compute_teacher_forced_log_probs(
    model: Model, source: np.ndarray, target: Sequence[int] | np.ndarray
) -> Tensor:
    batch = Batch.from_pairs([(source, np.array(target))], model.vocab_size, CPU)
    return compute_log_probs(model, model.read_out(batch))
