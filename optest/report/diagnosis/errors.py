"""One tensor's values beside the true ones, and whether a hypothesis accounts for the difference."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest.dtypes import Array

# A cause must remove nine tenths of the error. Near the limit, anything would "fit within it".
SHRINK = 10.0
# Fewer values than this fit some pattern by chance.
ENOUGH = 4


@dataclass(frozen=True)
class Errors:
    """All arrays have the tensor's shape, and at least one axis."""

    actual: Array
    expected: Array
    allowed: Array
    wrong: Array
    judged: Array  # where ``expected`` is known

    @cached_property
    def count(self) -> int:
        return int(self.wrong.sum())

    @cached_property
    def finite(self) -> bool:
        return bool(np.isfinite((self.actual - self.expected)[self.wrong]).all())

    @cached_property
    def varied(self) -> bool:
        """Whether the wrong elements are enough evidence for a pattern."""
        return np.unique(self.expected[self.wrong][:4096]).size >= ENOUGH

    @cached_property
    def relative(self) -> float:
        """The usual relative error of a wrong element, at most 1."""
        actual, expected = self.actual[self.wrong], self.expected[self.wrong]
        ratios = np.fmin(np.abs(actual - expected) / np.abs(expected), 1)
        return float(np.median(ratios)) if ratios.size else 1.0

    @cached_property
    def right(self) -> Array:
        """The elements that would have shown the error. A zero is right under any factor."""
        agrees = self.judged & ~self.wrong
        spurious = (np.abs(self.expected) <= self.allowed)[self.wrong].all()
        if spurious or not self.finite:
            return agrees
        right: Array = agrees & (self.relative * np.abs(self.expected) > 2 * self.allowed)
        return right

    def explained(self, residual: Array, outliers: float = 0) -> bool:
        """``residual`` is the error that a hypothesis leaves. ``outliers`` is a share of the elements."""
        size = np.abs(residual)
        beyond = self.judged & ~(size <= self.allowed)
        if not self.count or beyond.sum() > outliers * self.judged.sum():
            return False
        error = np.abs(self.actual - self.expected)[self.wrong]
        left = size[self.wrong]
        return not beyond[self.wrong].all() and bool(np.median(np.fmin(left / error, 1)) <= 1 / SHRINK)


def number(value: float, doubt: float) -> float:
    """The number with the fewest digits within ``doubt`` of ``value``."""
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 13))
    return next((short for short in rounded if abs(short - value) <= doubt), value)
