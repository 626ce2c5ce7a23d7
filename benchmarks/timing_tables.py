"""The rows and tables of timings.py, and the measurement of one cell."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from common import WORK_DIRECTORY, run_command, run_textsum
from timing_inputs import Workload

ONE_SHORT, MANY_SHORT = Workload(1, "short"), Workload(10_000, "short")
ONE_LONG, SOME_LONG, MANY_LONG = (Workload(count, "long") for count in (1, 100, 10_000))

# A case prepares a workload on entry, and provides the function that is timed.
type Case = Callable[[Workload], AbstractContextManager[Callable[[], object]]]


class Limit(NamedTuple):
    """A baseline whose seconds are computed, not timed."""

    compute_seconds: Callable[[Workload], float]


class Row(NamedTuple):
    name: str
    case: Case
    baseline_name: str
    baseline: Case | Limit
    max_document_count: int = sys.maxsize  # larger workloads run only with --all
    has_workload: bool = True  # if not, only the first column is measured
    compiles_kernels: bool = False  # if so, both cases first run once without being timed


class Table(NamedTuple):
    list_rows: Callable[[], Iterable[Row]]
    workloads: Sequence[Workload]


@contextmanager
def _prepare_process(
    run_process: Callable[..., object], arguments: Sequence[object], workload: Workload
) -> Iterator[Callable[[], object]]:
    values = [argument(workload) if callable(argument) else argument for argument in arguments]
    with TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
        yield partial(run_process, *values, cwd=Path(directory))


def create_command_case(*arguments: object) -> Case:
    """Run textsum in an empty directory. A callable argument is applied to the workload."""
    return partial(_prepare_process, run_textsum, arguments)


def create_script_case(script: str, *arguments: object, python: object = sys.executable) -> Case:
    return partial(_prepare_process, run_command, (python, "-c", script, *arguments))


def create_call_case(prepare_call: Callable[[Workload], Callable[[], object]]) -> Case:
    return lambda workload: nullcontext(prepare_call(workload))


class Timer:
    """Measures wall time, or the CPU time of this process and of its finished subprocesses."""

    def __init__(self) -> None:
        self.repeat_count, self.uses_cpu_time = 1, False

    def read_clock(self) -> float:
        if not self.uses_cpu_time:
            return time.perf_counter()
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def measure_call(self, function: Callable[[], object]) -> float:
        start = self.read_clock()
        function()
        return self.read_clock() - start

    def _measure_case(self, case: Case | Limit, workload: Workload) -> float:
        if isinstance(case, Limit):
            return case.compute_seconds(workload)
        with case(workload) as function:
            return self.measure_call(function)

    def warm_up_row(self, row: Row, workload: Workload) -> None:
        if row.compiles_kernels:
            self._measure_case(row.case, workload)
            self._measure_case(row.baseline, workload)

    def measure_cell(self, row: Row, workload: Workload) -> str:
        """Alternate the row's case with its baseline, and format their medians and the ratio."""
        samples = [
            [self._measure_case(case, workload) for case in (row.case, row.baseline)]
            for _ in range(self.repeat_count)
        ]
        seconds, baseline_seconds = map(statistics.median, zip(*samples, strict=True))
        return f"{seconds:.3g} / {baseline_seconds:.3g} ({seconds / baseline_seconds:.1f}x)"


TIMER = Timer()
