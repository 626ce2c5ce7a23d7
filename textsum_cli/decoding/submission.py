"""The interface for concurrent requests, which `Summarizer` and `Extractor` share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self
lazy import asyncio

from textsum_cli.decoding.containers import Document
from textsum_cli.results import Result

CLOSED_MESSAGE = "The summarizer is closed. Load the model again."


class RequestCounts(NamedTuple):
    waiting: int  # unfinished documents without a slot
    active: int  # documents with at least one slot
    slots: int  # allocated in all engines


class Submitter(ABC):
    """As a context manager, it closes on exit, and cancels its requests after an exception."""

    @abstractmethod
    def submit(self, text: Document, /, **settings: Any) -> Future[Result]:
        """Start to summarize `text` in a worker thread, or raise UserError for bad `settings`."""

    async def submit_async(self, text: Document, /, **settings: Any) -> Result:
        """Await the result of `submit`. Cancelling the awaiting task cancels the request."""
        return await asyncio.wrap_future(self.submit(text, **settings))

    @abstractmethod
    def reserve_capacity(self, *, source_length: int = ..., **settings: Any) -> None:
        """Fix the capacity for requests with `settings`, and keep it while there are none."""

    @abstractmethod
    def get_request_counts(self) -> RequestCounts: ...

    @abstractmethod
    def close(self, cancel_pending: bool = False) -> None:
        """Refuse new requests, wait for the accepted ones or cancel them, and stop the worker."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(cancel_pending=error_type is not None)


class SerialSubmitter(Submitter):
    """Runs one request at a time, for a summarizer without an engine."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "textsum-worker")
        self._futures: set[Future[Result]] = set()
        self._is_closed = False

    def _submit_call(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        if self._is_closed:
            raise RuntimeError(CLOSED_MESSAGE)
        self._futures.add(future := self._executor.submit(function, *arguments))
        future.add_done_callback(self._futures.discard)
        return future

    def reserve_capacity(self, *, source_length: int = 0, **settings: Any) -> None:
        """Do nothing: there are no buffers."""

    def get_request_counts(self) -> RequestCounts:
        futures = [future for future in self._futures.copy() if not future.done()]
        active_count = sum(future.running() for future in futures)
        return RequestCounts(len(futures) - active_count, active_count, 1)

    def close(self, cancel_pending: bool = False) -> None:
        self._is_closed = True
        self._executor.shutdown(cancel_futures=cancel_pending)
