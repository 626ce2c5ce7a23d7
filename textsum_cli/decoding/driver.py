"""The driver, which runs the tasks of all documents and all callers on shared engines."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from queue import Empty, SimpleQueue
from typing import Any

from textsum_cli.decoding.engine_pool import EnginePool, Search
from textsum_cli.decoding.requests import RequestCodec
from textsum_cli.decoding.submission import RequestCounts
from textsum_cli.decoding.tasks import Generation, Task
from textsum_cli.results import Result

TOKENIZER_BATCH_SIZE = 64
MAX_MESSAGE_COUNT = 1024  # for one iteration, so that a burst of requests cannot stall the steps


@dataclass(eq=False, slots=True)
class Job:
    """The task of one document, and its progress."""

    create_task: Callable[[], Task[Result]]
    client: Hashable  # the jobs of different clients take turns
    needs_headroom: bool = False  # whether unknown jobs will arrive while it runs
    # It stays pending while the job runs, so that it can still be cancelled.
    future: Future[Result] = field(default_factory=Future)
    task: Task[Result] | None = None
    # The searches for what the task last yielded, each with its result once it has finished.
    results: dict[Search, Any] = field(default_factory=dict)
    unfinished_count: int = 0  # of the searches that are in the pool


type _Item = tuple[Job, int, Generation]  # with its index among those that the job yielded
# New jobs, or the future of a cancelled one.
type _Message = Sequence[Job] | Future[Result]


def _report_cancellation(inbox: SimpleQueue[_Message], future: Future[Result]) -> None:
    """A done callback. It has no reference to the driver, so a future never keeps a model alive."""
    if future.cancelled():
        future.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`
        inbox.put(future)


class Driver:
    """Any thread may add jobs. Only one thread at a time may run iterations or use `pool`."""

    def __init__(self, pool: EnginePool, codec: RequestCodec) -> None:
        self.pool, self._codec = pool, codec
        self._jobs: dict[Future[Result], Job] = {}  # the unfinished ones; all else can be rebuilt
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._on_done = partial(_report_cancellation, self._inbox)

    @property
    def is_idle(self) -> bool:
        return not self._jobs and self._inbox.empty()

    def list_futures(self) -> list[Future[Result]]:
        return list(self._jobs.copy())

    def get_request_counts(self) -> RequestCounts:
        futures = {future for future in self.list_futures() if not future.done()}
        active_count = len(futures & {s.job.future for s in self.pool.get_active_searches()})
        return RequestCounts(len(futures) - active_count, active_count, self.pool.count_slots())

    def add_jobs(self, jobs: Sequence[Job]) -> None:
        """Start `jobs` together at the next iteration."""
        for job in jobs:
            if not job.future.done():
                self._jobs[job.future] = job
                job.future.add_done_callback(self._on_done)
        self._inbox.put(jobs)

    def prepare_jobs(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """Start the tasks of `jobs` and tokenize, in any thread. Optional, before `add_jobs`."""
        self._advance_jobs(jobs)
        return jobs

    def wait_for_jobs(self, timeout: float) -> None:
        """Block until the inbox has a message, for at most `timeout` seconds."""
        with suppress(Empty):
            self._inbox.put(self._inbox.get(timeout=timeout))

    def process_messages(self) -> None:
        """Start the new jobs, and free the slots of the cancelled ones."""
        messages = []
        with suppress(Empty):
            for _ in range(min(self._inbox.qsize(), MAX_MESSAGE_COUNT)):
                messages.append(self._inbox.get_nowait())
        new_jobs: dict[Job, None] = {}
        cancelled_jobs = []
        for message in messages:
            if not isinstance(message, Future):
                new_jobs |= dict.fromkeys(message)
            elif job := self._jobs.get(message):
                cancelled_jobs.append(job)
        self._discard_jobs(cancelled_jobs)
        self._advance_jobs([job for job in new_jobs if not (job.task or job.future.done())])
        self._schedule_jobs(new_jobs)

    def run_iteration(self, shrink: bool = True) -> None:
        """Process the messages, run some steps, and resume each task that has all its results."""
        self.process_messages()
        ready_jobs = []
        for search, output in self.pool.run_iteration(shrink, lambda: not self._inbox.empty()):
            job: Job = search.job
            if search not in job.results:  # another search of the job has failed
                continue
            if isinstance(output, Exception):
                self._finish_job(job, output)
                continue
            try:
                result = self._codec.create_result(search.request, output, search.config)
            except Exception as error:
                self._finish_job(job, error)
                continue
            job.results[search] = result
            job.unfinished_count -= 1
            if not job.unfinished_count:
                ready_jobs.append(job)
        self._advance_jobs(ready_jobs)
        self._schedule_jobs(ready_jobs)

    def restart_jobs(self) -> None:
        """Recover from an iteration that was interrupted at any point, such as by Ctrl-C."""
        self.pool.reset_engines()
        for job in (jobs := list(self._jobs.copy().values())):
            job.task, job.results, job.unfinished_count = None, {}, 0
            if job.future.done():
                del self._jobs[job.future]
        self._inbox.put(jobs)

    def _advance_jobs(self, jobs: Iterable[Job]) -> None:
        """Run each task to its next generations, and tokenize those in batches."""
        groups: dict[int, list[_Item]] = {}
        searches: dict[Job, list[Any]] = {}
        for job in jobs:
            generations = self._resume_task(job)
            searches[job] = [None] * len(generations)
            for index, generation in enumerate(generations):
                groups.setdefault(id(generation.config), []).append((job, index, generation))
        for group in groups.values():
            for batch in batched(group, TOKENIZER_BATCH_SIZE, strict=False):
                self._create_searches(batch, searches)
        for job, job_searches in searches.items():
            job.results = {} if job.future.done() else dict.fromkeys(job_searches)

    def _resume_task(self, job: Job) -> Sequence[Generation]:
        """Send its results to the task. Return what it yields, which is nothing once it ends."""
        results: Any = list(job.results.values()) if job.task else None
        job.results = {}
        try:
            job.task = job.task or job.create_task()
            generations = job.task.send(results)
            while not generations:
                generations = job.task.send([])
        except StopIteration as stop:
            outcome = stop.value
        except Exception as error:
            outcome = error
        else:
            return generations
        self._finish_job(job, outcome)
        return ()

    def _create_searches(self, batch: Sequence[_Item], searches: dict[Job, list[Any]]) -> None:
        """Tokenize `batch`, which has one config, into `searches`. A failure ends only its job."""
        config = batch[0][2].config
        try:
            requests = self._codec.create_requests([item.record for *_, item in batch], config)
        except Exception as error:
            if len(batch) == 1:
                self._finish_job(batch[0][0], error)
            else:
                for item in batch:
                    self._create_searches([item], searches)
            return
        batch_key = config.batch_key
        for request, (job, index, _) in zip(requests, batch, strict=True):
            searches[job][index] = Search(request, config, batch_key, job, job.client)

    def _schedule_jobs(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if not (job.unfinished_count or job.future.done()):
                job.unfinished_count = len(job.results)
                for search in job.results:
                    search.needs_headroom = job.needs_headroom
                    self.pool.add_search(search)

    def _discard_jobs(self, jobs: Sequence[Job]) -> None:
        if searches := [search for job in jobs if job.unfinished_count for search in job.results]:
            self.pool.abort_searches(searches)
        for job in jobs:
            job.task, job.results, job.unfinished_count = None, {}, 0  # breaks a reference cycle
            self._jobs.pop(job.future, None)

    def _finish_job(self, job: Job, outcome: Result | Exception) -> None:
        with suppress(InvalidStateError):  # it has just been cancelled
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)
        self._discard_jobs([job])
