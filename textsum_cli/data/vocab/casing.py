"""Case folding and truecasing, for corpora whose summaries use headline capitalization.

For such a corpus the vocabulary is lowercase, so that "RATES" can be copied from "rates". Shards
store the offsets of the uppercase characters. Generated summaries are truecased by rules that are
learned from the training pairs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import isqrt
from statistics import mode
from typing import NamedTuple

import msgspec
import regex
lazy import numpy as np

from textsum_cli.data.readers.fields import Record

MAX_TRAINING_PAIRS = 5000
MAX_SOURCE_CHARACTERS = 50_000
# Thresholds of `has_case_mismatch`. Sentence-initial capitalization alone gives about 3%.
MIN_MISMATCH_FRACTION, MIN_MISMATCH_COUNT = 0.15, 200
# Excludes the characters c for which c.lower().upper() != c, such as İ and the ohm sign.
_FOLDABLE_SPAN = re.compile(
    "[^\u0130\u01c5\u01c8\u01cb\u01f2\u03f4\u1e9e\u1f88-\u1f8f\u1f98-\u1f9f\u1fa8-\u1faf\u1fbc"
    "\u1fcc\u1ffc\u2126\u212a\u212b]+"
)
_WORD = regex.compile(r"[\p{Lu}\p{Ll}][\p{Lu}\p{Ll}\p{M}]*")
_TERMINATOR_AND_WORD = regex.compile(rf"([.!?]\s+)?({_WORD.pattern})")
# Case transformations of a word's source form. The keys are stored in vocab.json.
_STYLES: dict[str, Callable[[str], str]] = {
    "source": str,
    "lower": str.lower,
    "title": lambda word: word[0].upper() + word[1:] if word.islower() else word,
    "upper": str.upper,
}


def fold_case(text: str) -> str:
    """Lowercase the characters of `text` that `str.upper` can restore, preserving the length."""
    return (
        text.lower() if text.isascii() else _FOLDABLE_SPAN.sub(lambda match: match[0].lower(), text)
    )


def find_uppercase_offsets(text: str) -> list[int]:
    """Return the delta-encoded offsets of the characters that `fold_case` changes.

    The offsets refer to `text` with its whitespace collapsed.
    """
    text = " ".join(text.split())
    original, folded = (
        np.frombuffer(variant.encode("utf-32-le"), "u4") for variant in (text, fold_case(text))
    )
    offsets = np.flatnonzero(original != folded).tolist()
    return [offset - previous for previous, offset in pairwise([0, *offsets])]


def restore_uppercase(text: str, offset_deltas: Sequence[int]) -> str:
    """Invert `fold_case`. Offsets beyond the end of a truncated `text` are ignored."""
    characters = list(text)
    for offset in accumulate(offset_deltas):
        if offset < len(text):
            characters[offset] = text[offset].upper()
    return "".join(characters)


@lru_cache(maxsize=1)  # the hypotheses of one source are processed consecutively
def _index_source_words(source: str) -> dict[str, list[tuple[str, str]]]:
    """Map each lowercased word to its occurrences, as `(sentence_terminator, form)` pairs.

    `sentence_terminator` is empty unless the occurrence is sentence-initial.
    """
    occurrences = defaultdict(list)
    for occurrence in _TERMINATOR_AND_WORD.findall(". " + source[:MAX_SOURCE_CHARACTERS]):
        occurrences[occurrence[1].lower()].append(occurrence)
    return occurrences


class _WordFeatures(NamedTuple):
    """The features that predict the case of a summary word."""

    source_form: str  # the word's most frequent form in the source, or lowercase if it is absent
    # absent, lower, title, upper, mixed, or opening (title case, only sentence-initially).
    # These values are part of the stored keys.
    case_category: str
    left_context: str  # the preceding summary characters, with digits as "0" and letters as "a"

    @property
    def style_keys(self) -> tuple[str, ...]:
        """The keys into `Casing.styles`, in backoff order."""
        return f"{self.case_category}|{self.left_context}", f"|{self.left_context}", ""

    @property
    def exception_key(self) -> str:
        """The key into `Casing.exceptions`."""
        category = (
            "" if self.case_category in ("absent", "lower", "opening") else self.case_category
        )
        return f"{fold_case(self.source_form)}|{category}|{self.left_context}"


def _extract_features(summary: str, source: str) -> Iterator[tuple[regex.Match, _WordFeatures]]:
    """Yield the match and the features of each word in `summary`."""
    source_index = _index_source_words(source)
    for match in _WORD.finditer(summary):
        occurrences = source_index.get(match[0].lower(), [])
        mid_sentence_forms = [form for terminator, form in occurrences if not terminator]
        source_form = mode(
            mid_sentence_forms or [form for _, form in occurrences] or [fold_case(match[0])]
        )
        if source_form.islower():
            category = "lower" if occurrences else "absent"
        elif source_form[1:].islower() or len(source_form) == 1:
            category = "title" if mid_sentence_forms else "opening"
        else:
            category = "upper" if source_form.isupper() else "mixed"
        preceding = summary[max(match.start() - 2, 0) : match.start()]
        left_context = "".join(
            "0" if character.isdigit() else "a" if character.isalpha() else character
            for character in (preceding if preceding.endswith(" ") else preceding[-1:])
        )
        yield match, _WordFeatures(source_form, category, left_context)


def has_case_mismatch(records: Iterable[Record]) -> bool:
    """Return whether many summary words occur in their source only in a different case."""
    mismatch_count = word_count = 0
    for record in records:
        source_words = set(_WORD.findall(record.source[:MAX_SOURCE_CHARACTERS]))
        folded_words, summary_words = {*map(fold_case, source_words)}, _WORD.findall(record.summary)
        mismatch_count += sum(
            word not in source_words and fold_case(word) in folded_words for word in summary_words
        )
        word_count += len(summary_words)
    return mismatch_count >= max(MIN_MISMATCH_FRACTION * word_count, MIN_MISMATCH_COUNT)


class Casing(msgspec.Struct):
    """A truecasing model: a style per feature key, and per-word exceptions ("of" in titles)."""

    styles: dict[str, str] = {}
    exceptions: dict[str, str] = {}

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> Casing:
        """Learn the styles and the exceptions from the source-summary pairs in `records`."""
        observations = Counter(
            (match[0], features)
            for record in records
            for match, features in _extract_features(
                " ".join(record.summary.split()), record.source
            )
        )
        style_scores: dict[str, Counter[str]] = defaultdict(Counter)
        # Weight by the square root of the count, so that frequent function words do not dominate.
        for (word, features), count in observations.items():
            matching_styles = [
                name for name, apply in _STYLES.items() if apply(features.source_form) == word
            ]
            for key in features.style_keys:
                style_scores[key].update(dict.fromkeys(matching_styles, isqrt(count)))
        casing = cls()
        for key, scores in sorted(style_scores.items()):
            if scores[best_style := max(_STYLES, key=scores.__getitem__)] > 2:
                casing.styles[key] = best_style
        form_counts: dict[str, Counter[str]] = defaultdict(Counter)
        correct_counts: Counter[str] = Counter()
        for (word, features), count in observations.items():
            form_counts[features.exception_key][word] += count
            if casing._apply_style(features) == word:
                correct_counts[features.exception_key] += count
        for key, counts in sorted(form_counts.items()):
            word, count = counts.most_common(1)[0]
            # The margin prevents exceptions caused by a few summaries in a different style.
            if count >= 2 * correct_counts[key] + 2:
                casing.exceptions[key] = word
        return casing

    def _apply_style(self, features: _WordFeatures) -> str:
        style = next(filter(None, map(self.styles.get, features.style_keys)), "source")
        return _STYLES.get(style, str)(features.source_form)

    def restore_case(self, summary: str, source: str) -> str:
        """Truecase the lowercase `summary`, using the word forms in `source`."""
        segments: list[str] = []
        end = 0
        for match, features in _extract_features(summary, source):
            cased_word = self.exceptions.get(features.exception_key) or self._apply_style(features)
            segments += summary[end : match.start()], cased_word
            end = match.end()
        return "".join(segments) + summary[end:]
