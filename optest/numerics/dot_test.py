"""The dot-product test of an adjoint: ``<v, J d> = <vjp(v), d>``, with ``J d`` from differences.

The cotangent ``v`` is chosen after the differences, as a random factor over each output's error estimate. That is
inverse-variance weighting: kinked outputs drop out, and an output of 1e-9 counts as much as one of 1e9.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.function import Function, Point
from optest.numerics.sizes import BLOCK, all_finite, finite, product_norm, typical
from optest.numerics.step_sweep import AGREEMENT

# How far a weight may exceed the usual one: inside float32's range, or well inside float16's.
WIDE_RANGE, NARROW_RANGE = 2.0**40, 2.0**3
# Cotangents are about 0.7 times these: never 1, and one is large enough to expose clipping.
SMALL_GAIN, LARGE_GAIN = 3.0, 40.0
# An estimate from two residuals has heavy tails, so the limit is this many more error estimates for one output.
# The extra fades with this power of their number, as the sum becomes normal (both empirical).
HEAVY_TAIL, TAIL_POWER = 5, 0.25
# Backward may lose this many roundings of a slope of order 1, as in 1 - y * y (empirical).
SLOPE_ROUNDINGS = 16


@dataclass(frozen=True)
class DotTest:
    direction: Array
    cotangent: Array
    gradient: Array  # backward's, with zeros where it is not finite
    numeric: float  # <v, J d>
    gap: float  # that, less <vjp(v), d>
    limit: float
    # Whether errors were expected to add up along the direction, and not to cancel at random.
    aligned: bool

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


def weighted_test(
    function: Function,
    point: Point,
    direction: Array,
    change: Array,
    error: Array,
    factors: Array,
    gain: float,
) -> DotTest:
    """The test with the cotangent ``gain * factors / error``, scaled so that ``gain`` is its usual size."""
    usual = typical(error) or 1.0
    is_half = function.backward_precision.width == "half"
    for spread in (NARROW_RANGE,) if is_half else (WIDE_RANGE, NARROW_RANGE):
        cotangent = np.maximum(error, usual / spread)
        np.divide(factors, cotangent, out=cotangent)
        cotangent *= usual * (gain if spread == WIDE_RANGE else 1.0)
        cotangent = function.representable(cotangent)
        gradient = point.vjp(cotangent)
        if all_finite(gradient):
            break
    else:
        gradient = finite(gradient)
    return dot_test(direction, change, error, cotangent, gradient)


def dot_test(
    direction: Array, change: Array, error: Array, cotangent: Array, gradient: Array, coherent: float = 0
) -> DotTest:
    """``coherent`` is the share of the errors that may add up, because the signs were not drawn at random."""
    spread = product_norm(cotangent, error)
    if not spread < np.inf:  # an undefined output counts only if it has weight
        error = np.where(cotangent == 0, 0, error)
        spread = product_norm(cotangent, error)
    limit = (AGREEMENT + HEAVY_TAIL / max(cotangent.size, 1) ** TAIL_POWER) * spread
    if coherent:
        blocks = (slice(start, start + BLOCK) for start in range(0, cotangent.size, BLOCK))
        limit += coherent * sum(float(np.dot(np.abs(cotangent[block]), error[block])) for block in blocks)
    numeric = float(np.dot(cotangent, change))
    gap = numeric - float(np.dot(gradient, direction))
    return DotTest(direction, cotangent, gradient, numeric, gap, limit, bool(coherent))
