"""Rules that ban tokens depending on the end of a hypothesis's text, and their reference kernel.

Rules match UTF-8 bytes, so they apply however the model has split the text into tokens.

contexts  | "" (2 edges) | "New Y" (2 edges) | ... | UNUSED ...    each a suffix of the text
edges     | ban " York", allow " New" | allow "ork", allow "o" | ...    in the contexts' order

A matching context bans the tokens of its edges that have a cost of 0, and those whose first byte is
in its range. Edges with a positive cost override all bans. Of the PREFIX contexts, only the longest
match applies its range. If that is ALL_BYTES, only its own edges remain.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

MAX_CONTEXT_COUNT, MAX_EDGE_COUNT = 1024, 4096  # for one document
MAX_CONTEXT_BYTES = 400
HASH_BASE = 0x2545F4914F6CDD1D  # a context's hash is the polynomial of its bytes, modulo 2**64
ALL_BYTES = 0, 256

# The columns of a context. It does not match after a character of its BOUNDARY_CLASS.
KIND, HASH, LENGTH, BOUNDARY_CLASS, RANGE_START, RANGE_END, EDGE_COUNT = range(7)
CONTEXT_WIDTH = 7
UNUSED, PREFIX, FRAGMENT = range(3)  # values of KIND
# The columns of an edge. COST is the number of steps that must remain, and MAX_ID the highest
# token id that the model must be able to generate.
TOKEN, COST, MAX_ID = range(3)
EDGE_WIDTH = 3
# The columns of a token's text, which continues with its bytes in reverse order.
BYTE_COUNT, FIRST_BYTE, LAST_BYTE = range(3)
TEXT_WIDTH = 64

# The class of a character, by its first byte. Two-byte characters are mostly letters.
LETTER, DIGIT = 1, 2
BYTE_CLASSES = np.zeros(256, np.uint8)
BYTE_CLASSES[[*range(65, 91), *range(97, 123), *range(0xC3, 0xE0)]] = LETTER
BYTE_CLASSES[48:58] = DIGIT


class TokenRules(NamedTuple):
    contexts: Tensor  # [slot, context, CONTEXT_WIDTH], int64
    edges: Tensor  # [slot, edge, EDGE_WIDTH], int32
    unknown_texts: Tensor  # [slot, unknown, TEXT_WIDTH], uint8: for the ids from len(token_texts)
    token_texts: Tensor  # [vocab, TEXT_WIDTH], uint8
    byte_classes: Tensor  # BYTE_CLASSES


def _read_texts(rules: TokenRules, ids: Tensor, columns: Tensor | int) -> Tensor:
    """Return `columns` of the texts of `ids` [slot, beam, n]."""
    vocab_size = len(rules.token_texts)
    known = rules.token_texts.take(ids.clamp_max(vocab_size - 1) * TEXT_WIDTH + columns)
    offsets = (ids - vocab_size).clamp(0, rules.unknown_texts.shape[1] - 1) * TEXT_WIDTH + columns
    unknown = rules.unknown_texts.flatten(1).gather(1, offsets.flatten(1)).view_as(known)
    return torch.where(ids < vocab_size, known, unknown).long()


def _read_last_bytes(rules: TokenRules, tokens: Tensor, positions: Tensor) -> Tensor:
    """Return the last bytes of each hypothesis in reverse order, padded with zeros."""
    offsets = torch.arange(MAX_CONTEXT_BYTES + 2, device=tokens.device)
    indices = (positions[:, None, None] - offsets[: tokens.shape[2]]).clamp_min(0)
    ids = tokens.gather(2, indices.expand(-1, tokens.shape[1], -1))  # the first token has no text
    lengths = _read_texts(rules, ids, BYTE_COUNT)
    ends = lengths.cumsum(2)
    offsets = offsets.expand(*tokens.shape[:2], -1).contiguous()
    indices = torch.searchsorted(ends, offsets, right=True).clamp_max(ids.shape[2] - 1)
    columns = (LAST_BYTE + offsets - (ends - lengths).gather(2, indices)).clamp_max(TEXT_WIDTH - 1)
    return _read_texts(rules, ids.gather(2, indices), columns) * (offsets < ends[..., -1:])


def _match_contexts(rules: TokenRules, last_bytes: Tensor) -> Tensor:
    """Return whether each context [slot, beam, context] is a suffix of the text."""
    contexts = rules.contexts[:, None].expand(-1, last_bytes.shape[1], -1, -1)
    powers = F.pad(torch.full_like(last_bytes[0, 0, 1:], HASH_BASE), (1, 0), value=1).cumprod(0)
    hashes = F.pad((last_bytes * powers).cumsum(2), (1, 0))
    final_bytes, preceding_bytes = last_bytes[..., :-1], last_bytes[..., 1:]
    lead_bytes = torch.where(final_bytes < 0x80, final_bytes, preceding_bytes.clamp_min(0x80))
    classes = rules.byte_classes.take(lead_bytes).gather(2, contexts[..., LENGTH])
    return (
        (contexts[..., KIND] != UNUSED)
        & (hashes.gather(2, contexts[..., LENGTH]) == contexts[..., HASH])
        & ((classes == 0) | (classes != contexts[..., BOUNDARY_CLASS]))
    )


def apply_token_rules(
    logits: Tensor,
    normalizer: Tensor,
    tokens: Tensor,
    positions: Tensor,
    step_counts: Tensor,
    rules: TokenRules,
) -> None:
    """See `Kernels.apply_token_rules`."""
    slot_count, beam, width = logits.shape
    contexts, edges = rules.contexts[:, None], rules.edges[:, None].long()
    matches = _match_contexts(rules, _read_last_bytes(rules, tokens, positions))
    is_prefix = matches & (contexts[..., KIND] == PREFIX)
    lengths = torch.where(is_prefix, contexts[..., LENGTH], -1)
    is_longest = is_prefix & (lengths == lengths.amax(2, keepdim=True))
    is_forced = (is_longest & (contexts[..., RANGE_END] == ALL_BYTES[1])).any(2, keepdim=True)

    edge_ends = rules.contexts[..., EDGE_COUNT].cumsum(1)
    edge_indices = torch.arange(edges.shape[2], device=logits.device).repeat(slot_count, 1)
    owners = torch.searchsorted(edge_ends, edge_indices, right=True)[:, None].expand(-1, beam, -1)
    is_active = F.pad(torch.where(is_forced, is_longest, matches), (0, 1)).gather(2, owners)
    is_active &= edges[..., MAX_ID] < width
    costs = edges[..., COST]
    is_allowed = is_active & (costs > 0) & (costs <= step_counts[:, None, None])
    # Inactive edges change nothing. Distinct ids keep their atomic updates from contending.
    ids = torch.where(is_active, edges[..., TOKEN], edge_indices[:, None] % width)
    allowed_logits = logits.gather(2, ids).masked_fill_(~is_allowed, -torch.inf)
    needs_fallback = is_forced & (allowed_logits == -torch.inf).all(2, keepdim=True)
    cheapest = torch.where(is_allowed, costs, 2**31).argmin(2, keepdim=True)
    is_fallback = needs_fallback & is_allowed & (edge_indices[:, None] == cheapest)
    allowed_logits = torch.where(is_fallback, normalizer[..., None], allowed_logits)

    weights = (is_longest | (matches & ~is_prefix)).int()
    range_counts = weights.new_zeros(slot_count, beam, ALL_BYTES[1] + 1)
    range_counts.scatter_add_(2, contexts[..., RANGE_START].expand_as(weights), weights)
    range_counts.scatter_add_(2, contexts[..., RANGE_END].expand_as(weights), -weights)
    known_bytes = rules.token_texts[:, FIRST_BYTE].expand(slot_count, -1)
    first_bytes = torch.cat([known_bytes, rules.unknown_texts[..., FIRST_BYTE]], 1)
    first_bytes = first_bytes[:, None, :width].long().expand(-1, beam, -1)
    logits.masked_fill_((range_counts.cumsum(2) > 0).gather(2, first_bytes), -torch.inf)
    bans = torch.where(is_active & (costs == 0), -torch.inf, torch.inf)
    logits.scatter_reduce_(2, ids, bans, "amin").scatter_reduce_(2, ids, allowed_logits, "amax")
