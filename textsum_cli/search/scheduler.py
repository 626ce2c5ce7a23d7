"""The engine's requests and outputs, and the queue of requests that wait for the encoder."""

from collections import OrderedDict, deque
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from textsum_cli.errors import UserError
from textsum_cli.search.base import Hypothesis
from textsum_cli.search.length_control import NO_LENGTH_LIMITS, LengthLimits
from textsum_cli.search.term_rules import DocumentRules


@dataclass(frozen=True, eq=False)
class Request:
    """One tokenized document. Its length limits count steps, so they include forced tokens."""

    source: np.ndarray  # token ids; an empty source has no hypotheses
    unknown_count: int  # distinct out-of-vocabulary tokens in `source`
    min_length: int
    max_length: int
    first_token: int | None = None
    word_boundaries: np.ndarray | None = None  # flags for each source token, in extractive mode
    document: np.ndarray | None = None  # what the searcher reads, if not all of `source`
    term_rules: DocumentRules | None = None  # if the source has protected terms
    length_limits: LengthLimits = NO_LENGTH_LIMITS
    target: np.ndarray | None = None  # the `max_length` tokens that forced decoding follows


class RequestOutput(NamedTuple):
    """The hypotheses of a finished request, best first, or the error of a failed one."""

    request_id: int
    hypotheses: list[Hypothesis]
    error: UserError | None = None


class ScheduledRequest(NamedTuple):
    request_id: int
    request: Request
    client: Hashable = None  # the clients of an engine take turns


type Slots = Sequence[ScheduledRequest | None]  # the request in each slot, or None if it is free


def _sort_by_length(entries: Iterable[ScheduledRequest]) -> list[ScheduledRequest]:
    return sorted(entries, key=lambda entry: -len(entry.request.source))


class Scheduler:
    """The waiting requests: one FIFO queue for each client, served round-robin.

    Only requests that arrive together are sorted by length, which minimizes the encoder's padding.
    A later request never precedes an earlier one of its client, so none starves.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, deque[ScheduledRequest]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[ScheduledRequest]:
        return (entry for queue in self._queues.values() for entry in queue)

    def append_requests(self, entries: Iterable[ScheduledRequest]) -> None:
        for entry in _sort_by_length(entries):
            self._queues.setdefault(entry.client, deque()).append(entry)
            self._count += 1

    def prepend_requests(self, entries: Iterable[ScheduledRequest]) -> None:
        """Return `entries` from `pop_batch` to the front."""
        for entry in reversed(_sort_by_length(entries)):
            self._queues.setdefault(entry.client, deque()).appendleft(entry)
            self._queues.move_to_end(entry.client, last=False)
            self._count += 1

    def remove_requests(self, request_ids: Container[int]) -> None:
        retained = [entry for entry in self if entry.request_id not in request_ids]
        self._queues, self._count = OrderedDict(), len(retained)
        for entry in retained:
            self._queues.setdefault(entry.client, deque()).append(entry)

    def pop_batch(self, max_count: int, max_tokens: int) -> list[ScheduledRequest]:
        """Dequeue 1 to `max_count` requests, within `max_tokens` padded tokens if possible."""
        batch: list[ScheduledRequest] = []
        max_length = 0
        while self._queues and len(batch) < max_count:
            client, queue = next(iter(self._queues.items()))
            max_length = max(max_length, len(queue[0].request.source))
            if batch and (len(batch) + 1) * max_length > max_tokens:
                break
            batch.append(queue.popleft())
            if queue:
                self._queues.move_to_end(client)
            else:
                del self._queues[client]
        self._count -= len(batch)
        return _sort_by_length(batch)
