"""Compilation of numba kernels, and its cache. It needs no torch, so that `data` can use it."""
