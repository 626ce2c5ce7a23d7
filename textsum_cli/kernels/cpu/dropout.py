"""Single-pass dropout. The mask is a hash of the index, so the backward pass recomputes it.

x, flattened   | chunk 0: _CHUNK_SIZE elements | chunk 1 | ... |
element j      retained if hash(hash(hash(seed) + chunk_index) + j) >= probability * 2^32
"""

from typing import Any

import numpy as np
import torch
from numba import prange, uint32

from textsum_cli.kernels.cpu.arrays import allocate_floats, to_numpy
from textsum_cli.kernels.cpu.simd import get_pointer, jit_function, jit_inline, jit_parallel

_CHUNK_SIZE = 4096


@jit_inline
def _hash_uint32(x: Any) -> Any:
    x = uint32(uint32(x ^ (x >> uint32(16))) * uint32(0x7FEB352D))
    x = uint32(uint32(x ^ (x >> uint32(15))) * uint32(0x846CA68B))
    return uint32(x ^ (x >> uint32(16)))


@jit_inline
def get_mask_parameters(seed: int, chunk_index: int, probability: float) -> Any:
    """Return the key and the threshold for `is_retained`, and the scale of retained values."""
    key = _hash_uint32(uint32(_hash_uint32(uint32(seed)) + uint32(chunk_index)))
    return key, uint32(probability * 2**32), np.float32(1 / (1 - probability))


@jit_inline
def is_retained(key: Any, threshold: Any, index: int) -> bool:
    return _hash_uint32(uint32(key + uint32(index))) >= threshold


@jit_function
def apply_chunk_dropout(
    x: Any, output: Any, count: int, seed: int, chunk_index: int, probability: float
) -> None:
    key, threshold, scale = get_mask_parameters(seed, chunk_index, probability)
    for j in range(count):
        output[j] = x[j] * (scale if is_retained(key, threshold, j) else np.float32(0))


@jit_parallel
def _run_dropout(x: np.ndarray, output: np.ndarray, seed: int, probability: float) -> None:
    for chunk_index in prange(-(-len(x) // _CHUNK_SIZE)):
        offset = np.intp(chunk_index) * _CHUNK_SIZE
        apply_chunk_dropout(
            get_pointer(x, offset),
            get_pointer(output, offset),
            min(_CHUNK_SIZE, len(x) - offset),
            seed,
            np.intp(chunk_index),
            probability,
        )


def generate_seed() -> int:
    return int(torch.randint(2**32, ()))


def _apply_dropout(x: torch.Tensor, seed: int, probability: float) -> torch.Tensor:
    output = allocate_floats(*x.shape)
    _run_dropout(to_numpy(x).reshape(-1), output.reshape(-1), seed, probability)
    return torch.from_numpy(output).to(x.dtype)


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, probability: float) -> torch.Tensor:
        ctx.mask_parameters = generate_seed(), probability
        return _apply_dropout(x, *ctx.mask_parameters)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _apply_dropout(grad, *ctx.mask_parameters), None
