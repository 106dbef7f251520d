"""The same values in another memory layout."""

from __future__ import annotations

import numpy as np

from optest.dtypes import Array


def strided(array: Array) -> Array:
    """A transposed, gapped copy. A kernel that ignores its strides reads wrong values, within bounds."""
    if not array.ndim or not array.size:
        return array.copy()
    shape = array.shape[::-1]
    # Zeros in the gaps are valid values and valid indices.
    buffer = np.zeros(
        (*shape[:-1], 2 * shape[-1]) if array.ndim == 1 else (*shape[:-1], shape[-1] + 1), array.dtype
    )
    view = (buffer[::2] if array.ndim == 1 else buffer[..., :-1]).T
    if array.ndim > 1 and array.size == max(array.shape):  # a single row has no gap to offer
        view = np.zeros((*shape, 2), array.dtype)[..., 0].T
    view[...] = array
    return view


def same_bits(a: Array, b: Array) -> bool:
    """Whether two arrays are identical, NaNs included."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.itemsize > 8:
        return bool(np.array_equal(a, b, equal_nan=True))
    bits = f"u{a.dtype.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())
