"""Creating a pretrained vocabulary from the contents of a tokenizer.json file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import models

from textsum_cli.data.vocab import ChatConfig, TokenizerConfig
from textsum_cli.data.vocab.decoder_only import DecoderOnlyVocabulary
from textsum_cli.data.vocab.pretrained import ParsedTokenizer, PretrainedVocabulary
from textsum_cli.data.vocab.wordpiece import WordPieceVocabulary
from textsum_cli.errors import UserError


def create_vocabulary(
    parsed: ParsedTokenizer, config: TokenizerConfig, chat_config: ChatConfig | None = None
) -> PretrainedVocabulary:
    if chat_config:
        return DecoderOnlyVocabulary(parsed, config, chat_config)
    is_wordpiece = isinstance(parsed.specification.model, models.WordPiece)
    vocab_class = WordPieceVocabulary if is_wordpiece else PretrainedVocabulary
    return vocab_class(parsed, config)


@contextmanager
def convert_tokenizer_errors(message: str) -> Iterator[None]:
    """Convert errors from `tokenizers` to a `UserError` that starts with `message`.

    The library raises plain `Exception`, and for some files a Rust panic, which derives only from
    `BaseException`.
    """
    try:
        yield
    except KeyboardInterrupt, SystemExit, UserError:
        raise
    except BaseException as error:
        raise UserError(f"{message}: {error}. Restore the tokenizer files.") from None


def read_tokenizer(
    path: Path, config: TokenizerConfig, chat_config: ChatConfig | None
) -> PretrainedVocabulary:
    """Read the tokenizer.json file at `path`."""
    with convert_tokenizer_errors(f"{path} is missing or damaged"):
        return create_vocabulary(ParsedTokenizer(path.read_bytes().decode()), config, chat_config)
