"""The rounding noise in each output, read from the residuals of one step-size sweep.

As in Moré and Wild's ECnoise, noise is the residual that does not depend on the step. A kink's residual grows
in proportion to the step, and curvature's with its cube. All constants here are empirical.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import DOUBLE_NOISE, FP64, SINGLE_NOISE
from optest.numerics.function import Function, Point
from optest.numerics.sizes import BLOCK, LOW_QUARTILE, blocks, finite, typical, typical_but_fills
from optest.numerics.step_sweep import AGREEMENT, Noise, Sweep

# A kernel makes at least this many roundings of its own precision.
OWN_ROUNDINGS = 8
# One output's noise may be this many times the limit on the typical noise.
OVER_LIMIT = 4
# Noise this many times the other outputs' comes from cancellation or from a narrower dtype.
OUTLYING = 2**8
# Cancellation leaves at most this many times the noise of an intermediate of ordinary size.
CANCELLED = 2**4
# Fewer outputs than this share are exceptions, and not a part of the kernel that has its own precision.
EXCEPTIONS = 0.02
# A residual below this share of the change means that the output moves smoothly.
SMOOTH = 2.0**-12
# A slope is clear when the next step changes it by less than this share.
CLEAR = 0.1
# Outputs that start to move by this step were held by float32's rounding, not by a plateau of the function.
FIRST_MOVE = 2.0**-16
# Powers of the step: a residual is constant if it grows slower than the first, and a bend if faster than the
# second. Curvature grows with the third.
CONSTANT_POWER, BEND_POWER, CURVATURE_POWER = 0.4, 1.5, 3
# A residual stands out at this many times the noise seen so far, or of float64's eps where none was seen.
OVER_NOISE, OVER_EPS = 8, 2**10
# Rounding sets in between two steps with this many times the growth that curvature, or a kink, gives.
ONSET_OVER_CURVATURE, ONSET_OVER_KINK = 16, 8
# A kink's residual follows the step to within this share.
PROPORTIONAL = 0.02


def estimate_noise(function: Function, point: Point, sweep: Sweep, max_noise: float, reach: float) -> Noise:
    """A constant residual above ``max_noise`` times the output's size is a jump, not rounding.

    ``reach`` is the input's size in units of the direction, so its rounding moves an output by slope * reach.
    """
    eps = function.precision.eps
    max_noise = max(max_noise, OWN_ROUNDINGS * eps)
    found = [
        _in_one_output(np.abs(finite(point.y[part])), sweep.of(part), eps, max_noise, reach)
        for part in function.outputs
    ]
    size, quantum = (
        np.concatenate([getattr(noise, name) for noise in found]) for name in ("size", "quantum")
    )
    return Noise(size, quantum, max(noise.level for noise in found))


def with_input_rounding(noise: Noise, relative: Sweep) -> Noise:
    """A moved point is itself rounded, which shows in a steep output however small its value."""
    size = np.zeros_like(noise.size)
    # The smallest step that shows a slope is the least bent.
    for step, change, error in zip(relative.steps, relative.change, relative.error, strict=True):
        shows = (size == 0) & (np.abs(change) > 2 * error)
        size[shows] = noise.level / 2 * np.abs(change[shows]) / step
    return noise.joined(Noise(size, size, noise.level))


def uniform_noise(level: float, function: Function, point: Point) -> Noise:
    """Rounding of ``level`` in every output."""
    size = np.abs(finite(point.y))
    for part in function.outputs:
        size[part] = level * np.maximum(size[part], typical(size[part]))
    return Noise(size, size, level)


class _Residuals(NamedTuple):
    """Those that look like noise, for some outputs. One row for each two steps in a row."""

    sweep: Sweep
    size: Array
    relative: Array  # to the output's magnitude at that step
    magnitude: Array  # at the smallest step

    @classmethod
    def of(cls, y: Array, sweep: Sweep, usual: float, reach: float, are_held: bool) -> _Residuals:
        magnitudes = np.maximum(np.maximum(y, usual), _range_above(sweep, reach))
        size = _constant_residuals(sweep, magnitudes)
        if are_held:
            first_moves = np.minimum(_first_moves(sweep), SINGLE_NOISE * magnitudes[0])
            size[0] = np.where(size.any(0), size[0], first_moves)
        return cls(sweep, size, finite(size / magnitudes), magnitudes[0])

    def noise(self, limit: float, level: float) -> Array:
        """Each output's largest credible residual, where the usual one is ``level``."""
        sweep, relative = self.sweep, self.relative
        credible = (relative <= OVER_LIMIT * limit) & (relative > 0)
        # Noise far above the others' needs an output that is constant at small steps, sloped at large ones.
        rounded = sweep.unchanged[:2].all(0) & (np.abs(sweep.change[-1]) > AGREEMENT * sweep.error[-1])
        credible &= (relative <= max(SINGLE_NOISE, OUTLYING * level)) | (rounded & (level > DOUBLE_NOISE))
        largest: Array = np.where(credible, self.size, 0).max(0)
        return largest


def _in_one_output(y: Array, sweep: Sweep, eps: float, max_noise: float, reach: float) -> Noise:
    usual, first = typical_but_fills(y), sweep.error[0]
    measure = partial(_Residuals.of, usual=usual, reach=reach, are_held=_are_held(sweep))
    # What all outputs share is read from a sample of those that are not straight.
    chosen: Array | slice = slice(None)
    if y.size > BLOCK:
        rough = np.flatnonzero(reduce(np.logical_or, (row > 0 for row in sweep.error)))
        chosen = rough[:: rough.size // BLOCK | 1] if rough.size else slice(BLOCK)
    sample = measure(y[chosen], sweep.of(chosen))
    # Where most outputs jump, the smallest of the jumps are not rounding either.
    jumps = typical(sample.relative.max(0)) > max_noise
    limit = min(max_noise, max(SINGLE_NOISE, OWN_ROUNDINGS * eps)) if jumps else max_noise
    level = max(typical(np.where(sample.relative <= OVER_LIMIT * limit, sample.relative, 0).max(0)), eps)
    own, magnitude = np.empty((2, y.size))
    for block in blocks(y.size):
        found = measure(y[block], sweep.of(block)) if y.size > BLOCK else sample
        own[block], magnitude[block] = found.noise(limit, level), found.magnitude
    if level < DOUBLE_NOISE:
        # Among exact outputs, one that is rough at the smallest step is on a singularity.
        own[first > SINGLE_NOISE * magnitude] = 0
        # And a rare one that moves smoothly at first has met close kinks, as in a long sort.
        kinked = (own > DOUBLE_NOISE * magnitude) & (first < SMOOTH * np.abs(sweep.change[0]))
        own[kinked & (kinked.mean() < EXCEPTIONS)] = 0
    del magnitude
    # Each output has few samples, so it gets at least the relative noise of the quieter ones.
    share = max(min(typical(own / y, LOW_QUARTILE), limit), eps)
    size = np.maximum(np.where(own > 0, own, level * usual), share * y)
    # An output may be a difference of intermediates of order 1, whose rounding it then has.
    intermediate = level * max(usual, 1.0)
    cancelled = (own > OUTLYING * share * y) & (own < CANCELLED * intermediate)
    size = np.maximum(size, typical(own[cancelled], LOW_QUARTILE))
    return Noise(size, np.maximum(size, intermediate), level)


def _range_above(sweep: Sweep, reach: float) -> Array:
    """For each step, how far the output moves over ``reach``, by its slope at that step or a larger one.

    A rounded output still has a slope at larger steps. One that saturates has none, and so gets no range.
    """
    steps = np.array(sweep.steps)[:, None]
    slope = sweep.change / steps
    clear = np.abs(np.diff(slope, axis=0)) + sweep.error[:-1] / steps[:-1] < CLEAR * np.abs(slope[:-1])
    moves = np.where(clear, np.abs(slope[:-1]) * np.maximum(reach, steps[1:]), 0)
    return np.maximum.accumulate(moves[::-1])[::-1]


def _are_held(sweep: Sweep) -> bool:
    """Whether the smallest step changes few of the outputs that small steps change."""
    still, moves = _small_moves(sweep)
    return bool(moves.any() and still[0, moves].mean() > 0.5)


def _first_moves(sweep: Sweep) -> Array:
    """The residual at the first step that changes an output: it shows rounding even among kinks."""
    still, moves = _small_moves(sweep)
    return np.where(moves & still[0], finite(sweep.error[(~still).argmax(0), np.arange(moves.size)]), 0)


def _small_moves(sweep: Sweep) -> tuple[Array, Array]:
    """Which outputs each small step leaves as they are, and which some such step changes."""
    still = sweep.unchanged[np.array(sweep.steps) <= FIRST_MOVE]
    return still, np.logical_or.reduce(~still & np.isfinite(sweep.error[: len(still)]))


def _constant_residuals(sweep: Sweep, magnitudes: Array) -> Array:
    """For each two steps in a row, the larger residual if they look like noise, and otherwise 0."""
    errors, steps, starts_still = sweep.error, sweep.steps, sweep.unchanged[0]
    found, noise = np.zeros_like(magnitudes), np.zeros_like(magnitudes[0])
    # A constant residual that a bend leads up to is saturation; one that a kink leads up to is more kinks.
    bending, kinking = np.zeros((2, *noise.shape), bool)
    for k in range(len(steps) - 1):
        low, high, ratio = errors[k], errors[k + 1], np.float64(steps[k + 1]) / steps[k]
        constant = (high < low * ratio**CONSTANT_POWER) & (low < np.inf) & ~(bending | kinking)
        found[k] = np.where(constant, np.maximum(low, high), 0)
        noise = np.maximum(noise, found[k])
        real = low > np.where(noise > 0, OVER_NOISE * noise, OVER_EPS * FP64.eps * magnitudes[k])
        # The first few roundings to flip make a residual that grows quickly, and show no slope.
        real &= ~(starts_still & (noise == 0) & (low > np.abs(sweep.change[k]) / 2))
        # Above float32's rounding, dense kinks count as a bend.
        power = np.where(noise > DOUBLE_NOISE * magnitudes[k], 1.0, BEND_POWER)
        bending |= real & (high > low * ratio**power)
        bending &= ~(high > ONSET_OVER_CURVATURE * low * ratio**CURVATURE_POWER)
        kinking |= real & (np.abs(high - low * ratio) < PROPORTIONAL * high)
        kinking &= high < ONSET_OVER_KINK * low * ratio
    return found
