"""Tokenization and n-gram counts for metrics, in any Unicode script."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import regex
lazy from nltk.stem.porter import PorterStemmer  # slow to import

from textsum_cli.metrics.separators import replace_separators
from textsum_cli.text import UNSPACED_SCRIPTS

type Span = tuple[int, int]  # start and end character offsets

_ASCII_TOKEN = re.compile(r"[a-z0-9]+")
# One character of an unspaced script with its combining marks, or an alphanumeric sequence.
TOKEN_PATTERN = regex.compile(
    rf"[[\p{{L}}\p{{N}}]&&[{UNSPACED_SCRIPTS}]]\p{{M}}*"
    rf"|[\p{{L}}\p{{N}}][[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]*",
    regex.VERSION1,
)
# Soft hyphens, joiners and variation selectors are removed before tokenization.
_IGNORABLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\u200b]", regex.VERSION1)

NGRAM_ORDERS = (1, 2, 3)
_TERM_LENGTH = 6


@cache
def _get_stemmer() -> Any:
    return PorterStemmer()


@lru_cache(maxsize=200_000)
def _stem_word(word: str) -> str:
    return str(_get_stemmer().stem(word))


def normalize_text(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def tokenize_text(text: str, stem: bool, ascii_only: bool) -> list[str]:
    """Match rouge-score's tokenizer on ASCII text, and on any text if `ascii_only` is set."""
    if ascii_only or text.isascii():
        tokens = _ASCII_TOKEN.findall(text.lower())
    else:
        text = unicodedata.normalize("NFKC", _IGNORABLE.sub("", text))
        tokens = TOKEN_PATTERN.findall(text.casefold())
    if stem:
        return [
            _stem_word(token) if len(token) > 3 and token.isascii() else token for token in tokens
        ]
    return tokens


tokenize_with_stemming = partial(tokenize_text, stem=True, ascii_only=False)
tokenize_without_stemming = partial(tokenize_text, stem=False, ascii_only=False)


def list_terms(text: str) -> list[str]:
    """Return the tokens of `text`, truncated to a prefix as a stem for any language."""
    return [token[:_TERM_LENGTH] for token in tokenize_without_stemming(text)]


def iterate_ngrams[T](tokens: Sequence[T], order: int) -> Iterator[tuple[T, ...]]:
    return zip(*(tokens[i:] for i in range(order)), strict=False)


def has_tokens(text: str) -> bool:
    """Return whether `text` has a letter or a digit outside its sentence separators."""
    return TOKEN_PATTERN.search(replace_separators(text)) is not None


def is_mostly_non_ascii(text: str) -> bool:
    if text.isascii():
        return False
    letters = [character for character in text if character.isalpha()]
    return 2 * sum(letter.isascii() for letter in letters) < len(letters)


def _list_ngrams(tokens: Sequence[str]) -> list[list[tuple[str, ...]]]:
    """Return the n-grams of `tokens` for each of `NGRAM_ORDERS`."""
    return [list(iterate_ngrams(tokens, order)) for order in NGRAM_ORDERS]


def count_novel_ngrams(tokens: Sequence[str], source_tokens: list[str]) -> list[tuple[int, int]]:
    """Return (n-grams absent from `source_tokens`, all n-grams) for each of `NGRAM_ORDERS`."""
    counts = []
    for order, ngrams in zip(NGRAM_ORDERS, _list_ngrams(tokens), strict=True):
        novel_ngrams = set(ngrams).difference(iterate_ngrams(source_tokens, order))
        counts.append((sum(ngram in novel_ngrams for ngram in ngrams), len(ngrams)))
    return counts


def count_repeated_ngrams(tokens: Sequence[str]) -> list[tuple[int, int]]:
    """Return (duplicate n-grams, all n-grams) for each of `NGRAM_ORDERS`."""
    return [(len(ngrams) - len(set(ngrams)), len(ngrams)) for ngrams in _list_ngrams(tokens)]
