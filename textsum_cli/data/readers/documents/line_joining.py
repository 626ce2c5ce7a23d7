"""Joining hard-wrapped lines, and deciding which line-end hyphens belong to their words."""

import re
from collections.abc import Iterable
from itertools import pairwise

import regex
lazy from simplemma import is_known

from textsum_cli.text import UNSPACED_CHARACTERS

# A noncharacter that replaces a line-end hyphen until the whole document's words are known.
HYPHEN_MARK = "\ufffe"
SOFT_HYPHEN = "\xad"
# Hyphenating typesetters break more than this fraction of words; compounds alone break fewer.
_MIN_HYPHENATED_FRACTION = 0.004
# Below this word count, that fraction is not informative.
_MIN_WORD_COUNT = 250

_UNSPACED = regex.compile(rf"[{UNSPACED_CHARACTERS}]")
_WORD = re.compile(rf"\w++(?:[-{HYPHEN_MARK}]\w++)*+")
# These start or end a hyphenated compound, although the dictionary also has "wellknown".
_COMPOUND_START = re.compile(
    r"well|self|non|anti|half|long|short|high|low|full|cross|real|large|small|open|best|so|then"
    r"|two|three|four|five|seven|eight|nine|first|second|third|(twen|thir|for|fif|six|nine)ty"
)
_COMPOUND_END = re.compile(
    r"known|based|related|called|owned|driven|oriented|specific|free|term|scale|level|old|year"
    r"|month|hour|minute|style|class|profile|quality|friendly|making|than|the"
)


def join_lines(lines: Iterable[str]) -> str:
    """Join the lines of one paragraph. A line-end hyphen becomes HYPHEN_MARK."""
    parts = []
    for line, next_line in pairwise([*filter(None, map(str.strip, lines)), ""]):
        if line[-1] in "-‐" and line[-2:-1].isalnum() and next_line[:1].isalnum():
            parts.append(line[:-1] + HYPHEN_MARK)
        elif (
            not next_line
            or line[-1] == SOFT_HYPHEN
            or (line[-1] in "-–—/" and line[-2:-1].isalnum())
            or _UNSPACED.match(line[-1])
            or _UNSPACED.match(next_line)
        ):
            parts.append(line)
        else:
            parts.append(line + " ")
    return "".join(parts)


def _select_separator(left: str, right: str, vocabulary: set[str], is_hyphenated: bool) -> str:
    """Return the text between `left` and `right`, the parts of a word around a line-end hyphen."""
    prefix, suffix = left.rpartition("-")[2].lower(), right.partition("-")[0].lower()
    if f"{left}-{right}".lower() in vocabulary or not (prefix + suffix).isalpha():
        return "-"
    if prefix + suffix in vocabulary:
        return ""
    if not right[0].islower() and not (left + right).isupper():
        return "-"
    are_words = all(len(x) > 1 and is_known(x, "en") for x in (prefix, suffix))
    is_listed = _COMPOUND_START.fullmatch(prefix) or _COMPOUND_END.fullmatch(suffix)
    if are_words and is_listed and len(suffix) > 2:
        return "-"
    if is_known(prefix + suffix, "en"):
        return "-" if are_words and not is_hyphenated else ""
    if right in ("and", "or"):  # as in "pre- and post-war"
        return "- "
    is_compound = len(prefix) == 1 or (are_words and (left.islower() or len(suffix) > 3))
    return "-" if is_compound or not is_hyphenated else ""


def resolve_hyphens(texts: list[str]) -> list[str]:
    """Replace each HYPHEN_MARK in the `texts` of one document by a hyphen, or remove it."""
    if not (mark_count := sum(text.count(HYPHEN_MARK) for text in texts)):
        return texts
    vocabulary = {word for text in texts for word in _WORD.findall(text.lower())}
    broken_words = [word for word in vocabulary if HYPHEN_MARK in word]
    word_count = sum(text.count(" ") for text in texts)
    is_hyphenated = (
        word_count < _MIN_WORD_COUNT
        or mark_count > max(3, _MIN_HYPHENATED_FRACTION * word_count)
        or any(word.replace(HYPHEN_MARK, "") in vocabulary for word in broken_words)
    )

    def resolve_word(match: re.Match[str]) -> str:
        if HYPHEN_MARK not in (word := match[0]):
            return word
        parts = word.split(HYPHEN_MARK)
        return parts[0] + "".join(
            _select_separator(left, right, vocabulary, is_hyphenated) + right
            for left, right in pairwise(parts)
        )

    return [
        _WORD.sub(resolve_word, text).replace(HYPHEN_MARK, "-") if HYPHEN_MARK in text else text
        for text in texts
    ]
