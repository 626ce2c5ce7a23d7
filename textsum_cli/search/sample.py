"""Ancestral sampling, and minimum Bayes risk (MBR) selection among samples."""

from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from textsum_cli.kernels.reference import Kernels
from textsum_cli.kernels.search import hash_uint32
from textsum_cli.kernels.search_state import SampleState
from textsum_cli.metrics.consensus import compute_agreement
from textsum_cli.results import Summary
from textsum_cli.search.base import Hypothesis
from textsum_cli.search.beam import Beam
from textsum_cli.settings import DecodeSettings, Settings, about
from textsum_cli.slots import Buffers, Capacity, StepScores

TopP = Annotated[
    float, about("Sample from the smallest set of tokens with this total probability.", gt=0, le=1)
]


class SampleOptions(Settings, frozen=True):
    temperature: Annotated[
        float, about("Below 1 sharpens the distribution; above 1 flattens it.", ge=0.01, le=100)
    ] = 1.0
    top_p: TopP = 1.0
    top_k: Annotated[int, about("Keep this many tokens before top_p; 0 keeps all.", ge=0)] = 50
    seed: Annotated[int, about("Determines the samples of a given source.", ge=0, lt=2**32)] = 1


class MbrOptions(SampleOptions, frozen=True):
    top_p: TopP = 0.7


class Sample(Beam):
    """Samples each token from the model's distribution; --nbest returns several samples.

    Each random number is a hash of the seed, source, beam index and position. There is no generator
    state, so the samples are the same in any batch, process or resumed run.
    """

    Options: ClassVar[type[Settings]] = SampleOptions
    state: SampleState
    _penalizes_log_probs = False

    def __init__(self, settings: DecodeSettings, options: Any, kernels: Kernels) -> None:
        super().__init__(settings, options, kernels)
        self.beam, self.reads_source = settings.beam or settings.nbest, True

    def configure_for_model(self, vocab_size: int, window: int | None) -> None:
        """Sampling supports every model."""

    def allocate(self, capacity: Capacity, device: torch.device) -> None:
        super().allocate(capacity, device)
        random_keys = torch.zeros_like(self.state.last_tokens)
        self.state = SampleState(**vars(self.state), random_keys=random_keys)

    def admit(self, slots: Tensor, inputs: Buffers) -> None:
        source, beam_indices = inputs["source"], torch.arange(self.beam, device=slots.device)
        position_hashes = hash_uint32(torch.arange(source.shape[1], device=slots.device))
        source_hash = hash_uint32((hash_uint32(source + position_hashes) * (source > 0)).sum(1))
        keys = hash_uint32(hash_uint32(source_hash + self.options.seed)[:, None] + beam_indices)
        super().admit(
            slots, inputs | {"random_keys": keys, "cumulative_log_probs": torch.zeros_like(keys)}
        )

    def advance(self, scores: StepScores) -> Tensor:
        self._process_logits(scores)
        options, state, logits, tokens = self.options, self.state, scores.logits, None
        if 0 < options.top_k < logits.shape[2]:
            logits, tokens = self.kernels.select_top_k(logits, options.top_k)
        elif options.top_p < 1:
            logits, tokens = logits.sort(descending=True, stable=True)
        self.kernels.update_samples(
            logits,
            tokens,
            scores.normalizer,
            state,
            self._rules,
            options.temperature,
            options.top_p,
        )
        return torch.arange(self.beam, device=logits.device).expand_as(state.last_tokens)

    def results(self, slots: Tensor) -> list[list[Hypothesis]]:
        return [
            sorted(samples, key=lambda sample: -sample.score)
            for samples in self.finished(slots, self.beam)
        ]


class Mbr(Sample):
    """Selects, of --beam samples (32), the one with the highest mean ROUGE against the others."""

    Options = MbrOptions

    def __init__(self, settings: DecodeSettings, options: Any, kernels: Kernels) -> None:
        super().__init__(settings, options, kernels)
        self.beam = settings.beam or max(32, settings.nbest)

    def rank(self, summaries: list[Summary], source: str = "") -> list[Summary]:
        utilities = compute_agreement([summary.text for summary in summaries])
        return [summaries[i] for i in sorted(range(len(utilities)), key=lambda i: -utilities[i])]
