"""Vocabularies backed by a SentencePiece model."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import sentencepiece
lazy from sentencepiece.sentencepiece_model_pb2 import ModelProto

from textsum_cli.data.vocab import (
    MODEL_FILE,
    SPECIAL_TOKENS,
    UNK,
    UNSPACED_CHARACTER,
    EncodedText,
    Vocabulary,
    normalize_text,
)
from textsum_cli.data.vocab.casing import fold_case
lazy from textsum_cli.data.vocab.batch_bpe import BatchEncoder

_MIN_UNSPACED_WORD_LENGTH = 16  # the mean, in characters; longer words rarely repeat
_UNK_BYTES = np.int32(UNK).tobytes()


class _WordCache(dict[str, bytes]):
    """Maps a word to the int32 ids of " " + word, as bytes. Entries are computed on a miss."""

    MAX_ENTRIES, MAX_WORD_LENGTH = 300_000, 40

    def __init__(self, encode_text: Callable[[str], np.ndarray]) -> None:
        self._encode_text = encode_text

    def __missing__(self, word: str) -> bytes:
        id_bytes = self._encode_text(" " + word).tobytes()
        if len(word) <= self.MAX_WORD_LENGTH and len(self) < self.MAX_ENTRIES:
            self[word] = id_bytes
        return id_bytes


class SubwordVocabulary(Vocabulary):
    """A learned or imported SentencePiece model, with SPECIAL_TOKENS renumbered to 0 to 3."""

    def __init__(self, model_proto: bytes, kind: str) -> None:
        self.kind = kind
        self._model_proto = model_proto
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model_proto)
        self._regular_piece_ids = [
            i
            for i in range(len(processor))
            if not (processor.is_control(i) or processor.is_unknown(i))
        ]
        self.tokens = [*SPECIAL_TOKENS, *processor.id_to_piece(self._regular_piece_ids)]
        self._native_to_id = np.full(len(processor), UNK, dtype=np.int32)
        self._native_to_id[self._regular_piece_ids] = np.arange(
            len(SPECIAL_TOKENS), len(self.tokens)
        )
        self._word_cache = _WordCache(self._encode_without_normalization)

    def __reduce__(self) -> tuple:
        """Support pickling, for the worker processes of `preprocess`."""
        return self._reduce_with_arguments(self._model_proto, self.kind)

    def find_missing_tokens(self, text: str) -> list[str]:
        tokens = super().find_missing_tokens(text)
        if self.kind != "sentencepiece":  # only an imported model normalizes text
            return tokens
        return tokens + [
            character
            for character in dict.fromkeys(self.escape_text(text).replace(" ", ""))
            if character not in self._added_ids
            and not self._processor.normalize(character).endswith(character)
        ]

    def add_tokens(self, tokens: Sequence[str]) -> None:
        super().add_tokens(tokens)
        if self.kind != "sentencepiece":
            return
        # User-defined pieces bypass the model's normalization.
        proto = ModelProto.FromString(self._model_proto)
        native_ids = {piece.piece: i for i, piece in enumerate(proto.pieces)}
        self._native_to_id = np.pad(self._native_to_id, (0, len(tokens)))
        for token, token_id in self._added_ids.items():
            if token not in native_ids:
                native_ids[token] = len(proto.pieces)
                proto.pieces.add(piece=token)
            proto.pieces[native_ids[token]].type = ModelProto.SentencePiece.USER_DEFINED
            self._native_to_id[native_ids[token]] = token_id
        self._processor = sentencepiece.SentencePieceProcessor(
            model_proto=proto.SerializeToString()
        )

    @staticmethod
    def escape_text(text: str) -> str:
        """Normalize `text`, and replace U+2581, which SentencePiece interprets as a space.

        The replacement U+2028 is unambiguous, because normalization removes it as whitespace.
        """
        return normalize_text(text).replace("\u2581", "\u2028")

    def _encode_without_normalization(self, text: str) -> np.ndarray:
        native_ids = self._processor.encode(text.replace("\u2581", "\u2028"))
        return self._native_to_id.take(np.fromiter(native_ids, np.intp, len(native_ids)))

    def encode_pairs(
        self,
        sources: Sequence[str],
        summaries: Sequence[str],
        max_source_length: int,
        max_summary_length: int,
        uses_kernel: bool = False,
    ) -> list[tuple[EncodedText, EncodedText]]:
        if not uses_kernel or self.kind != "bpe":
            return super().encode_pairs(sources, summaries, max_source_length, max_summary_length)
        results = self._tokenize_texts([*sources, *summaries])
        create_text = self._create_encoded_text
        return [
            (
                source := create_text(*source_result, max_source_length),
                create_text(*summary_result, max_summary_length, source.unknown_tokens),
            )
            for source_result, summary_result in zip(results, results[len(sources) :], strict=False)
        ]

    @cached_property
    def _batch_encoder(self) -> BatchEncoder:
        return BatchEncoder(self.tokens[: self.base_size])

    def _tokenize_texts(self, texts: Sequence[str]) -> list[tuple[np.ndarray, list[str]]]:
        """Fold the case of each text, and apply `_tokenize_text`. Unspaced ones are batched."""
        texts = list(map(fold_case, texts)) if self.casing else texts
        unspaced_texts = {
            index: self.escape_text(text)
            for index, text in enumerate(texts)
            if not text.isascii() and _MIN_UNSPACED_WORD_LENGTH * text.count(" ") < len(text)
        }
        if not unspaced_texts:
            return list(map(self._tokenize_text, texts))
        batch_results = self._batch_encoder.encode_texts(list(unspaced_texts.values()))
        results = dict(zip(unspaced_texts, batch_results, strict=True))
        return [results.get(index) or self._tokenize_text(text) for index, text in enumerate(texts)]

    def _tokenize_text(self, text: str) -> tuple[np.ndarray, list[str]]:
        # A BPE model learned by textsum never merges across a space, so words can be cached
        # individually. A cache lookup is much faster than applying the merges.
        if self.kind == "bpe" and (words := text.split()):
            prefix_bytes = b""
            if not words[0].isascii() and UNSPACED_CHARACTER.match(words[0]):
                prefix_bytes = self._encode_without_normalization(words.pop(0)).tobytes()
            id_bytes = bytearray(prefix_bytes + b"".join(map(self._word_cache.__getitem__, words)))
            if _UNK_BYTES not in id_bytes:
                return np.frombuffer(id_bytes, np.int32), []
        text = self.escape_text(text)
        ids = self._native_to_id[self._processor.encode(text)]
        if UNK not in ids:
            return ids, []
        # SentencePiece returns consecutive unknown characters as one piece. Expand it to one UNK
        # per character, so that any substring can be copied.
        pieces = self._processor.encode(text, out_type=str)
        unknown_pieces = {i: pieces[i] for i in np.flatnonzero(ids == UNK).tolist()}
        repeats = np.ones(len(ids), dtype=np.intp)
        repeats[list(unknown_pieces)] = [len(piece) for piece in unknown_pieces.values()]
        return ids.repeat(repeats), list("".join(unknown_pieces.values()).replace("\u2581", " "))

    def _detokenize_ids(self, ids: Iterable[int], unknown_tokens: Sequence[str]) -> str:
        tokens = self._convert_ids_to_tokens(ids, unknown_tokens)
        return self._processor.decode_pieces(tokens).replace("\u2028", "\u2581") if tokens else ""

    def _get_fingerprint_data(self) -> object:
        return self._processor.get_score(self._regular_piece_ids)

    def save(self, directory: Path) -> None:
        self._build_header().write(directory)
        (directory / MODEL_FILE).write_bytes(self._model_proto)
