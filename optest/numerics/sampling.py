"""Cheap random vectors, and the typical size of an array's values."""

from __future__ import annotations

import random
from functools import cache
from math import hypot, isfinite

import numpy as np

from optest.dtypes import Array

# Random vectors are windows into one pool, so drawing costs a copy at most.
POOL_BITS = 17
WINDOW = 2**15
# Enough values for a median that is right within a few percent.
SAMPLE = 128
# Elements worked on at a time, so that the temporaries stay in cache.
BLOCK = 2**14


@cache
def _pool() -> Array:
    values: Array = np.random.default_rng(0).uniform(-0.5, 0.5, 2**POOL_BITS)
    values += np.copysign(0.5, values)
    values.flags.writeable = False
    return values


class Draws:
    """The checker's own source of random numbers."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def signed(self, count: int) -> Array:
        """Values of either sign and of size 0.5 to 1. The array may be read-only."""
        if count > WINDOW:
            return np.concatenate([self.signed(min(WINDOW, count - i)) for i in range(0, count, WINDOW)])
        start = self._random.randrange(2**POOL_BITS - count)
        return _pool()[start : start + count]

    def positive(self, count: int) -> Array:
        return np.abs(self.signed(count))

    def salt(self) -> int:
        return self._random.getrandbits(32)

    def choose(self, items: Array, count: int) -> Array:
        return items[self._random.sample(range(len(items)), min(count, len(items)))]


def by_value(values: Array, salt: int) -> Array:
    """Like ``Draws.signed``, but equal float64 values get equal numbers, so ties stay ties."""
    bits = (values.reshape(-1) + 0.0).view(np.uint64) ^ np.uint64(salt * 0x9E3779B1 % 2**64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's mixing constants
        bits ^= bits >> np.uint64(31)
        bits *= np.uint64(multiplier)
    drawn: Array = _pool()[(bits >> np.uint64(64 - POOL_BITS)).astype(np.intp)]
    return drawn.reshape(values.shape)


def sample(values: Array) -> Array:
    # An odd stride does not fall in step with rows whose length is a power of two.
    return values[..., :: values.shape[-1] // SAMPLE | 1]


def typical(values: Array, quantile: float = 0.5) -> float:
    """The median size of a vector's finite, nonzero values; 0 if there are none."""
    for chosen in (sample(values), values):
        sizes = np.abs(chosen)
        sizes = np.sort(sizes if chosen is not values else sizes[sizes > 0])
        if sizes.size and not 0 < sizes[0] <= sizes[-1] < np.inf:
            sizes = sizes[(sizes > 0) & (sizes < np.inf)]
        if sizes.size:
            return float(sizes[int(quantile * (sizes.size - 1) + 0.5)])
    return 0.0


def finite(values: Array) -> Array:
    """``values`` with zeros for its infinities and NaNs."""
    return values if all_finite(values) else np.where(np.isfinite(values), values, 0)


def all_finite(values: Array) -> bool:
    # A dot product reads the vector once and writes nothing.
    quick = values.ndim == 1 and values.dtype == np.float64 and isfinite(np.dot(values, values))
    return quick or bool(np.isfinite(values).all())


def product_norm(a: Array, b: Array) -> float:
    """``norm(a * b)``, without the whole product in memory."""
    return hypot(*(norm(a[i : i + BLOCK] * b[i : i + BLOCK]) for i in range(0, a.size, BLOCK)))


def norm(values: Array) -> float:
    """The 2-norm of a vector, without overflow or underflow."""
    square = float(np.dot(values, values))
    if 1e-250 < square < 1e250 or not values.any():
        return float(square**0.5)
    peak = float(np.abs(values).max())
    return peak * float(np.linalg.norm(values / peak)) if peak < np.inf else peak
