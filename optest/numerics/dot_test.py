"""The dot-product test of an adjoint: ``<v, J d> = <vjp(v), d>``, with ``J d`` from differences.

The cotangent ``v`` is chosen after the differences, as a random factor over each output's error estimate.
That is inverse-variance weighting: kinked outputs drop out, and an output of 1e-9 counts as much as one of
1e9. A test that fails is bisected to the element that is most to blame.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import all_finite, blocks, finite, product_norm, rms, subsample, typical
from optest.numerics.stencil import PAIR, Stencil, plain_change
from optest.numerics.step_sweep import AGREEMENT

# How far a weight may exceed the usual one: inside float32's range, or well inside float16's.
WIDE_RANGE, NARROW_RANGE = 2.0**40, 2.0**3
# Cotangents are about 0.7 times these: never 1, and one is large enough to expose clipping.
SMALL_GAIN, LARGE_GAIN = 3.0, 40.0
# An estimate from two residuals has heavy tails, so the limit is this many more error estimates for one
# output. The extra fades with this power of their number, as the sum becomes normal (both empirical).
HEAVY_TAIL, TAIL_POWER = 5, 0.25
# Backward may lose this many roundings of a slope of order 1, as in 1 - y * y (empirical).
SLOPE_ROUNDINGS = 16


def error_estimates(outputs: int) -> float:
    """How many of them a sum over so many outputs may be off."""
    return float(AGREEMENT + HEAVY_TAIL / max(outputs, 1) ** TAIL_POWER)


@dataclass(frozen=True)
class DotTest:
    at: Linearization
    direction: Array
    cotangent: Array
    gradient: Array  # backward's, with zeros where it is not finite
    numeric: float  # <v, J d>
    gap: float  # that, less <vjp(v), d>
    limit: float
    # Whether errors were expected to add up along the direction, and not to cancel at random.
    aligned: bool
    # Where its blocks agree one by one, the most that any of them may be off.
    block_limit: float = np.inf

    @property
    def error_ratio(self) -> float:
        """Above 1, the gap is more than the error estimates explain."""
        return abs(self.gap) / self.limit if self.limit else np.inf if self.gap else 0.0

    def signal(self, part: slice) -> float:
        """The gap that an error of 100% in one input's gradient would make."""
        if self.aligned:
            return abs(float(np.dot(self.gradient[part], self.direction[part])))
        return product_norm(self.gradient[part], self.direction[part])

    def resolution(self, part: slice) -> float:
        """The relative error in one input's gradient that would have made a larger gap than this."""
        signal = self.signal(part)
        return max(self.limit, abs(self.gap)) / signal if signal else np.inf

    def element_resolution(self, part: slice) -> float:
        """The same for an error in the element that moves least, relative to it or to the input's rms."""
        gradient, steps = self.gradient[part], np.abs(subsample(self.direction[part]))
        signals = (steps * np.maximum(np.abs(subsample(gradient)), rms(gradient)))[steps > 0]
        least = float(signals.min()) if signals.size else 0.0
        return min(max(self.limit, abs(self.gap)), self.block_limit) / least if least else np.inf

    def gap_over(self, elements: Array, step: float = 1.0, stencil: Stencil = PAIR) -> float:
        """The gap when only ``elements`` move."""
        moved = np.zeros_like(self.direction)
        moved[elements] = step * self.direction[elements]
        change = finite(plain_change(self.at.function, self.at.point, moved, stencil))
        predicted = np.dot(self.gradient[elements], self.direction[elements])
        return float(np.dot(self.cotangent, change) / step - predicted)

    def bisect(self, elements: Array, step: float = 1.0, stencil: Stencil = PAIR) -> int:
        """Halve ``elements``, keeping the half with the larger gap."""
        total = self.gap_over(elements, step, stencil)
        while elements.size > 1:
            left, right = np.array_split(elements, 2)
            first = self.gap_over(left, step, stencil)
            second = total - first
            # A difference of gaps has the noise of both, so it only serves while it stands clear of that.
            if max(abs(first), abs(second)) < 2 * self.limit:
                second = self.gap_over(right, step, stencil)
            elements, total = (left, first) if abs(first) >= abs(second) else (right, second)
        return int(elements[0])


@dataclass(frozen=True)
class Differences:
    """Each output's change along ``direction``, and its error estimate, which is infinite if unusable."""

    at: Linearization
    direction: Array
    change: Array
    error: Array

    def weighted_test(self, factors: Array, gain: float, coherent: float = 0) -> DotTest:
        """With the cotangent ``factors / error``, scaled so that its usual size is ``gain``."""
        # Outputs that have not moved may have no error to speak of.
        moved = typical(subsample(self.error)[subsample(self.change) != 0])
        usual = moved or typical(self.error[self.change != 0]) or typical(self.error) or 1.0
        test = self._weighted(factors, gain, usual, coherent)
        # Where most outputs are huge, as a mask's fills are, no weight lifts the others above their errors.
        if (
            test.error_ratio <= 1
            and (outweighed := (self.error < usual / WIDE_RANGE) & (self.error > 0)).any()
        ):
            others = replace(self, error=np.where(outweighed, self.error, np.inf))
            finer = others.weighted_test(factors, gain, coherent)
            return finer if finer.error_ratio > 1 else test
        return test

    def _weighted(self, factors: Array, gain: float, usual: float, coherent: float) -> DotTest:
        function = self.at.function
        is_half = function.backward_precision.width == "half"
        for spread in (NARROW_RANGE,) if is_half else (WIDE_RANGE, NARROW_RANGE):
            cotangent = np.empty_like(self.error)
            for block in blocks(cotangent.size):
                weights = np.maximum(self.error[block], usual / spread, out=cotangent[block])
                np.divide(usual, weights, out=weights)  # first, as the inverse of a tiny error overflows
                weights *= factors[block]
                weights *= gain if spread == WIDE_RANGE else 1.0
            cotangent = function.representable(cotangent)
            if all_finite(gradient := self.at.point.vjp(cotangent)):
                return self.compare(cotangent, gradient, coherent)
        return self.compare(cotangent, finite(gradient), coherent)

    def test(self, cotangent: Array, coherent: float = 0) -> DotTest:
        """With ``cotangent``, less the unusable outputs."""
        cotangent = self.at.function.representable(np.where(np.isfinite(self.error), cotangent, 0))
        return self.compare(cotangent, finite(self.at.point.vjp(cotangent)), coherent)

    def compare(self, cotangent: Array, gradient: Array, coherent: float = 0) -> DotTest:
        """``coherent`` is the share of the errors that may add up, as the signs were not drawn at random."""
        error, spread = self.error, product_norm(cotangent, self.error)
        if not spread < np.inf:  # an unusable output counts only if it has weight
            spread = product_norm(cotangent, error := np.where(cotangent == 0, 0, error))
        limit = error_estimates(cotangent.size) * spread
        if coherent:
            limit += coherent * sum(float(np.dot(np.abs(cotangent[b]), error[b])) for b in blocks(error.size))
        numeric = float(np.dot(cotangent, self.change))
        gap = numeric - float(np.dot(gradient, self.direction))
        return DotTest(self.at, self.direction, cotangent, gradient, numeric, gap, limit, bool(coherent))
