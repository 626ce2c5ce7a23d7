"""Streams: many documents of one caller, read a window at a time, with results in input order."""

import contextvars
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import batched
from queue import Empty, SimpleQueue

from textsum_cli.data.parallel import map_with_prefetch
from textsum_cli.decoding.driver import Job
from textsum_cli.decoding.executor import Executor
from textsum_cli.decoding.tasks import Task
from textsum_cli.results import Result

# The number of documents that a stream reads and sorts at a time, as a multiple of the slot count.
CPU_WINDOW_FACTOR, CUDA_WINDOW_FACTOR = 16, 2
MAX_BUFFERED_WINDOWS = 4  # bounds the results that wait for an earlier, slower document
# An idle stream waits for a fast producer to fill the window: for each item, and for all of them.
ITEM_TIMEOUT_SECONDS, WINDOW_TIMEOUT_SECONDS = 0.005, 0.25

type TaskFactory = Callable[[], Task[Result]]


def _raise_error(error: BaseException) -> Task[Result]:
    raise error


class _WindowReader:
    """Reads whole windows in the calling thread, for an input that never has to be waited for."""

    def __init__(self, windows: Iterator[Sequence[Job]], window_size: int) -> None:
        self._windows, self._window_size = windows, window_size
        self.is_exhausted = False

    @property
    def has_input(self) -> bool:
        return not self.is_exhausted

    def read_window(self, blocks: bool) -> Sequence[Job]:
        window = next(self._windows, ())
        self.is_exhausted = len(window) < self._window_size
        return window

    def close(self) -> None:
        pass


class _ThreadedReader:
    """Reads in its own thread, so that results are not held back while the input blocks."""

    def __init__(self, jobs: Iterator[Job], window_size: int, notify: Callable[[], None]) -> None:
        self._window_size, self._notify = window_size, notify
        self._queue: SimpleQueue[Job | None] = SimpleQueue()  # None follows the last job
        self._free_entries = threading.Semaphore(window_size)
        self.is_exhausted = self._is_closed = False
        context = contextvars.copy_context()
        threading.Thread(
            target=self._read_jobs,
            args=(jobs, sys.stdin),
            name="textsum-reader",
            daemon=True,
            context=context,
        ).start()

    def _read_jobs(self, jobs: Iterator[Job], _stdin: object) -> None:
        """`_stdin` stays referenced: closing it at exit, while a read blocks, is a fatal error."""
        try:
            while (
                self._free_entries.acquire() and not self._is_closed and (job := next(jobs, None))
            ):
                self._queue.put(job)
                self._notify()
        except BaseException as error:  # raised in its turn, after the preceding results
            self._queue.put(Job(partial(_raise_error, error), None))
        finally:
            self._queue.put(None)
            self._notify()

    @property
    def has_input(self) -> bool:
        return not self._queue.empty()

    def read_window(self, blocks: bool) -> Sequence[Job]:
        """Return the jobs that are ready. With `blocks`, wait for at least one, or for the end."""
        window: list[Job] = []
        job = self._queue.get()
        deadline = time.monotonic() + WINDOW_TIMEOUT_SECONDS * blocks
        with suppress(Empty):
            while job:
                window.append(job)
                if len(window) == self._window_size:
                    break
                job = self._queue.get(time.monotonic() < deadline, ITEM_TIMEOUT_SECONDS)
        self.is_exhausted = job is None
        for job in window:
            job.needs_headroom = not self.is_exhausted and len(window) < self._window_size
            self._free_entries.release()
        return window

    def close(self) -> None:
        self._is_closed = True
        self._free_entries.release()


def stream_results(
    executor: Executor, tasks: Iterable[TaskFactory], slot_count: int, is_cpu: bool, is_live: bool
) -> Iterator[Result]:
    """Yield the result of each of `tasks` in order. A failure is raised in its turn.

    With `is_live`, `tasks` may block for long, as a pipe does, and is iterated in another thread.
    """
    window_size, client = (
        slot_count * (CPU_WINDOW_FACTOR if is_cpu else CUDA_WINDOW_FACTOR),
        object(),
    )
    jobs = (Job(create_task, client) for create_task in tasks)
    events: SimpleQueue[object] = SimpleQueue()  # a finished future, or None for new input
    reader: _ThreadedReader | _WindowReader
    if is_live:
        reader = _ThreadedReader(jobs, window_size, lambda: events.put(None))
    else:
        windows: Iterator[Sequence[Job]] = batched(jobs, window_size, strict=False)
        if not is_cpu:  # a thread tokenizes the next window while the steps run
            windows = map_with_prefetch(executor.driver.prepare_jobs, windows, 1)
        reader = _WindowReader(windows, window_size)
    pending: deque[Job] = deque()
    unfinished_count = 0
    try:
        with closing(reader):
            while pending or not reader.is_exhausted:
                while not events.empty():
                    unfinished_count -= events.get() is not None
                # The slots and the encoded batch can hold 2 * slot_count documents.
                has_space = (
                    unfinished_count < 2 * slot_count
                    and len(pending) <= MAX_BUFFERED_WINDOWS * window_size
                )
                if not pending or (has_space and reader.has_input):
                    pending += (window := reader.read_window(blocks=not pending))
                    unfinished_count += len(window)
                    for job in window:
                        job.future.add_done_callback(events.put)
                    if window:
                        executor.add_jobs(window, starts_worker=False)
                is_waiting = pending and not pending[0].future.done()
                if is_waiting and not executor.try_iteration(shrink=not reader.has_input):
                    unfinished_count -= events.get() is not None
                while pending and pending[0].future.done():  # on a GPU, this overlaps with steps
                    yield pending.popleft().future.result()
    finally:
        for job in pending:
            job.future.cancel()
        executor.release_memory()
