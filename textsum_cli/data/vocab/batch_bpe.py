"""SentencePiece's BPE as a numba kernel, for text without words to cache.

No merge crosses two adjacent characters that no piece contains, so they end a segment. A segment
has a few characters, and a linear search for its best merge is faster than a priority queue.

    a slot of the merge table   | left id | right id | merged id, _NO_MERGE or _NO_PIECE |
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from textsum_cli.compilation.compilation_cache import cache_kernel
from textsum_cli.compilation.compiler import create_helper, create_kernel
from textsum_cli.data.vocab import SPECIAL_TOKENS, UNK

MAX_SEGMENT_LENGTH = 64  # the time for a segment is quadratic in its length
_ID_BITS = 21
_NO_PIECE = 2**_ID_BITS - 1  # the value of two ids that are not adjacent in any piece
_NO_MERGE = _NO_PIECE - 1
_EMPTY_SLOT = _NO_PIECE
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_MIN_SLOTS_PER_ENTRY = 4


@create_helper
def _find_slot(table: np.ndarray, key: int) -> int:
    """Return the slot of `key`, or else the empty one for it, by linear probing."""
    mask = len(table) - 1
    slot = key * _HASH_MULTIPLIER >> 40 & mask
    while table[slot] >> _ID_BITS != key and table[slot] != _EMPTY_SLOT:
        slot = slot + 1 & mask
    return slot


@create_helper
def _get_merge(table: np.ndarray, left_id: int, right_id: int) -> int:
    return table[_find_slot(table, np.int64(left_id) << _ID_BITS | right_id)] & _NO_PIECE


@cache_kernel(create_kernel)
def _fill_table(table: np.ndarray, entries: np.ndarray) -> None:
    for entry in entries:
        table[_find_slot(table, entry >> _ID_BITS)] = entry


@cache_kernel(create_kernel)
def _merge_texts(table: np.ndarray, ids: np.ndarray, ends: np.ndarray, merges: np.ndarray) -> None:
    """Replace the characters in `ids` by tokens, and their `ends` by those of the tokens.

    An end is negated if its text has a segment longer than `merges`, which is scratch space.
    """
    offset = count = 0
    for text_index in range(len(ends)):
        text_end, is_complete = ends[text_index], True
        while offset < text_end:
            # Copy a segment. merges[i] applies to ids[count + i] and its successor.
            length = 0
            while True:
                ids[count + length] = ids[offset]
                length, offset = length + 1, offset + 1
                if offset == text_end:
                    break
                merges[length - 1] = _get_merge(table, ids[offset - 1], ids[offset])
                if merges[length - 1] == _NO_PIECE:
                    break
                if length == len(merges):
                    is_complete = False
                    break
            while length > 1:
                best = _NO_MERGE << 8
                for i in range(length - 1):  # of equal merges, the leftmost is applied
                    best = min(best, merges[i] << 8 | i)
                if best == _NO_MERGE << 8:
                    break
                merged_id, index, length = best >> 8, best & 255, length - 1
                ids[count + index] = merged_id
                for i in range(index + 1, length):
                    ids[count + i], merges[i] = ids[count + i + 1], merges[i + 1]
                if index > 0:
                    merges[index - 1] = _get_merge(table, ids[count + index - 1], merged_id)
                if index < length - 1:
                    merges[index] = _get_merge(table, merged_id, ids[count + index + 1])
            count += length
        ends[text_index] = count if is_complete else -count


class BatchEncoder:
    """Encodes with the `tokens` of a learned BPE model, in which a lower id merges first."""

    def __init__(self, tokens: Sequence[str]) -> None:
        ids = {token: i for i, token in enumerate(tokens) if i >= len(SPECIAL_TOKENS)}
        self._character_ids = np.full(0x110000, UNK, np.int32)
        values: dict[int, int] = {}
        for token, token_id in ids.items():
            if len(token) == 1:
                self._character_ids[ord(token.replace("\u2581", " "))] = token_id
            for offset, (left, right) in enumerate(pairwise(token), 1):
                values.setdefault(ids[left] << _ID_BITS | ids[right], _NO_MERGE)
                if token[:offset] in ids and token[offset:] in ids:
                    values[ids[token[:offset]] << _ID_BITS | ids[token[offset:]]] = token_id
        slot_count = 1 << (_MIN_SLOTS_PER_ENTRY * len(values)).bit_length()
        self._table = np.full(slot_count, _EMPTY_SLOT, np.int64)
        entries = [key << _ID_BITS | value for key, value in values.items()]
        _fill_table(self._table, np.array(entries, np.int64))

    def encode_texts(self, texts: Sequence[str]) -> list[tuple[np.ndarray, list[str]] | None]:
        """Return the ids of each escaped text, and the character for which each UNK stands.

        A text with a segment longer than `MAX_SEGMENT_LENGTH` gets None.
        """
        content, ends = "".join(texts), np.cumsum(list(map(len, texts)), dtype=np.int64)
        ids = self._character_ids.take(np.frombuffer(content.encode("utf-32-le"), "<u4"))
        unknown_characters: list[list[str]] = [[] for _ in texts]
        offsets = np.flatnonzero(ids == UNK)
        for index, offset in zip(ends.searchsorted(offsets, "right"), offsets, strict=True):
            unknown_characters[index].append(content[offset])
        _merge_texts(self._table, ids, ends, np.empty(MAX_SEGMENT_LENGTH, np.int64))
        return [
            (ids[abs(start) : end], characters) if end >= 0 else None
            for (start, end), characters in zip(
                pairwise([0, *ends.tolist()]), unknown_characters, strict=True
            )
        ]
