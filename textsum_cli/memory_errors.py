"""Conversion of failed host memory allocations to a `UserError`."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from textsum_cli.errors import UserError

# torch, oneDNN and safetensors raise RuntimeError or OSError, so only the message identifies it.
_ALLOCATION_FAILURE = re.compile(
    r"DefaultCPUAllocator|bad_alloc|bad allocation|can(no|')t allocate memory"
    r"|paging file is too small|MPS backend out of memory",
    re.IGNORECASE,
)


@contextmanager
def convert_memory_errors(activity: str, hint: str) -> Iterator[None]:
    """Raise `UserError` with `activity` and `hint` if the block fails to allocate host memory."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if (
            isinstance(error, MemoryError)
            or getattr(error, "errno", None) == errno.ENOMEM
            or _ALLOCATION_FAILURE.search(str(error))
        ):
            raise UserError(f"Out of memory while {activity}. {hint}") from None
        raise
