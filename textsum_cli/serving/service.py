"""One loaded model behind a bounded queue. Its methods run on the event loop's thread."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from starlette.exceptions import HTTPException

from textsum_cli.data.readers.fields import Record
from textsum_cli.decoding.extractive import is_extractive
from textsum_cli.decoding.extractive.extractor import Extractor
from textsum_cli.results import Provenance, Result
from textsum_cli.serving.metrics import ServerMetrics
from textsum_cli.serving.request_settings import SettingsPolicy
from textsum_cli.settings import ServeSettings, config
lazy from textsum_cli.decoding.summarizer import Summarizer

_WARM_UP_TEXT = "The council approved the new budget on Monday. Work starts in 2 weeks. "


class SummaryService:
    def __init__(
        self,
        summarizer: Summarizer | Extractor,
        model_name: str,
        defaults: config.Values,
        limits: ServeSettings,
    ) -> None:
        """`defaults` are keyword settings, which a request may override."""
        self.summarizer, self.model_name, self.limits = summarizer, model_name, limits
        self.settings_policy = SettingsPolicy(summarizer, defaults, limits)
        self.max_source_count = min(limits.max_request_sources, limits.max_queue_size)
        self._queue_size = 0  # documents that are accepted and not yet answered
        self.provenance: Provenance | None = None  # of the default settings; set by `warm_up`
        self.metrics = ServerMetrics()
        get_counts = summarizer.get_request_counts
        for name, description, get_value in (
            ("queue_size", "Accepted documents without an answer.", lambda: self._queue_size),
            ("max_queue_size", "The limit of textsum_queue_size.", lambda: limits.max_queue_size),
            ("waiting_documents", "Documents without a slot.", lambda: get_counts().waiting),
            ("active_documents", "Documents in a slot.", lambda: get_counts().active),
        ):
            self.metrics.add_gauge(name, description, get_value)

    @classmethod
    def load(
        cls, model: Path, defaults: config.Values, runtime: config.Values, limits: ServeSettings
    ) -> SummaryService:
        summarizer: Summarizer | Extractor
        if is_extractive(model):  # without importing torch
            summarizer = Extractor(str(model))
        else:
            language = defaults.get("language") or defaults.get("decode.language")
            summarizer = Summarizer.load(model, language=language, **runtime)
        # Clients see the name, so it has no parent directories.
        name = model.resolve().name if model.exists() else model.as_posix()
        return cls(summarizer, name, defaults, limits)

    def warm_up(self) -> None:
        """Allocate the buffers, and compile the kernels for one document and for a batch."""
        defaults = self.settings_policy.defaults
        self.summarizer.reserve_capacity(**defaults)
        for repeat_counts in ([1], [1, 2, 4, 8]):
            texts = [_WARM_UP_TEXT * count for count in repeat_counts]
            for future in [self.summarizer.submit(text, **defaults) for text in texts]:
                self.provenance = future.result().provenance

    def close(self) -> None:
        self.summarizer.close(cancel_pending=True)

    def check_queue_size(self, source_count: int) -> None:
        """Raise HTTPException unless the queue can accept `source_count` more documents."""
        if source_count > self.max_source_count:
            raise HTTPException(
                413,
                f"The request has {source_count:,} sources, and the limit is "
                f"{self.max_source_count:,}. Send them in several requests.",
            )
        if self._queue_size + source_count > self.limits.max_queue_size:
            raise HTTPException(
                429,
                f"The queue has {self._queue_size:,} documents, and the limit is "
                f"{self.limits.max_queue_size:,}. Retry later.",
            )

    async def summarize_records(
        self, records: Sequence[Record], settings: config.Values
    ) -> list[Result]:
        """Return the result of each record. An error or a cancellation frees all their slots."""
        self.check_queue_size(len(records))
        self._queue_size += len(records)
        futures = []
        try:
            for record in records:
                futures.append(self.summarizer.submit(record, **settings))
            results = [await asyncio.wrap_future(future) for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise
        finally:
            self._queue_size -= len(records)
        for result in results:
            self.metrics.record_result(result)
        return results
