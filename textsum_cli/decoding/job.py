"""One decoding job: from an input file, through a model, to an output writer."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from textsum_cli.checkpoints.checkpoint import Checkpoint, ModelSource, create_missing_input_error
from textsum_cli.checkpoints.ensemble import Ensemble, list_members, open_models
from textsum_cli.checkpoints.training_sources import read_training_sources
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.text_io import STDIN
from textsum_cli.data.shards import Manifest, PreprocessedDataset
from textsum_cli.decoding.error_policy import ErrorPolicy
from textsum_cli.decoding.extractive import find_method_name
from textsum_cli.decoding.formats import TextFormat
from textsum_cli.decoding.job_input import JobInput
from textsum_cli.decoding.statistics import DecodeStatistics
from textsum_cli.decoding.writers import JobIdentity, StreamWriter
from textsum_cli.distributed import DistributedContext
from textsum_cli.errors import UserError
from textsum_cli.results import Attention, Provenance, Result
from textsum_cli.settings import ReadSettings, RuntimeSettings, config
from textsum_cli.version import __version__
lazy from textsum_cli.decoding.extractive.extractor import Extractor
lazy from textsum_cli.decoding.summarizer import Summarizer
lazy from textsum_cli.kernels.runtime import prefer_int8


def _compute_file_checksum(directory: Path) -> str:
    """Return a checksum of the resolved path, size and mtime of each file of a model."""
    patterns = ("*.safetensors", "*.json", "*model*.bin")
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    entries = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return f"{zlib.crc32(repr(entries).encode()):08x}"


def open_job_input(
    path: Path | None,
    split: str | None,
    whole_file: bool,
    settings: ReadSettings,
    model_path: Path,
    model: ModelSource | Ensemble | None,
) -> JobInput:
    """Open `path`, which defaults to the training data of `model`."""
    if whole_file and settings.lines:
        raise UserError("--whole-file cannot be combined with --lines. Omit one of them.")
    if not path:
        if not model:
            raise create_missing_input_error(model_path)
        path = model.open_training_data().directory
    if path == STDIN and DistributedContext.from_environment().world_size > 1:
        raise UserError("Several processes cannot share standard input. Specify a file.")
    # A pretrained model reads the stored text, so it accepts any vocabulary.
    first_member = list_members(model)[0] if model else None
    if isinstance(first_member, Checkpoint) and Manifest.exists_in(path):
        PreprocessedDataset(path).require_vocab(first_member.vocab.fingerprint, first_member.name)
    return JobInput.from_path(path, split, whole_file, settings)


class DecodeJob:
    """An opened input and a loaded model or extractive method, with their settings."""

    def __init__(
        self,
        model_paths: Sequence[Path],
        open_input: Callable[[ModelSource | Ensemble | None], JobInput],
        overrides: config.Values,
        runtime_overrides: config.Values,
        error_policy: ErrorPolicy | None = None,
        prefers_int8: bool = False,
    ) -> None:
        """Open the model or ensemble, pass it to `open_input`, and then load its weights.

        `prefers_int8` applies to pretrained and fine-tuned models. Smaller ones would gain little.
        """
        self._distributed = DistributedContext.from_environment()
        language = overrides.get("language") or overrides.get("decode.language")
        method_name = find_method_name(model_paths)
        self.model = model = None if method_name else open_models(model_paths, language)
        members = list_members(model) if model else []
        self.input = open_input(model)
        self.error_policy = error_policy or ErrorPolicy(
            self.input.name, self.input.settings.skip_bad
        )
        self._training_sources = [
            sources for member in members if (sources := read_training_sources(member.name))
        ]
        if model:
            device = self._distributed.resolve_device(runtime_overrides.get("device", "auto"))
            runtime_overrides = runtime_overrides | {"device": device}
            if prefers_int8 and model.vocab.kind == "pretrained":
                settings = prefer_int8(config.build_settings(RuntimeSettings, runtime_overrides))
                runtime_overrides |= {"precision": settings.precision}
            self._summarizer = Summarizer.from_source(model, **runtime_overrides)
            self._config = self._summarizer.create_generation_config(overrides)
            self.max_source_length = self._config.max_source_length
            if self._config.prompt and self._config.prompt.field_names:
                self.input.keep_columns()
            runtime, self.nbest = self._summarizer.runtime, self._config.settings.nbest
            self.model_description = f"{model.name} on {runtime}"
            self._model_identity = "; ".join(
                f"{member.directory.resolve()}, checksum {_compute_file_checksum(member.directory)}"
                for member in members
            )
            kernels = runtime_overrides.get("kernels")
            numerics = config.format_values(
                {"precision": runtime.precision, "kernels": None if kernels == "tuned" else kernels}
            )
            settings_text = f"{self._config} {numerics}"
            # A resumed job may use another --batch-size.
            self._settings_identity = f"{self._config.replace_settings(batch_size=None)} {numerics}"
        else:
            self.max_source_length = 0
            self._extractor = Extractor(str(method_name))
            self._limits = self._extractor.create_settings(overrides)
            self.model_description = self._model_identity = str(method_name)
            settings_text = config.format_values(
                self._extractor.create_provenance(self._limits).settings
            )
            self._settings_identity, self.nbest = settings_text, 1
        read_values = config.get_changed_values(self.input.settings)
        read_values |= {"whole_file": self.input.whole_file or None}
        self.settings_description = f"{settings_text} {config.format_values(read_values)}".strip()

    @property
    def provenance(self) -> Provenance | None:
        """That of a neural model's results."""
        return self._config.provenance

    def score_records(self, records: Iterable[Record]) -> Iterator[Result]:
        """Yield the scores of each record's references. An extractive method has none."""
        return self._summarizer.score_records(records, self._config)

    def compute_attention(self, result: Result) -> Attention:
        """Return the attention weights of `result`. An extractive method has none."""
        return self._summarizer.compute_attention(result, self._config)

    def write_summaries(
        self,
        writer: StreamWriter | None,
        output_format: TextFormat,
        on_start: Callable[[int], None] = lambda resumed_count: None,
        on_result: Callable[[int, Record, Result], None] = lambda number, record, result: None,
    ) -> DecodeStatistics:
        """Summarize this rank's shard of the input. Only rank 0 has a `writer`, and writes all.

        `on_start` receives the number of records that an earlier run wrote. `on_result` receives
        each further record's 1-based number, the record and its result.
        """
        records, header = iter(self.input), output_format.format_header(self.input.columns)
        settings = f"{self._settings_identity} {type(output_format).__name__}"
        identity = JobIdentity(
            __version__, self._model_identity, settings, header, self.input.checksum
        )
        statistics = (
            writer.skip_written_records(identity, records) if writer else DecodeStatistics()
        )
        output_format.overlong_cell_count = statistics.overlong_cell_count
        resumed_count = self._distributed.all_gather(statistics.document_count)[0]
        read_errors: list[UserError] = []

        def read_records() -> Iterator[Record]:
            remaining = records if writer else islice(records, resumed_count, None)
            try:
                for number, record in enumerate(remaining, resumed_count + 1):
                    yield self.validate_record(record, number)
            except UserError as error:  # deferred until the preceding records are written
                read_errors.append(error)

        on_start(resumed_count)
        vocab_size = len(self.model.vocab) if self.model else 0
        shard = self._summarize_records(self._distributed.shard_items(read_records()))
        pairs = self._distributed.merge_shards(shard)
        for number, (record, result) in enumerate(pairs, resumed_count + 1):
            name = record.id if record.has_explicit_id else f"line {record.id}"
            statistics.add_result(name, result, vocab_size, record.error_message)
            is_trained_on = self.is_trained_on(record)
            statistics.trained_on_count += is_trained_on
            statistics.with_reference_count += bool(record.references)
            has_row = not record.error_message or self.error_policy.handle_invalid(record)
            if writer:
                row = output_format.format_row(record, result, is_trained_on) if has_row else ""
                statistics.overlong_cell_count = output_format.overlong_cell_count
                writer.write_row(header + row if number == 1 else row, record, statistics)
            on_result(number, record, result)
        if read_errors:
            raise read_errors[0]
        return statistics

    def log_warnings(self, statistics: DecodeStatistics) -> None:
        self.error_policy.log_total(statistics)
        statistics.log_warnings(self.model, self.max_source_length)

    def is_trained_on(self, record: Record) -> bool:
        return any(record.source in sources for sources in self._training_sources)

    def validate_record(self, record: Record, number: int) -> Record:
        """Check that the model can read `record`. Every rank does, so that all stop together."""
        try:
            if self.model:
                name = self.error_policy.get_record_name(record, number)
                self._summarizer.check_record(record, name, self._config)
        except UserError as error:
            return self.error_policy.reject_record(record, error)
        return record

    def _summarize_records(self, records: Iterator[Record]) -> Iterator[tuple[Record, Result]]:
        if not self.model:
            yield from map(self._extract_summary, records)
            return
        pending: deque[Record] = deque()

        def read_sources() -> Iterator[Record]:
            for record in records:
                pending.append(record)
                yield Record(record.id, "") if record.error_message else record

        for result in self._summarizer.generate_results(
            read_sources(), self._config, self.input.is_pipe
        ):
            yield pending.popleft(), result

    def _extract_summary(self, record: Record) -> tuple[Record, Result]:
        try:
            return record, self._extractor.extract_summary(record, self._limits)
        except UserError as error:
            record = self.error_policy.reject_record(record, error)
        return record, self._extractor.extract_summary(Record(record.id, ""), self._limits)
