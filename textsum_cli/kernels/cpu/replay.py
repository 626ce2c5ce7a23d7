"""Recording of a step's kernel calls, to repeat them without the Python code between them.

This is a CPU's equivalent of a CUDA graph. With few rows, that code takes as long as the kernels.
A recording keeps every array that its calls use, and each replay overwrites the same outputs.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from textsum_cli.kernels.reference import Replayer

MAX_ROW_COUNT = 16  # with more, the kernels dominate, and the recorded arrays would leave the cache
type _Call = tuple[Callable[..., Any], tuple]


class _ThreadState(threading.local):
    calls: list[_Call] | None = None


_THREAD_STATE = _ThreadState()


def run_kernel(kernel: Callable[..., Any], *arguments: Any) -> None:
    """Call `kernel`, which writes into its arguments, and add it to this thread's recording."""
    kernel(*arguments)
    if (calls := _THREAD_STATE.calls) is not None:
        calls.append((kernel, arguments))


class _Recording(NamedTuple):
    key: Hashable
    inputs: list[Tensor]
    calls: list[_Call]
    outputs: tuple[Tensor, ...]


class CpuReplayer(Replayer):
    """The first replay is compared with a plain call, which detects any unrecorded operation."""

    def __init__(self) -> None:
        self._recordings = WeakIdKeyDictionary()
        self.is_valid: bool | None = None

    def run(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        inputs: list[Tensor],
        buffer: Tensor,
        key: Hashable,
    ) -> tuple[Tensor, ...]:
        if self.is_valid is False or inputs[0].shape[:-1].numel() > MAX_ROW_COUNT:
            return function(*inputs)
        key = key, inputs[0].shape, torch.get_num_threads()
        recording = self._recordings.get(buffer)
        if recording is None or recording.key != key:
            inputs = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            calls = _THREAD_STATE.calls = []
            try:
                outputs = function(*inputs)
            finally:
                _THREAD_STATE.calls = None
            self._recordings[buffer] = _Recording(key, inputs, calls, outputs)
            return outputs
        if self.is_valid is None and torch.equal(inputs[0], recording.inputs[0]):
            return function(*inputs)  # the stale result of an unrecorded operation would be right
        for target, source in zip(recording.inputs, inputs, strict=True):
            target.copy_(source)
        for kernel, arguments in recording.calls:
            kernel(*arguments)
        if self.is_valid:
            return recording.outputs
        outputs = function(*inputs)
        self.is_valid = all(map(torch.equal, outputs, recording.outputs, strict=True))
        return outputs
