"""The same values in another memory layout, and their comparison in cache-sized bands."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from optest.core.dtypes import COMPLEX128, Array
from optest.core.memory import MemoryLayout, in_bands, laid_out


@lru_cache
def other_layout(own: MemoryLayout) -> MemoryLayout:
    """Transposed and with gaps, so that a kernel that ignores strides reads wrong values, within bounds.

    Where the array's own layout has strides to ignore, it is the plain one.
    """
    shape = own.shape
    if not (shape and own.size and own.is_contiguous):
        return MemoryLayout.dense(shape)
    if own.size == max(shape):  # a single row has no gap to offer
        return MemoryLayout(shape, MemoryLayout.dense((*shape[::-1], 2)).strides[-2::-1])
    return MemoryLayout(shape, MemoryLayout.dense((*shape[:0:-1], shape[0] + 1)).strides[::-1])


def strided(array: Array) -> Array:
    """A copy in the layout that a plain array is tried in."""
    return laid_out(array, other_layout(MemoryLayout.dense(array.shape)), is_trial=True)


def same_bits(a: Array, b: Array) -> bool:
    """Whether two arrays are identical, NaNs included."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype == COMPLEX128:
        return bool(np.array_equal(a, b, equal_nan=True))
    bits = f"u{a.dtype.itemsize}"
    return all((ours == theirs).all() for ours, theirs in in_bands(a.view(bits), b.view(bits)))


def within(a: Array, b: Array, limit: float) -> bool:
    """Whether no two elements differ by more than ``limit``, or are NaN."""
    return all(np.abs(ours - theirs).max(initial=0) <= limit for ours, theirs in in_bands(a, b))
