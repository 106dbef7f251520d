"""Seeded random vectors: windows into one fixed pool, so that a draw costs a copy at most."""

from __future__ import annotations

import random
from functools import cache, cached_property

import numpy as np

from optest.core.dtypes import Array

# The pool fits in a 1 MB cache, and is four times the longest window, so that windows differ.
POOL_BITS, WINDOW = 17, 2**15
# Keeps a drawn cotangent below 1 even after rounding, so that a backward that ignores it fails.
COTANGENT = 0.9
# Hash constants: the golden ratio's in 32 bits, and SplitMix64's multipliers and shift.
GOLDEN, MULTIPLIERS, SHIFT = 0x9E3779B1, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB), 31


@cache
def _pool() -> Array:
    values: Array = np.random.default_rng(0).uniform(-0.5, 0.5, 2**POOL_BITS)
    values += np.copysign(0.5, values)
    values.flags.writeable = False
    return values


class Stream:
    """The checker's own source of random numbers."""

    def __init__(self, seed: int | str) -> None:
        self._seed = seed
        self._stages: dict[str, Stream] = {}

    @cached_property
    def _random(self) -> random.Random:
        return random.Random(self._seed)

    def of(self, stage: str) -> Stream:
        """A stage's own stream: one more draw from it changes nothing that another stage draws."""
        if stage not in self._stages:
            self._stages[stage] = Stream(f"{self._seed}/{stage}")
        return self._stages[stage]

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
    """Like ``Stream.signed``, but a hash of each float64 value, so that ties stay ties."""
    bits = (values.reshape(-1) + 0.0).view(np.uint64) ^ np.uint64(salt * GOLDEN % 2**64)
    for multiplier in MULTIPLIERS:
        bits ^= bits >> np.uint64(SHIFT)
        bits *= np.uint64(multiplier)
    drawn: Array = _pool()[(bits >> np.uint64(64 - POOL_BITS)).view(np.int64)]
    return drawn.reshape(values.shape)
