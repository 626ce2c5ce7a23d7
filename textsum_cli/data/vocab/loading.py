"""Loading a vocabulary from a textsum directory, a SentencePiece model or a word list."""

import logging
from pathlib import Path

lazy from sentencepiece.sentencepiece_model_pb2 import ModelProto

from textsum_cli.data.readers.text_io import read_lines
from textsum_cli.data.vocab import (
    MODEL_FILE,
    SPECIAL_TOKENS,
    SPLITTERS,
    TOKENIZER_FILE,
    ListVocabulary,
    VocabHeader,
    Vocabulary,
    restore_state,
)
from textsum_cli.errors import UserError
lazy from textsum_cli.data.vocab.subword import SubwordVocabulary
lazy from textsum_cli.data.vocab.tokenizer_json import read_tokenizer

log = logging.getLogger(__name__)


def load_vocabulary(directory: Path) -> Vocabulary:
    """Load the vocabulary saved in `directory`, and verify its fingerprint."""
    header = VocabHeader.read(directory)
    vocab: Vocabulary
    if header.tokens is not None and header.splitter in SPLITTERS:
        vocab = ListVocabulary(header.tokens, header.splitter)
    elif header.tokenizer_config:
        vocab = read_tokenizer(
            directory / TOKENIZER_FILE, header.tokenizer_config, header.chat_config
        )
    else:
        vocab = _read_sentencepiece(directory / MODEL_FILE, header.kind)
    restore_state(vocab, (header.casing, header.added_tokens, header.prompt))
    if vocab.fingerprint != header.fingerprint:
        raise UserError(
            f"The vocabulary in {directory} was changed after it was saved: its fingerprint is "
            f"{vocab.fingerprint}, expected {header.fingerprint}. Restore or rebuild it."
        )
    return vocab


def _read_sentencepiece(path: Path, kind: str) -> SubwordVocabulary:
    model_proto = path.read_bytes()
    try:
        if model_proto:
            return SubwordVocabulary(model_proto, kind)
    except RuntimeError, ValueError:
        pass
    raise UserError(f"{path} is damaged, or not a SentencePiece model. Restore the file.")


def _import_sentencepiece(path: Path) -> Vocabulary:
    vocab = _read_sentencepiece(path, "sentencepiece")
    proto = ModelProto.FromString(path.read_bytes())
    normalizer = proto.normalizer_spec
    if normalizer.remove_extra_whitespaces or not normalizer.add_dummy_prefix:
        return vocab
    normalizer.add_dummy_prefix = False  # it would duplicate the prefix space from normalization
    return SubwordVocabulary(proto.SerializeToString(), vocab.kind)


def import_vocabulary(path: Path, encoding: str, max_size: int | None = None) -> Vocabulary:
    """Import a SentencePiece `.model` file, or a word list with `WORD [COUNT]` on each line.

    A word list is truncated to `max_size` entries, including the special tokens.
    """
    if path.suffix.lower() == ".model":
        return _import_sentencepiece(path)
    words: dict[str, None] = {}
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        fields = line.split()
        if len(fields) > 2 or (len(fields) == 2 and not fields[1].isdigit()):
            raise UserError(
                f"{path}, line {line_number}: expected a word, or a word and its count. "
                "For a SentencePiece vocabulary, specify its .model file."
            )
        if fields and fields[0].lower() not in SPECIAL_TOKENS:
            words[" " + fields[0]] = None
    if not words:
        raise UserError(f"{path} contains no words. Specify a file with one word per line.")
    tokens = list(words)[: max_size - len(SPECIAL_TOKENS) if max_size else None]
    if len(tokens) < len(words):
        log.info(f"Using the first {len(tokens):,} of the {len(words):,} words in {path}.")
    return ListVocabulary(tokens, "spaces")
