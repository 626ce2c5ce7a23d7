"""The numba version of `overlap._compute_minima`, for corpora that repay loading numba."""

import numpy as np

from textsum_cli.compilation.compilation_cache import cache_kernel
from textsum_cli.compilation.compiler import create_kernel


@cache_kernel(create_kernel)
def update_minima(
    content: np.ndarray,
    ends: np.ndarray,
    shingle_multiplier: np.uint64,
    multipliers: np.ndarray,
    minima: np.ndarray,
) -> None:
    """Lower `minima` [text, multiplier] by each 8-byte shingle of the texts in `content`."""
    start = 0
    for text_index in range(len(ends)):
        row, shingle = minima[text_index], np.uint64(0)
        for offset in range(start, ends[text_index]):
            shingle = shingle >> np.uint64(8) | np.uint64(content[offset]) << np.uint64(56)
            if offset >= start + 7:
                value = (shingle ^ shingle >> np.uint64(29)) * shingle_multiplier >> np.uint64(32)
                for i in range(len(multipliers)):
                    row[i] = min(row[i], np.uint32(value * multipliers[i]))
        start = ends[text_index]
