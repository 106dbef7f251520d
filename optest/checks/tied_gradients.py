"""Ties, judged by another gradient: however tied elements share theirs, its sum is the same."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core.dtypes import Array
from optest.core.kernel import Arrays
from optest.core.precision import FP64
from optest.core.result import Failed, Failure
from optest.numerics.jitter import FINE
from optest.numerics.packing import Packing
from optest.numerics.sizes import finite, typical
from optest.numerics.streams import Stream

# An element is tied if its gradient jumps by this share of itself. The sum over a tie is wrong if it is off
# by the same share of the largest such jump: sharing wrongly is a gross error.
GROSS = 0.25
# A move that is this many times shorter still crosses a jump.
SHORTER = 64
# Pairs of points a few roundings away. What they do to a sum is allowed so many times.
PAIRS, MARGIN = 4, 2


@dataclass(frozen=True)
class TiedGradients:
    """Both evaluations are gradients for one cotangent. Elements of equal value form a group."""

    subject: Evaluation
    truth: Evaluation
    stream: Stream

    def shared_otherwise(self) -> Arrays:
        """The error of each element in a tie whose sum is right."""
        if not self._has_ties:
            return {}
        is_right = (self._largest_jumps > 0) & (self._gaps <= self._rounding)
        return self._packing.views(np.abs(finite(self._actual - self._due)) * is_right[self._groups[1]])

    def require_sums(self, source: str) -> None:
        """Raises ``Failed``."""
        if not self._has_ties:
            return
        (values, group), largest = self._groups, self._largest_jumps
        allowed = GROSS * largest + self._rounding
        # Moving equal values alike keeps their tie, but not a kink at their value, such as relu's at 0.
        size = (np.abs(finite(values)) + (typical(self._x) or 1)) * self.subject.precision.kink_distance
        for _ in range(PAIRS):
            if not ((largest > 0) & (self._gaps > allowed)).any():
                return
            shift = (size * self.stream.signed(values.size))[group]
            allowed += MARGIN * np.maximum(*(np.abs(self._sums(self._change(s))) for s in (shift, -shift)))
        for wrong in np.flatnonzero((largest > 0) & (self._gaps > allowed)):
            name, index, _ = self._packing.locate(int(np.argmax(np.abs(self._actual) * (group == wrong))))
            figures = self._sums(self._actual)[wrong], self._sums(self._due)[wrong], allowed[wrong]
            raise Failed(tie_failure(Failure("formula", "", name, index, *figures, source, at=values[wrong])))

    @property
    def _has_ties(self) -> bool:
        is_real = all(array.dtype.kind != "c" for array in self.subject.values.values())
        return is_real and self.truth.accuracy is FP64 and self._groups[0].size < self._x.size

    @cached_property
    def _packing(self) -> Packing:
        return Packing(self.truth.point.inputs, self.subject.values)

    @cached_property
    def _x(self) -> Array:
        return self._packing.pack(self.truth.point.inputs)

    @cached_property
    def _due(self) -> Array:
        return self._packing.pack(self.truth.values)

    @cached_property
    def _actual(self) -> Array:
        return self._packing.pack(self.subject.values)

    @cached_property
    def _groups(self) -> tuple[Array, Array]:
        """The distinct values, and each element's place among them."""
        return np.unique(self._x, return_inverse=True)

    @cached_property
    def _gaps(self) -> Array:
        return np.abs(self._sums(self._actual - self._due))

    @cached_property
    def _rounding(self) -> Array:
        squares = np.square(finite(self._actual)) + np.square(finite(self._due))
        return np.asarray(self.subject.precision.gradient_error * np.sqrt(self._sums(squares)))

    @cached_property
    def _largest_jumps(self) -> Array:
        """In each group, under moves that break its tie and are too small to cross any other kink."""
        x, due, group = self._x, np.abs(finite(self._due)), self._groups[1]
        step = FINE * np.where(x == 0, typical(x) or 1, np.abs(finite(x))) * self.stream.signed(x.size)
        far, near = (
            np.maximum(np.abs(self._change(move)), np.abs(self._change(-move)))
            for move in (step, step / SHORTER)
        )
        # What is left of terms that cancel changes at random under any move.
        cotangent = max(typical(np.abs(dout).reshape(-1)) for dout in self.truth.point.douts.values())
        least = max(FINE**0.5 * due.max(), SHORTER * FINE * cotangent)
        is_jump = (near > far / 2) & (near > np.maximum(GROSS * due, least)) & (np.bincount(group)[group] > 1)
        largest = np.zeros(self._groups[0].size)
        np.maximum.at(largest, group, near * is_jump)
        return largest

    def _change(self, move: Array) -> Array:
        point = self.truth.point
        found = self.truth.at(replace(point, inputs=point.inputs | self._packing.unpack(self._x + move)))
        return finite(self._packing.pack(found) - self._due) if found else np.zeros(move.size)

    def _sums(self, values: Array) -> Array:
        return np.bincount(self._groups[1], finite(values), self._groups[0].size)


def tie_failure(failure: Failure) -> Failure:
    summary = f"the gradients of tied elements of {failure.tensor} do not add up to their common slope"
    note = "Both values are sums over the tied elements. Share a tie, or give it to one element."
    return replace(failure, summary=summary, notes=(note,), evidence=None)
