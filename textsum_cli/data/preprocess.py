"""Conversion of a raw corpus to a `bin/` directory, with truncation and filtering statistics."""

import hashlib
import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np

from textsum_cli.data.combined_corpus import CombinedCorpus
from textsum_cli.data.overlap import OverlapCounts, SourceDigests, count_overlap
from textsum_cli.data.parallel import map_in_processes
from textsum_cli.data.readers.corpus import is_blank
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.split_discovery import SPLITS
from textsum_cli.data.shards import (
    OFFSET_DTYPE,
    TRAIN_HASHES_FILE,
    VOCAB_DIRECTORY,
    ColumnChunk,
    ExampleMetadata,
    Manifest,
    SideReport,
    SplitReport,
    SplitWriter,
)
from textsum_cli.data.vocab import (
    EOS,
    HIGH_UNKNOWN_RATE,
    EncodedText,
    VocabHeader,
    Vocabulary,
    count_unknown,
)
from textsum_cli.data.vocab.casing import MAX_TRAINING_PAIRS, Casing, find_uppercase_offsets
from textsum_cli.data.vocab.extension import extend_vocabulary
from textsum_cli.data.vocab.learning import learn_vocabulary
from textsum_cli.data.vocab.prompt import Prompt
from textsum_cli.errors import UserError
from textsum_cli.sentences import truncate_sentences
from textsum_cli.settings import PreprocessSettings, ReadSettings, VocabKind
from textsum_cli.storage import compute_checksum, write_directory_atomically

log = logging.getLogger(__name__)

CHUNK_CHARACTERS = 500_000  # the amount of text in one worker task
# The chunk counts from which each kernel saves more time than loading numba takes.
MIN_BPE_KERNEL_CHUNKS, MIN_MINHASH_KERNEL_CHUNKS = 8, 100
LENGTH_QUANTILES = {"min": 0.0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


@dataclass
class _SideStatistics:
    """Token statistics of either the sources or the summaries of a split."""

    length_histogram: Counter[int] = field(default_factory=Counter)  # before truncation
    truncated_count: int = 0
    token_count: int = 0
    unknown_count: int = 0
    sentence_truncated_count: int = 0

    def merge_statistics(self, other: _SideStatistics) -> None:
        self.length_histogram.update(other.length_histogram)
        self.truncated_count += other.truncated_count
        self.token_count += other.token_count
        self.unknown_count += other.unknown_count
        self.sentence_truncated_count += other.sentence_truncated_count

    def build_report(self) -> SideReport:
        lengths, counts = zip(*sorted(self.length_histogram.items()) or [(0, 1)], strict=True)
        cumulative_counts = np.cumsum(counts)
        percentiles = {
            name: lengths[np.searchsorted(cumulative_counts, quantile * cumulative_counts[-1])]
            for name, quantile in LENGTH_QUANTILES.items()
        }
        return SideReport(
            self.truncated_count,
            self.unknown_count / max(self.token_count, 1),
            percentiles,
            self.sentence_truncated_count,
        )


@dataclass
class _SplitStatistics:
    """Statistics of a split, or of one chunk of it."""

    # Keys: read, blank, invalid, length_filtered, and source and summary (sentence-truncated).
    record_counts: Counter[str] = field(default_factory=Counter)
    source: _SideStatistics = field(default_factory=_SideStatistics)
    summary: _SideStatistics = field(default_factory=_SideStatistics)
    source_digests: SourceDigests = field(default_factory=SourceDigests)
    first_error: str = ""

    def merge_statistics(self, other: _SplitStatistics) -> None:
        self.record_counts.update(other.record_counts)
        self.source.merge_statistics(other.source)
        self.summary.merge_statistics(other.summary)
        self.source_digests.append_digests(other.source_digests)
        self.first_error = self.first_error or other.first_error

    def build_report(self, is_held_out: bool, overlap_counts: OverlapCounts) -> SplitReport:
        counts = self.record_counts
        if self.first_error:
            log.warning(
                f"Skipped {counts['invalid']:,} invalid records. First error: {self.first_error}"
            )
        return SplitReport(
            counts["read"],
            self.source.length_histogram.total(),
            counts["blank"],
            is_held_out,
            self.source.build_report(),
            self.summary.build_report(),
            counts["invalid"],
            counts["length_filtered"],
            **overlap_counts._asdict(),
        )


def _select_id_dtype(vocab: Vocabulary, settings: PreprocessSettings) -> str:
    """Return the smallest dtype that also fits the extended ids of out-of-vocabulary tokens."""
    max_id = len(vocab) + settings.max_source_length + settings.max_summary_length
    return "<u2" if max_id < 2**16 else "<i4"


def _iterate_chunks(records: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, list[tuple]]]:
    """Group `(split, record)` pairs into per-split chunks of about `CHUNK_CHARACTERS`.

    Records are converted to plain tuples, which pickle several times faster than named tuples.
    """
    chunks: dict[str, list[tuple]] = defaultdict(list)
    chunk_sizes: dict[str, int] = defaultdict(int)
    for split, record in records:
        chunks[split].append(record[:])
        chunk_sizes[split] += len(record.source) + len(record.summary) + 100
        if chunk_sizes[split] >= CHUNK_CHARACTERS:
            del chunk_sizes[split]
            yield split, chunks.pop(split)
    yield from chunks.items()


def _select_prompt_fields(
    records: Iterable[tuple[str, Record]], prompt: Prompt, max_length: int, skip_bad: bool
) -> Iterator[tuple[str, Record]]:
    """Reduce each record's columns to the fields of `prompt`, which it must have."""
    for split, record in records:
        try:
            prompt.check_record(record, max_length)
            yield split, record._replace(columns=prompt.get_fields(record))
        except UserError as error:
            if not skip_bad:
                raise UserError(f"In {split}: {error} --skip-bad skips such records.") from None
            yield split, record._replace(columns=None, error_message=str(error))


def _encode_records(
    vocab: Vocabulary,
    settings: PreprocessSettings,
    prompt: Prompt | None,
    records: list[Record],
    uses_kernel: bool,
) -> list[tuple[EncodedText, EncodedText]]:
    """Return the ids of each record's source and summary."""
    max_source_length, max_summary_length = settings.max_source_length, settings.max_summary_length
    summaries = [record.summary for record in records]
    if not prompt:
        texts = [record.source for record in records]
        return vocab.encode_pairs(
            texts, summaries, max_source_length, max_summary_length, uses_kernel
        )
    sources = (prompt.encode_record(record, max_source_length) for record in records)
    return [
        (source, vocab.encode_summary(summary, max_summary_length, source))
        for source, summary in zip(sources, summaries, strict=True)
    ]


def _truncate_record(settings: PreprocessSettings, record: Record) -> Record:
    """Apply the sentence limits. A text that is within its limit stays the same object."""
    return record._replace(
        source=truncate_sentences(record.source, settings.max_source_sentences),
        references=(truncate_sentences(record.summary, settings.max_summary_sentences),),
    )


def _select_records(split: str, rows: list[tuple], statistics: _SplitStatistics) -> list[Record]:
    """Count the invalid and the blank records. Drop the former, and from train also the latter."""
    records = []
    for record in map(Record._make, rows):
        if record.error_message:
            statistics.record_counts["invalid"] += 1
            statistics.first_error = statistics.first_error or record.error_message
            continue
        if has_blank_side := is_blank(record):
            statistics.record_counts["blank"] += 1
        if not has_blank_side or split != "train":
            records.append(record)
    return records


def _create_column(
    texts: list[EncodedText], id_dtype: str, vocab_size: int, appends_eos: bool
) -> tuple[ColumnChunk, _SideStatistics]:
    column = ColumnChunk.from_arrays([text.ids for text in texts], id_dtype)
    ids, full_lengths = np.frombuffer(column.content, id_dtype), [x.full_length for x in texts]
    is_truncated = column.lengths < full_lengths
    statistics = _SideStatistics(
        Counter(full_lengths), int(is_truncated.sum()), len(ids), count_unknown(ids, vocab_size)
    )
    if appends_eos:
        # EOS after a truncated summary would train the model to stop in mid-sentence.
        is_complete = (column.lengths > 0) & ~is_truncated
        ids = np.insert(ids, column.lengths.cumsum()[is_complete], EOS)
        column = ColumnChunk(ids.tobytes(), column.lengths + is_complete)
    return column, statistics


def _encode_chunk(
    vocab: Vocabulary,
    settings: PreprocessSettings,
    uses_bpe_kernel: bool,
    chunk: tuple[int, tuple[str, list[tuple]]],
) -> tuple[str, list[ColumnChunk], _SplitStatistics]:
    """Return the split's name, one `ColumnChunk` per entry of `COLUMNS`, and the statistics."""
    chunk_index, (split, rows) = chunk
    sources, summaries, metadata_rows, nonblank_sources = [], [], [], []
    statistics = _SplitStatistics(Counter(read=len(rows)))
    counts, prompt = statistics.record_counts, Prompt(vocab.prompt, vocab) if vocab.prompt else None
    records = prefixes = _select_records(split, rows, statistics)
    if settings.max_source_sentences or settings.max_summary_sentences:
        prefixes = [_truncate_record(settings, record) for record in records]
    is_train = split == "train"
    pairs = _encode_records(vocab, settings, prompt, prefixes, uses_bpe_kernel)
    for record, prefix, (source, summary) in zip(records, prefixes, pairs, strict=True):
        is_too_long = settings.overlong == "drop" and (source.is_truncated or summary.is_truncated)
        document_length = source.full_length
        if prompt and settings.min_source_length > 1:
            document_length -= prompt.count_overhead(record)
        if is_train and (is_too_long or document_length < settings.min_source_length):
            counts["length_filtered"] += 1
            continue
        if prefix is not record:
            counts["source"] += prefix.source is not record.source
            counts["summary"] += prefix.summary is not record.summary
        if is_train or not is_blank(record):
            nonblank_sources.append(record.source)
        sources.append(source)
        summaries.append(summary)
        metadata = ExampleMetadata(record.id, record.has_explicit_id, summary.unknown_tokens)
        if not is_train or prompt:
            metadata.source, metadata.references = record.source, record.references
            metadata.prompt_fields = record.columns
        elif vocab.casing:
            metadata.uppercase_offsets = (
                find_uppercase_offsets(prefix.source),
                find_uppercase_offsets(prefix.summary),
            )
        metadata_rows.append(msgspec.json.encode(metadata))
    id_dtype = _select_id_dtype(vocab, settings)
    source_column, statistics.source = _create_column(sources, id_dtype, len(vocab), False)
    summary_column, statistics.summary = _create_column(summaries, id_dtype, len(vocab), True)
    statistics.source.sentence_truncated_count = counts["source"]
    statistics.summary.sentence_truncated_count = counts["summary"]
    uses_kernel = chunk_index >= MIN_MINHASH_KERNEL_CHUNKS or "numba" in sys.modules
    statistics.source_digests = SourceDigests.from_sources(nonblank_sources, uses_kernel)
    metadata_lengths = np.array(list(map(len, metadata_rows)), OFFSET_DTYPE)
    metadata_column = ColumnChunk(b"".join(metadata_rows), metadata_lengths)
    return split, [source_column, summary_column, metadata_column], statistics


def build_vocab(
    raw_paths: Sequence[Path],
    output_directory: Path,
    settings: PreprocessSettings,
    read_settings: ReadSettings,
) -> Vocabulary:
    """Learn a vocabulary from the train split of `raw_paths`, and save it in `output_directory`."""
    with write_directory_atomically(output_directory, VocabHeader) as directory:
        vocab = learn_vocabulary(CombinedCorpus(raw_paths, read_settings), settings)
        vocab.save(directory)
    return vocab


def preprocess_corpus(
    raw_paths: Sequence[Path],
    output_directory: Path,
    settings: PreprocessSettings,
    read_settings: ReadSettings,
    vocab: Vocabulary | None = None,
    worker_count: int | None = None,
    on_progress: Callable[[int], None] = lambda record_count: None,
    extends_vocab: bool = False,
    max_extended_size: int | None = None,
    flags: Sequence[str] = (),
) -> Manifest:
    """Encode the inputs at `raw_paths` into shards in `output_directory`.

    If `vocab` is None, a vocabulary is learned from the train split. `on_progress` is called
    with the record count of each encoded chunk. If `extends_vocab` is true, `vocab` is extended
    in place with the tokens of the training summaries, up to `max_extended_size` entries.
    `flags` are stored for the messages that say how to rebuild the shards.
    """
    with (
        write_directory_atomically(output_directory, Manifest) as directory,
        ExitStack() as exit_stack,
    ):
        prompt = Prompt(vocab.prompt, vocab) if vocab and vocab.prompt else None
        has_fields = bool(prompt and prompt.field_names)
        corpus = CombinedCorpus(raw_paths, read_settings, keeps_columns=has_fields)
        records: Iterable[tuple[str, Record]] = corpus
        if prompt:
            max_length = settings.max_source_length
            prompt.check_length(max_length)
            if has_fields:
                records = _select_prompt_fields(corpus, prompt, max_length, read_settings.skip_bad)
        vocab = vocab or learn_vocabulary(corpus, settings)
        if extends_vocab:
            summaries = (record.summary for record in corpus.iterate_training_records())
            extend_vocabulary(vocab, summaries, max_extended_size)
        # Store the actual kind and size, which `train` compares with its preset.
        if vocab.kind in get_args(VocabKind):
            size = max(len(vocab), settings.vocab_size or 8)
            settings = msgspec.structs.replace(settings, vocab_kind=vocab.kind, vocab_size=size)
        # The casing rules of an imported vocabulary were learned from a different corpus.
        if vocab.casing and "train" in corpus.file_groups:
            vocab.casing = Casing.from_records(
                islice(corpus.iterate_training_records(), MAX_TRAINING_PAIRS)
            )
        vocab.save(directory / VOCAB_DIRECTORY)
        writers: dict[str, SplitWriter] = {}
        statistics: dict[str, _SplitStatistics] = defaultdict(_SplitStatistics)
        chunks = enumerate(_iterate_chunks(records))
        first_chunks = list(islice(chunks, MIN_BPE_KERNEL_CHUNKS))
        is_large = len(first_chunks) == MIN_BPE_KERNEL_CHUNKS
        for split, columns, chunk_statistics in map_in_processes(
            partial(_encode_chunk, vocab, settings, is_large),
            chain(first_chunks, chunks),
            worker_count,
        ):
            if split not in writers:
                writers[split] = SplitWriter(directory, split, exit_stack)
            writers[split].append_rows(columns)
            statistics[split].merge_statistics(chunk_statistics)
            on_progress(chunk_statistics.record_counts["read"])
        exit_stack.close()  # flushes the shards
        source_digests = {split: statistics[split].source_digests for split in writers}
        if "train" in writers:
            (directory / TRAIN_HASHES_FILE).write_bytes(source_digests["train"].hashes)
        reports = {
            split: statistics[split].build_report(
                split in corpus.held_out_splits, count_overlap(split, source_digests)
            )
            for split in SPLITS
            if split in writers
        }
        _validate_splits(corpus, reports, extends_vocab)
        digests = b"".join(split.encode() + writers[split].compute_digest() for split in reports)
        manifest = Manifest(
            raw_path=str(raw_paths[0]),
            other_raw_paths=list(map(str, raw_paths[1:])),
            flags=list(flags),
            settings=settings,
            id_dtype=_select_id_dtype(vocab, settings),
            vocab_fingerprint=vocab.fingerprint,
            data_fingerprint=hashlib.sha256(digests).hexdigest()[:16],
            splits=reports,
            checksums={path.name: compute_checksum(path) for path in sorted(directory.glob("*.*"))},
        )
        manifest.write(directory)
    return manifest


def _validate_splits(
    corpus: CombinedCorpus, reports: dict[str, SplitReport], has_model_vocab: bool
) -> None:
    """Raise `UserError` for an empty split. Warn about train overlap and high unknown rates."""
    for split, split_files in corpus.file_groups.items():
        if split not in reports or not reports[split].example_count:
            record_count = reports[split].record_count if split in reports else 0
            raise UserError(
                f"{split_files[0].path} contains no usable examples: none of its {record_count} "
                "records has both a source and a summary within the length limits. Check the "
                "file, --source-key, --summary-key, --min-source-length and --overlong."
            )
    for split in corpus.held_out_splits:
        if split not in reports:
            log.warning(
                f"Too few distinct sources to hold out a {split} split. Add a {split} file."
            )
    for split, report in reports.items():
        for count, relation, other_split in (
            (report.train_overlap_count, "are also in", "train"),
            (report.train_near_duplicate_count, "have a near-duplicate in", "train"),
            (report.valid_overlap_count, "have a duplicate or near-duplicate in", "valid"),
        ):
            if count:
                log.warning(
                    f"{count:,} of the {report.example_count:,} {split} sources {relation} "
                    f"{other_split}, which inflates the scores on {split}. Remove them from "
                    f"{other_split}."
                )
    hint = (
        "Only tokens of the training summaries are added; use a model of this language if possible."
        if has_model_vocab
        else "Increase --vocab-size, or learn the vocabulary from this corpus. For `train --init "
        "MODEL`, preprocess with --vocab MODEL, which extends the model's vocabulary."
    )
    for side in ("source", "summary"):
        unknown_rate = max(getattr(report, side).unknown_rate for report in reports.values())
        if unknown_rate > HIGH_UNKNOWN_RATE:
            log.warning(
                f"High unknown rate: up to {unknown_rate:.0%} of the {side} tokens are not in the "
                f"vocabulary. {hint}"
            )
