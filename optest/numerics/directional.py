"""Each output's derivative along one direction, by central differences and Richardson extrapolation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.sizes import HIGH_DECILE, finite, typical

# Each step is a quarter of the one before. In such powers of the inputs' scale, these suit most functions.
RATIO, USUAL_STEPS, MOST_STEPS = 4, range(4, 9), 22
# An estimate is taken to be off by this many times its distance from the next ones, and by this many times
# the distance that most outputs have. The best of many steps may be near its neighbours by chance.
OWN_DISTANCE, USUAL_DISTANCE = 16, 2
# In eps, the rounding of a value.
ROUNDINGS = 2
# An estimate with a larger relative error than this says nothing.
RESOLVED = 0.25
# A slope near 0 counts as resolved if its error is below this power of eps, times a slope of the usual size.
NEAR_ZERO_POWER = 0.25


class Slopes(NamedTuple):
    value: Array  # NaN where the output has no single slope
    error: Array


@dataclass(frozen=True)
class Line:
    """A function's flat outputs along a line: ``y`` at 0, and ``at`` elsewhere, with None off the domain."""

    at: Callable[[float], Array | None]
    y: Array
    scale: float  # the distance over which it is expected to bend
    eps: float

    def slopes(self, analytic: Array, enough: Array) -> Slopes:
        """It stops early if the usual steps confirm ``analytic`` to within ``enough``."""
        sides = cache(self._sides)
        powers = (k for k in range(MOST_STEPS) if k < USUAL_STEPS.start or self.eps < RATIO**-k)
        steps = [self.scale * RATIO**-k for k in powers]
        if len(steps) >= USUAL_STEPS.stop:
            usual = self._best([(steps[k], *sides(steps[k])) for k in USUAL_STEPS], analytic)
            if (np.isinf(enough) | (np.abs(usual.value - analytic) + usual.error <= enough)).all():
                return usual
        return self._best([(step, *sides(step)) for step in steps], analytic)

    def _sides(self, step: float) -> tuple[Array, Array]:
        """The slopes to the right and to the left."""
        right, left = (self.at(side) for side in (step, -step))
        if right is None or left is None:
            return (np.full(self.y.size, np.nan),) * 2
        return (right - self.y) / step, (self.y - left) / step

    def _best(self, rows: Sequence[tuple[float, Array, Array]], analytic: Array) -> Slopes:
        steps, right, left = (np.array(column) for column in zip(*rows, strict=True))
        central, bend = (right + left) / 2, right - left
        values = central[1:] + (central[1:] - central[:-1]) / (RATIO**2 - 1)
        # A smooth function's bend shrinks with the step. What stays of it is a kink.
        kinks = np.abs(RATIO * bend[1:] - bend[:-1])[1:-1] / (RATIO - 1)
        distances, size = np.abs(np.diff(values, axis=0)), np.abs(self.y) + (typical(self.y) or 1)
        usual = np.array(
            [[typical(row / size, HIGH_DECILE) * (np.median(finite(row)) > 0)] for row in distances]
        )
        errors = OWN_DISTANCE * np.maximum(distances[:-1], distances[1:]) + USUAL_DISTANCE * usual[1:] * size
        errors += ROUNDINGS * self.eps * np.abs(self.y) / steps[2:-1, None]
        values, errors = values[1:-1], np.where(np.isfinite(errors + kinks), errors, np.inf)
        best = np.argmin(errors + finite(kinks), axis=0)[None]
        value, error, kink = (np.take_along_axis(a, best, 0)[0] for a in (values, errors, kinks))
        # Steps of two sizes may give two slopes, as on a fine staircase or beside a kink. Either will do.
        is_other = np.abs(values - value) > errors + error
        is_other &= (errors < RESOLVED * np.abs(values)) & (np.abs(values - analytic) <= errors)
        other = np.argmin(np.where(is_other, errors, np.inf), axis=0)[None]
        is_taken = is_other.any(0) & (np.abs(value - analytic) > error)
        # At a jump no step gives a slope, and the best of them is as large as its error.
        is_resolved = error <= RESOLVED * np.abs(value) + self.eps**NEAR_ZERO_POWER * size / self.scale
        is_single = is_resolved & (kink <= error + self.eps**0.5 * np.abs(value))
        value, error = (
            np.where(is_taken, np.take_along_axis(a, other, 0)[0], own)
            for a, own in ((values, value), (errors, error))
        )
        return Slopes(np.where(is_single, value, np.nan), np.where(is_single, error, 0))
