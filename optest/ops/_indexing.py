"""The forms of index that reading and writing ops share."""

from __future__ import annotations

import math

import numpy as np

from optest.core.dtypes import Array
from optest.ops._arguments import axis_of, indices, require


def index_list(index: Array, size: int, what: str) -> Array:
    """Positions along one axis, given as a 0-d, 1-d or [n, 1] array."""
    require(index.shape[1:] in ((), (1,)), f"{what} must be 0-d, 1-d or [n, 1], but has shape {index.shape}")
    return indices(index.reshape(index.shape[:1]), size, what)


def along_axis(x: Array, index: Array, axis: int) -> Array:
    """Positions in ``x.ravel()``: each place in ``index``, with its value as the coordinate on ``axis``."""
    axis = axis_of(axis, x.ndim)
    fits = x.ndim == index.ndim and all(i == axis or n <= x.shape[i] for i, n in enumerate(index.shape))
    require(fits, f"Index {index.shape} must have the rank of Input {x.shape}, and fit in it off axis {axis}")
    if not x.ndim:
        return indices(index, 1, "Index")
    coordinates: list[Array] = list(np.indices(index.shape, sparse=True))
    coordinates[axis] = indices(index, x.shape[axis], "Index")
    return np.asarray(sum(c * math.prod(x.shape[i + 1 :]) for i, c in enumerate(coordinates)))


def last_writes(positions: Array) -> Array:
    """True for each of the 1-d ``positions`` that does not come again later."""
    last = np.zeros(len(positions), bool)
    last[::-1][np.unique(positions[::-1], return_index=True)[1]] = True
    return last
