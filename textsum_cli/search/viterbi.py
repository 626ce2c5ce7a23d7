"""Exact search for a model that depends only on a fixed window of previous tokens."""

from typing import Any

from textsum_cli.data.vocab import BOS
from textsum_cli.errors import UserError
from textsum_cli.kernels.reference import Kernels
from textsum_cli.kernels.search import Candidates
from textsum_cli.search.beam import Beam, BeamOptions
from textsum_cli.settings import DecodeSettings, Settings
from textsum_cli.slots import StepScores

MAX_TRANSITIONS = 2**24  # in one step of one document


class Viterbi(Beam):
    """Finds the highest-scoring summary exactly, for a windowed model with a tiny vocabulary."""

    Options = Settings
    tracks_history = False
    stops_when_results_are_final = _keeps_order = True

    def __init__(self, settings: DecodeSettings, options: Any, kernels: Kernels) -> None:
        if settings.beam not in (None, 1):
            raise UserError("Viterbi search keeps every state. Omit --beam.")
        super().__init__(settings, BeamOptions(stop="impossible"), kernels)
        self.beam = 1

    def configure_for_model(self, vocab_size: int, window: int | None) -> None:
        """Use one beam for each context, indexed by its tokens as digits in base `vocab_size`."""
        if window is None:
            raise UserError(
                "Viterbi search requires a model with a window, such as abs. Use --search beam."
            )
        context_length = self._get_context_length(window)
        self.beam = vocab_size**context_length
        if self.beam * vocab_size > MAX_TRANSITIONS:
            raise UserError(
                f"Viterbi search would need {vocab_size:,}^{context_length} = {self.beam:,} "
                f"states, each with {vocab_size:,} successors; the limit is {MAX_TRANSITIONS:,} "
                "transitions. Use --search beam --set recombine=true."
            )
        self._initial_beam_index = sum(BOS * vocab_size**i for i in range(context_length))

    def _expand_candidates(self, scores: StepScores) -> Candidates:
        """Return the best transition into each state."""
        return self.kernels.select_transitions(scores.logits, scores.normalizer, self.state)
