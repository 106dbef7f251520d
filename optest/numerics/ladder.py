"""Differences at several steps: the noise that they reveal, and the best slope for each output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import EPS64, Function, Point
from optest.numerics.sampling import finite, typical
from optest.numerics.stencil import CENTRAL, Stencil, changes, fit

# Relative noise above this is not float64's, even in an ill-conditioned kernel.
NOISY = 2.0**-32
# Relative noise above this is not float32's: it is 16-bit rounding, or a real staircase.
COARSE = 2.0**-14
# A larger step replaces a smaller one only if they agree within this many bars.
AGREEMENT = 3.0
# An output is resolved when its bar is below this share of its slope; a kink's is 0.2 or more.
RESOLVED = 0.03


@dataclass(frozen=True)
class Rungs:
    """One row a step, smallest first."""

    direction: Array
    steps: tuple[float, ...]
    stencil: Stencil
    change: Array
    bar: Array  # infinite where forward is undefined

    @property
    def frozen(self) -> Array:
        still: Array = (self.change == 0) & (self.bar == 0)
        return still


@dataclass(frozen=True)
class Noise:
    """How much rounding there is in each output."""

    size: Array
    quantum: Array  # the change that may hide in an output that did not move
    level: float  # relative to the outputs' size

    def joined(self, other: Noise) -> Noise:
        size, quantum = np.maximum(self.size, other.size), np.maximum(self.quantum, other.quantum)
        return Noise(size, quantum, max(self.level, other.level))


@dataclass(frozen=True)
class Slopes:
    """The derivative of each output along a ladder's direction."""

    value: Array
    bar: Array  # infinite where no step gave an answer
    rung: Array  # which step gave it
    touched: Array  # whether any step changed the output
    kinked: Array  # whether the bar stays the same as the step shrinks

    def resolved(self, parts: Sequence[slice]) -> Array:
        usual = np.empty_like(self.value)
        for part in parts:
            usual[part] = typical(self.value[part])
        sharp: Array = ~self.touched | (self.bar <= RESOLVED * (np.abs(self.value) + usual))
        return sharp & ~self.kinked


def climb(
    function: Function, point: Point, direction: Array, steps: Sequence[float], stencil: Stencil = CENTRAL
) -> Rungs:
    change, bar = np.empty((2, len(steps), point.y.size))
    for k, step in enumerate(steps):
        change[k], bar[k] = fit(changes(function, point, step * direction, stencil), stencil)
    undefined = ~np.isfinite(bar)
    change[undefined], bar[undefined] = 0, np.inf
    return Rungs(direction, tuple(steps), stencil, change, bar)


def measure_noise(function: Function, point: Point, rungs: Rungs, ceiling: float, reach: float) -> Noise:
    """Find rounding as a bar that does not grow with the step.

    A bar above ``ceiling`` times the output's size is a jump, not rounding. ``reach`` is the size of
    the input in units of the direction: rounding the input moves an output by its slope times that.
    """
    y = np.abs(finite(point.y))
    size, quantum, level = np.zeros_like(y), np.zeros_like(y), function.eps
    for part in function.outputs:
        usual = typical(y[part])
        slope = np.abs(rungs.change[:, part]) / np.array(rungs.steps)[:, None]
        clear = np.where(rungs.bar[:, part] < 0.1 * np.abs(rungs.change[:, part]), slope, 0)
        magnitude = np.maximum(np.maximum(y[part], usual), clear.max(0) * reach)
        plateau = _plateau(rungs.bar[:, part], rungs.steps, magnitude, ceiling)
        # Each output has few samples, so the others vouch for it.
        share = min(max(typical(plateau / y[part]), function.eps), max(ceiling, function.eps))
        pooled = max(typical(plateau / magnitude), function.eps)
        size[part] = np.maximum(np.where(plateau > 0, plateau, pooled * usual), share * y[part])
        # An output that never moved may be a difference of intermediates of order 1.
        quantum[part] = np.maximum(size[part], pooled * max(usual, 1.0))
        level = max(level, pooled)
    return Noise(size, quantum, level)


def _plateau(bars: Array, steps: Sequence[float], magnitude: Array, ceiling: float) -> Array:
    plateau = np.zeros_like(magnitude)
    bending = np.zeros(magnitude.shape, bool)
    for k in range(len(steps) - 1):
        low, high, ratio = bars[k], bars[k + 1], steps[k + 1] / steps[k]
        # Noise is flat, a kink grows with the step, and curvature with its cube.
        peak = np.maximum(low, high)
        flat = (high < low * ratio**0.5) & (peak <= ceiling * magnitude) & ~bending
        plateau = np.where(flat, np.maximum(plateau, peak), plateau)
        # Past the steps where curvature shows, a flat bar is a ripple or saturation.
        bending |= (low > 2**10 * EPS64 * magnitude) & (high > low * ratio**2.5)
    return plateau


def best_slopes(rungs: Rungs, noise: Noise, floor: float) -> Slopes:
    """For each output the sharpest step that the smaller ones agree with. ``floor`` is relative."""
    frozen, steps = rungs.frozen, np.array(rungs.steps)[:, None]
    slopes = rungs.change / steps
    bars = np.maximum(rungs.bar, np.where(frozen, noise.quantum, noise.size)) / steps + floor * np.abs(slopes)
    value, bar, rung = slopes[0].copy(), bars[0].copy(), np.zeros(slopes.shape[1], np.int8)
    for k in range(1, len(steps)):
        better = (bars[k] < bar) & (np.abs(slopes[k] - value) <= AGREEMENT * (bar + bars[k]))
        value[better], bar[better], rung[better] = slopes[k, better], bars[k, better], k
    own = np.where(rungs.bar > AGREEMENT * noise.size, rungs.bar / steps, np.nan)
    kinked = np.zeros(value.shape, bool)
    for k in range(len(steps) - 1):
        level = (own[k] < 2 * own[k + 1]) & (own[k + 1] < 2 * own[k])
        kinked |= level & (own[k] < 8 * bar) & (own[k] > 8 * floor * np.abs(value))
    return Slopes(value, bar, rung, ~frozen.all(0), kinked)
