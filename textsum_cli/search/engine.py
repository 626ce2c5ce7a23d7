"""Continuous batching: a finished slot is refilled at once, so that steps run on full batches.

A request is first waiting (in the scheduler), then encoded, then active (in a slot).
"""

import copy
import logging
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import count

import numpy as np
import torch

from textsum_cli.errors import UserError
from textsum_cli.kernels.runtime import Runtime, is_out_of_memory
from textsum_cli.kernels.transfer import copy_to_device
from textsum_cli.models.base import Decoder, Sources
from textsum_cli.search.base import Searcher, SearchState
from textsum_cli.search.scheduler import Request, RequestOutput, ScheduledRequest, Scheduler
from textsum_cli.search.speculative import SpeculativeStepRunner
from textsum_cli.search.step_runner import GraphStepRunner, StepRunner
from textsum_cli.search.term_rules import stack_rules
from textsum_cli.slots import Buffers, Capacity

log = logging.getLogger(__name__)

MAX_CACHED_SLOTS = 4  # an idle engine with more slots holds too much memory to be cached
SLOTS_PER_MIN_STEP, MAX_ADMISSION_INTERVAL = 8, 4  # steps between admissions in a busy engine
CUDA_HYPOTHESIS_COUNT = 2048  # hypotheses in a step, unless `slots` is set
CUDA_MAX_ENCODER_TOKENS = 32_768

_NON_FINITE_MESSAGE = (
    "The model produced no finite score for an input. After an overflow, use --precision bf16 or "
    "fp32; if training diverged, use an earlier checkpoint."
)
_OUT_OF_MEMORY_MESSAGE = (
    "The device has too little memory for even one document. Lower --beam or --max-length, or use "
    "--precision bf16 or --device cpu."
)


def count_max_slots(decoder: Decoder, runtime: Runtime, beam: int) -> int:
    """Return the default limit on the number of slots."""
    is_cuda = runtime.device.type == "cuda"
    return max(1, (CUDA_HYPOTHESIS_COUNT if is_cuda else decoder.cpu_hypothesis_count) // beam)


def _merge_capacities(*capacities: Capacity) -> Capacity:
    return Capacity(*map(max, *capacities, strict=True))


class Engine:
    """Decodes requests with `add_request`, `abort_requests` and `run_iteration`. Not thread-safe.

    Steps run on a view of the first slots of the buffers, so that unused slots cost no time.
    """

    _capacity: Capacity | None  # of the buffers; None if they must be reallocated
    _encoded: list[ScheduledRequest]
    _encoder_output: Buffers  # one row for each of `_encoded`

    def __init__(
        self,
        decoder: Decoder,
        searcher: Searcher,
        runtime: Runtime,
        slots: int | None = None,
        shared_prefix: np.ndarray | None = None,
    ) -> None:
        """`slots` is the maximum number of active requests. The default depends on the device.

        `shared_prefix` has the ids that the sources start with, for the decoder to process once.
        """
        self._decoder = copy.copy(decoder)  # separate buffers, shared weights
        if shared_prefix is not None:
            self._decoder.shared_prefix = shared_prefix
        self._unallocated_searcher, self._runtime = searcher, runtime
        is_cuda = runtime.device.type == "cuda"  # mps has the CPU's limits, and shares its memory
        self._max_slots = slots or count_max_slots(decoder, runtime, searcher.beam)
        self._max_encoder_tokens = (
            CUDA_MAX_ENCODER_TOKENS if is_cuda else decoder.max_encoder_tokens
        )
        self._memory_budget = runtime.get_memory_budget()
        if not is_cuda and not slots:
            self._memory_budget = min(self._memory_budget, decoder.cpu_memory_budget)
        self._scheduler, self._request_ids = Scheduler(), count()
        self._outputs: list[RequestOutput] = []  # for the next `run_iteration` to return
        self._arrivals: list[ScheduledRequest] = []  # not yet planned for, or in the scheduler
        self._target_capacity = self._min_capacity = Capacity(0, searcher.beam, 0, 0, 0)
        self._release_buffers()

    def set_min_lengths(self, source: int, summary: int, unknown: int) -> None:
        """Make later allocations fit these lengths, for requests that have not arrived yet.

        Larger lengths need new buffers, for which a request waits until the active ones finish.
        """
        self._min_capacity = Capacity.from_lengths(0, self._searcher.beam, source, summary, unknown)

    def fix_capacity(self) -> None:
        """Allocate all slots at once, with the lengths from `set_min_lengths`."""
        # Most sources are shorter than these lengths, so the decoder's own budget does not apply.
        self._memory_budget = self._runtime.get_memory_budget()
        self._min_capacity = self._min_capacity._replace(slots=self._max_slots)

    def fits_min_lengths(self, request: Request) -> bool:
        _, _, source, summary, unknown = self._min_capacity
        return (
            len(request.source) <= source
            and request.max_length <= summary
            and request.unknown_count < unknown
        )

    def add_request(self, request: Request, client: Hashable = None) -> int:
        """Enqueue `request` after the others of `client`, and return the id of its output."""
        request_id = next(self._request_ids)
        if len(request.source):
            self._arrivals.append(ScheduledRequest(request_id, request, client))
        else:
            self._outputs.append(RequestOutput(request_id, []))
        return request_id

    @torch.inference_mode()
    def abort_requests(self, request_ids: Collection[int]) -> None:
        """Discard requests in any state, without an output. An unknown id is ignored."""
        self._scheduler.remove_requests(request_ids)
        self._arrivals = [entry for entry in self._arrivals if entry.request_id not in request_ids]
        self._outputs = [output for output in self._outputs if output.request_id not in request_ids]
        rows = [i for i, entry in enumerate(self._encoded) if entry.request_id not in request_ids]
        if len(rows) < len(self._encoded):
            self._encoded = [self._encoded[row] for row in rows]
            self._encoder_output = {name: v[rows] for name, v in self._encoder_output.items()}
        for slot, entry in enumerate(self._slots):
            if entry and entry.request_id in request_ids:
                self._slots[slot], self._searcher.state.done[slot] = None, True

    def run_iteration(
        self,
        max_steps: int = 16,
        shrink: bool = True,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[RequestOutput]:
        """Fill the free slots, run up to `max_steps` steps, and return the new outputs.

        With CUDA graphs, the steps are still running on return, and a later call returns their
        outputs. Otherwise they end early once `should_stop` is true. `shrink` compacts the active
        requests, which is wasted work if more requests are about to be added.
        """
        if self._arrivals:
            self._plan_capacity()
        # Handled outside the `except` block, where the traceback would keep tensors alive.
        with self._runtime.apply_settings():
            has_succeeded = self._try_steps(max_steps, shrink, should_stop)
        if not has_succeeded:
            self._handle_out_of_memory()
        outputs, self._outputs = self._outputs, []
        return outputs

    def get_started_requests(self) -> list[ScheduledRequest]:
        """Return the encoded and the active requests."""
        return [*self._encoded, *self.get_active_requests()]

    def get_active_requests(self) -> list[ScheduledRequest]:
        """Return the requests in the slots. Any thread may call it."""
        return [entry for entry in self._slots.copy() if entry]

    @property
    def slot_count(self) -> int:
        return self._target_capacity.slots

    @property
    def is_reusable(self) -> bool:
        """Whether the engine has CUDA graphs for a later stream, and holds little memory."""
        return self.step_runner.is_asynchronous and self.slot_count <= MAX_CACHED_SLOTS

    def _compute_capacity(self, entries: Iterable[ScheduledRequest]) -> Capacity:
        """Return the smallest one-slot capacity that fits each of `entries`."""
        sizes = ((len(r.source), r.max_length, r.unknown_count) for _, r, _ in entries)
        return Capacity.from_lengths(1, self._searcher.beam, *map(max, zip(*sizes, strict=True)))

    def _count_slots_in_budget(self, capacity: Capacity) -> int:
        slot_count = self._memory_budget // self._decoder.slot_bytes(capacity)
        return min(max(1, slot_count), self._max_slots)

    def _plan_capacity(self) -> None:
        """Move the arrivals to the scheduler, and adapt the target capacity to them."""
        previous, started = self._target_capacity, self.get_started_requests()
        capacity = _merge_capacities(previous, self._compute_capacity(self._arrivals))
        self._scheduler.append_requests(self._arrivals)
        self._arrivals = []
        if capacity != previous:
            capacity = _merge_capacities(capacity, self._min_capacity)
        request_count = len(self._scheduler) + len(started) + len(self._outputs)
        max_slots = self._count_slots_in_budget(capacity)
        if self._min_capacity.source and 2 * max_slots <= min(request_count, self._max_slots):
            # One long request must not reduce the slots of a long-lived engine forever.
            required = self._compute_capacity([*self._scheduler, *started])
            required = _merge_capacities(required, self._min_capacity)
            if (slot_count := self._count_slots_in_budget(required)) >= 2 * max_slots:
                capacity, max_slots = required, slot_count
        if request_count > capacity.slots:
            capacity = capacity._replace(slots=max(request_count, 2 * previous.slots))
        self._target_capacity = capacity._replace(slots=min(capacity.slots, max_slots))

    @torch.inference_mode()
    def _try_steps(self, max_steps: int, shrink: bool, should_stop: Callable[[], bool]) -> bool:
        """Do the device work of one iteration. Return False after an out-of-memory error."""
        try:
            if self.step_runner.is_asynchronous:
                self._collect_finished()
            if self._scheduler or self._encoded:
                self._update_buffers()
            if self._capacity == self._target_capacity:  # otherwise drain, then reallocate
                self._expand_slots()
                self._fill_free_slots()
            if shrink:
                self._shrink_slots()
            if any(self._slots):
                max_source_length = max(len(entry.request.source) for entry in self._slots if entry)
                step_counts = range(min(self._count_min_steps(), max_steps), max_steps + 1)
                self.step_runner.run_steps(step_counts, max_source_length, self._slots, should_stop)
                if not self.step_runner.is_asynchronous:
                    self._collect_finished()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _count_min_steps(self) -> int:
        """Without a backlog to encode ahead, let arrivals accumulate into one encoder batch."""
        if self._scheduler or self._encoded or not self._min_capacity.source:
            return 1
        return max(1, min(len(self._slots) // SLOTS_PER_MIN_STEP, MAX_ADMISSION_INTERVAL))

    def _handle_out_of_memory(self) -> None:
        """Requeue the started requests, and halve max_slots and max_encoder_tokens.

        With one slot left, fail the request that does not fit instead.
        """
        started, capacity = self.get_started_requests(), self._target_capacity
        self._scheduler.prepend_requests(started)
        self._release_buffers()
        if capacity.slots > 1:
            self._max_slots = capacity.slots // 2
            self._max_encoder_tokens //= 2
            self._target_capacity = capacity._replace(slots=self._max_slots)
            log.warning(f"Out of memory. Continuing with {self._max_slots} documents at a time.")
        elif len(started) <= 1:
            # If none had started, the allocation failed, and the largest request set its size.
            request_id, *_ = max(
                started or self._scheduler,
                key=lambda entry: self._decoder.slot_bytes(self._compute_capacity([entry])),
            )
            self._scheduler.remove_requests({request_id})
            self._outputs.append(RequestOutput(request_id, [], UserError(_OUT_OF_MEMORY_MESSAGE)))
            self._arrivals, self._scheduler = list(self._scheduler), Scheduler()
            self._target_capacity = Capacity(0, capacity.beam, 0, 0, 0)

    def _release_buffers(self) -> None:
        self._capacity, self._encoder_output = None, {}
        self._decoder.fixed, self._decoder.running = {}, {}
        self._searcher = copy.copy(self._unallocated_searcher)
        self.step_runner = StepRunner(self._decoder, self._searcher)
        self._slots: list[ScheduledRequest | None] = []
        self._encoded = []
        self._allocated: tuple[Buffers, Buffers, SearchState] | None = None  # with all slots

    def _update_buffers(self) -> None:
        """Reallocate for the target capacity, unless the active requests must finish first."""
        target = self._target_capacity
        if self._capacity == target:
            return
        if not any(self._slots):
            self._scheduler.prepend_requests(self._encoded)
            self._release_buffers()  # first, so that the old and new buffers never coexist
            self._allocate_buffers()
        elif self._capacity and self._capacity[1:] == target[1:]:
            # Only the slot axis has the same layout in every buffer, so only it can grow by a copy.
            previous, slots = self._get_buffers(), self._slots
            self._allocate_buffers()
            for sources, destinations in zip(previous, self._get_buffers(), strict=True):
                for name, source in sources.items():
                    destinations[name][: len(source)] = source
            self._slots[: len(slots)] = slots

    def _get_buffers(self) -> list[Buffers]:
        buffers = self._decoder.fixed, self._decoder.running, self._searcher.state
        return [dict(group.items()) for group in buffers]

    def _allocate_buffers(self) -> None:
        torch.cuda.empty_cache()  # the only way to free the memory pools of deleted graphs
        capacity, device = self._target_capacity, self._runtime.device
        self._decoder.allocate(capacity)
        self._searcher.allocate(capacity, device)
        self._capacity, self._slots = capacity, [None] * capacity.slots
        self._allocated = self._decoder.fixed, self._decoder.running, self._searcher.state
        if self._runtime.graph_factory:
            self.step_runner = GraphStepRunner(
                self._decoder, self._searcher, capacity.source, self._runtime.graph_factory(device)
            )
        elif (
            device.type == "cpu"  # drafting would synchronize with a GPU at every token
            and self._searcher.settings.speculative_decoding
            and self._searcher.supports_drafts
            and self._decoder.supports_drafts
        ):
            self.step_runner = SpeculativeStepRunner(
                self._decoder, self._searcher, self._runtime.precision
            )

    def _create_tensor(self, values: Iterable[int]) -> torch.Tensor:
        return copy_to_device(torch.tensor(list(values)), self._runtime.device)

    def _fill_free_slots(self) -> None:
        """Admit requests into the free slots, encoding more whenever no encoded one is left."""
        free_slots = [slot for slot, entry in enumerate(self._slots) if entry is None]
        while free_slots and (self._encoded or self._scheduler):
            if not self._encoded:
                self._encode_batch()
            slots, free_slots = free_slots[: len(self._encoded)], free_slots[len(self._encoded) :]
            self._admit_requests(slots)

    def _encode_batch(self) -> None:
        """Encode ahead of demand: slots free up a few at a time, and small batches are slow."""
        self._encoded = self._scheduler.pop_batch(self.slot_count, self._max_encoder_tokens)
        sources = Sources.from_rows(
            [entry.request.source for entry in self._encoded], self._runtime.device
        )
        with self._runtime.autocast():
            self._encoder_output = self._decoder.encode(sources)

    def _admit_requests(self, slots: list[int]) -> None:
        """Move the first `len(slots)` encoded requests into `slots`."""
        size, indices, device = len(slots), self._create_tensor(slots), self._runtime.device
        requests = [entry.request for entry in self._encoded[:size]]
        self._decoder.admit(
            indices, {name: rows[:size] for name, rows in self._encoder_output.items()}
        )
        inputs = {
            name: self._create_tensor(getattr(request, name) or 0 for request in requests)
            for name in ("min_length", "max_length", "first_token")
        }
        if self._searcher.token_table:
            limits = (limit for request in requests for limit in request.length_limits)
            inputs["length_limits"] = self._create_tensor(limits).view(size, -1)
        if self._searcher.reads_source:
            rows = [r.source if r.document is None else r.document for r in requests]
            inputs["source"] = Sources.from_rows(rows, device).ids
            if flags := [r.word_boundaries for r in requests if r.word_boundaries is not None]:
                inputs["word_boundaries"] = Sources.from_rows(flags, device).ids
        if targets := [request.target for request in requests if request.target is not None]:
            inputs["target"] = Sources.from_rows(targets, device).ids
        inputs |= stack_rules([request.term_rules for request in requests], device)
        self._searcher.admit(indices, inputs)
        for slot, entry in zip(slots, self._encoded, strict=False):
            self._slots[slot] = entry
        self._encoded = self._encoded[size:]
        self._encoder_output = {
            name: rows[size:] for name, rows in self._encoder_output.items() if self._encoded
        }

    def _expand_slots(self) -> None:
        """Extend the view to a slot for each request, as far as the capacity allows."""
        previous_count, backlog_count = len(self._slots), len(self._scheduler) + len(self._encoded)
        request_count = previous_count - self._slots.count(None) + backlog_count
        slot_count = min(self.step_runner.round_slot_count(request_count), self.slot_count)
        if self._allocated and backlog_count and slot_count > previous_count:
            self._decoder.fixed, self._decoder.running, self._searcher.state = self._allocated
            self._searcher.state.done[previous_count:] = True  # compaction left copies there
            self._slots += [None] * (slot_count - previous_count)
            self._retain_slots(list(range(slot_count)))

    def _retain_slots(self, slots: list[int]) -> None:
        self._decoder.retain_slots(slots)
        self._searcher.retain_slots(slots)
        self._slots = [self._slots[slot] for slot in slots]

    def _shrink_slots(self) -> None:
        """Compact the active requests into the first slots, and reduce the view to those."""
        active_count = len(self._slots) - self._slots.count(None)
        slot_count = self.step_runner.round_slot_count(active_count)
        if active_count and slot_count < len(self._slots):
            moved = (slot for slot in range(slot_count, len(self._slots)) if self._slots[slot])
            self._retain_slots([i if self._slots[i] else next(moved, i) for i in range(slot_count)])

    def _collect_finished(self) -> None:
        """Move the results of the done slots to the outputs, and free those slots."""
        done = self._searcher.state.done.tolist()
        finished = {slot: entry for slot, entry in enumerate(self._slots) if entry and done[slot]}
        results = self._searcher.results(self._create_tensor(finished)) if finished else []
        for (slot, entry), hypotheses in zip(finished.items(), results, strict=True):
            error = None if hypotheses else UserError(_NON_FINITE_MESSAGE)
            self._outputs.append(RequestOutput(entry.request_id, hypotheses, error))
            self._slots[slot] = None
