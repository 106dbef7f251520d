"""The size of a vector's values: quantiles of a strided subsample, and 2-norms that cannot overflow."""

from __future__ import annotations

from collections.abc import Iterator
from math import hypot, isfinite, sqrt

import numpy as np

from optest.core.dtypes import Array

# Enough values for a median that is right within a few percent.
SUBSAMPLE = 128
# Elements worked on at a time, so that the temporaries stay in cache.
BLOCK = 2**14
# A sum of squares in this range has lost nothing to float64's underflow or overflow.
SAFE_SQUARES = (1e-250, 1e250)
# Quantiles for ``typical``.
LOW_DECILE, LOW_QUARTILE, HIGH_QUARTILE, HIGH_DECILE = 0.1, 0.25, 0.75, 0.9
# A fill is one value, to the first share, that the top quantile has. It is this many times the high decile of
# the other values, and of 1.
SAME_FILL, FILL_QUANTILE, FILL_OVER_REST = 1 / 16, 0.98, 16
# A mask's fill is at least this large.
LEAST_FILL = 2.0**10


def blocks(count: int, length: int = BLOCK) -> Iterator[slice]:
    return (slice(start, start + length) for start in range(0, count, length))


def subsample(values: Array) -> Array:
    # An odd stride does not fall in step with rows whose length is a power of two.
    return values[..., :: values.shape[-1] // SUBSAMPLE | 1]


def typical(values: Array, quantile: float = 0.5) -> float:
    """The median size of a vector's finite, nonzero values; 0 if there are none."""
    for chosen in (subsample(values), values):
        sizes = np.abs(chosen)
        sizes = np.sort(sizes if chosen is not values else sizes[sizes > 0])
        if sizes.size and not 0 < sizes[0] <= sizes[-1] < np.inf:
            sizes = sizes[(sizes > 0) & (sizes < np.inf)]
        if sizes.size:
            return float(sizes[int(quantile * (sizes.size - 1) + 0.5)])
    return 0.0


def fills(size: Array) -> Array:
    """Where finite sizes hold a mask's fill, such as 1e9, which says nothing of the scale of the others."""
    found, rest = np.zeros(size.shape, bool), size.reshape(-1)
    while (level := typical(rest, FILL_QUANTILE)) > FILL_OVER_REST:
        others = rest[rest < (1 - SAME_FILL) * level]
        below = typical(others, HIGH_DECILE)
        if not below or level < FILL_OVER_REST * below:
            break
        found |= np.abs(size - level) <= SAME_FILL * level
        rest = others
    return found


def typical_but_fills(size: Array) -> float:
    """``typical``, of the finite sizes that are no mask's fill."""
    usual = typical(size)
    return typical(size[~fills(size)]) if usual > LEAST_FILL else usual


def finite(values: Array) -> Array:
    """``values`` with zeros for its infinities and NaNs."""
    return values if all_finite(values) else np.where(np.isfinite(values), values, 0)


def peak_index(values: Array) -> tuple[int, ...]:
    """Of the largest value, which in a mask is the first that is set."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(values), np.shape(values)))


def all_finite(values: Array) -> bool:
    # A dot product reads the vector once and writes nothing.
    quick = values.ndim == 1 and values.dtype == np.float64 and isfinite(np.dot(values, values))
    return quick or bool(np.isfinite(values).all())


def dot(a: Array, b: Array) -> float:
    """The real inner product of two arrays of any shape. Unlike ``norm``, it may overflow."""
    return float(np.vdot(a, b).real)


def product_norm(a: Array, b: Array) -> float:
    """``norm(a * b)``, without the whole product in memory."""
    return hypot(*(norm(a[block] * b[block]) for block in blocks(a.size)))


def norm(values: Array) -> float:
    """The 2-norm of a vector, without overflow or underflow."""
    square = float(np.dot(values, values))
    if SAFE_SQUARES[0] < square < SAFE_SQUARES[1] or not values.any():
        return float(square**0.5)
    peak = float(np.abs(values).max())
    return peak * float(np.linalg.norm(values / peak)) if peak < np.inf else peak


def rms(values: Array) -> float:
    """With zeros for the values that are not finite."""
    total = norm(values)
    return (total if isfinite(total) else norm(finite(values))) / sqrt(max(values.size, 1))


def tensor_rms(values: Array) -> float:
    """``rms`` for an array of any shape, real or complex."""
    return rms(np.abs(values).reshape(-1))
