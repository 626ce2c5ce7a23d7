"""Isolation of the Python API from the calling program's global torch settings."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

_OMP_PAUSE_SOFT = 1
_lock = threading.Lock()
# One entry for each active block. The default dtype is shared by all threads, so only the last
# block to exit restores it.
_original_dtypes: list[torch.dtype] = []


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Run the block with float32 and the CPU as torch's defaults, and without autocast."""
    with _lock:
        _original_dtypes.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
    try:
        with ExitStack() as stack:
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            yield
    finally:
        with _lock:
            torch.set_default_dtype(_original_dtypes.pop())


def release_openmp_threads() -> None:
    """End the OpenMP threads of the calling thread. They start again when it next needs them.

    GNU OpenMP has a pool for each thread. Once the pools together exceed the cores, it stops
    spinning between parallel regions, and every kernel then waits for its threads to wake.
    """
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # another OpenMP library, or none
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
