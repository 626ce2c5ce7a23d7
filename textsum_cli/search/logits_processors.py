"""Logits processors, which edit a step's logits in place before top-k, without renormalizing."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from textsum_cli.data.vocab import BOS, EOS, PAD, UNK
from textsum_cli.data.vocab.word_boundaries import ENDS_WORD, JOINS_LEFT, JOINS_RIGHT, STARTS_WORD
from textsum_cli.search.base import BeamState
from textsum_cli.settings import DecodeSettings
from textsum_cli.slots import StepScores

type LogitsProcessor = Callable[[Tensor, BeamState], None]  # logits are [slot, beam, vocab]


def _replace_unknown(source: Tensor, output_size: int) -> Tensor:
    """Map the ids beyond the logits to UNK: only a copy head scores out-of-vocabulary tokens."""
    return source.masked_fill(source >= output_size, UNK)


def _shift_right(mask: Tensor) -> Tensor:
    return F.pad(mask, (1, -1))


def restrict_to_source_words(logits: Tensor, state: BeamState) -> None:
    """Allow only complete source words: a subword prefix must continue as it does in the source.

    Also advances `state.word_matches` by the last token.
    """
    source, flags = state.source[:, None], state.word_boundaries[:, None]
    starts_word, ends_word = flags & STARTS_WORD > 0, flags & ENDS_WORD > 0
    joins_left, joins_right = flags & JOINS_LEFT > 0, flags & JOINS_RIGHT > 0
    offsets = torch.arange(source.shape[2], device=source.device)
    word_ends = torch.where(ends_word, offsets, source.shape[2]).flip(2).cummin(2).values.flip(2)

    def find_continuations(matches: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source positions that may follow `matches`, and whether the word may end."""
        is_complete = (matches & ends_word).any(2, keepdim=True) | ~matches.any(2, keepdim=True)
        merges_words = joins_left & (matches & joins_right).any(2, keepdim=True)
        can_start = starts_word & is_complete & ~merges_words
        # Where the summary can end instead, do not continue into a word that max_length truncates.
        can_end = (position >= state.min_length.clamp_min(1))[:, None, None] & is_complete
        is_too_long = word_ends - offsets >= (state.max_length - position)[:, None, None]
        return (can_start | _shift_right(matches)) & ~(can_end & is_too_long), is_complete

    was_allowed, _ = find_continuations(state.word_matches, state.position - 1)
    state.word_matches.copy_(was_allowed & (source == state.last_tokens[..., None]))
    is_allowed, is_word_complete = find_continuations(state.word_matches, state.position)
    ids = (
        _replace_unknown(source, logits.shape[2])
        .masked_fill(state.match_end_tokens(state.source)[:, None], PAD)
        .masked_fill(~is_allowed, PAD)
    )
    ids = torch.cat([ids, torch.where(is_word_complete, state.end_tokens[:, None], PAD)], 2)
    allowed_logits = logits.gather(2, ids).masked_fill_(ids == PAD, -torch.inf)
    logits.fill_(-torch.inf).scatter_(2, ids, allowed_logits)


def _compute_features(state: BeamState) -> Tensor:
    """Return the ABS+ features [4, slot, beam, source] of generating each source token next.

    They are a unigram match, a bigram match, a trigram match, and reordering: the token precedes
    an occurrence of the last generated token in the source.
    """
    source, tokens = state.source[:, None], state.tokens
    index = (state.position - 1).clamp_min(0)[:, None, None].expand(-1, tokens.shape[1], 1)
    is_last = source == state.last_tokens[..., None]
    is_second_last = source == tokens.gather(2, index)
    trigram = _shift_right(is_last & _shift_right(is_second_last))
    reordering = is_last.sum(2, keepdim=True) > is_last.cumsum(2)
    return torch.stack([torch.ones_like(is_last), _shift_right(is_last), trigram, reordering])


def add_source_bonuses(weights: Sequence[float], logits: Tensor, state: BeamState) -> None:
    """Add the ABS+ features times `weights`. A feature counts once for each distinct token."""
    # Padding has no valid entry in `first_occurrences`.
    features = (_compute_features(state) & (state.source != PAD)[:, None]).float()
    indices = state.first_occurrences[:, None].expand_as(features)
    features = torch.zeros_like(features).scatter_reduce_(3, indices, features, "amax")
    ids = _replace_unknown(state.source, logits.shape[2])[:, None].expand_as(features[0])
    bonus = sum(weight * feature for weight, feature in zip(weights, features, strict=True))
    is_special = (ids <= EOS) | state.match_end_tokens(state.source)[:, None]
    logits.scatter_add_(2, ids, torch.where(is_special, 0, bonus))


def apply_repetition_penalty(
    penalty: float, uses_log_probs: bool, scores: StepScores, state: BeamState
) -> None:
    """Divide the positive score of each generated token by `penalty`, and multiply a negative one.

    As in transformers, the decoder's start token counts as generated. The score is the
    log-probability if `uses_log_probs`, and otherwise the logit.
    """
    offsets = torch.arange(state.tokens.shape[2], device=state.tokens.device)
    is_generated = (offsets > 0) & (offsets <= state.position[:, None, None])
    ids = torch.where(is_generated, state.tokens, state.decoder_start_token[:, None, None])
    shift = scores.normalizer[..., None] if uses_log_probs else 0
    values = scores.logits.gather(2, ids) - shift
    values = torch.where(values < 0, values * penalty, values / penalty)
    scores.logits.scatter_(2, ids, values + shift)


def list_suppressed_tokens(settings: DecodeSettings) -> tuple[int, ...]:
    """Return the tokens that a summary never contains."""
    if settings.transformers_rules:
        return (BOS,)
    return (BOS, PAD) if settings.allow_unknown else (BOS, PAD, UNK)


def create_logits_processors(settings: DecodeSettings) -> list[LogitsProcessor]:
    """Return the processors that `settings` enables, which apply after `Kernels.ban_tokens`."""
    processors: list[LogitsProcessor] = [restrict_to_source_words] if settings.extractive else []
    if any(settings.bonuses):
        processors.append(partial(add_source_bonuses, settings.bonuses))
    return processors
