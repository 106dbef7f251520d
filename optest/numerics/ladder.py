"""Differences at several steps: the noise that they reveal, and the best slope for each output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import Function, Point
from optest.numerics.sampling import BLOCK, typical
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

    def of(self, outputs: Array | slice) -> Rungs:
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

    def of(self, outputs: Array | slice) -> Noise:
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


def best_slopes(rungs: Rungs, noise: Noise, floor: float) -> Slopes:
    """For each output the sharpest step that the smaller ones agree with. ``floor`` is relative."""
    blocks = [slice(start, start + BLOCK) for start in range(0, max(noise.size.size, 1), BLOCK)]
    found = [vars(_best_slopes(rungs.of(block), noise.of(block), floor)).values() for block in blocks]
    return Slopes(*map(np.concatenate, zip(*found, strict=True)))


def _best_slopes(rungs: Rungs, noise: Noise, floor: float) -> Slopes:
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
