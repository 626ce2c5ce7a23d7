"""The tensors of a search, which the engine, the searchers and the search kernels share."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class SearchState:
    """The tensors that the engine reads. A searcher adds its own in a subclass.

    A step must update them in place, because a CUDA graph captures their addresses.
    """

    last_tokens: Tensor  # [slot, beam]: the decoder's next input
    position: Tensor  # [slot]: the number of generated tokens
    done: Tensor  # [slot], bool: further steps must not change the results of a done slot

    def items(self) -> list[tuple[str, Tensor]]:
        """Return the name and tensor of each field, except unused ones, which are empty."""
        return [(name, tensor) for name, tensor in vars(self).items() if tensor.numel()]


@dataclass
class BeamState(SearchState):
    """The state of the built-in searchers, which the logits processors read."""

    tokens: Tensor  # [slot, beam, 1 + summary]: the active hypotheses, starting with BOS
    cumulative_log_probs: Tensor  # [slot, beam]
    finished_tokens: Tensor  # [slot, beam, 1 + summary]
    finished_scores: Tensor  # [slot, beam], with the length penalty applied
    min_length: Tensor  # [slot]
    max_length: Tensor  # [slot]
    first_token: Tensor  # [slot]: the token that force_start forces
    end_tokens: Tensor  # [slot, end token]: `Searcher.end_ids`
    decoder_start_token: Tensor  # [slot]: `Searcher.decoder_start_id`
    # The source axis has length 0 unless the searcher sets `reads_source`.
    source: Tensor  # [slot, source]
    word_boundaries: Tensor  # [slot, source]: the flags of data.vocab.word_boundaries
    first_occurrences: Tensor  # [slot, source]: the lowest position with the same token
    word_matches: Tensor  # [slot, beam, source], bool: where the current word prefix ends
    # The rules of kernels/token_rules.py. They are empty without protected_terms.
    term_contexts: Tensor
    term_edges: Tensor
    unknown_texts: Tensor
    # These are empty unless the searcher has a `token_table`.
    length_limits: Tensor  # [slot, 4]: a `LengthLimits`
    # [slot, beam, 2 * (1 + summary)]: after each prefix, of a full stop and of an end token
    end_log_probs: Tensor
    finished_end_log_probs: Tensor

    def match_end_tokens(self, tokens: Tensor) -> Tensor:
        """Return whether each of `tokens` [slot, n] ends a hypothesis."""
        return (tokens[..., None] == self.end_tokens[:, None]).any(2)


@dataclass
class SampleState(BeamState):
    random_keys: Tensor  # [slot, beam]: a hash of the seed, the source and the beam index
