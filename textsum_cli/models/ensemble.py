"""An ensemble: one decoder that averages the next-token probabilities of several."""

import copy
import math
import sys
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from textsum_cli.models.base import Decoder, Sources
from textsum_cli.slots import Buffers, Capacity, StepScores

# Probabilities are summed times e**30, so that fp32 keeps log-probabilities down to about -117.
_LOG_SCALE = 30.0


def _merge_buffers(groups: Iterable[Buffers]) -> Buffers:
    """Prefix each name with the index of its member."""
    return {f"{i}.{name}": value for i, group in enumerate(groups) for name, value in group.items()}


def _select_buffers(merged: Buffers, member_index: int) -> Buffers:
    prefix = f"{member_index}."
    return {name.removeprefix(prefix): v for name, v in merged.items() if name.startswith(prefix)}


def _add_probabilities(total: Tensor | None, probabilities: Tensor) -> Tensor:
    """Add in place to the wider tensor: only a copy head scores out-of-vocabulary tokens."""
    if total is None:
        return probabilities
    if total.shape[2] < probabilities.shape[2]:
        total, probabilities = probabilities, total
    total[..., : probabilities.shape[2]].add_(probabilities)
    return total


class EnsembleDecoder(Decoder):
    """The members must have one vocabulary. `fixed` and `running` are views of their buffers."""

    def __init__(self, members: Sequence[Decoder]) -> None:
        self._members = [copy.copy(member) for member in members]  # one decoder may occur twice
        self.max_encoder_tokens = min(member.max_encoder_tokens for member in members)
        self.cpu_hypothesis_count = min(member.cpu_hypothesis_count for member in members)
        self.cpu_memory_budget = min(sum(m.cpu_memory_budget for m in members), sys.maxsize)
        self.max_positions = min(filter(None, (m.max_positions for m in members)), default=None)
        windows = [member.window for member in members if member.window is not None]
        self.window = max(windows) if len(windows) == len(members) else None
        self.supports_drafts = all(member.supports_drafts for member in members)

    def __copy__(self) -> EnsembleDecoder:
        """Copy the members too, so that each engine has its own buffers."""
        clone = EnsembleDecoder(self._members)
        vars(clone).update(vars(self), _members=clone._members)
        return clone

    @property
    def fixed(self) -> Buffers:
        return _merge_buffers(member.fixed for member in self._members)

    @fixed.setter
    def fixed(self, buffers: Buffers) -> None:
        for index, member in enumerate(self._members):
            member.fixed = _select_buffers(buffers, index)

    @property
    def running(self) -> Buffers:
        return _merge_buffers(member.running for member in self._members)

    @running.setter
    def running(self, buffers: Buffers) -> None:
        for index, member in enumerate(self._members):
            member.running = _select_buffers(buffers, index)

    def slot_bytes(self, capacity: Capacity) -> int:
        return sum(member.slot_bytes(capacity) for member in self._members)

    def allocate(self, capacity: Capacity) -> None:
        for member in self._members:
            member.shared_prefix = self.shared_prefix
            member.output_attentions = self.output_attentions
            member.allocate(capacity)

    def encode(self, sources: Sources) -> Buffers:
        return _merge_buffers(member.encode(sources) for member in self._members)

    def admit(self, slots: Tensor, encoded: Buffers) -> None:
        for index, member in enumerate(self._members):
            member.admit(slots, _select_buffers(encoded, index))

    def reorder(self, parents: Tensor) -> None:
        for member in self._members:
            member.reorder(parents)

    def retain_slots(self, slots: list[int]) -> None:
        for member in self._members:
            member.retain_slots(slots)

    def step(self, tokens: Tensor, positions: Tensor, max_source_length: int) -> StepScores:
        return self._average_scores(lambda m: m.step(tokens, positions, max_source_length))

    def score_draft(self, tokens: Tensor, positions: Tensor, max_source_length: int) -> StepScores:
        return self._average_scores(lambda m: m.score_draft(tokens, positions, max_source_length))

    def _average_scores(self, score_member: Callable[[Decoder], StepScores]) -> StepScores:
        """Return the mean of the members' probabilities, attention weights and p_gen."""
        total, member_count = None, len(self._members)
        normalizers, attentions, copy_probabilities = [], [], []
        for member in self._members:
            logits, normalizer, attention, copy_gate = score_member(member)
            normalizers.append(normalizer)
            attentions += [] if attention is None else [attention.float()]
            copy_probabilities += [] if copy_gate is None else [torch.sigmoid(-copy_gate)]
            total = _add_probabilities(
                total, logits.sub_(normalizer[..., None] - _LOG_SCALE).exp_()
            )
        assert total is not None
        # The logits keep their mean offset, on which greedy search's repetition penalty depends.
        normalizer = torch.stack(normalizers).mean(0)
        offset = normalizer - (_LOG_SCALE + math.log(member_count))
        scores = StepScores(total.log_().add_(offset[..., None]), normalizer)
        if attentions:
            scores = scores._replace(attention=torch.stack(attentions).mean(0))
        if copy_probabilities:
            copy_probability = torch.stack(copy_probabilities).sum(0) / member_count
            scores = scores._replace(copy_gate=-copy_probability.logit())
        return scores
