"""The reference implementations of the parts of a search step, which update the state in place.

They never synchronize with the host, and their shapes do not depend on the data.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from textsum_cli.data.vocab import EOS
from textsum_cli.kernels.search_state import BeamState, SampleState

NEG_INF = -torch.inf  # the score of an empty beam entry
STOP_EARLY, STOP_UNLIKELY, STOP_IMPOSSIBLE = range(3)
UINT32_MASK = 2**32 - 1
HASH_MULTIPLIERS = 0x21F0AAAD, 0x735A2D97  # below 2**31, so that int64 never overflows


class SearchRules(NamedTuple):
    """The settings that the slots of a search share."""

    length_penalty: float
    force_start: bool
    force_end: bool
    stop: int  # one of the STOP_ constants
    result_count: int  # how many of the best finished hypotheses the searcher returns
    max_bonus: float  # the most that one token can add to a cumulative log-probability
    keeps_order: bool  # whether candidate i becomes beam i, instead of the best ones continuing


class Candidates(NamedTuple):
    """Continuations of the beams. Each field is [slot, candidate]."""

    log_probs: Tensor  # cumulative
    parents: Tensor
    tokens: Tensor


def gather_beams(values: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` [slot, n] from `values` [slot, beam, length], giving [slot, n, length]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def _select_stable_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return a stable top-k on axis 1, so that ties never reorder the results of a done slot."""
    values, indices = scores.sort(dim=1, descending=True, stable=True)
    return values[:, :k], indices[:, :k]


def ban_tokens(
    logits: Tensor, state: BeamState, suppressed_ids: tuple[int, ...], ngram_size: int
) -> None:
    for token in suppressed_ids:
        logits[..., token] = NEG_INF
    ids = state.end_tokens[:, None].expand(-1, logits.shape[1], -1)
    is_too_short = (state.position < state.min_length)[:, None, None]
    logits.scatter_(2, ids, logits.gather(2, ids).masked_fill_(is_too_short, NEG_INF))

    tokens = state.tokens
    ngram_count = tokens.shape[2] - ngram_size + 1
    if not ngram_size or ngram_count <= 0:
        return
    last_start = (state.position - ngram_size + 1)[:, None, None]  # of the last complete n-gram
    matches = torch.arange(ngram_count, device=tokens.device) <= last_start
    for i in range(ngram_size - 1):
        index = (last_start + 1 + i).clamp_min(0).expand(-1, tokens.shape[1], 1)
        matches = matches & (tokens[..., i : i + ngram_count] == tokens.gather(2, index))
    last_tokens = tokens[..., ngram_size - 1 :]
    logits.scatter_add_(2, last_tokens, torch.where(matches, NEG_INF, 0.0).expand_as(last_tokens))


def accumulate_log_probs(logits: Tensor, normalizer: Tensor, state: BeamState) -> Tensor:
    """Return the cumulative log-probabilities after tokens with `logits` [slot, beam, n]."""
    log_probs = logits - normalizer[..., None] + state.cumulative_log_probs[..., None]
    return log_probs.nan_to_num_(nan=NEG_INF, neginf=NEG_INF)


def find_forced_tokens(
    is_fully_masked: Tensor, normalizer: Tensor, state: BeamState, rules: SearchRules
) -> tuple[Tensor, Tensor]:
    """Return which rows [slot, beam] have a forced token, and that token [slot, 1].

    force_start and force_end force a token, and EOS is forced where `is_fully_masked`.
    """
    position = state.position[:, None]
    is_last_step = position + 1 == state.max_length[:, None]
    forces_end = is_fully_masked | (is_last_step & rules.force_end)
    forces_start = (position == 0) & rules.force_start
    is_forced = (forces_end | forces_start) & normalizer.isfinite()
    return is_forced, torch.where(forces_start, state.first_token[:, None], EOS)


def _force_tokens(
    log_probs: Tensor, tokens: Tensor, forced: tuple[Tensor, Tensor], state: BeamState
) -> None:
    """Make each forced token the only candidate of its row, with probability 1, in place."""
    is_forced, forced_tokens = forced
    log_probs.masked_fill_(is_forced[..., None], NEG_INF)
    log_probs[..., 0] = torch.where(is_forced, state.cumulative_log_probs, log_probs[..., 0])
    tokens[..., 0] = torch.where(is_forced, forced_tokens, tokens[..., 0])


def select_candidates(
    logits: Tensor,
    tokens: Tensor,
    normalizer: Tensor,
    state: BeamState,
    rules: SearchRules,
    count: int,
) -> Candidates:
    log_probs = accumulate_log_probs(logits, normalizer, state)
    is_fully_masked = (log_probs[..., 0] == NEG_INF).all(1, keepdim=True)
    forced = find_forced_tokens(is_fully_masked, normalizer, state, rules)
    _force_tokens(log_probs, tokens, forced, state)
    log_probs, indices = _select_stable_top_k(log_probs.flatten(1), count)
    return Candidates(log_probs, indices // logits.shape[2], tokens.flatten(1).gather(1, indices))


def select_transitions(logits: Tensor, normalizer: Tensor, state: BeamState) -> Candidates:
    slot_count, beam, vocab_size = logits.shape
    log_probs = accumulate_log_probs(logits, normalizer, state)
    forces_end = (log_probs == NEG_INF).flatten(1).all(1)[:, None] & normalizer.isfinite()
    log_probs[..., EOS] = torch.where(forces_end, state.cumulative_log_probs, log_probs[..., EOS])
    log_probs, oldest_tokens = log_probs.view(slot_count, vocab_size, beam).max(1)
    states = torch.arange(beam, device=logits.device).expand_as(log_probs)
    return Candidates(log_probs, (oldest_tokens * beam + states) // vocab_size, states % vocab_size)


def _store_finished(scores: Tensor, sequences: Tensor, parents: Tensor, state: BeamState) -> None:
    """Merge hypotheses with `scores` [slot, beam] into the finished ones."""
    beam = scores.shape[1]
    scores, indices = _select_stable_top_k(torch.cat([state.finished_scores, scores], 1), beam)
    state.finished_scores.copy_(scores)
    tokens = torch.cat([state.finished_tokens, sequences], 1)
    state.finished_tokens.copy_(gather_beams(tokens, indices))
    if state.end_log_probs.numel():
        rows = state.finished_end_log_probs, gather_beams(state.end_log_probs, parents)
        state.finished_end_log_probs.copy_(gather_beams(torch.cat(rows, 1), indices))


def _can_stop(
    best_log_prob: Tensor, length: Tensor, state: BeamState, rules: SearchRules
) -> Tensor:
    """Return whether each slot meets `rules.stop`, or its results can no longer change."""
    penalty = length.float() ** rules.length_penalty
    upper_bound = best_log_prob + rules.max_bonus * (state.max_length - length)
    max_score = torch.maximum(
        upper_bound / state.max_length.float() ** rules.length_penalty, upper_bound / penalty
    )
    is_final = max_score <= state.finished_scores[:, rules.result_count - 1]
    worst_score = state.finished_scores[:, -1]
    if rules.stop == STOP_EARLY:
        return is_final | (worst_score > NEG_INF)
    if rules.stop == STOP_UNLIKELY:
        return is_final | (best_log_prob / penalty <= worst_score)
    return is_final


def update_beams(candidates: Candidates, state: BeamState, rules: SearchRules) -> Tensor:
    (log_probs, parents, tokens), beam = candidates, state.tokens.shape[1]
    length = state.position + 1
    sequences = gather_beams(state.tokens, parents)
    write_index = length[:, None, None].expand(-1, sequences.shape[1], 1)
    sequences.scatter_(2, write_index, tokens[..., None])
    is_max_length = length >= state.max_length
    is_finished = state.match_end_tokens(tokens) | is_max_length[:, None]
    # A candidate that ends counts only if it ranks in the first `beam`.
    scores = log_probs[:, :beam] / (length.float() ** rules.length_penalty)[:, None]
    scores.masked_fill_(~is_finished[:, :beam] | state.done[:, None], NEG_INF)
    _store_finished(scores, sequences[:, :beam], parents[:, :beam], state)

    log_probs = log_probs.masked_fill(is_finished, NEG_INF)
    if not rules.keeps_order:
        log_probs, selected = _select_stable_top_k(log_probs, beam)
        sequences = gather_beams(sequences, selected)
        parents, tokens = parents.gather(1, selected), tokens.gather(1, selected)
    state.cumulative_log_probs.copy_(log_probs)
    state.tokens.copy_(sequences)
    state.last_tokens.copy_(tokens)
    state.done |= is_max_length | _can_stop(log_probs.amax(1), length, state, rules)
    state.position.copy_(length.masked_fill(state.done, 0))
    return parents


def hash_uint32(x: Tensor) -> Tensor:
    """Hash the low 32 bits of `x`."""
    for multiplier in HASH_MULTIPLIERS:
        x = ((x & UINT32_MASK) ^ ((x & UINT32_MASK) >> 15)) * multiplier
    return (x & UINT32_MASK) ^ ((x & UINT32_MASK) >> 15)


def update_samples(
    logits: Tensor,
    tokens: Tensor | None,
    normalizer: Tensor,
    state: SampleState,
    rules: SearchRules,
    temperature: float,
    top_p: float,
) -> None:
    probabilities = (logits / temperature).softmax(-1)
    if top_p < 1:
        probabilities *= probabilities.cumsum(-1) - probabilities < top_p
    cdf = probabilities.cumsum(-1)
    bits = hash_uint32(state.random_keys + hash_uint32(state.position)[:, None])
    threshold = ((bits >> 9) + 0.5)[..., None] / 2**23 * cdf[..., -1:]
    index = ((cdf >= threshold) & (probabilities > 0)).byte().argmax(-1, keepdim=True)
    log_probs = accumulate_log_probs(logits.gather(2, index), normalizer, state)
    tokens = index if tokens is None else tokens.gather(2, index)
    forced = find_forced_tokens(log_probs[..., 0] == NEG_INF, normalizer, state, rules)
    _force_tokens(log_probs, tokens, forced, state)

    length = state.position + 1
    state.tokens.scatter_(2, length[:, None, None].expand_as(tokens), tokens)
    state.cumulative_log_probs.copy_(log_probs[..., 0])
    state.last_tokens.copy_(tokens[..., 0])
    # A finished row keeps generating until its slot is done, but is stored only once.
    is_max_length = length >= state.max_length
    is_finished = state.match_end_tokens(state.last_tokens) | is_max_length[:, None]
    is_new = is_finished & (state.finished_scores == NEG_INF) & ~state.done[:, None]
    new_scores = state.cumulative_log_probs / (length.float() ** rules.length_penalty)[:, None]
    state.finished_scores.copy_(torch.where(is_new, new_scores, state.finished_scores))
    state.finished_tokens.copy_(torch.where(is_new[..., None], state.tokens, state.finished_tokens))
    if state.end_log_probs.numel():
        state.finished_end_log_probs.copy_(
            torch.where(is_new[..., None], state.end_log_probs, state.finished_end_log_probs)
        )
    state.done |= is_max_length | (state.finished_scores > NEG_INF).all(1)
    state.position.copy_(length.masked_fill(state.done, 0))
