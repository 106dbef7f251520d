"""Sums and means over the slices of a tensor: its rows, columns or heads."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from optest.core.dtypes import Array

# A slice with fewer elements than this has no mean of its own.
FEWEST_ELEMENTS = 16


def slice_sums(values: Array, axis: int) -> Array:
    """The sum of each slice along ``axis``. A product with ones is several times quicker than ``sum``."""
    length, after = values.shape[axis], prod(values.shape[axis + 1 :])
    rows = (values.reshape(-1, after) @ np.ones(after) if after > 1 else values).reshape(-1, length)
    sums: Array = np.ones(len(rows)) @ rows if len(rows) > 1 else rows[0]
    return sums


def slice_means(values: Array) -> Iterator[tuple[int, Array]]:
    """For each axis whose slices are large enough, their means, which broadcast against ``values``."""
    for axis, length in enumerate(np.shape(values)):
        if 1 < length <= values.size / FEWEST_ELEMENTS:
            means = slice_sums(values, axis) * (length / values.size)
            yield axis, means.reshape(length, *[1] * (values.ndim - axis - 1))
