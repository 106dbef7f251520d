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
# The most that a few float32 roundings make.
SINGLE = 2.0**-18
# A larger step replaces a smaller one only if they agree within this many bars.
AGREEMENT = 3.0
# An output is resolved when its bar is below this share of its slope plus a typical one.
RESOLVED = 0.25
# Fewer outputs than this share are exceptions, and not a part of the kernel that has its own precision.
ODD = 0.02


@dataclass(frozen=True)
class Rungs:
    """One row a step, smallest first."""

    direction: Array
    steps: tuple[float, ...]
    stencil: Stencil
    change: Array
    bar: Array  # infinite where forward is undefined

    def below(self, other: Rungs) -> Rungs:
        change, bar = np.vstack([self.change, other.change]), np.vstack([self.bar, other.bar])
        return Rungs(self.direction, self.steps + other.steps, self.stencil, change, bar)

    def of(self, outputs: Array) -> Rungs:
        return Rungs(self.direction, self.steps, self.stencil, self.change[:, outputs], self.bar[:, outputs])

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

    def of(self, outputs: Array) -> Noise:
        return Noise(self.size[outputs], self.quantum[outputs], self.level)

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
    kinked: Array  # whether a smaller step fails to shrink a bar that is not noise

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
    size, quantum, level = np.zeros_like(point.y), np.zeros_like(point.y), function.eps
    ceiling = max(ceiling, 8 * function.eps)
    for part in function.outputs:
        y, bars = np.abs(finite(point.y[part])), rungs.bar[:, part]
        usual = typical(y)
        magnitudes = np.maximum(np.maximum(y, usual), _signal_above(rungs, part, reach))
        sizes = _flat_bars(bars, rungs.steps, magnitudes)
        flats = finite(sizes / magnitudes)
        # Where most outputs jump, the smallest of the jumps are not rounding either.
        limit = ceiling if typical(flats.max(0)) <= ceiling else min(ceiling, max(SINGLE, 8 * function.eps))
        credible = (flats <= 4 * limit) & (flats > 0)
        pooled = max(typical(np.where(credible, flats, 0).max(0)), function.eps)
        plateau = np.where(credible & (flats <= max(SINGLE, 2**8 * pooled)), sizes, 0).max(0)
        if pooled < NOISY:
            # Among exact outputs, one that is rough at the smallest step is on a singularity.
            plateau[bars[0] > SINGLE * magnitudes[0]] = 0
            # And the odd one that moves smoothly at first has met close kinks, as in a long sort.
            kinked = (plateau > NOISY * magnitudes[0]) & (bars[0] < 2.0**-12 * np.abs(rungs.change[0, part]))
            plateau[kinked & (kinked.mean() < ODD)] = 0
        # Each output has few samples, so the others vouch for it.
        share = max(min(typical(plateau / y, 0.25), limit), function.eps)
        size[part] = np.maximum(np.where(plateau > 0, plateau, pooled * usual), share * y)
        # Where outputs come from cancellation, still smaller ones have the same rounding, seen or not.
        cancelled = (plateau > 2**8 * share * y) & (plateau < 2**4 * pooled * max(usual, 1.0))
        size[part] = np.maximum(size[part], typical(plateau[cancelled], 0.25))
        # An output that never moved may be a difference of intermediates of order 1.
        quantum[part] = np.maximum(size[part], pooled * max(usual, 1.0))
        level = max(level, pooled)
    return Noise(size, quantum, level)


def input_rounding(relative: Rungs) -> Noise:
    """A moved point is itself rounded, which shows in a steep output however small its value."""
    size = EPS64 * _signal_above(relative, slice(None), 1.0)[0]
    return Noise(size, size, EPS64)


def _signal_above(rungs: Rungs, part: slice, reach: float) -> Array:
    """For each two steps in a row, how far the output moves over ``reach``, judged at those steps or larger.

    Rounding has a clear slope above it. A function that saturates has one only below.
    """
    steps = np.array(rungs.steps)[:, None]
    slope = rungs.change[:, part] / steps
    clear = np.abs(np.diff(slope, axis=0)) + rungs.bar[:-1, part] / steps[:-1] < 0.1 * np.abs(slope[:-1])
    signal = np.where(clear, np.abs(slope[:-1]) * np.maximum(reach, steps[1:]), 0)
    return np.maximum.accumulate(signal[::-1])[::-1]


def _flat_bars(bars: Array, steps: Sequence[float], magnitudes: Array) -> Array:
    """For each two steps in a row, the larger bar if they look like noise, and otherwise 0."""
    flats, floor = np.zeros_like(magnitudes), np.zeros_like(magnitudes[0])
    bending, kinking = np.zeros((2, *floor.shape), bool)
    for k in range(len(steps) - 1):
        low, high, ratio = bars[k], bars[k + 1], steps[k + 1] / steps[k]
        # Noise is flat, a kink grows with the step, and curvature with its cube.
        flat = (high < low * ratio**0.4) & (low < np.inf) & ~(bending | kinking)
        flats[k] = np.where(flat, np.maximum(low, high), 0)
        floor = np.maximum(floor, flats[k])
        real = low > np.where(floor > 0, 8 * floor, 2**10 * EPS64 * magnitudes[k])
        # A flat bar that curvature leads up to is a ripple or saturation. Rounding sets in abruptly.
        abrupt = high > 16 * low * ratio**3
        bending = (bending | real & (high > low * ratio**1.5)) & ~abrupt
        # Nor is one that a kink leads up to, whose bar follows the step exactly: it is further kinks.
        kinking = (kinking | real & (np.abs(high - low * ratio) < 0.02 * high)) & (high < 8 * low * ratio)
    return flats


def best_slopes(rungs: Rungs, noise: Noise, floor: float) -> Slopes:
    """For each output the sharpest step that the smaller ones agree with. ``floor`` is relative."""
    frozen, steps = rungs.frozen, np.array(rungs.steps)[:, None]
    slopes = rungs.change / steps
    bars = np.maximum(rungs.bar, np.where(frozen, noise.quantum, noise.size)) / steps + floor * np.abs(slopes)
    value, bar, rung = slopes[0].copy(), bars[0].copy(), np.zeros(slopes.shape[1], np.int8)
    bent = np.zeros(value.shape, bool)
    for k in range(1, len(steps)):
        # Past a bend or a pole a function may look straight again, at quite another slope.
        bent |= (rungs.bar[k - 1] > 16 * np.maximum(noise.size, floor * np.abs(rungs.change[k - 1]))) & (
            bar < np.inf
        )
        better = (bars[k] < bar) & (np.abs(slopes[k] - value) <= AGREEMENT * (bar + bars[k])) & ~bent
        value[better], bar[better], rung[better] = slopes[k, better], bars[k, better], k
    for k in range(len(steps) - 2):
        # The slope of x**1.5 at 0 settles so slowly that the bar understates what is still to come.
        drift, next_drift = np.abs(slopes[k + 1] - slopes[k]), np.abs(slopes[k + 2] - slopes[k + 1])
        slow = (
            (rung == k)
            & (bars[k + 1] < bar * steps[k + 1] / steps[k])
            & (next_drift > 1.2 * drift)
            & (drift > 2 * bar)
        )
        bar[slow] = np.maximum(bar, drift**2 / (next_drift - drift))[slow]
    own = np.where(rungs.bar > AGREEMENT * noise.size, rungs.bar / steps, np.nan)
    kinked = np.zeros(value.shape, bool)
    for k in range(len(steps) - 1):
        stuck = own[k + 1] < 2 * own[k]
        kinked |= stuck & (k <= rung + 1) & (own[k] < 8 * bar) & (own[k] > 8 * floor * np.abs(value))
    return Slopes(value, bar, rung, ~np.logical_and.reduce(frozen), kinked)
