"""The names in a summary, and whether a source has them in any of their forms."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, lru_cache
from pathlib import Path

import regex
lazy import rjieba
lazy from simplemma.strategies import DefaultDictionaryFactory

from textsum_cli.metrics.quantities import DATE_WORDS
from textsum_cli.metrics.tokens import Span
from textsum_cli.sentences.languages import is_function_word

# An acronym with periods, or a word in a script that has case.
_WORD = regex.compile(r"(?:\p{LC}\.){2,}|(?:\p{Lu}\.)+\p{Lu}(?!\p{LC})|\p{LC}[\p{LC}\p{M}]*")
# Placeholders for unknown words, and the Penn Treebank's escapes for brackets.
_PLACEHOLDER = regex.compile(r"UNK|(?<=[<\[])(?:OOV|Unk)|(?<=-)[LR][RSC]B(?=-)")
# A position after a word or a comma is not the start of a sentence.
_MID_SENTENCE = regex.compile(
    r"(?<=(?:[\p{L}\d,;]|\b(?:Mr|Mrs|Ms|Dr)\.) |\p{Han}|\p{L}-|\p{Ll} \()"
)
_CAPITALIZED_SEQUENCE = regex.compile(
    r"\p{Lu}(?<!\p{LC}.)\p{LC}*+"
    r"(?:(?:[- ]|,? (?:(?:of|for|and|on|the|de|&) ){1,2})\p{Lu}\p{LC}*+){1,9}"
)
_HAN_SEQUENCE = regex.compile(r"\p{Han}{2,}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
# Capitalized words that name nothing.
_NON_NAME_TEXT = """
mr mrs ms dr prof sen rep gov gen lt sgt st jr sens reps president senator governor professor
secretary minister prime chief ceo ceos id tv ok internet am pm usd eur gbp rmb
"""
_NON_NAMES = frozenset(_NON_NAME_TEXT.split()) | DATE_WORDS
_TITLE_CASE_EXCEPTION_TEXT = "about across between into over through under via vs without"
_TITLE_CASE_EXCEPTIONS = frozenset(_TITLE_CASE_EXCEPTION_TEXT.split())
# Each demonym suffix, and the endings of the place name that it may replace.
_DEMONYM_ENDINGS = {
    "ian": ("", "a", "e", "y", "ia"),
    "an": ("", "a", "e", "o", "as"),
    "ese": ("", "a"),
    "i": ("", "ia"),
    "er": ("",),
    "ish": ("",),
    "ic": ("",),
}
_MIN_STEM_LENGTH = 4
_HAN_NAME_TAGS = frozenset({"nr", "nrt", "nrfg", "ns", "nt"})  # people, places and organizations
_HAN_NAME_SUFFIX = re.compile("(?<=..)(?:[省市县縣区區镇鎮村州]|自治区|地区|公司|集团)$")
_MAX_ABBREVIATION_GAP = 4  # the characters that an abbreviation, such as 北大, may skip at a time


@lru_cache(maxsize=100_000)
def _normalize_word(word: str) -> str:
    """Return `word` in lowercase, without accents and periods."""
    letters = word if word.isascii() else unicodedata.normalize("NFKD", word)
    return "".join(filter(str.isalpha, letters)).casefold()


@lru_cache(maxsize=100_000)
def _list_base_forms(word: str, language: str) -> frozenset[str]:
    """Return the forms that the normalized `word` may be an inflection or a demonym of."""
    if language not in ("en", "zh"):  # case endings, as in Путина and Путиным
        return frozenset({word, *(word[:-n] for n in (1, 2) if len(word) - n >= _MIN_STEM_LENGTH)})
    forms = {word, word.removesuffix("s")} if len(word) > 3 else {word}
    return frozenset(forms) | {
        form.removesuffix(suffix) + ending
        for form in forms
        for suffix, endings in _DEMONYM_ENDINGS.items()
        if form.endswith(suffix) and len(form) - len(suffix) >= _MIN_STEM_LENGTH - 1
        for ending in endings
        if len(form) - len(suffix) + len(ending) >= _MIN_STEM_LENGTH
    }


def _read_lines(file_name: str) -> list[str]:
    lines = Path(__file__).with_name(file_name).read_text("utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


@cache
def _load_chinese_common_words() -> frozenset[str]:
    return frozenset(" ".join(_read_lines("chinese_common_words.txt")).split())


@cache
def _load_aliases() -> dict[str, list[str]]:
    """Map each normalized name in aliases.txt to all names of its entity."""
    groups = [line.split(", ") for line in _read_lines("aliases.txt")]
    return {_normalize_word(name): group for group in groups for name in group}


@cache
def _load_dictionary(language: str) -> Mapping[str, str]:
    """Return simplemma's case-sensitive map from word forms to lemmas."""
    try:
        return DefaultDictionaryFactory().get_dictionary("en" if language == "zh" else language)
    except ValueError:  # simplemma lacks the language
        return {}


def _is_proper_noun(word: str, language: str) -> bool:
    """Return whether the dictionary suggests a name, where capitalization is uninformative."""
    if not (dictionary := _load_dictionary(language)):
        return False
    if language == "de":  # all German nouns are capitalized
        return word.lower() not in dictionary and word.title() not in dictionary
    return word.title() in dictionary or not dictionary.get(word.lower(), "").islower()


def _is_headline(sentence: str, language: str) -> bool:
    """Return whether `sentence` is in uppercase, or in title case and without a full stop."""
    if sentence.endswith(".") and not sentence.isupper():
        return False
    content_words = [
        word
        for word in _WORD.findall(sentence)
        if len(word) > 1
        and word not in _TITLE_CASE_EXCEPTIONS
        and not is_function_word(word, language)
    ]
    return len(content_words) > 1 and 4 * sum(map(str.islower, content_words)) < len(content_words)


def _get_initials(sequence: str) -> str:
    return "".join(word[0] for word in _WORD.findall(sequence) if word[0].isupper())


class NameIndex:
    """The names that `source` supports."""

    def __init__(self, source: str, language: str) -> None:
        self._source, self._language = source, language

    @cached_property
    def _words(self) -> set[str]:
        return set(_WORD.findall(" ".join(set(self._source.split()))))

    @cached_property
    def _base_forms(self) -> set[str]:
        words = map(_normalize_word, self._words)
        return {form for word in words for form in _list_base_forms(word, self._language)}

    @cached_property
    def _acronyms(self) -> set[str]:
        """The uppercase words of the source, and `u.s.` in lowercased text, without periods."""
        words = (word for word in self._words if "." in word or word.removesuffix("s").isupper())
        return {
            word.replace(".", "").removesuffix("s" * ("." not in word)).upper() for word in words
        }

    @cached_property
    def _initials(self) -> str:
        return " ".join(set(map(_get_initials, _CAPITALIZED_SEQUENCE.findall(self._source))))

    def _has_name(self, name: str) -> bool:
        """Return whether the source has `name` itself, an inflection of it or its demonym."""
        if " " in name or _HAN_SEQUENCE.match(name):
            return name in self._source or name.lower() in self._source
        acronym = name.replace(".", "").removesuffix("s")
        if acronym.isupper() and len(acronym) > 1:
            if acronym in self._acronyms or acronym in self._initials:
                return True
            if len(acronym) == 2 and not self._source.islower():  # `us` does not support `US`
                return False
        forms = _list_base_forms(_normalize_word(name), self._language)
        return not self._base_forms.isdisjoint(forms)

    def _has_alias(self, name: str) -> bool:
        forms = _list_base_forms(_normalize_word(name), self._language)
        return any(self._has_name(a) for form in forms for a in _load_aliases().get(form, ()))

    def _find_abbreviated_offsets(self, sentence: str) -> set[int]:
        """Return the offsets of the multi-word names whose acronym or alias the source has."""
        offsets: set[int] = set()
        for sequence in _CAPITALIZED_SEQUENCE.finditer(sentence):
            words = [w for w in _WORD.finditer(sentence, *sequence.span()) if w[0][0].isupper()]
            for index, first in enumerate(words):
                for last in words[index + 1 :]:
                    name = sentence[first.start() : last.end()]
                    if _get_initials(name) in self._acronyms or self._has_alias(name):
                        offsets.update(range(first.start(), last.end()))
        return offsets

    def _find_unsupported_words(self, sentence: str) -> Iterator[Span]:
        candidates = [
            match
            for match in _WORD.finditer(sentence)
            if len(match[0]) > 1 and not match[0].islower() and match[0] not in self._words
        ]
        if not candidates:
            return
        language = self._language
        is_headline = language != "zh" and _is_headline(sentence, language)
        is_uppercase_headline = is_headline and sentence.isupper()
        placeholder_spans = {match.span() for match in _PLACEHOLDER.finditer(sentence)}
        abbreviated_offsets = self._find_abbreviated_offsets(sentence)
        for match in candidates:
            word = match[0]
            if (
                match.span() in placeholder_spans
                or match.start() in abbreviated_offsets
                or word.lower() in _NON_NAMES
                or is_function_word(word.lower(), language)
                or sentence.startswith(("'t", "’t"), match.end())
                or self._has_name(word)
                or self._has_alias(word)
            ):
                continue
            has_inner_capital = not word[1:].islower() and not is_uppercase_headline
            is_case_informative = not is_headline and language != "de"
            if (
                has_inner_capital
                or (is_case_informative and _MID_SENTENCE.match(sentence, match.start()))
                or _is_proper_noun(word, language)
            ):
                yield match.span()

    def _has_han_name(self, name: str) -> bool:
        stem = _HAN_NAME_SUFFIX.sub("", name)
        abbreviation = f"\\w{{0,{_MAX_ABBREVIATION_GAP}}}?".join(stem)
        return (
            stem in self._source
            or self._has_alias(name)
            or bool(re.search(abbreviation, self._source))
        )

    def _find_unsupported_han_names(self, sentence: str) -> Iterator[Span]:
        if _KANA.search(sentence):  # the tagger knows only Chinese
            return
        for sequence in _HAN_SEQUENCE.finditer(sentence):
            if sequence[0] in self._source:
                continue
            end = sequence.start()
            for word, tag in rjieba.tag(sequence[0]):
                start, end = end, end + len(word)
                is_name = tag in _HAN_NAME_TAGS and word not in _load_chinese_common_words()
                if is_name and len(word) > 1 and not self._has_han_name(word):
                    yield start, end

    def find_unsupported_names(self, sentence: str) -> list[Span]:
        """Return the spans of the words in `sentence` that are names which the source lacks."""
        return [
            *self._find_unsupported_words(sentence),
            *self._find_unsupported_han_names(sentence),
        ]
