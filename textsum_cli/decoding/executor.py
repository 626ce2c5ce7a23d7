"""Selection of the thread that runs the driver.

A single stream runs it in the calling thread, so its batches, and thus its rounding errors, are the
same in every run. With `submit` or concurrent callers, a worker thread runs it for all of them.
"""

import atexit
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import InvalidStateError
from contextlib import contextmanager, suppress

import torch

from textsum_cli.decoding.driver import Driver, Job
from textsum_cli.decoding.submission import CLOSED_MESSAGE
from textsum_cli.decoding.torch_state import release_openmp_threads, use_torch_defaults

# The idle worker then exits, which frees the engines and lets the model be garbage-collected.
WORKER_IDLE_SECONDS = 2.0


class Executor:
    """Thread-safe."""

    def __init__(self, driver: Driver, device: torch.device) -> None:
        self.driver = driver
        # The current CUDA device is thread-local.
        self._cuda_device = torch.cuda.current_device() if device.type == "cuda" else None
        self._driver_lock = threading.Lock()  # held for each iteration
        self._driving_thread: threading.Thread | None = None
        self._worker_lock = threading.RLock()  # guards the next two attributes
        self._worker: threading.Thread | None = None
        self._is_closed = False

    def add_jobs(self, jobs: Sequence[Job], starts_worker: bool) -> None:
        """Without `starts_worker`, the caller must call `try_iteration` until they finish."""
        with self._worker_lock:
            if self._is_closed:
                raise RuntimeError(CLOSED_MESSAGE)
            if starts_worker or self._worker:
                for job in jobs:
                    job.needs_headroom = True
            self.driver.add_jobs(jobs)
            if starts_worker:
                self._start_worker()

    def try_iteration(self, shrink: bool) -> bool:
        """Run an iteration in this thread. Return False if the worker runs them instead."""
        self._reject_callback()
        if self._worker or self._driver_lock.locked():
            self._start_worker()
            return False
        with self.lock_driver():
            self.driver.run_iteration(shrink)
        return True

    def _reject_callback(self) -> None:
        if self._driving_thread is threading.current_thread():
            raise RuntimeError("A done callback cannot wait for its summarizer. Use submit there.")

    @contextmanager
    def lock_driver(self) -> Iterator[None]:
        """Give the block exclusive use of the driver."""
        self._reject_callback()
        with self._driver_lock, use_torch_defaults():
            try:
                self._driving_thread = threading.current_thread()
                yield
            except BaseException:
                self.driver.restart_jobs()
                raise
            finally:
                self._driving_thread = None

    def release_memory(self) -> None:
        """Discard cancelled jobs and idle engines, unless a thread is driving and will do so."""
        if not (self._worker or self._driver_lock.locked()):
            with self.lock_driver():
                self.driver.process_messages()
                self.driver.pool.release_idle_engines()

    def _start_worker(self) -> None:
        with self._worker_lock:
            if not self._worker:
                release_openmp_threads()
                # A daemon thread that is inside torch at exit would abort the process.
                atexit.register(self._stop_at_exit)
                worker = threading.Thread(
                    target=self._run_worker, name="textsum-worker", daemon=True
                )
                worker.start()
                self._worker = worker

    def _run_worker(self) -> None:
        if self._cuda_device is not None:
            torch.cuda.set_device(self._cuda_device)
        while not self._try_exit():
            try:
                with self.lock_driver():
                    self.driver.run_iteration()
            except BaseException as error:  # no job caused it, or it is SystemExit from a plug-in
                for future in self.driver.list_futures():
                    with suppress(InvalidStateError):
                        future.set_exception(error)
                self.driver.restart_jobs()

    def _try_exit(self) -> bool:
        """Wait while the driver is idle. Return whether it stayed so, and the worker must exit."""
        if not self.driver.is_idle:
            return False
        self.driver.wait_for_jobs(0 if self._is_closed else WORKER_IDLE_SECONDS)
        with self._driver_lock, self._worker_lock:
            if self.driver.is_idle:
                self.driver.pool.release_idle_engines()
                self._worker = None
                atexit.unregister(self._stop_at_exit)
            return self._worker is None

    def _stop_at_exit(self) -> None:
        self.close(cancel_pending=True)

    def close(self, cancel_pending: bool) -> None:
        self._reject_callback()
        with self._worker_lock:
            self._is_closed = True
        if cancel_pending:
            for future in self.driver.list_futures():
                future.cancel()
        with self._worker_lock:
            if not self.driver.is_idle:
                self._start_worker()
            worker = self._worker
            if worker:
                self.driver.add_jobs([])  # wakes it
        if worker:
            worker.join()
        with self.lock_driver():
            self.driver.pool.release_all_engines()
