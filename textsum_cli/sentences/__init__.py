"""Sentence splitting, for any language, for chat lines and lists, and for tokenized text."""

lazy from importlib.metadata import version

import regex

from textsum_cli.sentences.languages import (
    ends_with_prefix_abbreviation,
    is_english,
    normalize_language,
)
from textsum_cli.sentences.lines import has_terminal_punctuation, split_blocks
from textsum_cli.sentences.punctuation import split_at_punctuation
from textsum_cli.text import count_words, truncate_words

__all__ = [
    "close_quotation",
    "close_sentence",
    "cut_sentence",
    "drop_incomplete_sentence",
    "fit_sentences",
    "get_splitter_signature",
    "has_terminal_punctuation",
    "is_english",
    "normalize_language",
    "split_sentences",
    "truncate_sentences",
]

# Increment this with any change to the rules of this package, since they affect ROUGE-Lsum.
RULES_VERSION = 2

_OPENING_QUOTE = regex.compile(r'(?<!\S)"\S')
_CJK_END = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}].{0,12}\Z", regex.REVERSE)
_INDIC_END = regex.compile(r"[\p{Devanagari}\p{Bengali}]\Z", regex.REVERSE)


def split_sentences(text: str, language: str | None = None) -> list[str]:
    """Return the sentences of `text` with their whitespace, so that they concatenate to `text`.

    `language` is a code or tag, such as `de` or `pt-BR`. If it is None, it is detected.
    """
    if language is not None:
        language = normalize_language(language)
    if "\n" not in text and "\r" not in text and "\u2028" not in text and "\u2029" not in text:
        return split_at_punctuation(text, text, language)
    return [
        sentence
        for block in split_blocks(text)
        for sentence in split_at_punctuation(block, text, language)
    ]


def drop_incomplete_sentence(text: str, language: str | None = None) -> str:
    """Remove the last sentence if it has no terminal punctuation and is not the only sentence."""
    sentences = split_sentences(text, language)
    if len(sentences) < 2 or has_terminal_punctuation(sentences[-1]):
        return text
    return "".join(sentences[:-1]).rstrip()


def fit_sentences(
    text: str, max_words: int | None, max_sentences: int | None, language: str | None = None
) -> tuple[str, int]:
    """Return the longest prefix of complete sentences within the limits, and their number.

    A line without terminal punctuation, such as a heading, counts as part of the next sentence.
    """
    offset = end = word_count = sentence_count = 0
    for sentence in split_sentences(text, language):
        offset += len(sentence)
        word_count += count_words(sentence)
        if sentence_count == max_sentences or (max_words is not None and word_count > max_words):
            break
        if has_terminal_punctuation(sentence) and not ends_with_prefix_abbreviation(sentence):
            end, sentence_count = offset, sentence_count + 1
    return text[:end].rstrip(), sentence_count


def close_quotation(text: str) -> str:
    """Append the closing mark of a quotation that is open at the end of `text`."""
    if text.rfind("“") > text.rfind("”") and "„" not in text:
        return text + "”"
    is_open = text.count('"') % 2 and _OPENING_QUOTE.match(text, text.rfind('"'))
    return text + '"' if is_open else text


def close_sentence(text: str) -> str:
    """End `text` with the full stop of its script, unless it has terminal punctuation."""
    if not has_terminal_punctuation(text):
        text += "。" if _CJK_END.search(text) else "।" if _INDIC_END.search(text) else "."
    return close_quotation(text)


def cut_sentence(text: str, max_words: int | None) -> str:
    """Return at most `max_words` words of one overlong sentence, marked with an ellipsis."""
    prefix = truncate_words(text, max_words)
    if max_words and count_words(prefix + "…") > max_words:  # it is a word after a Chinese one
        prefix = truncate_words(text, max_words - 1)
    return prefix.rstrip(" ,;:，、；：") + "…"


def truncate_sentences(text: str, max_sentences: int | None, language: str | None = None) -> str:
    """Return the first `max_sentences` sentences, or the object `text` if nothing is removed."""
    if max_sentences is None:
        return text
    sentences = split_sentences(text, language)
    return text if len(sentences) <= max_sentences else "".join(sentences[:max_sentences]).rstrip()


def get_splitter_signature(language: str | None = None) -> str:
    """Return the versions of the rules and of sentencex, and the language, for a signature."""
    code = "auto" if language is None else normalize_language(language)
    return f"rules{RULES_VERSION}-sentencex-{version('sentencex')}-{code}"
