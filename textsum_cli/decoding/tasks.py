"""Tasks: generators that summarize one document, and yield each search that they need.

    def summarize_twice(record, config):
        [draft] = yield [Generation(record, config)]
        [result] = yield [Generation(record._replace(source=draft.best.text), config)]
        return result

A task has no access to the engine, so that the generations of all tasks can share its batches. It
must have no side effects, because the driver may discard it at a `yield`, or start it again.
"""

from collections.abc import Generator, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from textsum_cli.data.readers.fields import Record
from textsum_cli.results import Result
lazy from textsum_cli.decoding.generation_config import GenerationConfig


class Generation(NamedTuple):
    """One search over one text."""

    record: Record
    config: GenerationConfig


# It receives one result for each generation that it yields, in the same order.
type Task[T] = Generator[Sequence[Generation], list[Result], T]


def gather_tasks[T](tasks: Iterable[Task[T]]) -> Task[list[T]]:
    """Run `tasks` in lockstep, with one `yield` for all, and return their values in order."""
    running = dict(enumerate(tasks))
    values: dict[int, T] = {}
    replies: dict[int, Any] = dict.fromkeys(running)  # None starts a generator
    while True:
        yielded = {}
        for index, reply in replies.items():
            try:
                yielded[index] = running[index].send(reply)
            except StopIteration as stop:
                values[index] = stop.value
        if not yielded:
            return [values[index] for index in running]
        results = iter((yield [generation for batch in yielded.values() for generation in batch]))
        replies = {index: list(islice(results, len(batch))) for index, batch in yielded.items()}
