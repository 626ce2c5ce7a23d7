"""Compilation of a source's protected terms to the token rules of kernels/token_rules.py.

A token that would complete a fragment is banned, unless it continues a term that can still be
completed. Once the text ends in a part of a term that has a fragment, only such tokens remain.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, islice, repeat
from typing import NamedTuple

import numpy as np
import torch

from textsum_cli.data.vocab import UNK, Vocabulary
from textsum_cli.data.vocab.protected_terms import SourceTerms
from textsum_cli.kernels import token_rules
from textsum_cli.kernels.token_rules import (
    ALL_BYTES,
    CONTEXT_WIDTH,
    DIGIT,
    EDGE_WIDTH,
    FRAGMENT,
    HASH_BASE,
    LAST_BYTE,
    MAX_CONTEXT_BYTES,
    MAX_CONTEXT_COUNT,
    MAX_EDGE_COUNT,
    PREFIX,
    TEXT_WIDTH,
)
from textsum_cli.kernels.transfer import copy_to_device
from textsum_cli.slots import Buffers

_CACHE_SIZE = 2**14
_MAX_TOKEN_BYTES = TEXT_WIDTH - LAST_BYTE
_NO_BYTES, _DIGITS = (0, 0), (ord("0"), ord("9") + 1)
_CLASSES = token_rules.BYTE_CLASSES.tobytes()
_UNIT = re.compile(rb"(?:[A-Za-z]|[\xc3-\xdf][\x80-\xbf])+|[0-9]+|[^ \x80-\xbf][\x80-\xbf]*")
_WHITESPACE_TO_SPACE = bytes.maketrans(b"\t\n\r", b"   ")
# Shorter ends of a term start too many tokens to list those that add letters to it.
_MIN_INFLECTED_BYTES = 3

type Token = tuple[int, bytes]  # an id and its text
type Edge = tuple[int, int, int]
type _Fragment = tuple[bytes, bool]  # its pattern, and whether it is a stem


class DocumentRules(NamedTuple):
    """One slot's rows of the `BeamState` fields with these names."""

    term_contexts: np.ndarray
    term_edges: np.ndarray
    unknown_texts: np.ndarray


def stack_rules(documents: Sequence[DocumentRules | None], device: torch.device) -> Buffers:
    """Return the inputs of `Searcher.admit` for `documents`, padded with zeros."""
    present = {index: rules for index, rules in enumerate(documents) if rules}
    inputs = {}
    for name, arrays in zip(
        DocumentRules._fields, zip(*present.values(), strict=True), strict=False
    ):
        shape = len(documents), max(map(len, arrays)), arrays[0].shape[1]
        batch = np.zeros(shape, arrays[0].dtype)
        for index, array in zip(present, arrays, strict=True):
            batch[index, : len(array)] = array
        if batch.size:
            inputs[name] = copy_to_device(torch.from_numpy(batch), device)
    return inputs


def _pack_texts(texts: Iterable[bytes]) -> np.ndarray:
    """Return a row for each of `texts`. Of a longer one, the end is retained."""
    rows = (
        bytes([min(len(text), _MAX_TOKEN_BYTES), text[0] if text else 0])
        + text[::-1][:_MAX_TOKEN_BYTES]
        for text in texts
    )
    packed = bytearray().join(row.ljust(TEXT_WIDTH, b"\0") for row in rows)
    return np.frombuffer(packed, np.uint8).reshape(-1, TEXT_WIDTH)


def _get_last_class(text: bytes) -> int:
    return _CLASSES[text[-1] if text[-1] < 0x80 else max(text[-2], 0x80)] if text else 0


def _find_occurrences(text: bytes, pattern: bytes) -> Iterator[tuple[int, int]]:
    """Yield the spans of `pattern` that do not start within a word or a number."""
    start, first_class = -1, _CLASSES[pattern[0]]
    while (start := text.find(pattern, start + 1)) >= 0:
        if not first_class or first_class != _get_last_class(text[:start]):
            yield start, start + len(pattern)


class _TextIndex:
    """Finds tokens by a text that belongs to them: all of theirs, or a suffix."""

    def __init__(self, entries: Iterable[Token]) -> None:
        self._ids: dict[bytes, list[int]] = defaultdict(list)
        for token_id, text in entries:
            self._ids[text].append(token_id)
        self._texts = sorted(self._ids)
        # A single letter starts thousands of entries, and ends many terms.
        self.find_extensions = lru_cache(_CACHE_SIZE)(self._find_extensions)

    def find_prefixes(self, text: bytes, lengths: Iterable[int]) -> list[tuple[int, int]]:
        """Return the id and the length of each entry that is `text` up to one of `lengths`."""
        return [(i, length) for length in lengths for i in self._ids.get(text[:length], ())]

    def _find_extensions(self, text: bytes, excluded_class: int) -> Sequence[int]:
        """Return the entries that start with `text`, unless `excluded_class` follows it."""
        start = bisect_left(self._texts, text)
        if start == len(self._texts) or not self._texts[start].startswith(text):
            return ()
        return [
            token_id
            for entry in self._texts[start : bisect_left(self._texts, text + b"\xff", start)]
            if not excluded_class or entry == text or _CLASSES[entry[len(text)]] != excluded_class
            for token_id in self._ids[entry]
        ]


class _TokenIndex(NamedTuple):
    whole: _TextIndex
    inner: _TextIndex  # the suffixes from each unit that follows other text within a token

    @classmethod
    def from_tokens(cls, tokens: Sequence[Token]) -> _TokenIndex:
        suffixes = (
            (token_id, text[unit.start() :])
            for token_id, text in tokens
            if not text.isalpha()  # a fast path
            for unit in _UNIT.finditer(text)
            if unit.start()
        )
        return cls(_TextIndex(tokens), _TextIndex(suffixes))

    def get_text_index(self, offset: int | None) -> _TextIndex:
        """Return the index for the tokens from `offset` in a pattern, or from before it if None."""
        return self.inner if offset is None else self.whole


class _Block(NamedTuple):
    """The rules of one term or fragment."""

    contexts: np.ndarray
    edges: np.ndarray


class _BlockBuilder:
    """Collects contexts that are prefixes of `pattern`, with their edges."""

    def __init__(self, pattern: bytes, kind: int) -> None:
        self._kind, self._boundary_class = kind, _CLASSES[pattern[0]]
        self._hashes = list(
            accumulate(pattern, lambda h, b: (h * HASH_BASE + b) % 2**64, initial=0)
        )
        self._contexts: list[int] = []
        self._edges: list[int] = []

    def add_context(
        self, length: int | None, edges: Sequence[Edge], byte_range: tuple[int, int] = _NO_BYTES
    ) -> None:
        """A `length` of None adds the empty context that also matches within a word."""
        if edges or byte_range != _NO_BYTES or (length and self._kind == PREFIX):
            boundary_class = 0 if length is None else self._boundary_class
            self._contexts += self._kind, self._hashes[length or 0], length or 0, boundary_class
            self._contexts += *byte_range, len(edges)
            for edge in edges:
                self._edges += edge

    def build_block(self) -> _Block:
        return _Block(
            np.array(self._contexts, np.uint64).view(np.int64).reshape(-1, CONTEXT_WIDTH),
            np.array(self._edges, np.int32).reshape(-1, EDGE_WIDTH),
        )


class TermCompiler:
    """Creates token rules for one vocabulary, and caches those of each term and fragment."""

    def __init__(self, vocab: Vocabulary) -> None:
        self._vocab = vocab
        texts = [text.translate(_WHITESPACE_TO_SPACE) for text in vocab.get_token_bytes()]
        self._texts, self.token_texts = texts, _pack_texts(texts)
        self._index = _TokenIndex.from_tokens(list(enumerate(texts)))
        self._splits_characters = any(0x80 <= text[0] < 0xC0 for text in texts if text)
        self._get_pattern = lru_cache(_CACHE_SIZE)(self._create_pattern)
        self._get_term_block = lru_cache(_CACHE_SIZE)(self._compile_term)
        self._get_fragment_block = lru_cache(_CACHE_SIZE)(self._compile_fragment)
        self.ignores_case = bool(vocab.casing) or self._get_pattern("A") == b"a"

    def _create_pattern(self, text: str) -> bytes:
        """Return `text` as the vocabulary's tokens spell it, or nothing if they cannot."""
        pattern = text.encode()
        if self._vocab.kind == "pretrained":  # which may normalize text, and infer spaces
            ids = self._vocab.encode(text).ids.tolist()
            pattern = b"" if UNK in ids else b"".join(self._texts[i] for i in ids).strip()
        return pattern if len(pattern) <= MAX_CONTEXT_BYTES else b""

    def _list_offsets(self, pattern: bytes) -> list[int]:
        """Return the offsets in `pattern` at which a token can start."""
        return [i for i, byte in enumerate(pattern) if self._splits_characters or byte >> 6 != 2]

    def _get_indexes(self, unknown: tuple[Token, ...]) -> list[_TokenIndex]:
        return [self._index, _TokenIndex.from_tokens(unknown)] if unknown else [self._index]

    def _compile_fragment(self, fragment: _Fragment, unknown: tuple[Token, ...]) -> _Block:
        """Ban each token that completes `fragment`, from each offset in it."""
        pattern, is_stem = fragment
        builder, indexes = _BlockBuilder(pattern, FRAGMENT), self._get_indexes(unknown)
        excluded_class = 0 if is_stem else _get_last_class(pattern)
        for offset in (None, *self._list_offsets(pattern)):
            suffix = pattern[offset:]
            if offset and len(suffix) == 1 and not excluded_class:
                builder.add_context(offset, (), (suffix[0], suffix[0] + 1))
                continue
            edges = [
                (token_id, 0, token_id)
                for index in indexes
                for token_id in index.get_text_index(offset).find_extensions(suffix, excluded_class)
            ]
            builder.add_context(offset, edges)
        return builder.build_block()

    def _compile_term(
        self,
        pattern: bytes,
        fragments: tuple[_Fragment, ...],
        inner_terms: tuple[bytes, ...],
        unknown: tuple[Token, ...],
    ) -> _Block:
        """Allow every tokenization of `pattern`, which contains `fragments` and `inner_terms`."""
        builder, indexes = _BlockBuilder(pattern, PREFIX), self._get_indexes(unknown)
        length, last_class = len(pattern), _get_last_class(pattern)
        forced_offsets, ban_offsets = _analyze_term(pattern, fragments, inner_terms)
        builder.add_context(length, (), _DIGITS if last_class == DIGIT else _NO_BYTES)
        # By offset: the highest extended id and the token count of the best path to the end.
        paths = {length: (0, 0)}
        for offset in (*reversed(self._list_offsets(pattern)), None):
            start, suffix = offset or 0, pattern[offset:]
            is_inflectable = last_class != DIGIT and len(suffix) >= _MIN_INFLECTED_BYTES
            excluded_class = 0 if is_inflectable else last_class
            lengths = [end - start for end in paths if end < min(length, start + _MAX_TOKEN_BYTES)]
            steps: list[tuple[int, int]] = []
            for index in indexes:
                texts = index.get_text_index(offset)
                steps += texts.find_prefixes(suffix, lengths)
                steps += zip(texts.find_extensions(suffix, excluded_class), repeat(len(suffix)))
            # An edge that overrides no ban of this term could only override another term's.
            min_end = min((end for end in ban_offsets if end > start), default=length + 1)
            min_end = 0 if offset in forced_offsets else min_end
            edges: list[Edge] = []
            best_path: tuple[int, int] | None = None
            for token_id, byte_count in steps:
                max_id, token_count = paths[start + byte_count]
                max_id = max(max_id, token_id) if token_id >= len(self._texts) else max_id
                best_path = min(best_path or (max_id, length), (max_id, token_count + 1))
                if start + byte_count >= min_end:
                    edges.append((token_id, token_count + 1, max_id))
            if offset and best_path:
                paths[offset] = best_path
            builder.add_context(offset, edges, ALL_BYTES if offset in forced_offsets else _NO_BYTES)
        return builder.build_block()

    def _iterate_blocks(self, source: SourceTerms, unknown: list[Token]) -> Iterator[_Block]:
        """Yield the block of each term before those of its fragments."""
        # No more than these can fit, because each has a context.
        first_terms = islice(source.terms, MAX_CONTEXT_COUNT)
        first_fragments = islice(chain.from_iterable(source.fragments.values()), MAX_CONTEXT_COUNT)
        terms = [pattern for term in first_terms if (pattern := self._get_pattern(term))]
        fragments = [
            (pattern, fragment.is_stem)
            for fragment in first_fragments
            if (pattern := self._get_pattern(fragment.text))
        ]
        pending = dict.fromkeys(fragments)
        for term in terms:
            inner_fragments = tuple(fragment for fragment in fragments if fragment[0] in term)
            inner_terms = tuple(other for other in terms if other in term)
            tokens = _select_tokens(unknown, term)
            yield self._get_term_block(term, inner_fragments, inner_terms, tokens)
            for fragment in inner_fragments:
                if fragment in pending:
                    del pending[fragment]
                    yield self._get_fragment_block(fragment, _select_tokens(unknown, fragment[0]))
        for fragment in pending:  # of terms that the vocabulary cannot spell
            yield self._get_fragment_block(fragment, _select_tokens(unknown, fragment[0]))

    def compile_rules(self, source: SourceTerms, unknown_tokens: Sequence[str]) -> DocumentRules:
        """Return the rules of as many of the first terms of `source` as fit in a slot."""
        unknown_texts = [token.encode() for token in unknown_tokens]
        blocks, context_count, edge_count = [_EMPTY_BLOCK], 0, 0
        for block in self._iterate_blocks(source, list(enumerate(unknown_texts, len(self._texts)))):
            context_count += len(block.contexts)
            edge_count += len(block.edges)
            if context_count > MAX_CONTEXT_COUNT or edge_count > MAX_EDGE_COUNT:
                break
            blocks.append(block)
        contexts, edges = map(np.concatenate, zip(*blocks, strict=True))
        return DocumentRules(contexts, edges, _pack_texts(unknown_texts))


_EMPTY_BLOCK = _BlockBuilder(b" ", FRAGMENT).build_block()


def _select_tokens(tokens: Sequence[Token], pattern: bytes) -> tuple[Token, ...]:
    """Return those of `tokens` that may overlap `pattern`, so that others cause no cache miss."""
    units = _UNIT.findall(pattern) if tokens else []
    return tuple(
        (token_id, text)
        for token_id, text in tokens
        if text in pattern or any(map(text.__contains__, units))
    )


def _analyze_term(
    pattern: bytes, fragments: Iterable[_Fragment], inner_terms: Iterable[bytes]
) -> tuple[set[int], set[int]]:
    """Return the offsets at which the text may not leave `pattern`, and those where bans apply."""

    def is_inside_unit(offset: int) -> bool:
        last_class = _get_last_class(pattern[:offset])
        return offset < len(pattern) and _CLASSES[pattern[offset]] == last_class != 0

    term_spans = [span for term in inner_terms for span in _find_occurrences(pattern, term)]
    # A digit after a shorter term makes it another number.
    extended_ends = {
        end for _, end in term_spans if is_inside_unit(end) and _CLASSES[pattern[end]] == DIGIT
    }
    forced_offsets: set[int] = set()
    ban_offsets = {end + 1 for end in extended_ends}
    for fragment, is_stem in fragments:
        for start, end in _find_occurrences(pattern, fragment):
            if is_stem or not is_inside_unit(end):
                ends = {j for i, j in term_spans if i <= start and end <= j}
                forced_offsets |= set(range(end, min(ends - extended_ends))) - ends
                ban_offsets.add(end)
    return forced_offsets, ban_offsets
