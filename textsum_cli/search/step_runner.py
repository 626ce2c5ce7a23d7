"""Execution of decoding steps, either eagerly or by replaying CUDA graphs."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from textsum_cli.errors import format_error
from textsum_cli.kernels.cuda.graphs import Step
from textsum_cli.models.base import Decoder
from textsum_cli.search.base import Searcher
from textsum_cli.search.scheduler import Slots
from textsum_cli.slots import Buffers

log = logging.getLogger(__name__)

STEPS_PER_SYNC = 4  # reading the done flags synchronizes with the device


class StepRunner:
    """Runs steps eagerly."""

    is_asynchronous = False  # whether `run_steps` returns before its steps have completed

    def __init__(self, decoder: Decoder, searcher: Searcher) -> None:
        self._decoder, self._searcher = decoder, searcher

    def run_step(self, max_source_length: int) -> None:
        state = self._searcher.state
        scores = self._decoder.step(state.last_tokens, state.position, max_source_length)
        self._decoder.reorder(self._searcher.advance(scores))

    def round_slot_count(self, active_count: int) -> int:
        """Return the number of slots to run for `active_count` requests."""
        return active_count

    def run_steps(
        self,
        step_counts: range,
        max_source_length: int,
        slots: Slots,
        should_stop: Callable[[], bool],
    ) -> None:
        """Run a number of steps in `step_counts`, until a slot is done or `should_stop` is true."""
        free_slot_count = slots.count(None)
        for step_count in range(1, step_counts.stop):
            self._run_next_step(slots, max_source_length)
            done_count = int(self._searcher.state.done.sum())
            if done_count == len(slots) or (
                step_count in step_counts and (done_count > free_slot_count or should_stop())
            ):
                break

    def _run_next_step(self, slots: Slots, max_source_length: int) -> None:
        self.run_step(max_source_length)


def _round_up_to_bucket(value: int, bucket: int, factor: int) -> int:
    """Return the smallest `bucket * factor**n` that is at least `value`."""
    while bucket < value:
        bucket *= factor
    return bucket


class GraphStepRunner(StepRunner):
    """Replays one CUDA graph for each bucket of slot count and source length."""

    is_asynchronous = True

    def __init__(
        self,
        decoder: Decoder,
        searcher: Searcher,
        source_capacity: int,
        capture_graph: Callable[[Step], Step],
    ) -> None:
        super().__init__(decoder, searcher)
        self._source_capacity, self._capture_graph = source_capacity, capture_graph
        self._graphs: dict[tuple[int, int], Step] = {}
        self._has_capture_failed = False

    def round_slot_count(self, active_count: int) -> int:
        return _round_up_to_bucket(active_count, 4, 4)

    def run_steps(
        self,
        step_counts: range,
        max_source_length: int,
        slots: Slots,
        should_stop: Callable[[], bool],
    ) -> None:
        """Launch up to STEPS_PER_SYNC steps, without reading the done flags."""
        source_length = min(_round_up_to_bucket(max_source_length, 64, 2), self._source_capacity)
        shape = len(self._searcher.state.done), source_length
        eager_step = partial(self.run_step, source_length)
        if shape not in self._graphs and not self._has_capture_failed:
            try:
                self._graphs[shape] = self._capture_and_validate(eager_step)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._has_capture_failed = True
                log.warning(f"Decoding continues without CUDA graphs ({format_error(error)}).")
        for _ in range(min(step_counts[-1], STEPS_PER_SYNC)):
            self._graphs.get(shape, eager_step)()

    def _capture_and_validate(self, step: Step) -> Step:
        """Capture `step`, compare one replay with eager execution, and restore the state.

        The decoder's `fixed` buffers need no snapshot, because writes to them are idempotent.
        """
        initial, active = self._create_snapshot(), ~self._searcher.state.done
        try:
            step()  # also compiles the kernels, which is not possible during capture
            expected = self._create_snapshot()
            self._restore_snapshot(initial)
            replay = self._capture_graph(step)
            self._restore_snapshot(initial)
            replay()
            for name, actual in self._get_mutable_buffers().items():
                pair = actual[active].double(), expected[name][active].double()
                if not torch.allclose(*pair, rtol=1e-7, atol=1e-3, equal_nan=True):
                    raise RuntimeError(f"graph replay and eager execution differ in {name}")
            return replay
        finally:
            self._restore_snapshot(initial)

    def _get_mutable_buffers(self) -> Buffers:
        return dict(self._searcher.state.items()) | {
            f"decoder.{name}": buffer for name, buffer in self._decoder.running.items()
        }

    def _create_snapshot(self) -> Buffers:
        return {name: buffer.clone() for name, buffer in self._get_mutable_buffers().items()}

    def _restore_snapshot(self, snapshot: Buffers) -> None:
        for name, buffer in self._get_mutable_buffers().items():
            buffer.copy_(snapshot[name])
