"""One tensor's values beside the true ones, and whether a hypothesis accounts for the difference."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest.core.dtypes import Array

# A cause must remove nine tenths of the error. Near the limit, anything would "fit within it".
REDUCTION = 10.0
# Fewer values than this fit some pattern by chance.
ENOUGH = 4
# If an error is below this many times its limit, others may be just below theirs: a count is a lower bound.
MARGINAL = 4.0
# A smooth error passes through small values, so its smallest is below this many times its limit.
JUMP = 2.0**10
# Distinct values are counted among this many, which is plenty and spares a long sort.
MOST_SORTED = 4096
# Differences in float64 give no more.
MOST_DIGITS = 12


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
    def gaps(self) -> Array:
        """The size of each wrong element's error."""
        gaps: Array = np.abs(self.actual[self.wrong] - self.expected[self.wrong])
        return gaps

    @cached_property
    def finite(self) -> bool:
        return bool(np.isfinite(self.gaps).all())

    @cached_property
    def varied(self) -> bool:
        """Whether the wrong elements are enough evidence for a pattern."""
        return varied(self.expected[self.wrong])

    @cached_property
    def relative(self) -> float:
        """The usual relative error of a wrong element, at most 1."""
        ratios = np.fmin(self.gaps / np.abs(self.expected[self.wrong]), 1)
        return float(np.median(ratios)) if ratios.size else 1.0

    @cached_property
    def least(self) -> float:
        """The smallest error of a wrong element, in limits."""
        ratios = self.gaps / self.allowed[self.wrong]
        return float(np.fmin.reduce(ratios[self.judged[self.wrong]], initial=np.inf))

    @cached_property
    def abrupt(self) -> bool:
        """Whether the error sets in with a jump, as with a wrong branch, and does not grow smoothly."""
        slight = REDUCTION * self.gaps < self.relative * np.abs(self.expected[self.wrong])
        return self.least >= JUMP or not slight.any()

    @cached_property
    def agrees(self) -> Array:
        agrees: Array = self.judged & ~self.wrong
        return agrees

    @cached_property
    def right(self) -> Array:
        """The elements that would have shown the error. A zero is right under any factor."""
        if not self.finite:
            return self.agrees
        if (np.abs(self.expected) <= self.allowed)[self.wrong].all():  # a value where none is due
            return self._resolved
        right: Array = self.agrees & (self.relative * np.abs(self.expected) > 2 * self.allowed)
        return right

    @cached_property
    def zero(self) -> Array:
        """The elements that are zero, and clearly should be."""
        zero: Array = self._resolved & (self.actual == 0) & (self.expected == 0)
        return zero

    @cached_property
    def unclear(self) -> Array:
        """The elements that agree, but within a limit that the error could hide in."""
        unclear: Array = self.agrees & ~self.right & ~(self._resolved if self.right.any() else self.zero)
        return unclear

    @cached_property
    def _resolved(self) -> Array:
        """The elements that agree, and would not if they were off by as much as a usual wrong one."""
        usual = np.median(self.gaps) if self.count and self.finite else np.inf
        resolved: Array = self.agrees & (2 * self.allowed < usual)
        return resolved

    def explained(self, residual: Array, outliers: float = 0) -> bool:
        """``residual`` is the error that a hypothesis leaves. ``outliers`` is a share of the elements."""
        size = np.abs(residual)
        beyond = self.judged & ~(size <= self.allowed)
        if not self.count or beyond.sum() > outliers * self.judged.sum():
            return False
        left = np.fmin(size[self.wrong] / self.gaps, 1)
        return not beyond[self.wrong].all() and bool(np.median(left) <= 1 / REDUCTION)


def varied(values: Array) -> bool:
    """Whether there are enough distinct values to show a pattern."""
    return np.unique(values[:MOST_SORTED]).size >= ENOUGH


def number(value: float, doubt: float) -> float:
    """The number with the fewest digits within ``doubt`` of ``value``."""
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, MOST_DIGITS + 1))
    return next((short for short in rounded if abs(short - value) <= doubt), value)
