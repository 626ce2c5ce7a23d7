"""Learning a vocabulary from the train split."""

import io
import logging
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice

import numpy as np
import regex
import sentencepiece

from textsum_cli.data.combined_corpus import CombinedCorpus
from textsum_cli.data.vocab import (
    BOS,
    EOS,
    PAD,
    RARE_WORD_PLACEHOLDERS,
    SPECIAL_TOKENS,
    SPLITTERS,
    UNK,
    ListVocabulary,
    Vocabulary,
)
from textsum_cli.data.vocab.casing import Casing, fold_case, has_case_mismatch
from textsum_cli.data.vocab.subword import SubwordVocabulary
from textsum_cli.errors import UserError
from textsum_cli.settings import PreprocessSettings
from textsum_cli.text import UNSPACED_SCRIPTS

log = logging.getLogger(__name__)

MAX_SAMPLE_CHARACTERS = 16_000_000  # bounds SentencePiece's training time and memory
MIN_DEFAULT_PIECES, MAX_DEFAULT_PIECES = 200, 32_000  # excluding single characters
DEFAULT_LIST_SIZE = 8000  # for word and character vocabularies
# Up to 2,000 characters, ending at a word boundary if possible.
_SEGMENT = regex.compile(r".{1,2000}(?= |$)|.{1,2000}", regex.DOTALL)


def learn_vocabulary(corpus: CombinedCorpus, settings: PreprocessSettings) -> Vocabulary:
    """Learn a vocabulary of `settings.vocab_kind` from the training sources and summaries."""
    records = corpus.iterate_training_records()
    first_records = list(islice(records, 1000))
    if not first_records:
        raise UserError(
            f"Cannot learn a vocabulary: {corpus.name} has no training pair with both a source "
            "and a summary. Check --source-key and --summary-key. If there is no train file, "
            "specify a vocabulary with --vocab."
        )
    is_case_folded = settings.fold_case
    if is_case_folded is None and (is_case_folded := has_case_mismatch(first_records)):
        log.info(
            "The summaries and the sources differ in capitalization, so the model will use "
            "lower case, and its output will be truecased in the style of the summaries. "
            "Disable this with --fold-case false."
        )
    log.info("Learning a %s vocabulary.", settings.vocab_kind)
    texts = (
        text for record in chain(first_records, records) for text in (record.source, record.summary)
    )
    vocab = _learn_from_texts(
        map(fold_case, texts) if is_case_folded else texts, settings.vocab_kind, settings.vocab_size
    )
    vocab.casing = Casing() if is_case_folded else None
    return vocab


def _learn_from_texts(texts: Iterator[str], kind: str, max_size: int | None) -> Vocabulary:
    if kind in ("bpe", "unigram"):
        return _learn_subwords(*_sample_texts(texts), kind, max_size)
    first_texts, max_size = list(islice(texts, 2000)), max_size or DEFAULT_LIST_SIZE
    splitter = (
        "characters" if kind == "char" else "spaces" if _is_segmented(first_texts) else "scripts"
    )
    token_counts: Counter[str] = Counter()
    for text in chain(first_texts, texts):
        token_counts.update(SPLITTERS[splitter](text))
    for placeholder in RARE_WORD_PLACEHOLDERS:
        del token_counts[placeholder]
    # Sampled softmax assumes descending frequency. Ties are broken lexicographically, so that the
    # result does not depend on the record order.
    sorted_tokens = sorted(token_counts, key=lambda token: (-token_counts[token], token))
    return ListVocabulary(sorted_tokens[: max_size - len(SPECIAL_TOKENS)], splitter)


def _is_segmented(texts: list[str]) -> bool:
    """Return whether the unspaced-script text in `texts` is already split into words by spaces."""
    text = "\n".join(texts)
    character_count = len(regex.findall(f"[{UNSPACED_SCRIPTS}]", text))
    space_count = len(regex.findall(f"(?<=[{UNSPACED_SCRIPTS}]) (?=[{UNSPACED_SCRIPTS}])", text))
    return space_count > 0.15 * character_count


def _split_long_texts(texts: Iterable[str]) -> Iterator[str]:
    """Escape and segment `texts`, because SentencePiece skips inputs over max_sentence_length."""
    for text in map(SubwordVocabulary.escape_text, texts):
        yield from _SEGMENT.findall(text) if len(text) > 2000 else (text,)


def _sample_texts(texts: Iterable[str]) -> tuple[list[str], float]:
    """Return a seeded, uniform sample of bounded size, and the estimated total character count."""
    rng = random.Random(0)
    sample: list[str] = []
    sampling_rate, character_count = 1.0, 0
    for text in texts:
        if rng.random() < sampling_rate:
            sample.append(text)
            character_count += len(text)
        if character_count > MAX_SAMPLE_CHARACTERS and len(sample) > 100:
            sampling_rate *= 0.75
            sample = [sampled_text for sampled_text in sample if rng.random() < 0.75]
            character_count = sum(map(len, sample))
    return list(_split_long_texts(sample)), character_count / sampling_rate


def _count_code_points(sample: list[str]) -> np.ndarray:
    """Return the frequency of each Unicode code point in `sample`, with 0 for the space."""
    counts = np.zeros(0x110000, dtype=np.int64)
    for texts in batched(sample, 2000, strict=False):
        batch_counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32))
        counts[: len(batch_counts)] += batch_counts
    counts[ord(" ")] = 0
    return counts


def _remove_rare_characters(
    sample: list[str], code_point_counts: np.ndarray, max_alphabet_size: int
) -> list[str]:
    """Replace the rarest characters by spaces, leaving at most `max_alphabet_size` distinct ones.

    SentencePiece requires a vocabulary entry for every character in its input.
    """
    code_points = np.flatnonzero(code_point_counts)
    by_frequency = code_points[np.argsort(-code_point_counts[code_points], kind="stable")]
    replacements = dict.fromkeys(by_frequency[max_alphabet_size - 1 :].tolist(), " ")
    if code_point_counts[0x2585]:  # SentencePiece reserves U+2585, and skips inputs that contain it
        replacements[0x2585] = " "
    return [text.translate(replacements) for text in sample] if replacements else sample


def _learn_subwords(
    sample: list[str], corpus_character_count: float, kind: str, max_size: int | None
) -> Vocabulary:
    """Train a SentencePiece model of type `kind` on `sample`.

    The default size grows with the square root of `corpus_character_count`, so that most pieces
    are frequent. With a larger size, each name in a small corpus becomes a single piece, and the
    model does not learn to copy an unseen name as a sequence of pieces.
    """
    code_point_counts, model_buffer = _count_code_points(sample), io.BytesIO()
    piece_count = min(
        max(int(1.25 * math.sqrt(corpus_character_count)), MIN_DEFAULT_PIECES), MAX_DEFAULT_PIECES
    )
    max_size = max_size or int(np.count_nonzero(code_point_counts)) + piece_count
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(
                _remove_rare_characters(sample, code_point_counts, max_size - len(SPECIAL_TOKENS))
            ),
            model_writer=model_buffer,
            model_type=kind,
            vocab_size=max_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            max_sentence_length=8192,
            pad_id=PAD,
            unk_id=UNK,
            bos_id=BOS,
            eos_id=EOS,
            num_threads=8,  # constant, because unigram scores depend on the summation order
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"SentencePiece could not learn a {kind} vocabulary of size {max_size:,} ({error}). "
            "Increase the vocabulary size, or use the vocabulary kind 'char'."
        ) from None
    return SubwordVocabulary(model_buffer.getvalue(), kind)
