"""Counters of truncated, blank and invalid inputs, and the warnings that report them."""

import logging

import msgspec

from textsum_cli.checkpoints.checkpoint import ModelMetadata
from textsum_cli.data.vocab import HIGH_UNKNOWN_RATE, UNK, count_unknown
from textsum_cli.decoding.formats import EXCEL_MAX_CELL_LENGTH
from textsum_cli.errors import MAX_LISTED_NAMES, format_names
from textsum_cli.results import Result

log = logging.getLogger(__name__)


class DecodeStatistics(msgspec.Struct):
    """Resume markers store a shallow copy, so every field has an immutable value."""

    document_count: int = 0
    with_reference_count: int = 0
    trained_on_count: int = 0
    invalid_count: int = 0
    first_error: str = ""
    blank_count: int = 0
    chunked_count: int = 0
    token_truncated_count: int = 0
    truncated_names: tuple[str, ...] = ()
    sentence_truncated_count: int = 0
    max_length_count: int = 0
    blank_reply_count: int = 0
    source_token_count: int = 0
    source_unknown_count: int = 0
    summary_token_count: int = 0
    summary_unknown_count: int = 0
    overlong_cell_count: int = 0
    repaired_count: int = 0
    fallback_count: int = 0
    fallback_sentence_count: int = 0
    removed_fragment_count: int = 0

    def add_result(self, name: str, result: Result, vocab_size: int, error: str = "") -> None:
        """Count the `result` of the input `name`. `error` is set if its record was invalid."""
        source, summary_ids = result.source, result.best.ids
        self.document_count += 1
        self.chunked_count += result.chunk_count > 1
        self.invalid_count += bool(error)
        self.first_error = self.first_error or error
        self.blank_count += result.is_blank and not error
        self.token_truncated_count += source.is_truncated
        self.sentence_truncated_count += source.is_sentence_truncated
        if source.is_truncated and len(self.truncated_names) < MAX_LISTED_NAMES:
            self.truncated_names += (name,)
        self.max_length_count += result.best.hit_limit
        self.removed_fragment_count += result.best.removed_fragment_count
        self.blank_reply_count += bool(summary_ids) and not result.best.text
        self.repaired_count += result.repair_count > 0
        self.fallback_count += result.fallback_count > 0
        self.fallback_sentence_count += result.fallback_count
        self.source_token_count += len(source.ids)
        self.source_unknown_count += count_unknown(source.ids, vocab_size)
        self.summary_token_count += len(summary_ids)
        self.summary_unknown_count += summary_ids.count(UNK)

    def log_warnings(self, metadata: ModelMetadata | None, max_source_length: int) -> None:
        """Log each nonzero counter but `invalid_count`. An extractive method has no `metadata`."""
        total = f"{self.document_count:,}"
        if self.trained_on_count:
            log.warning(
                f"The model was trained on {self.trained_on_count:,} of {total} inputs, so scores "
                "on them are too high. To test it, use pairs that were held out from its training."
            )
        if metadata and (count := self.token_truncated_count):
            names = format_names(self.truncated_names, count)
            scope = ", including the prompt" if metadata.vocab.prompt else ""
            log.warning(
                f"{count:,} of {total} sources were truncated at the model's limit of "
                f"{max_source_length:,} tokens{scope}: {names}. "
                "Use --long chunk to read each source in full."
            )
        if metadata and (count := self.sentence_truncated_count):
            log.warning(
                f"{count:,} of {total} sources were truncated to the "
                f"{metadata.max_source_sentences} sentences that the model reads."
            )
        if self.chunked_count:
            log.info(f"{self.chunked_count:,} of {total} sources were summarized in chunks.")
        if self.repaired_count:
            log.info(
                f"In {self.repaired_count:,} of {total} summaries, a number or name that the "
                "source lacks was removed, or avoided with the next best hypothesis."
            )
        if self.fallback_count:
            log.warning(
                f"In {self.fallback_count:,} of {total} summaries, sentences with a number or name "
                "that the source lacks were replaced by source sentences, or removed "
                f"({self.fallback_sentence_count:,} in all)."
            )
        if count := self.blank_count:
            log.warning(f"{count:,} of {total} sources were blank, and have a blank summary.")
        if self.max_length_count:
            log.warning(f"{self.max_length_count:,} of {total} summaries stopped at --max-length.")
        if metadata and metadata.vocab.is_decoder_only and self.blank_reply_count:
            log.warning(
                f"{self.blank_reply_count:,} of {total} summaries are blank, because the "
                "model wrote only reasoning or control tokens. Raise --max-length."
            )
        if count := self.removed_fragment_count:
            log.warning(f"{count:,} fragments of protected terms were removed after the search.")
        if self.source_unknown_count > HIGH_UNKNOWN_RATE * self.source_token_count:
            log.warning(
                f"{self.source_unknown_count / self.source_token_count:.0%} of the source tokens "
                "are unknown to the model. Check that it was trained on this domain and language."
            )
        if 2 * self.summary_unknown_count > self.summary_token_count:
            log.warning(
                "The summaries are mostly <unk>. Unset allow_unknown, or train with a vocabulary "
                "built from this corpus."
            )
        if count := self.overlong_cell_count:
            log.warning(
                f"{count:,} cells exceed Excel's limit of {EXCEL_MAX_CELL_LENGTH:,} characters."
            )
