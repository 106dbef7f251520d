"""Slopes from a step-size sweep: the same difference at several steps, and the best step for each output.

Truncation error grows with the step, and rounding error shrinks with it. As in Ridders' method, each output
takes the step with the least error estimate, among those that agree with the smaller steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import DOUBLE_NOISE
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import BLOCK, blocks, finite, typical
from optest.numerics.stencil import CENTRAL, Stencil, changes, fit

# From below float32's last bit to where bfloat16 shows a slope; closer where noise needs large steps.
STEPS = tuple(2.0**power for power in (-26, -21, -16, -12, -9, -6, -3))
# For one step in float64: near the cube root of its eps, where rounding and truncation errors are equal.
STEP = 2.0**-17
# Added where even the smallest of STEPS is not small to the function.
FINER_STEPS = [2.0**power for power in (-41, -36, -31)]
# A step below this share of eps leaves an input of that precision as it is.
LEAST_SHARE_OF_EPS = 1 / 16

# Two values agree within this many error estimates: the usual three sigma.
AGREEMENT = 3.0
# An error estimate this many times the noise shows a bend (empirical).
BEND = 16
# With a residual below this many times the noise, a longer step may be better.
STRAIGHT = 2
# An output is resolved when its error estimate is below this share of its slope plus a typical one.
RESOLVED = 0.25
# Slopes that drift apart by this ratio from step to step converge as a power of the step (empirical).
SLOW_DRIFT = 1.2
# A kink counts only within this factor of the best step's error, and this far above the floor (empirical).
KINK_MARGIN = 8
# Among a million rounded outputs, some have a residual of four times their noise by chance.
KINK_OVER_NOISE = 6


@dataclass(frozen=True)
class Sweep:
    """One row a step, smallest first."""

    direction: Array
    steps: tuple[float, ...]
    stencil: Stencil
    change: Array
    error: Array  # infinite where forward is undefined
    floor: float  # the least error estimate, relative to the slope

    def below(self, other: Sweep) -> Sweep:
        change, error = np.vstack([self.change, other.change]), np.vstack([self.error, other.error])
        return replace(self, steps=self.steps + other.steps, change=change, error=error)

    def of(self, outputs: Array | slice) -> Sweep:
        return replace(self, change=self.change[:, outputs], error=self.error[:, outputs])

    @property
    def unchanged(self) -> Array:
        still: Array = (self.change == 0) & (self.error == 0)
        return still

    def leaves_domain(self, y: Array) -> bool:
        """Whether some output that is finite at the point is undefined at every step."""
        return bool((np.isinf(self.error).all(0) & np.isfinite(y)).any())


@dataclass(frozen=True)
class Noise:
    """How much rounding there is in each output."""

    size: Array
    quantum: Array  # the change that may hide in an output that did not move
    level: float  # relative to the outputs' size

    @property
    def is_rounded(self) -> bool:
        """Whether forward is less exact than float64."""
        return self.level > DOUBLE_NOISE

    @property
    def best_step(self) -> float:
        """In units of the input's scale."""
        return self.level ** (1 / 3) if self.is_rounded else STEP

    def of(self, outputs: Array | slice) -> Noise:
        return Noise(self.size[outputs], self.quantum[outputs], self.level)

    def joined(self, other: Noise) -> Noise:
        size, quantum = np.maximum(self.size, other.size), np.maximum(self.quantum, other.quantum)
        return Noise(size, quantum, max(self.level, other.level))


@dataclass(frozen=True)
class Slopes:
    """The derivative of each output along a sweep's direction."""

    value: Array
    error: Array  # infinite where no step gave an answer
    row: Array  # which step gave it
    changed: Array  # whether any step changed the output
    kinked: Array  # whether a smaller step fails to shrink an error that is not noise

    def resolved(self, parts: Sequence[slice]) -> Array:
        usual = np.empty_like(self.value)
        for part in parts:
            usual[part] = typical(self.value[part])
        known: Array = ~self.changed | (self.error <= RESOLVED * (np.abs(self.value) + usual))
        return known & ~self.kinked

    def project(self, weights: Array, total: Callable[[Array], Any] = np.sum) -> tuple[Any, Any, Any]:
        """The weighted sum of the slopes, its error estimate, and the size of its terms.

        With a ``total`` that sums each of several groups of outputs, these are arrays.
        """
        terms, errors = weights * self.value, np.where(weights == 0, 0, weights * self.error)
        value = total(terms)
        # So that no square overflows.
        peak = max(np.abs(finite(values)).max(initial=0) for values in (terms, errors)) or 1.0
        for values in (terms, errors):
            np.square(np.divide(values, peak, out=values), out=values)
        return value, peak * np.sqrt(total(errors)), np.maximum(np.abs(value), peak * np.sqrt(total(terms)))


def usable_steps(at: Linearization) -> list[float]:
    return [step for step in STEPS if step >= LEAST_SHARE_OF_EPS * at.function.precision.eps]


def sweep_steps(at: Linearization, direction: Array, steps: list[float], stencil: Stencil = CENTRAL) -> Sweep:
    change, error = np.empty((2, len(steps), at.point.y.size))
    for k, step in enumerate(steps):
        table = changes(at.function, at.point, direction, stencil, step)
        for block in blocks(table.shape[1]):
            change[k, block], error[k, block] = _defined_fit(table[:, block], stencil)
        del table
    return Sweep(direction, tuple(steps), stencil, change, error, at.tolerance.floor)


def sweep_upwards(
    at: Linearization, direction: Array, steps: list[float], first: float, noise: Noise
) -> Sweep:
    """Those of ``steps`` from ``first`` up, and only as many as it takes for most outputs to bend."""
    steps = [step for step in steps if step >= first] or steps[-1:]
    sweep = sweep_steps(at, direction, steps[:1])
    for step in steps[1:]:
        if typical(sweep.error[-1] / noise.size) > STRAIGHT:
            break
        sweep = sweep.below(sweep_steps(at, direction, [step]))
    return sweep


def sparse_sweep(
    at: Linearization, direction: Array, steps: list[float], stencil: Stencil
) -> tuple[Array, Sweep]:
    """The outputs that some step changes, and the sweep of those. One element moves few of them."""
    rows, touched = [], np.zeros(at.point.y.size, bool)
    for step in steps:
        table = changes(at.function, at.point, direction, stencil, step)
        moved = np.flatnonzero(table.any(0))
        rows.append((moved, _defined_fit(table[:, moved], stencil)))
        touched[moved] = True
        del table
    outputs = np.flatnonzero(touched)
    change, error = np.zeros((2, len(steps), outputs.size))
    for k, (moved, fitted) in enumerate(rows):
        places = np.searchsorted(outputs, moved)
        change[k, places], error[k, places] = fitted
    return outputs, Sweep(direction, tuple(steps), stencil, change, error, at.tolerance.floor)


def _defined_fit(table: Array, stencil: Stencil) -> tuple[Array, Array]:
    change, error = fit(table, stencil)
    undefined = ~np.isfinite(error)
    change[undefined], error[undefined] = 0, np.inf
    return change, error


def best_slopes(sweep: Sweep, noise: Noise) -> Slopes:
    if (count := noise.size.size) <= BLOCK:
        return _best_slopes(sweep, noise)
    slopes = Slopes(*(np.empty(count, dtype) for dtype in (float, float, np.int8, bool, bool)))
    for block in blocks(count):
        for name, values in vars(_best_slopes(sweep.of(block), noise.of(block))).items():
            getattr(slopes, name)[block] = values
    return slopes


def _best_slopes(sweep: Sweep, noise: Noise) -> Slopes:
    unchanged, steps, floor = sweep.unchanged, np.array(sweep.steps)[:, None], sweep.floor
    slopes = sweep.change / steps
    errors = np.maximum(sweep.error, np.where(unchanged, noise.quantum, noise.size)) / steps
    errors += floor * np.abs(slopes)
    value, error, row = slopes[0].copy(), errors[0].copy(), np.zeros(slopes.shape[1], np.int8)
    bent = np.zeros(value.shape, bool)
    for k in range(1, len(steps)):
        # Past a bend or a pole a function may look straight again, at quite another slope.
        straight = BEND * np.maximum(noise.size, floor * np.abs(sweep.change[k - 1]))
        bent |= (sweep.error[k - 1] > straight) & (error < np.inf)
        better = (errors[k] < error) & (np.abs(slopes[k] - value) <= AGREEMENT * (error + errors[k])) & ~bent
        value[better], error[better], row[better] = slopes[k, better], errors[k, better], k
    for k in range(len(steps) - 2):
        # The slope of x**1.5 at 0 converges so slowly that the residual understates what is left.
        # Aitken's delta-squared formula gives the remainder.
        drift, next_drift = np.abs(slopes[k + 1] - slopes[k]), np.abs(slopes[k + 2] - slopes[k + 1])
        slow = (row == k) & (errors[k + 1] < error * steps[k + 1] / steps[k])
        slow &= (next_drift > SLOW_DRIFT * drift) & (drift > 2 * error)
        error[slow] = np.maximum(error, drift**2 / (next_drift - drift))[slow]
    # On a kink the error of the slope is the same at every step.
    clear = KINK_OVER_NOISE if noise.is_rounded else AGREEMENT
    own = np.where(sweep.error > clear * noise.size, sweep.error / steps, np.nan)
    kinked = np.zeros(value.shape, bool)
    # So is the rounding of an output that starts near 0, and grows with the step.
    rounding = max(floor, noise.level) * np.abs(value)
    for k in range(len(steps) - 1):
        stuck = (own[k + 1] < 2 * own[k]) & (k <= row + 1)
        kinked |= stuck & (own[k] < KINK_MARGIN * error) & (own[k] > KINK_MARGIN * rounding)
    return Slopes(value, error, row, ~np.logical_and.reduce(unchanged), kinked)
