"""The logits processor for protected terms."""

import torch

from textsum_cli.kernels import token_rules
from textsum_cli.search.base import BeamState, Searcher
from textsum_cli.slots import Buffers, Capacity, StepScores


class TermProcessor:
    """Applies each slot's rules from term_rules.py. It does nothing without `token_texts`.

    It runs after n-gram blocking, so that it can continue a term that is blocked.
    """

    def __init__(self, searcher: Searcher, device: torch.device) -> None:
        self._kernels, self._device = searcher.kernels, device
        self._forced_end_count = int(searcher.settings.force_end)
        arrays = (
            () if searcher.token_texts is None else (searcher.token_texts, token_rules.BYTE_CLASSES)
        )
        self._tables = [torch.from_numpy(array).to(device) for array in arrays]

    def allocate_rules(self, capacity: Capacity) -> Buffers:
        """Return the fields of `BeamState` that hold the rules."""
        layouts = {
            "term_contexts": (token_rules.MAX_CONTEXT_COUNT, token_rules.CONTEXT_WIDTH, torch.long),
            "term_edges": (token_rules.MAX_EDGE_COUNT, token_rules.EDGE_WIDTH, torch.int32),
            "unknown_texts": (capacity.unknown, token_rules.TEXT_WIDTH, torch.uint8),
        }
        return {
            name: torch.zeros(
                capacity.slots,
                count if self._tables else 0,
                width,
                dtype=dtype,
                device=self._device,
            )
            for name, (count, width, dtype) in layouts.items()
        }

    def process_logits(self, scores: StepScores, state: BeamState) -> None:
        if self._tables:
            rules = token_rules.TokenRules(
                state.term_contexts, state.term_edges, state.unknown_texts, *self._tables
            )
            step_counts = state.max_length - state.position - self._forced_end_count
            self._kernels.apply_token_rules(
                scores.logits, scores.normalizer, state.tokens, state.position, step_counts, rules
            )
