"""Steering of a search towards a length in words and sentences, which it counts from tokens.

The counts are estimates that err on the low side. A low count only prolongs a hypothesis, and
decoding/lengths.py then cuts its text to the exact length.
"""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from textsum_cli.data.vocab import EOS, PAD, UNK
from textsum_cli.data.vocab.token_table import (
    ABBREVIATES,
    CONTINUES_WORD,
    ENDS_SENTENCE,
    TERMINATES,
    TokenTable,
)
from textsum_cli.search.base import BeamState
from textsum_cli.slots import StepScores


class LengthLimits(NamedTuple):
    """The length of one request, where 0 is no limit. Reaching either minimum is enough."""

    min_words: int = 0
    max_words: int = 0
    min_sentences: int = 0
    max_sentences: int = 0


NO_LENGTH_LIMITS = LengthLimits()


class LengthController:
    """A logits processor that ends no hypothesis below its minimum, and each one past its maximum.

    It also records in `state.end_log_probs` where a sentence could have ended.
    """

    def __init__(self, table: TokenTable, device: torch.device) -> None:
        self._word_counts = torch.tensor(table.word_counts, device=device)
        self._flags = torch.tensor(table.flags, device=device)
        self._full_stop_ids = torch.tensor(table.full_stop_ids, dtype=torch.long, device=device)
        self._control_ids = torch.tensor(table.control_ids, dtype=torch.long, device=device)

    def __call__(self, scores: StepScores, state: BeamState) -> None:
        logits, normalizer = scores.logits, scores.normalizer[..., None]
        end_ids = state.end_tokens[:, None].expand(-1, logits.shape[1], -1)
        end_logits = logits.gather(2, end_ids)
        alternatives = logits.index_select(2, self._full_stop_ids), end_logits
        log_probs = torch.stack([x.logsumexp(2) for x in alternatives], 2) - normalizer
        index = state.position[:, None, None, None].expand(-1, logits.shape[1], 1, 2)
        state.end_log_probs.unflatten(2, (-1, 2)).scatter_(2, index, log_probs[:, :, None])

        is_too_short, is_too_long = self._compare_with_limits(state)
        # In place of a banned end token, a chat model would start the next turn.
        control_ids = self._control_ids.expand(*logits.shape[:2], -1)
        bans_control = is_too_short & (state.position > 0)[:, None, None]
        control_logits = logits.gather(2, control_ids).masked_fill_(bans_control, -torch.inf)
        logits.scatter_(2, control_ids, control_logits)
        logits.scatter_(2, end_ids, end_logits.masked_fill_(is_too_short, -torch.inf))
        logits.masked_fill_(is_too_long, -torch.inf)
        logits[..., EOS, None] = torch.where(is_too_long, normalizer, logits[..., EOS, None])

    def _compare_with_limits(self, state: BeamState) -> tuple[torch.Tensor, torch.Tensor]:
        """Return whether each row is too short, and whether it is too long: [slot, beam, 1]."""
        offsets = torch.arange(state.tokens.shape[2], device=state.tokens.device)
        ids = state.tokens.masked_fill(state.tokens >= len(self._flags), UNK)
        ids.masked_fill_(offsets > state.position[:, None, None], PAD)
        flags, word_indices = self._flags[ids], self._word_counts[ids].cumsum(2)
        word_count = word_indices[..., -1:]
        in_last_word = word_indices == word_count
        is_end = (flags & ENDS_SENTENCE > 0) & ~in_last_word
        is_end &= F.pad(flags, (1, -1)) & ABBREVIATES == 0
        is_end &= F.pad(flags, (-1, 1)) & CONTINUES_WORD == 0
        # A sentence is confirmed by the word after it. Until then, it may end in an abbreviation.
        confirmed_count = is_end.sum(2, keepdim=True)
        is_closed = ((flags & TERMINATES > 0) & in_last_word).any(2, keepdim=True)
        sentence_count = confirmed_count + is_closed

        limits = state.length_limits[:, None, None].unbind(3)
        min_words, max_words, min_sentences, max_sentences = limits
        has_words = (min_words > 0) & (word_count >= min_words)
        # A text without any terminator is a headline, which no second sentence follows.
        has_sentences = (min_sentences > 0) & (
            (sentence_count >= min_sentences) | ((sentence_count == 0) & (word_count > 0))
        )
        is_too_short = (min_words + min_sentences > 0) & ~has_words & ~has_sentences
        is_too_long = (max_words > 0) & (word_count > max_words)
        is_too_long |= (max_sentences > 0) & (confirmed_count >= max_sentences)
        return is_too_short, is_too_long
