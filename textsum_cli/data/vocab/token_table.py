"""The words and sentence ends in each token, from which a search estimates a text's length."""

from typing import NamedTuple

import numpy as np
import regex

from textsum_cli.data.vocab import EOS, UNK, Vocabulary
from textsum_cli.sentences import has_terminal_punctuation
from textsum_cli.sentences.languages import is_abbreviation
from textsum_cli.text import count_words

# Bit flags of a token.
TERMINATES = 1  # it ends with terminal punctuation
ENDS_SENTENCE = 2  # that punctuation is a full stop, and no abbreviation's
ABBREVIATES = 4  # a period after it may end no sentence
CONTINUES_WORD = 8  # a period before it ends no sentence, as in "cnn.com"

MAX_ABBREVIATION_LENGTH = 5
_FULL_STOP = regex.compile(r""" ?[.。।]["”]?""")
_FINAL_FULL_STOP = regex.compile(r"""(?:^| |(?<=[^\w.]))([\w.]*?)(?<!\.)[.。！？।][^\w.]*$""")


class TokenTable(NamedTuple):
    """What each token adds to a text that ends in a letter."""

    word_counts: np.ndarray  # [vocab]
    flags: np.ndarray  # [vocab]
    full_stop_ids: list[int]
    control_ids: list[int]  # the tokens without text

    @classmethod
    def from_vocab(cls, vocab: Vocabulary) -> TokenTable:
        anchor = vocab.encode("a")
        ids, unknown_tokens = anchor.ids.tolist(), anchor.unknown_tokens
        prefix = vocab.decode(ids, unknown_tokens)
        texts = [vocab.decode([*ids, i], unknown_tokens) for i in range(len(vocab))]
        pieces = [text[len(prefix) :] for text in texts]
        word_counts = np.array([count_words(text) for text in texts]) - count_words(prefix)
        word_counts[UNK] = 1  # also stands for the copied tokens that the vocabulary lacks
        return cls(
            word_counts,
            np.array(list(map(_compute_flags, pieces, word_counts.tolist(), strict=True))),
            [i for i, piece in enumerate(pieces) if _FULL_STOP.fullmatch(piece)],
            [
                i
                for i, piece in enumerate(pieces)
                if i > EOS and not piece and "<" in vocab.tokens[i]
            ],
        )


def _may_abbreviate(word: str) -> bool:
    if word.isdigit():
        return len(word) <= 2  # a list number or an ordinal
    is_short = 0 < len(word) <= MAX_ABBREVIATION_LENGTH
    return is_short and (is_abbreviation(word, "en") or is_abbreviation(word, "de"))


def _compute_flags(piece: str, word_count: int) -> int:
    if has_terminal_punctuation(piece):
        match = _FINAL_FULL_STOP.search(piece)
        is_end = match is not None and not ("." in piece and _may_abbreviate(match[1]))
        return TERMINATES | ENDS_SENTENCE * is_end
    continues_word = not word_count and (piece[:1].isalnum() or piece.startswith(","))
    return ABBREVIATES * _may_abbreviate(piece.strip()) | CONTINUES_WORD * continues_word
