"""Token rules, in the layout of kernels/token_rules.py, in time proportional to the rules in use.

row of logits   | . . x . . . . x . . |   a row in a term is filled; other rows change a few entries
"""

import numpy as np
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import Array
from textsum_cli.kernels.cpu.simd import jit_function, jit_serial
from textsum_cli.kernels.token_rules import (
    ALL_BYTES,
    BOUNDARY_CLASS,
    BYTE_COUNT,
    COST,
    EDGE_COUNT,
    FIRST_BYTE,
    HASH,
    HASH_BASE,
    KIND,
    LAST_BYTE,
    LENGTH,
    MAX_CONTEXT_BYTES,
    MAX_ID,
    PREFIX,
    RANGE_END,
    RANGE_START,
    TOKEN,
    UNUSED,
    TokenRules,
)


@jit_function
def _hash_suffixes(
    tokens: Array, token_texts: Array, unknown_texts: Array, last_bytes: Array, hashes: Array
) -> None:
    """Fill `last_bytes` in reverse order, and `hashes` by the length of the suffix."""
    count = 0
    for token in tokens[::-1]:
        if count == len(last_bytes):
            break
        index = min(token - len(token_texts), len(unknown_texts) - 1)
        text = token_texts[token] if index < 0 else unknown_texts[index]
        for i in range(text[BYTE_COUNT]):
            if count == len(last_bytes):
                break
            last_bytes[count] = text[LAST_BYTE + i]
            count += 1
    last_bytes[count:] = 0
    power = 1
    for i in range(len(last_bytes)):
        hashes[i + 1] = hashes[i] + last_bytes[i] * power
        power *= HASH_BASE


@jit_function
def _ban_range(row: Array, texts: Array, start: int, end: int) -> None:
    for token in range(min(len(row), len(texts))):
        if start <= texts[token, FIRST_BYTE] < end:
            row[token] = -np.inf


@jit_serial
def _apply_rules(
    logits: Array,
    normalizer: Array,
    tokens: Array,
    positions: Array,
    step_counts: Array,
    contexts: Array,
    edges: Array,
    unknown_texts: Array,
    token_texts: Array,
    byte_classes: Array,
) -> None:
    byte_buffer = np.empty(MAX_CONTEXT_BYTES + 2, np.int64)
    hashes = np.zeros(MAX_CONTEXT_BYTES + 3, np.int64)
    matches = np.empty(contexts.shape[1], np.int64)
    first_edges = np.empty(contexts.shape[1], np.int64)
    allowed_ids = np.empty(edges.shape[1], np.int64)
    allowed_logits = np.empty(edges.shape[1], np.float32)
    for slot in range(len(logits)):
        table, slot_edges, unknown = contexts[slot], edges[slot], unknown_texts[slot]
        context_count = edge_count = max_length = 0
        while context_count < len(table) and table[context_count, KIND] != UNUSED:
            first_edges[context_count] = edge_count
            edge_count += table[context_count, EDGE_COUNT]
            max_length = max(max_length, table[context_count, LENGTH])
            context_count += 1
        last_bytes = byte_buffer[: max_length + 2]
        for beam in range(logits.shape[1] if context_count else 0):
            row, history = logits[slot, beam], tokens[slot, beam, : positions[slot] + 1]
            _hash_suffixes(history, token_texts, unknown, last_bytes, hashes)
            match_count, longest, is_forced = 0, -1, False
            for i in range(context_count):
                length = table[i, LENGTH]
                if hashes[length] != table[i, HASH]:
                    continue
                byte = last_bytes[length]
                preceding = byte_classes[byte if byte < 0x80 else max(last_bytes[length + 1], 0x80)]
                if preceding and preceding == table[i, BOUNDARY_CLASS]:
                    continue
                matches[match_count] = i
                match_count += 1
                if table[i, KIND] == PREFIX and length >= longest:
                    is_forced &= length == longest
                    is_forced |= table[i, RANGE_END] == ALL_BYTES[1]
                    longest = length

            allowed_count, cheapest, min_cost, needs_fallback = 0, 0, 2**31, is_forced
            for i in matches[:match_count]:
                if is_forced and (table[i, KIND] != PREFIX or table[i, LENGTH] != longest):
                    continue
                for j in range(first_edges[i], first_edges[i] + table[i, EDGE_COUNT]):
                    token, cost = slot_edges[j, TOKEN], slot_edges[j, COST]
                    if 0 < cost <= step_counts[slot] and slot_edges[j, MAX_ID] < len(row):
                        allowed_ids[allowed_count] = token
                        allowed_logits[allowed_count] = row[token]
                        needs_fallback &= row[token] == -np.inf
                        if cost < min_cost:
                            cheapest, min_cost = allowed_count, cost
                        allowed_count += 1

            if is_forced:
                row[:] = -np.inf
            for i in matches[: 0 if is_forced else match_count]:
                start, end = table[i, RANGE_START], table[i, RANGE_END]
                if start < end and (table[i, KIND] != PREFIX or table[i, LENGTH] == longest):
                    _ban_range(row, token_texts, start, end)
                    _ban_range(row[len(token_texts) :], unknown, start, end)
                for j in range(first_edges[i], first_edges[i] + table[i, EDGE_COUNT]):
                    if slot_edges[j, COST] == 0 and slot_edges[j, MAX_ID] < len(row):
                        row[slot_edges[j, TOKEN]] = -np.inf
            for j in range(allowed_count):
                row[allowed_ids[j]] = allowed_logits[j]
            if needs_fallback and allowed_count:
                row[allowed_ids[cheapest]] = normalizer[slot, beam]


def apply_token_rules(
    logits: Tensor,
    normalizer: Tensor,
    tokens: Tensor,
    positions: Tensor,
    step_counts: Tensor,
    rules: TokenRules,
) -> None:
    inputs = (normalizer, tokens, positions, step_counts, *rules)
    _apply_rules(logits.numpy(), *(tensor.contiguous().numpy() for tensor in inputs))
