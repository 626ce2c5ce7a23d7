"""Protected terms in text: which of them a source contains, and which fragments break them.

docs/decoding.md states the definition. search/term_rules.py applies it to tokens.
"""

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import regex
from ahocorasick_rs import AhoCorasick

from textsum_cli.data.readers.text_io import STDIN, get_display_name, read_lines, require_input
from textsum_cli.data.vocab.casing import fold_case
from textsum_cli.errors import UserError
from textsum_cli.text import UNSPACED_SCRIPTS

MAX_TERM_COUNT, MAX_TERM_LENGTH = 100_000, 100
MIN_WORD_LENGTH, STEM_LENGTH = 3, 7

# Korean has spaces, but attaches particles to names, so its syllables are units too.
_SYLLABLES = r"\p{Han}\p{Hangul}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED_SCRIPTS}{_SYLLABLES}]]"
_UNIT = regex.compile(
    rf"(?V1)(?<word>{_LETTER}+|\d+)|[{_SYLLABLES}]|(?<letter>[{UNSPACED_SCRIPTS}]\p{{M}}*)"
)
_INSIDE_UNIT = regex.compile(rf"(?V1)(?<={_LETTER}){_LETTER}|(?<=\d)\d")
_ALPHANUMERIC = regex.compile(rf"(?V1){_LETTER}|\d")
_SHORT_WORDS = regex.compile(r"\p{Ll}{1,3}( \p{Ll}{1,3})+")  # such as "of the"
_WHITESPACE = regex.compile(r"\s")
_INVALID_CHARACTER = regex.compile(r"[\p{Cc}\p{Cs}]")

type Span = tuple[int, int]


class Fragment(NamedTuple):
    text: str
    is_stem: bool = False  # whether it also matches the start of a longer word


def _normalize_term(text: str, location: str) -> str:
    term = " ".join(text.split())
    if len(term) > MAX_TERM_LENGTH:
        raise UserError(
            f"{location} has {len(term):,} characters, and the limit for a protected term is "
            f"{MAX_TERM_LENGTH}. List each term separately."
        )
    if match := _INVALID_CHARACTER.search(term):
        raise UserError(f"{location} contains the invalid character U+{ord(match[0]):04X}.")
    return term


def _collect_terms(texts: Iterable[str], location_prefix: str) -> tuple[str, ...]:
    """Return the distinct nonblank terms, sorted, so that equal lists are equal settings."""
    terms = {""}
    for number, text in enumerate(texts, 1):
        terms.add(_normalize_term(text, f"{location_prefix} {number}"))
        if len(terms) - 1 > MAX_TERM_COUNT:
            raise UserError(
                f"{location_prefix} {number} exceeds the limit of {MAX_TERM_COUNT:,} protected "
                "terms. Shorten the list."
            )
    return tuple(sorted(terms - {""}))


@lru_cache(maxsize=4)
def normalize_terms(terms: tuple[str, ...]) -> tuple[str, ...]:
    """Return the canonical value of the setting `protected_terms`, or raise UserError."""
    return _collect_terms(terms, "protected_terms: item")


def read_terms_file(path: Path, encoding: str) -> tuple[str, ...]:
    """Return the terms of `path`, which has one on each line, in UTF-8 or else `encoding`."""
    require_input(path)
    if path == STDIN or path.is_dir():
        raise UserError(f"--protected-terms requires a text file, not {get_display_name(path)}.")
    # `encoding` is that of the documents, and would misread UTF-8 without an error.
    if encoding != "utf-8" and path.is_file():
        with suppress(UserError):
            return read_terms_file(path, "utf-8")
    terms = _collect_terms(read_lines(path, encoding, allow_cr_newlines=True), f"{path}, line")
    if not terms:
        raise UserError(f"{path} has no protected terms. Put one term on each line.")
    return terms


@lru_cache(maxsize=4)
def describe_terms(terms: tuple[str, ...]) -> str | None:
    """Return the count and a hash of normalized `terms`, which identify them in settings."""
    digest = hashlib.sha256("\n".join(terms).encode()).hexdigest()
    return f"{len(terms)}:{digest[:16]}" if terms else None


class _Part(NamedTuple):
    """A proper part of a term. It grows from `head` until a source lacks it outside the terms."""

    head: Fragment
    suffix: str = ""  # of the term, starting with `head`
    longer_lengths: tuple[int, ...] = ()


def _list_parts(term: str, key: str) -> Iterator[_Part]:
    """Yield the parts that identify `term`, with the text of `key`, which may differ in case."""
    units = list(_UNIT.finditer(term))
    ends = [unit.end() for unit in units]
    # In half units, which are the letters of kana, Thai and similar scripts.
    sizes = list(accumulate((1 if unit["letter"] else 2 for unit in units), initial=0))
    for index, unit in enumerate(units):
        word, start = unit["word"] or "", unit.start()
        is_number = word.isdecimal()
        is_name = word != word.lower() and not (index == 0 and word.istitle())
        if len(word) > STEM_LENGTH and not is_number and (is_name or word == term):
            yield _Part(Fragment(key[start : start + STEM_LENGTH], is_stem=True))
        elif len(word) >= MIN_WORD_LENGTH and (is_name or is_number) and word != term:
            yield _Part(Fragment(key[start : unit.end()]))
        first_index = bisect_left(sizes, sizes[index] + 4) - 1
        lengths = [end - start for end in ends[first_index:] if end - start < len(term)]
        while lengths and _SHORT_WORDS.fullmatch(term, start, start + lengths[0]):
            del lengths[0]
        if lengths:
            yield _Part(Fragment(key[start : start + lengths[0]]), key[start:], tuple(lengths[1:]))


def _is_boundary(text: str, offset: int) -> bool:
    return not _INSIDE_UNIT.match(text, offset)


def _mark_term_ends(spans: Iterable[Span]) -> dict[int, int]:
    """Map each offset within `spans` to the highest end of a span that contains it."""
    return {
        offset: end
        for start, end in sorted(spans, key=lambda span: span[1])
        for offset in range(start, end)
    }


class TermList:
    """An index of normalized `terms` and their fragments. Searching takes linear time."""

    def __init__(self, terms: Sequence[str], ignores_case: bool = False) -> None:
        self.ignores_case = ignores_case
        self.spellings = {self.convert_case(term): term for term in terms}
        self._parts = {key: list(_list_parts(term, key)) for key, term in self.spellings.items()}
        heads = {part.head.text for parts in self._parts.values() for part in parts}
        self._patterns = sorted(heads | self.spellings.keys())
        self._automaton = AhoCorasick(self._patterns)

    def convert_case(self, text: str) -> str:
        return fold_case(text) if self.ignores_case else text

    def find_patterns(self, text: str) -> list[tuple[str, int, int]]:
        """Return each substring of `text` that is a term or the head of a part, with its span."""
        matches = self._automaton.find_matches_as_indexes(text, overlapping=True)
        return [(self._patterns[index], start, end) for index, start, end in matches]

    def select_terms(self, source: str) -> SourceTerms | None:
        """Return the terms that `source` contains as whole words, if there are any."""
        text = self.convert_case(" ".join(source.split()))
        matches = self.find_patterns(text)
        terms = dict.fromkeys(
            pattern
            for pattern, start, end in matches
            if pattern in self.spellings and _is_boundary(text, start) and _is_boundary(text, end)
        )
        if not terms:
            return None
        term_ends = _mark_term_ends(_find_whole_terms(text, matches, terms))
        outside_heads = {
            pattern
            for pattern, start, end in matches
            if term_ends.get(start, 0) < end and _is_boundary(text, start)
        }
        starts = defaultdict(list)
        for pattern, start, _ in matches:
            starts[pattern].append(start)

        def extend_part(part: _Part) -> Fragment | None:
            for length in part.longer_lengths:
                if not any(
                    term_ends.get(start, 0) < start + length
                    and text.startswith(part.suffix[:length], start)
                    and _is_boundary(text, start)
                    for start in starts[part.head.text]
                ):
                    return Fragment(part.suffix[:length])
            return None

        fragments: dict[str, dict[Fragment, None]] = defaultdict(dict)
        for term in terms:
            for part in self._parts[term]:
                if fragment := extend_part(part) if part.head.text in outside_heads else part.head:
                    fragments[part.head.text][fragment] = None
        return SourceTerms(self, terms, fragments)


def _find_whole_terms(
    text: str, matches: Iterable[tuple[str, int, int]], terms: dict[str, None]
) -> list[Span]:
    """Return the spans of `terms`. Letters may follow one, as in a plural, but no further digit."""
    return [
        (start, end)
        for pattern, start, end in matches
        if pattern in terms
        and _is_boundary(text, start)
        and (_is_boundary(text, end) or not text[end].isdecimal())
    ]


class SourceTerms(NamedTuple):
    """The terms of one source, and the fragments that it has only within them.

    Both are in the order of the source, and in lower case if the list ignores case.
    """

    term_list: TermList
    terms: dict[str, None]
    fragments: dict[str, dict[Fragment, None]]  # by the head of their part

    def _find_spans(self, summary: str) -> tuple[list[Span], list[Span]]:
        """Return the spans of the whole terms in `summary`, and of the fragments outside them."""
        text = self.term_list.convert_case(_WHITESPACE.sub(" ", summary))
        matches = self.term_list.find_patterns(text)
        term_spans = _find_whole_terms(text, matches, self.terms)
        term_ends = _mark_term_ends(term_spans)
        return term_spans, [
            (start, end)
            for head, start, _ in matches
            for fragment in self.fragments.get(head, ())
            if term_ends.get(start, 0) < (end := start + len(fragment.text))
            and text.startswith(fragment.text, start)
            and _is_boundary(text, start)
            and (fragment.is_stem or _is_boundary(text, end))
        ]

    def _drop_truncated_term(self, summary: str) -> str:
        """Remove the start of a term from the end of `summary`, which was truncated."""
        text = self.term_list.convert_case(summary)
        term_ends = _mark_term_ends(self._find_spans(summary)[0])
        for start in range(max(len(text) - MAX_TERM_LENGTH, 0), len(text)):
            suffix = text[start:]
            if (
                term_ends.get(start - 1, 0) <= start
                and _is_boundary(text, start)
                and any(term != suffix and term.startswith(suffix) for term in self.terms)
            ):
                return summary[:start].rstrip()
        return summary

    def repair_summary(self, summary: str, is_truncated: bool) -> tuple[str, int]:
        """Return `summary` without fragments and with each term's listed case, and their count."""
        if is_truncated:
            prefix = summary.removesuffix("…")
            summary = self._drop_truncated_term(prefix) + summary[len(prefix) :]
        removed_count = 0
        term_spans, fragment_spans = self._find_spans(summary)
        while fragment_spans:  # a removal can join its neighbors into another fragment
            summary = _remove_first_fragment(summary, fragment_spans, _mark_term_ends(term_spans))
            removed_count += 1
            term_spans, fragment_spans = self._find_spans(summary)
        if self.term_list.ignores_case and not summary.isupper():
            for start, end in term_spans:
                key = fold_case(summary[start:end])
                if (spelling := self.term_list.spellings.get(key, key)) != key:
                    summary = summary[:start] + spelling + summary[end:]
        return summary, removed_count


def _remove_first_fragment(text: str, spans: Sequence[Span], term_ends: dict[int, int]) -> str:
    """Remove the first run of overlapping `spans`, and the rest of its words outside any term."""

    def is_removable(offset: int) -> bool:
        return offset not in term_ends and bool(_ALPHANUMERIC.match(text, offset))

    start, end = min(spans)
    for other_start, other_end in sorted(spans):
        end = max(end, other_end) if other_start <= end else end
    while start in term_ends and start < end - 1:
        start += 1
    while end - 1 in term_ends and start < end - 1:
        end -= 1
    while start and is_removable(start - 1) and _ALPHANUMERIC.match(text, start):
        start -= 1
    while is_removable(end) and _ALPHANUMERIC.match(text, end - 1):
        end += 1
    before, after = text[:start], text[end:]
    return ((before if after[:1].isalnum() else before.removesuffix(" ")) + after).strip()


@lru_cache(maxsize=4)
def get_term_list(terms: tuple[str, ...], ignores_case: bool = False) -> TermList:
    return TermList(terms, ignores_case)
