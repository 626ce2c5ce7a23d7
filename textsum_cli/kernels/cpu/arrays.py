"""Allocation of aligned buffers, and conversion of tensors to the arrays that numba accepts."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import numpy as np
import torch

Array = np.ndarray
_CHUNK_ROW_COUNT = 4096  # a multiple of every panel width


class ArrayState:
    """A packed layer that the weight cache can store: its attributes are arrays and numbers."""

    def to_arrays(self) -> dict[str, Array]:
        return {name: np.asarray(value) for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        """Use `arrays` without a copy. An attribute that can be None needs that class default."""
        layer = cls.__new__(cls)
        vars(layer).update({name: a if a.ndim else a.item() for name, a in arrays.items()})
        return layer


def to_numpy(tensor: torch.Tensor) -> Array:
    """Return `tensor` as a contiguous array, with floating-point types converted to fp32.

    The result is a copy if a view is impossible, so output tensors must already be contiguous and
    fp32.
    """
    if tensor.dtype == torch.float32 and not tensor.requires_grad and tensor.is_contiguous():
        return tensor.numpy()  # fast path: several hundred calls per decoding step
    tensor = tensor.detach()
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()


def get_matrix_storage(matrix: torch.Tensor) -> tuple[Array, bool]:
    """Return `matrix` as a 2-D array in its memory order, and whether that order is K-major."""
    k_major = matrix.dim() == 2 and not matrix.is_contiguous() and matrix.t().is_contiguous()
    storage = to_numpy(matrix.t() if k_major else matrix)
    return storage.reshape(-1, storage.shape[-1]), k_major


def split_weight_rows(weight: torch.Tensor) -> Iterator[slice]:
    """Yield ranges of rows to pack at a time, so that a 16-bit table is never whole in fp32."""
    is_converted = weight.dtype != torch.float32
    starts = range(_CHUNK_ROW_COUNT, len(weight) - _CHUNK_ROW_COUNT, _CHUNK_ROW_COUNT)
    for start, end in pairwise([0, *(starts if is_converted else ()), len(weight)]):
        yield slice(start, end)


def view_cache(cache: torch.Tensor) -> Array:
    """Return a view of the contiguous `cache`. bf16 becomes int16, which `simd` loads as bf16."""
    return (cache.view(torch.int16) if cache.dtype == torch.bfloat16 else cache).numpy()


def allocate_aligned(*shape: int) -> Array:
    """Allocate bytes aligned to a cache line. Unlike torch, numpy requests huge pages on Linux."""
    buffer = np.empty(math.prod(shape) + 64, dtype=np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][: len(buffer) - 64].reshape(shape)


def allocate_floats(*shape: int) -> Array:
    """Allocate an uninitialized fp32 array. For small sizes this is faster than `torch.empty`."""
    if math.prod(shape) < 2**16:
        return np.empty(shape, dtype=np.float32)
    return allocate_aligned(*shape[:-1], 4 * shape[-1]).view(np.float32)


def allocate_cache(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(allocate_aligned(*shape[:-1], shape[-1] * dtype.itemsize)).view(dtype)
