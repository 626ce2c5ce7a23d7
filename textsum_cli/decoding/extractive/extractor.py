"""Selection of the top-ranked sentences, within sentence, word and byte limits."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import regex
from msgspec.structs import replace

from textsum_cli.data.readers.documents.headings import LIST_MARKER
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.vocab.protected_terms import describe_terms, get_term_list, normalize_terms
from textsum_cli.decoding.containers import Document, check_text_container, convert_to_record
from textsum_cli.decoding.extractive.methods import METHODS
from textsum_cli.decoding.sections import (
    DEFAULT_SENTENCE_COUNT,
    Part,
    Share,
    allocate_shares,
    create_copied_result,
    join_sections,
    list_sections,
    remove_headings,
    split_into_parts,
)
from textsum_cli.decoding.submission import SerialSubmitter
from textsum_cli.errors import UserError
from textsum_cli.metrics.tokens import tokenize_without_stemming
from textsum_cli.results import Provenance, Result
from textsum_cli.sentences import (
    close_sentence,
    cut_sentence,
    has_terminal_punctuation,
    split_sentences,
)
from textsum_cli.settings import ExtractSettings, config
from textsum_cli.text import (
    UNSPACED_CHARACTERS,
    count_words,
    truncate_bytes,
    truncate_words,
)
lazy from textsum_cli.metrics.evidence import SourceIndex

MAX_SENTENCE_COUNT = 10_000  # bounds the time that ranking one document takes
_MODEL_SETTINGS = ("long",)  # it has no effect, since a method reads the whole source
_NEWLINE_AFTER_UNSPACED = regex.compile(f"(?<=[{UNSPACED_CHARACTERS}]”?)\n")


class Extractor(SerialSubmitter):
    """The summarizer that `Summarizer.load` returns for an extractive method.

    Pass a `Record` instead of a string to supply a title or references. The settings are
    `sentences`, `words`, `sections`, `whole_sentences`, `max_bytes` and `language`.
    """

    def __init__(self, method_name: str) -> None:
        super().__init__()
        self._method_name = method_name

    def __reduce__(self) -> tuple[type[Extractor], tuple[str]]:
        """Pickle it without its worker thread, for `multiprocessing`."""
        return type(self), (self._method_name,)

    @property
    def provenance(self) -> Provenance:
        """The provenance of results with the default settings."""
        return self.create_provenance(self.create_settings({}))

    def create_provenance(self, limits: ExtractSettings) -> Provenance:
        values = config.get_values(limits)
        values["protected_terms"] = describe_terms(limits.protected_terms)
        return Provenance(self._method_name, {key: value for key, value in values.items() if value})

    def summarize(self, texts: Iterable[Document], **settings: Any) -> list[str]:
        return [result.best.text for result in self.stream(texts, **settings)]

    def submit(self, text: Document, /, **settings: Any) -> Future[Result]:
        record, limits = convert_to_record(text, 1), self.create_settings(settings)
        return self._submit_call(self.extract_summary, record, limits)

    def stream(
        self, texts: Iterable[Document], *, reader_thread: bool = True, **settings: Any
    ) -> Iterator[Result]:
        """Yield one result for each text. It never reads ahead, so `reader_thread` is unused."""
        check_text_container(texts)
        limits = self.create_settings(settings)
        records = (convert_to_record(text, number) for number, text in enumerate(texts, 1))
        return (self.extract_summary(record, limits) for record in records)

    def create_settings(self, overrides: config.Values) -> ExtractSettings:
        """Validate `overrides`. If they set no limit, use `DEFAULT_SENTENCE_COUNT` sentences."""
        values = {k: v for k, v in overrides.items() if v is not None and k not in _MODEL_SETTINGS}
        if "prompt" in values:
            raise UserError(f"{self._method_name} follows no instructions. Omit --prompt.")
        limits = config.build_settings(ExtractSettings, values)
        limits = replace(limits, protected_terms=normalize_terms(limits.protected_terms))
        # With whole_sentences, the default depends on the number of sections.
        return limits if limits.whole_sentences else _apply_default_limit(limits)

    def extract_summary(self, record: Record, limits: ExtractSettings) -> Result:
        result = self._extract_from_record(record, limits)
        if limits.check_faithfulness:  # copied sentences need evidence, but no repair
            index = SourceIndex(record.source, limits.language)
            result = result._replace(evidence=tuple(index.collect_evidence(result.best.text)))
        return result._replace(provenance=self.create_provenance(limits))

    def _extract_from_record(self, record: Record, limits: ExtractSettings) -> Result:
        if limits.sections and record.source.strip():
            sections = list_sections(record)
            results = [
                self._extract_from_text(body, record, _apply_default_limit(limits))
                for _, body in sections
            ]
            return join_sections([section.heading for section, _ in sections], results)
        # The baselines of papers, and their byte limits, know no sections.
        is_baseline = self._method_name in ("lead", "oracle") and not limits.whole_sentences
        if not is_baseline and not limits.max_bytes and len(parts := split_into_parts(record)) > 1:
            result = self._extract_from_parts(parts, record, limits)
            if result.best.text:
                return result
        source = record.source if is_baseline else remove_headings(record)
        return self._extract_from_text(source, record, _apply_default_limit(limits))

    def _extract_from_parts(
        self, parts: list[Part], record: Record, limits: ExtractSettings
    ) -> Result:
        """Select a share from each part. The words that one leaves unused go to the next."""
        selected: list[str] = []
        selected_keys: set[str] = set()
        unused_words = 0
        for part, share in allocate_shares(parts, Share(limits.words, limits.sentences)):
            words = share.words and share.words + unused_words
            sentences = self._list_candidates(part.text, record, limits)
            sentences = [
                sentence
                for sentence in sentences
                if _get_duplicate_key(sentence) not in selected_keys
                and (not words or count_words(sentence) <= words)
            ]
            ranking = METHODS[self._method_name](sentences, record) if sentences else []
            part_limits = replace(limits, words=words, sentences=share.sentences)
            sentences = _select_sentences(sentences, ranking, part_limits, skip_overlong=True)
            unused_words = (words or 0) - sum(map(count_words, sentences))
            selected += sentences
            selected_keys.update(map(_get_duplicate_key, sentences))
        return _create_result(selected, record, limits)

    def _extract_from_text(self, text: str, record: Record, limits: ExtractSettings) -> Result:
        sentences = self._list_candidates(text, record, limits)
        ranking = METHODS[self._method_name](sentences, record) if sentences else []
        skip_overlong = not self._is_prefix(limits)
        selected = _select_sentences(sentences, ranking, limits, skip_overlong)
        return _create_result(selected, record, limits)._replace(is_blank=not sentences)

    def _is_prefix(self, limits: ExtractSettings) -> bool:
        """Return whether the summary is the baseline of papers: an exact prefix of the source."""
        return self._method_name == "lead" and not limits.whole_sentences

    def _list_candidates(self, text: str, record: Record, limits: ExtractSettings) -> list[str]:
        sentences = [
            " ".join(s.split()) for s in split_sentences(text, limits.language) if s.strip()
        ]
        if len(sentences) > MAX_SENTENCE_COUNT and self._method_name != "lead":
            raise UserError(
                f"Input {record.id} has {len(sentences):,} sentences, and {self._method_name} "
                f"accepts at most {MAX_SENTENCE_COUNT:,}. Split it into shorter documents."
            )
        if limits.whole_sentences:
            sentences = [_remove_list_marker(sentence) for sentence in sentences]
            # In prose, the other lines are headings and captions. A list or a chat has no others.
            complete = list(filter(has_terminal_punctuation, sentences))
            is_prose = 2 * sum(map(len, complete)) >= sum(map(len, sentences))
            sentences = complete if is_prose else list(map(close_sentence, sentences))
        return sentences if self._is_prefix(limits) else _remove_duplicates(sentences)


def _remove_list_marker(sentence: str) -> str:
    marker = LIST_MARKER.match(sentence)
    return (marker and sentence[marker.end() :]) or sentence


def _apply_default_limit(limits: ExtractSettings) -> ExtractSettings:
    has_limit = limits.sentences or limits.words or limits.max_bytes
    return limits if has_limit else replace(limits, sentences=DEFAULT_SENTENCE_COUNT)


def _create_result(sentences: list[str], record: Record, limits: ExtractSettings) -> Result:
    text = _NEWLINE_AFTER_UNSPACED.sub("", "\n".join(sentences))
    text, removed_count = text.replace("\n", " ").strip(), 0
    if limits.protected_terms and (
        terms := get_term_list(limits.protected_terms).select_terms(record.source)
    ):
        text, removed_count = terms.repair_summary(text, bool(limits.words or limits.max_bytes))
    return create_copied_result(text, removed_count)


def _get_duplicate_key(sentence: str) -> str:
    return " ".join(tokenize_without_stemming(sentence))


def _remove_duplicates(sentences: list[str]) -> list[str]:
    """Keep the first of the sentences that differ only in case, spacing and punctuation."""
    distinct: dict[str, str] = {}
    for sentence in sentences:
        distinct.setdefault(_get_duplicate_key(sentence), sentence)
    return list(distinct.values())


def _select_sentences(
    sentences: list[str], ranking: Iterable[int], limits: ExtractSettings, skip_overlong: bool
) -> list[str]:
    """Select sentences in `ranking` order, up to the limits, and return them in source order.

    With `skip_overlong`, a sentence that exceeds the remaining words is skipped, unless all do.
    A truncated sentence comes last, so that it does not read as the start of the next one.
    """
    selected: list[int] = []
    truncated: list[str] = []
    first_skipped = None
    word_budget, byte_budget = limits.words, limits.max_bytes
    for index in ranking:
        sentence = sentences[index]
        word_count = count_words(sentence)
        if skip_overlong and word_budget is not None and word_count > word_budget:
            first_skipped = index if first_skipped is None else first_skipped
            continue
        prefix = truncate_bytes(
            truncate_words(sentence, word_budget), byte_budget, whole_words=True
        )
        if prefix != sentence:
            is_marked = limits.whole_sentences and not limits.max_bytes
            truncated.append(cut_sentence(sentence, word_budget) if is_marked else prefix)
            break
        selected.append(index)
        word_budget = None if word_budget is None else word_budget - word_count
        # The separator after a sentence takes one byte.
        byte_budget = None if byte_budget is None else byte_budget - len(sentence.encode()) - 1
        if len(selected) == limits.sentences or any(
            budget is not None and budget <= 0 for budget in (word_budget, byte_budget)
        ):
            break
    if first_skipped is not None and not selected and not truncated:
        return _select_sentences(sentences, [first_skipped], limits, skip_overlong=False)
    return [sentences[index] for index in sorted(selected)] + truncated
