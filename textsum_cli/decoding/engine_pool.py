"""A bounded set of engines that take turns: one for each group of settings that shares a batch."""

import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from textsum_cli.decoding.generation_config import GenerationConfig, count_forced_tokens
from textsum_cli.decoding.requests import TextRequest
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.models.base import Decoder
from textsum_cli.search.base import Hypothesis
from textsum_cli.search.engine import Engine

MAX_ENGINE_COUNT = 3  # besides those with a fixed capacity; each has its own memory budget
MAX_STEPS, TIME_SLICE_STEPS = 16, 4  # in one iteration of an engine: alone, and among others
# What the buffers fit in advance when requests arrive one by one, within the model's limits.
HEADROOM_SOURCE_LENGTH, HEADROOM_SUMMARY_LENGTH, HEADROOM_UNKNOWN_COUNT = 1024, 256, 95


@dataclass(eq=False, slots=True)
class Search:
    """A tokenized generation."""

    request: TextRequest
    config: GenerationConfig
    batch_key: Hashable
    job: Any  # the driver's
    client: Hashable = None  # the searches of different clients take turns
    needs_headroom: bool = False  # whether unknown requests will arrive while it runs
    location: tuple[_Batch, int] | None = None  # its engine and request id


type SearchOutput = tuple[Search, list[Hypothesis] | Exception]


@dataclass(eq=False)
class _Batch:
    """An engine with its unfinished searches, by request id."""

    engine: Engine
    searches: dict[int, Search] = field(default_factory=dict)

    def add_search(self, search: Search) -> None:
        request_id = self.engine.add_request(search.request, search.client)
        self.searches[request_id], search.location = search, (self, request_id)


class EnginePool:
    """Routes each search to the engine for its `batch_key`. Not thread-safe."""

    def __init__(self, decoder: Decoder, runtime: Runtime, default_max_length: int) -> None:
        self._decoder, self._runtime = decoder, runtime
        self._summary_headroom = min(default_max_length, HEADROOM_SUMMARY_LENGTH)
        self._reservations: dict[Hashable, tuple[GenerationConfig, int]] = {}
        self.reset_engines()

    def reset_engines(self) -> None:
        """Discard all searches and buffers."""
        self._batches: dict[Hashable, _Batch] = {}
        self._fixed_batches = {key: self._create_fixed_batch(key) for key in self._reservations}
        # Searches without an engine yet, by batch key, in order of arrival.
        self._unassigned: OrderedDict[Hashable, list[Search]] = OrderedDict()

    def reserve_capacity(self, config: GenerationConfig, source_length: int) -> None:
        """Keep an engine with a fixed capacity. Searches that exceed it use another engine."""
        self._reservations[key := config.batch_key] = config, source_length
        self._replace_fixed_batch(key)

    def _replace_fixed_batch(self, key: Hashable) -> None:
        previous = self._fixed_batches.get(key)
        self._fixed_batches[key] = self._create_fixed_batch(key)
        for search in previous.searches.values() if previous else ():
            self.add_search(search)

    def _create_batch(self, config: GenerationConfig) -> _Batch:
        searcher, slot_count = (
            config.copy_searcher(self._runtime.kernels),
            config.settings.batch_size,
        )
        shared_prefix = config.prompt.shared_prefix if config.prompt else None
        return _Batch(Engine(self._decoder, searcher, self._runtime, slot_count, shared_prefix))

    def _create_fixed_batch(self, key: Hashable) -> _Batch:
        config, source_length = self._reservations[key]
        batch = self._create_batch(config)
        _set_min_lengths(batch.engine, config, source_length, config.max_length)
        batch.engine.fix_capacity()
        return batch

    def add_search(self, search: Search) -> None:
        batch = self._fixed_batches.get(search.batch_key)
        if batch and batch.engine.fits_min_lengths(search.request):
            batch.add_search(search)
        else:
            search.location = None
            self._unassigned.setdefault(search.batch_key, []).append(search)

    def abort_searches(self, searches: Iterable[Search]) -> None:
        """Discard those of `searches` that are unfinished."""
        request_ids: dict[_Batch, set[int]] = {}
        unassigned: set[Search] = set()
        for search in searches:
            if not search.location:
                unassigned.add(search)
                continue
            batch, request_id = search.location
            if batch.searches.pop(request_id, None):
                request_ids.setdefault(batch, set()).add(request_id)
        for batch, ids in request_ids.items():
            batch.engine.abort_requests(ids)
        for key in {search.batch_key for search in unassigned} & self._unassigned.keys():
            self._unassigned[key] = [s for s in self._unassigned[key] if s not in unassigned]
            if not self._unassigned[key]:
                del self._unassigned[key]

    def _assign_searches(self) -> None:
        """Assign keys in FIFO order. Behind a key that lacks an engine, the busy ones drain."""
        while self._unassigned:
            key, searches = next(iter(self._unassigned.items()))
            if key not in self._batches:
                if len(self._batches) >= MAX_ENGINE_COUNT:
                    idle_keys = [key for key, batch in self._batches.items() if not batch.searches]
                    if not idle_keys:
                        return
                    del self._batches[idle_keys[0]]
                self._batches[key] = self._create_batch(searches[0].config)
            batch = self._batches[key]
            if (search := searches[-1]).needs_headroom:
                _set_min_lengths(
                    batch.engine, search.config, HEADROOM_SOURCE_LENGTH, self._summary_headroom
                )
            for search in self._unassigned.pop(key):
                batch.add_search(search)

    def _list_batches(self) -> list[_Batch]:
        return [*self._fixed_batches.copy().values(), *self._batches.copy().values()]

    def run_iteration(self, shrink: bool, should_stop: Callable[[], bool]) -> list[SearchOutput]:
        """Run one iteration of each engine that has searches, and return the finished ones."""
        self._assign_searches()
        batches = [batch for batch in self._list_batches() if batch.searches]
        max_steps = MAX_STEPS if len(batches) == 1 else TIME_SLICE_STEPS
        outputs: list[SearchOutput] = []
        for batch in batches:
            try:
                finished = batch.engine.run_iteration(max_steps, shrink, should_stop)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the engine's buffers
                outputs += self._isolate_failure(batch, error)
                continue
            outputs += [
                (batch.searches.pop(request_id), failure or hypotheses)
                for request_id, hypotheses, failure in finished
            ]
        return outputs

    def _isolate_failure(self, batch: _Batch, error: Exception) -> list[SearchOutput]:
        """Replace a failed engine. If `error` may be due to several searches, retry each alone."""
        started_ids = [entry.request_id for entry in batch.engine.get_started_requests()]
        suspects = [batch.searches.pop(i) for i in dict.fromkeys(started_ids or batch.searches)]
        remaining, batch.searches = batch.searches.values(), {}
        self._batches = {key: other for key, other in self._batches.items() if other is not batch}
        for key in [key for key, other in self._fixed_batches.items() if other is batch]:
            self._replace_fixed_batch(key)
        if len(suspects) > 1:
            for search in suspects:
                search.batch_key = object()
                self.add_search(search)
        for search in remaining:
            self.add_search(search)
        return [(suspects[0], error)] if len(suspects) == 1 else []

    def release_idle_engines(self) -> None:
        """Free their memory, unless that would cost a CUDA graph capture for each small call."""
        self._batches = {
            key: batch
            for key, batch in self._batches.items()
            if batch.searches or batch.engine.is_reusable
        }

    def release_all_engines(self) -> None:
        self._reservations.clear()
        self.reset_engines()

    def get_active_searches(self) -> list[Search]:
        """Return the searches that have a slot. Any thread may call it."""
        return [
            search
            for batch in self._list_batches()
            for entry in batch.engine.get_active_requests()
            if (search := batch.searches.get(entry.request_id))
        ]

    def count_slots(self) -> int:
        return sum(batch.engine.slot_count for batch in self._list_batches())


def _set_min_lengths(engine: Engine, config: GenerationConfig, source: int, summary: int) -> None:
    source = min(source, config.max_source_length)
    step_count = summary + count_forced_tokens(config.settings)
    engine.set_min_lengths(source, step_count, min(source, HEADROOM_UNKNOWN_COUNT))
