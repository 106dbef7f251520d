"""The same values in another memory layout, copied and compared in cache-sized bands."""

from __future__ import annotations

from types import EllipsisType

import numpy as np

from optest.core.dtypes import COMPLEX128, Array

# Elements that are transposed at a time, so that both sides stay in cache; and rows that fill a cache line.
BAND, FEWEST_ROWS = 2**15, 16


def strided(array: Array) -> Array:
    """A transposed, gapped copy. A kernel that ignores its strides reads wrong values, within bounds."""
    if not array.ndim or not array.size:
        return array.copy()
    shape = array.shape[::-1]
    # Zeros in the gaps are valid values and valid indices.
    length = 2 * shape[-1] if array.ndim == 1 else shape[-1] + 1
    buffer = np.zeros((*shape[:-1], length), array.dtype)
    view = (buffer[::2] if array.ndim == 1 else buffer[..., :-1]).T
    if array.ndim > 1 and array.size == max(array.shape):  # a single row has no gap to offer
        view = np.zeros((*shape, 2), array.dtype)[..., 0].T
    for rows in _bands(array):
        view[rows] = array[rows]
    return view


def same_bits(a: Array, b: Array) -> bool:
    """Whether two arrays are identical, NaNs included."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype == COMPLEX128:
        return bool(np.array_equal(a, b, equal_nan=True))
    bits = f"u{a.dtype.itemsize}"
    if a.size <= BAND or a.strides == b.strides:
        return bool((a.view(bits) == b.view(bits)).all())
    return all((a[rows].view(bits) == b[rows].view(bits)).all() for rows in _bands(a))


def within(a: Array, b: Array, limit: float) -> bool:
    """Whether no two elements differ by more than ``limit``, or are NaN."""
    return all(np.abs(a[rows] - b[rows]).max(initial=0) <= limit for rows in _bands(a))


def _bands(array: Array) -> list[slice | EllipsisType]:
    if array.size <= BAND:
        return [...]
    rows = max(BAND * len(array) // array.size, FEWEST_ROWS)
    return [slice(start, start + rows) for start in range(0, len(array), rows)]
