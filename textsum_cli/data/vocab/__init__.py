"""Vocabularies, which convert between text and token ids.

Out-of-vocabulary tokens get extended ids, starting at `len(vocab)`, for the copy mechanism.
"""

from __future__ import annotations  # or else a NamedTuple would import NumPy

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import regex
lazy import numpy as np

from textsum_cli.data.vocab.casing import Casing, fold_case
from textsum_cli.storage import Header
from textsum_cli.text import UNSPACED_CHARACTERS
lazy from textsum_cli.data.vocab.word_boundaries import find_word_boundaries

SPECIAL_TOKENS = ("<pad>", "<unk>", "<s>", "</s>")
PAD, UNK, BOS, EOS = range(len(SPECIAL_TOKENS))
MODEL_FILE, TOKENIZER_FILE = "sentencepiece.model", "tokenizer.json"
HIGH_UNKNOWN_RATE = 0.1  # the warning threshold for the fraction of unknown tokens
RARE_WORD_PLACEHOLDERS = (" <unk>", " UNK")  # in Gigaword

UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED_CHARACTERS}]")
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_NON_SPACE = re.compile(r"\S")
_WORD_OR_CHARACTER = regex.compile(f" ?[^ {UNSPACED_CHARACTERS}]+|.")


def normalize_text(text: str) -> str:
    """Collapse whitespace, which is the only lossy step of encoding, and add a prefix space.

    With the prefix space, the first word has the same token as in mid-sentence, so that it can
    be copied. For the same reason, text that starts in an unspaced script gets no prefix space.
    """
    text = " ".join(text.split())
    return text if not text or UNSPACED_CHARACTER.match(text) else " " + text


# The tokenization functions of `ListVocabulary`. The keys are stored in vocab.json.
SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "spaces": lambda text: [" " + word for word in text.split()],
    "scripts": lambda text: _WORD_OR_CHARACTER.findall(normalize_text(text)),
    "characters": lambda text: list(normalize_text(text).lstrip()),
}


def decode_piece(piece: str) -> bytes:
    """Return the UTF-8 text of a SentencePiece token, which may be a single byte."""
    match = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace("\u2581", " ").encode()


class EncodedText(NamedTuple):
    """The token ids of a text, with its out-of-vocabulary tokens."""

    ids: np.ndarray  # the extended id len(vocab) + i refers to unknown[i]
    unknown_tokens: list[str]
    full_length: int  # the token count before truncation
    is_sentence_truncated: bool = (
        False  # whether a sentence limit truncated the text before encoding
    )
    document: str | None = None  # if `ids` are a prompt, the text that it retains of the document

    @property
    def is_truncated(self) -> bool:
        return self.full_length > len(self.ids)


def count_unknown(ids: np.ndarray, vocab_size: int) -> int:
    """Count the elements of `ids` that are UNK or extended ids."""
    return int(np.count_nonzero((ids >= vocab_size) | (ids == UNK)))


class SourceTemplate(msgspec.Struct):
    """The native ids before and after the text of an encoder-decoder's source."""

    prefix: list[int]
    suffix: list[int]
    language: str | None = None  # the language code among them, if --language selected it


class TokenizerConfig(msgspec.Struct, omit_defaults=True):
    """The special token ids (in native numbering) and the text options of a pretrained model.

    The stored JSON keys and their order are inputs to the vocabulary fingerprint.
    """

    vocab_size: int = msgspec.field(name="size")
    pad_token_id: int = msgspec.field(name="pad")
    unk_token_id: int = msgspec.field(name="unknown")
    decoder_start_token_id: int = msgspec.field(name="start")  # the first decoder input
    eos_token_id: int = msgspec.field(name="end")
    bos_token_id: int | None = msgspec.field(name="opening")  # prepended to summaries
    task_prefix: str = msgspec.field(name="prefix")  # the task prefix, prepended to sources
    clean_up_tokenization_spaces: bool = msgspec.field(
        name="tidy"
    )  # whether decoding removes the space in " ." and " n't"
    source_template: SourceTemplate | None = None  # unless it is bos_token_id and eos_token_id

    def get_source_template(self) -> SourceTemplate:
        prefix = [] if self.bos_token_id is None else [self.bos_token_id]
        return self.source_template or SourceTemplate(prefix, [self.eos_token_id])


class ChatConfig(msgspec.Struct):
    """How a decoder-only model is prompted. It is not part of the vocabulary fingerprint."""

    template: str | None  # the Jinja source, or None for a base model
    special_tokens: dict[str, str]  # the template's variables, such as bos_token
    extra_end_ids: list[int]  # the end tokens besides eos_token_id, in native numbering


class VocabHeader(Header):
    FILE: ClassVar[str] = "vocab.json"
    FORMAT: ClassVar[str] = "textsum vocabulary"

    kind: str
    fingerprint: str
    splitter: str | None = None
    tokens: list[str] | None = None
    tokenizer_config: TokenizerConfig | None = msgspec.field(default=None, name="roles")
    casing: Casing | None = None
    added_tokens: list[str] | None = None
    chat_config: ChatConfig | None = None
    prompt: str | None = None


def get_base_fingerprint(fingerprint: str) -> str:
    """Return the fingerprint that the vocabulary has without its added tokens."""
    return fingerprint.partition("+")[0]


def _hash_json(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]


class Vocabulary(ABC):
    """The interface of word, character, subword and pretrained vocabularies."""

    kind: str
    tokens: list[str]  # indexed by id, starting with SPECIAL_TOKENS and ending with `added_tokens`
    added_tokens: list[str] | None = None  # None unless the vocabulary is extended
    start_token: int | None = None  # the id prepended to every text, if any
    decoder_start_id = BOS  # the token whose embedding the decoder reads for BOS
    extra_end_ids: tuple[int, ...] = ()  # the tokens besides EOS that end a summary
    added_token_count = 0  # the number of special and prefix tokens that `encode_source` adds
    language: str | None = None  # the code that --language selected, if the tokenizer has codes
    casing: Casing | None = None  # if set, text is case-folded before tokenization
    prompt: str | None = None  # the default prompt, which a fine-tuned model was trained with
    chat_config: ChatConfig | None = None
    is_decoder_only = False  # whether a source and its summary share the model's positions
    generates_reasoning = False  # whether each reply starts with reasoning, which `decode` omits

    def __len__(self) -> int:
        return len(self.tokens)

    def __str__(self) -> str:
        case_suffix = ", in lower case" if self.casing else ""
        return f"{self.kind}, {len(self):,} entries{case_suffix}, fingerprint {self.fingerprint}"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that determines the ids of a text."""
        fields = [self.tokens[: self.base_size], self._get_fingerprint_data()]
        base = _hash_json([*fields, "folded"] if self.casing else fields)
        return base if self.added_tokens is None else f"{base}+{_hash_json(self.added_tokens)[:8]}"

    @property
    def base_size(self) -> int:
        """The number of tokens, excluding `added_tokens`."""
        return len(self) - len(self.added_tokens or ())

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.added_tokens or (), self.base_size)}

    def add_tokens(self, tokens: Sequence[str]) -> None:
        """Append `tokens`. The ids of the existing tokens do not change."""
        self.tokens = [*self.tokens, *tokens]
        self.added_tokens = [*(self.added_tokens or ()), *tokens]
        for cached_name in ("fingerprint", "_added_ids"):
            vars(self).pop(cached_name, None)

    def is_lossless(self, text: str) -> bool:
        """Whether the ids of `text` alone determine it, apart from whitespace and folded case."""
        return not self.find_missing_tokens(text)

    def find_missing_tokens(self, text: str) -> list[str]:
        """Return the tokens that `add_tokens` must add to make `text` lossless."""
        return self.encode(text).unknown_tokens

    def has_same_base(self, other: Vocabulary) -> bool:
        """Whether the ids below `base_size` have the same meaning in `other`."""
        return get_base_fingerprint(self.fingerprint) == get_base_fingerprint(other.fingerprint)

    def _reduce_with_arguments(self, *arguments: object) -> tuple:
        """Return a value for `__reduce__` that calls the constructor with `arguments`."""
        state = self.casing, self.added_tokens, self.prompt
        return type(self), arguments, state, None, None, restore_state

    def encode(
        self, text: str, max_length: int | None = None, unknown_tokens: Sequence[str] = ()
    ) -> EncodedText:
        """Encode `text`, truncated to `max_length` tokens.

        The `unknown_tokens` already have extended ids, and new out-of-vocabulary tokens get
        the subsequent ids. This lets a summary share the extended ids of its source.
        """
        tokenized = self._tokenize_text(fold_case(text) if self.casing else text)
        return self._create_encoded_text(*tokenized, max_length, unknown_tokens)

    def _create_encoded_text(
        self,
        ids: np.ndarray,
        oov_tokens: list[str],
        max_length: int | None,
        unknown_tokens: Sequence[str] = (),
    ) -> EncodedText:
        """Truncate the result of `_tokenize_text`, and replace each UNK by an extended id."""
        full_length = len(ids)
        ids = ids[:max_length]
        if not oov_tokens:
            return EncodedText(ids, list(unknown_tokens), full_length)
        extended_ids = {token: i for i, token in enumerate(unknown_tokens, len(self))}
        for position, token in zip(np.flatnonzero(ids == UNK), oov_tokens, strict=False):
            ids[position] = self._added_ids.get(token) or extended_ids.setdefault(
                token, len(self) + len(extended_ids)
            )
        return EncodedText(ids, list(extended_ids), full_length)

    def encode_source(self, text: str, max_length: int | None = None) -> EncodedText:
        return self.encode(text, max_length)

    def encode_sources(
        self, texts: Sequence[str], max_length: int | None = None
    ) -> list[EncodedText]:
        return [self.encode_source(text, max_length) for text in texts]

    def encode_pairs(
        self,
        sources: Sequence[str],
        summaries: Sequence[str],
        max_source_length: int,
        max_summary_length: int,
        uses_kernel: bool = False,
    ) -> list[tuple[EncodedText, EncodedText]]:
        """Apply `encode_source` and `encode_summary` to each of `sources` and its summary.

        `uses_kernel` allows loading numba, which only a large corpus repays. The ids are the same.
        """
        return [
            (source, self.encode_summary(summary, max_summary_length, source))
            for source, summary in zip(
                self.encode_sources(sources, max_source_length), summaries, strict=True
            )
        ]

    def encode_message(self, parts: Sequence[str]) -> np.ndarray:
        """Return the source ids of a filled prompt, whose odd `parts` are its fields' values."""
        return self.encode_source("".join(parts)).ids

    def drop_last_tokens(self, text: str, token_count: int) -> str:
        """Return a proper prefix of `text` with about `token_count` fewer tokens."""
        ids = self.encode(text).ids[:-token_count].tolist()
        for end in range(len(ids), len(ids) - 4, -1):  # skips a partial UTF-8 sequence
            if not (retained := self._detokenize_ids(ids[: max(end, 0)], ())).endswith("\ufffd"):
                break
        # Detokenization may change whitespace, so the other characters are counted.
        character_count = min(len("".join(retained.split())), len("".join(text.split())) - 1)
        matches = islice(_NON_SPACE.finditer(text), max(character_count, 0))
        return text[: max((match.end() for match in matches), default=0)]

    def encode_summary(self, text: str, max_length: int, source: EncodedText) -> EncodedText:
        return self.encode(text, max_length, source.unknown_tokens)

    def decode(self, ids: Iterable[int], unknown_tokens: Sequence[str] = ()) -> str:
        """Convert `ids` to text. Extended ids are resolved with `unknown_tokens`."""
        return " ".join(self._detokenize_ids(ids, unknown_tokens).split())

    def find_word_boundaries(self, source: EncodedText) -> np.ndarray:
        """Return the word boundary flags of each token of `source`."""
        tokens = self._get_source_tokens(source)
        return find_word_boundaries([token.replace("\u2581", " ") for token in tokens])

    def get_token_bytes(self) -> list[bytes]:
        """Return the UTF-8 text of each id, with its spaces. Control tokens have none."""
        tokens = self.tokens[len(SPECIAL_TOKENS) :]
        return [b"", b" <unk>", b"", b"", *map(decode_piece, tokens)]

    def get_token_labels(self, ids: Iterable[int], unknown_tokens: Sequence[str]) -> list[str]:
        """Return a display string for each id: its decoded text, or the special token's name."""
        return [self.decode([i], unknown_tokens) or "".join(SPECIAL_TOKENS[i : i + 1]) for i in ids]

    def _get_source_tokens(self, source: EncodedText) -> list[str]:
        """Return one string per id of `source`, which is empty for PAD, BOS and EOS."""
        return [
            "".join(self._convert_ids_to_tokens([i], source.unknown_tokens))
            for i in source.ids.tolist()
        ]

    def _build_header(self, **fields: Any) -> VocabHeader:
        return VocabHeader(
            kind=self.kind,
            fingerprint=self.fingerprint,
            casing=self.casing,
            added_tokens=self.added_tokens,
            chat_config=self.chat_config,
            prompt=self.prompt,
            **fields,
        )

    def _convert_ids_to_tokens(
        self, ids: Iterable[int], unknown_tokens: Sequence[str]
    ) -> list[str]:
        size = len(self)
        return [
            unknown_tokens[i - size] if i >= size else self.tokens[i] if i != UNK else " <unk>"
            for i in ids
            if i not in (PAD, BOS, EOS)
        ]

    @abstractmethod
    def _tokenize_text(self, text: str) -> tuple[np.ndarray, list[str]]:
        """Return the ids of `text`, and the original token for each UNK in them."""

    @abstractmethod
    def _detokenize_ids(self, ids: Iterable[int], unknown_tokens: Sequence[str]) -> str:
        """Return the text of `ids`, without whitespace normalization."""

    @abstractmethod
    def _get_fingerprint_data(self) -> object:
        """Return the JSON-serializable state, other than `tokens`, that affects tokenization."""

    @abstractmethod
    def save(self, directory: Path) -> None:
        """Write the files that `load_vocabulary` reads from `directory`."""


def restore_state(
    vocab: Vocabulary, state: tuple[Casing | None, list[str] | None, str | None]
) -> None:
    """Set the casing, the added tokens and the prompt of a newly constructed `vocab`."""
    vocab.casing, added_tokens, vocab.prompt = state
    if added_tokens is not None:
        vocab.add_tokens(added_tokens)


class ListVocabulary(Vocabulary):
    """A word or character vocabulary. A word token includes its leading space."""

    def __init__(self, tokens: Iterable[str], splitter: str) -> None:
        self.kind = "char" if splitter == "characters" else "word"
        self.tokens = [*SPECIAL_TOKENS, *tokens]
        self._splitter = splitter
        self._token_to_id = {
            token: i for i, token in enumerate(self.tokens) if i >= len(SPECIAL_TOKENS)
        }

    def _tokenize_text(self, text: str) -> tuple[np.ndarray, list[str]]:
        tokens = SPLITTERS[self._splitter](text)
        ids = np.array([self._token_to_id.get(token, UNK) for token in tokens], dtype=np.int32)
        return ids, [tokens[i] for i in np.flatnonzero(ids == UNK).tolist()]

    def _detokenize_ids(self, ids: Iterable[int], unknown_tokens: Sequence[str]) -> str:
        return "".join(self._convert_ids_to_tokens(ids, unknown_tokens))

    def _get_fingerprint_data(self) -> object:
        return self._splitter

    def save(self, directory: Path) -> None:
        self._build_header(
            splitter=self._splitter, tokens=self.tokens[len(SPECIAL_TOKENS) : self.base_size]
        ).write(directory)
