"""Order-preserving parallel maps over a stream, with bounded memory use."""

import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

lazy import loky  # unlike multiprocessing, it needs no __main__ guard in the user's script
lazy import psutil

from textsum_cli import platforms

_MIN_PARALLEL_ITEMS = 8  # with fewer items, process start-up takes longer than a serial map
# Otherwise glibc returns each large freed array to the system, and the next one has page faults.
_WORKER_ENVIRONMENT = dict.fromkeys(
    ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**25)
)
_worker_function: Callable[[Any], Any]


def _initialize_worker(function: Callable[[Any], Any], parent_pid: int) -> None:
    global _worker_function
    _worker_function = function
    gc.set_threshold(50_000)  # an item has many long-lived tuples, and no cycles
    # Only the parent process handles SIGINT, so that workers print no tracebacks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, args=(parent_pid,), daemon=True).start()


def _exit_when_orphaned(parent_pid: int) -> None:
    if platforms.IS_WINDOWS:  # where `getppid` does not change when the parent exits
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
    else:
        while os.getppid() == parent_pid:
            time.sleep(1)
    os._exit(1)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)


def map_in_processes[A, B](
    function: Callable[[A], B], items: Iterable[A], worker_count: int | None
) -> Iterator[B]:
    """Map `function` over `items` in `worker_count` processes (None means one per CPU).

    `function` is pickled once per process, not once per item.
    """
    worker_count = worker_count or loky.cpu_count()
    items = iter(items)
    first_items = list(islice(items, _MIN_PARALLEL_ITEMS))
    if worker_count == 1 or len(first_items) < _MIN_PARALLEL_ITEMS:
        yield from map(function, chain(first_items, items))
    else:
        with loky.ProcessPoolExecutor(
            worker_count,
            initializer=_initialize_worker,
            initargs=(function, os.getpid()),
            env=_WORKER_ENVIRONMENT,
        ) as executor:
            yield from _submit_in_order(
                partial(executor.submit, _call_worker_function),
                chain(first_items, items),
                2 * worker_count,
            )


def map_with_prefetch[A, B](
    function: Callable[[A], B], items: Iterable[A], prefetch_count: int
) -> Iterator[B]:
    """Map `function` over `items` in a background thread, up to `prefetch_count` items ahead.

    `items` is iterated in the calling thread. If `prefetch_count` is 0, no thread is started.
    """
    if not prefetch_count:
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(1) as executor:
            yield from _submit_in_order(
                lambda item: executor.submit(function, item), items, prefetch_count
            )


def _submit_in_order[A, B](
    submit_item: Callable[[A], Future[B]], items: Iterable[A], prefetch_count: int
) -> Iterator[B]:
    """Yield the results in input order, submitting up to `prefetch_count` items ahead."""
    pending: deque[Future[B]] = deque()
    for item in items:
        pending.append(submit_item(item))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
