"""The tokenizer of a pretrained model, renumbered so that SPECIAL_TOKENS have ids 0 to 3."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import regex
from tokenizers import CompiledTokenizer, Encoding, Tokenizer, decoders, models, normalizers
from tokenizers.piece_normalizers import Metaspace

from textsum_cli.data.vocab import (
    BOS,
    EOS,
    SPECIAL_TOKENS,
    TOKENIZER_FILE,
    UNK,
    EncodedText,
    TokenizerConfig,
    Vocabulary,
    decode_piece,
)
from textsum_cli.data.vocab.word_boundaries import find_word_boundaries

# The spaces that `clean_up_tokenization_spaces` removes in transformers, except those before a
# word, as in "batted .300" and "said 'sorry'".
_TOKENIZATION_SPACE = regex.compile(r" (?=[.?!,](?!\w)|(?:n't|'(?:m|s|ve|re))\b)")
# Byte-level BPE writes the other bytes as the characters from U+0100.
_PRINTABLE_BYTES = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_LEVEL_TO_LATIN_1 = dict(enumerate(sorted(set(range(256)) - _PRINTABLE_BYTES), 256))


def _run_tokenizer(tokenizer: CompiledTokenizer, text: str) -> Encoding:
    # With encode_special_tokens, a literal "</s>" is tokenized as regular text.
    return tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True)


def _split_at_characters(text: str, characters: Iterable[str]) -> list[str]:
    """Split `text` into segments. Those at odd indices are one of `characters`."""
    character_class = regex.escape("".join(sorted(set(text).intersection(characters))))
    return regex.split(f"([{character_class}])", text) if character_class else [text]


class ParsedTokenizer:
    """The text of a tokenizer.json, parsed and compiled. That takes 0.3 s, so it is done once."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.specification = specification = Tokenizer.from_str(text)
        specification.truncation = specification.padding = None
        if isinstance(specification.model, models.Unigram) and isinstance(
            metaspace := specification.piece_normalizer, Metaspace
        ):
            # transformers splits at whitespace for every T5, whatever tokenizer.json specifies.
            metaspace.whitespace_match = "any_unicode"
            specification.piece_normalizer = metaspace
        self.compiled = specification.compile()

    def __reduce__(self) -> tuple:
        return ParsedTokenizer, (self.text,)


class PretrainedVocabulary(Vocabulary):
    """A vocabulary backed by a Hugging Face tokenizer.

    `native_ids[i]` is the pretrained model's id, and thus its embedding row, for textsum's id i.
    BART's decoder start token is its EOS, and T5's is its padding token. BOS therefore duplicates
    another row. `duplicate_ids` lists all such ids, which the output layer must never predict.

    Once extended, the vocabulary is verbatim: added tokens, which are characters, bypass the
    tokenizer's normalization, and decoding removes no spaces.
    """

    kind = "pretrained"

    def __init__(self, parsed: ParsedTokenizer, config: TokenizerConfig) -> None:
        self._parsed, self.tokenizer_json, self.config = parsed, parsed.text, config
        self._specification = specification = parsed.specification
        self._tokenizer = tokenizer = parsed.compiled
        # transformers ignores this setting for BPE, whose tokens record every space.
        self._removes_spaces = config.clean_up_tokenization_spaces and not isinstance(
            specification.model, models.BPE
        )
        self._count_letters = cache(lambda i: sum(map(str.isalpha, tokenizer.decode([i]))))
        special_ids = [
            config.pad_token_id,
            config.unk_token_id,
            config.decoder_start_token_id,
            config.eos_token_id,
        ]
        reserved_ids = {config.pad_token_id, config.unk_token_id, config.eos_token_id}
        regular_ids = [i for i in range(config.vocab_size) if i not in reserved_ids]
        self.native_ids = np.array(special_ids + regular_ids)
        self.duplicate_ids = [
            i
            for i in range(EOS)
            if i == BOS or special_ids[i] in (config.eos_token_id, *special_ids[:i])
        ]
        self.tokenizer_size = tokenizer.get_vocab_size()  # the model may have more or fewer rows
        self._native_to_id = np.full(max(config.vocab_size, self.tokenizer_size), UNK, np.int32)
        unique_ids = np.delete(np.arange(len(self.native_ids)), self.duplicate_ids)
        self._native_to_id[self.native_ids[unique_ids]] = unique_ids
        self.tokens = [*SPECIAL_TOKENS, *(tokenizer.id_to_token(i) or "" for i in regular_ids)]
        special_tokens = [i for i, token in tokenizer.added_tokens.items() if token.special]
        self._control_ids = {
            *range(len(SPECIAL_TOKENS)),
            *self._native_to_id[special_tokens].tolist(),
        }
        self.decoder_start_id = int(self._native_to_id[config.decoder_start_token_id])
        self.start_token = (
            None if config.bos_token_id is None else int(self._native_to_id[config.bos_token_id])
        )
        self._start_ids = np.array([] if self.start_token is None else [self.start_token], np.int32)
        template = config.get_source_template()
        self.language = template.language
        self._prefix_ids = self._native_to_id[template.prefix]
        self._suffix_ids = self._native_to_id[template.suffix]
        self._template_length = len(template.prefix) + len(template.suffix)
        task_length = len(self._encode_natively(config.task_prefix.strip()))
        self.added_token_count = self._template_length + task_length

    def get_native_token(self, native_id: int) -> str:
        return self._tokenizer.id_to_token(native_id) or ""

    def __reduce__(self) -> tuple:
        """Support pickling, for the worker processes of `preprocess`."""
        return self._reduce_with_arguments(self._parsed, self.config)

    @cached_property
    def _segment_tokenizer(self) -> CompiledTokenizer:
        """A tokenizer for the text between added tokens, which neither adds nor strips spaces."""
        specification = Tokenizer.from_str(self.tokenizer_json)
        specification.truncation = specification.padding = None
        if isinstance(normalizer := specification.normalizer, normalizers.Sequence):
            steps = (normalizer[i] for i in range(len(normalizer)))
            specification.normalizer = normalizers.Sequence(
                [step for step in steps if not isinstance(step, normalizers.Strip)]
            )
        if isinstance(specification.piece_normalizer, Metaspace):
            specification.piece_normalizer = Metaspace(prepend="never")
            specification.decoder = decoders.Sequence(
                [decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="never")]
            )
        else:
            specification.piece_normalizer = None
        return specification.compile()

    def _convert_native_ids(self, encoding: Encoding) -> np.ndarray:
        ids = self._native_to_id[encoding.ids]
        ids[ids <= EOS] = UNK  # Unigram models also list the special tokens as regular pieces
        return ids

    def _encode_natively(self, text: str) -> np.ndarray:
        return self._convert_native_ids(_run_tokenizer(self._tokenizer, text))

    def _encode_segment(self, segment: str) -> np.ndarray:
        return self._convert_native_ids(_run_tokenizer(self._segment_tokenizer, segment))

    def _decode_segment(self, ids: Sequence[int] | np.ndarray) -> str:
        return self._segment_tokenizer.decode(self.native_ids[ids].tolist())

    def _encode_verbatim(self, text: str) -> np.ndarray:
        text = " ".join(text.split())
        if text and self._specification.piece_normalizer is not None:
            text = " " + text
        parts = [
            [self._added_ids[segment]] if i % 2 else self._encode_segment(segment)
            for i, segment in enumerate(_split_at_characters(text, self._added_ids))
        ]
        return np.concatenate(parts).astype(np.int32)

    def _tokenize_text(self, text: str) -> tuple[np.ndarray, list[str]]:
        is_extended = self.added_tokens is not None
        return self._encode_verbatim(text) if is_extended else self._encode_natively(text), []

    def is_lossless(self, text: str) -> bool:
        return self.decode(self.encode(text).ids.tolist()) == " ".join(text.split())

    def _is_segment_lossless(self, segment: str) -> bool:
        return self._decode_segment(self._encode_segment(segment)) == segment

    def find_missing_tokens(self, text: str) -> list[str]:
        tokens: list[str] = []
        pending = _split_at_characters(" ".join(text.split()), self._added_ids)[::2]
        while pending:
            if self._is_segment_lossless(segment := pending.pop()):
                continue
            if " " in segment:
                pending += segment.split()
                continue
            characters = [c for c in dict.fromkeys(segment) if not self._is_segment_lossless(c)]
            # Otherwise a sequence is lost, such as a letter with a combining accent, or "</s>".
            characters = characters or [min(segment, key=str.isalnum)]
            tokens += characters
            pending += _split_at_characters(segment, characters)[::2]
        return tokens

    def has_same_base(self, other: Vocabulary) -> bool:
        """Compare tokens and roles: the text of tokenizer.json changes with its settings."""
        return (
            isinstance(other, PretrainedVocabulary)
            and self.config
            == msgspec.structs.replace(
                other.config,
                clean_up_tokenization_spaces=self.config.clean_up_tokenization_spaces,
            )
            # An id that the tokenizer does not use has an empty token.
            and all(
                token == other_token or not (token and other_token)
                for token, other_token in zip(
                    self.tokens[: self.base_size], other.tokens, strict=False
                )
            )
        )

    def _build_source(self, text: str, text_ids: np.ndarray, max_length: int | None) -> EncodedText:
        """Add the source template to `text_ids`, truncated to `max_length` ids in total."""
        if not text.strip():
            return self.encode("")
        retained_ids = text_ids[: max_length and max(max_length - self._template_length, 0)]
        ids = np.concatenate([self._prefix_ids, retained_ids, self._suffix_ids]).astype(np.int32)
        return EncodedText(ids, [], len(text_ids) + self._template_length)

    def encode_source(self, text: str, max_length: int | None = None) -> EncodedText:
        return self._build_source(text, self.encode(self.config.task_prefix + text).ids, max_length)

    def encode_message(self, parts: Sequence[str]) -> np.ndarray:
        """The prompt replaces the task prefix."""
        text = "".join(parts)
        return self._build_source(text, self.encode(text).ids, None).ids

    def encode_sources(
        self, texts: Sequence[str], max_length: int | None = None
    ) -> list[EncodedText]:
        """Encode `texts` in parallel, unless the vocabulary is extended."""
        if self.added_tokens is not None:
            return super().encode_sources(texts, max_length)
        encodings = self._tokenizer.encode_batch(
            [self.config.task_prefix + text for text in texts],
            add_special_tokens=False,
            encode_special_tokens=True,
        )
        return [
            self._build_source(text, self._convert_native_ids(encoding), max_length)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def encode_summary(self, text: str, max_length: int, source: EncodedText) -> EncodedText:
        text_ids = self.encode(text.strip()).ids
        ids = np.concatenate([self._start_ids, text_ids]) if len(text_ids) else text_ids
        return EncodedText(ids[:max_length], [], len(ids))

    def _detokenize_ids(self, ids: Iterable[int], unknown_tokens: Sequence[str]) -> str:
        if self.added_tokens is None:
            text = self._tokenizer.decode(self.native_ids[list(ids)].tolist())
            return _TOKENIZATION_SPACE.sub("", text) if self._removes_spaces else text
        return "".join(
            "".join(self.tokens[i] for i in run) if is_added else self._decode_segment(list(run))
            for is_added, run in groupby(ids, self.base_size.__le__)
        )

    def _get_token_texts(self, ids: Iterable[int]) -> list[str]:
        """Return each token with its leading space. A byte-level token stays in its alphabet."""
        return [
            "" if i in self._control_ids else self.tokens[i].replace("▁", " ").replace("Ġ", " ")
            for i in ids
        ]

    def get_token_bytes(self) -> list[bytes]:
        is_byte_level = "ByteLevel" in repr(self._specification.decoder)
        texts = [
            token.translate(_BYTE_LEVEL_TO_LATIN_1).encode("latin-1", "replace")
            if is_byte_level and i < self.base_size
            else decode_piece(token)
            for i, token in enumerate(self.tokens)
        ]
        return [b"" if i in self._control_ids else text for i, text in enumerate(texts)]

    def find_word_boundaries(self, source: EncodedText) -> np.ndarray:
        boundaries = find_word_boundaries(self._get_token_texts(source.ids.tolist()))
        if source.ids[-1] == EOS:  # a whole source: exclude the start token and the task prefix
            boundaries[: self.added_token_count - len(self._suffix_ids)] = 0
        return boundaries

    def compute_unencodable_fraction(self, text: str) -> float:
        """Return the fraction of letters that are encoded as UNK or split into byte tokens.

        Only the first 2,000 characters of `text` are checked.
        """
        text = text[:2000]
        if text.isascii():
            return 0.0
        # A token that contains only part of a UTF-8 sequence decodes to no letters.
        ids = [
            i for i in _run_tokenizer(self._tokenizer, text).ids if i != self.config.unk_token_id
        ]
        letter_count = sum(map(str.isalpha, text))
        return max(letter_count - sum(map(self._count_letters, ids)), 0) / max(letter_count, 8)

    def _get_fingerprint_data(self) -> object:
        return [self.config, hashlib.sha256(self.tokenizer_json.encode()).hexdigest()]

    def save(self, directory: Path) -> None:
        self._build_header(tokenizer_config=self.config).write(directory)
        (directory / TOKENIZER_FILE).write_bytes(self.tokenizer_json.encode())
