"""The rounding in forward, read from a ladder's bars."""

from __future__ import annotations

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import EPS64, Function, Point
from optest.numerics.ladder import NOISY, SINGLE, Noise, Rungs
from optest.numerics.sampling import BLOCK, finite, typical

# Fewer outputs than this share are exceptions, and not a part of the kernel that has its own precision.
ODD = 0.02
# Outputs that start to move by this step were held by float32's rounding, not by a flat stretch.
THAW = 2.0**-16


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
        own = rungs.of(part)
        magnitudes, sizes = np.empty((2, len(rungs.steps) - 1, y.size))
        for block in (slice(start, start + BLOCK) for start in range(0, y.size, BLOCK)):
            magnitudes[:, block] = np.maximum(np.maximum(y[block], usual), _signal_above(own, block, reach))
            sizes[:, block] = _flat_bars(own.of(block), magnitudes[:, block])
        sizes[0] = np.where(sizes.any(0), sizes[0], np.minimum(_thaw(own), SINGLE * magnitudes[0]))
        flats = finite(sizes / magnitudes)
        # Where most outputs jump, the smallest of the jumps are not rounding either.
        limit = ceiling if typical(flats.max(0)) <= ceiling else min(ceiling, max(SINGLE, 8 * function.eps))
        credible = (flats <= 4 * limit) & (flats > 0)
        pooled = max(typical(np.where(credible, flats, 0).max(0)), function.eps)
        # Far above the others' rounding, it is believed only between a flat start and a clear slope.
        coarser = (pooled > NOISY) & own.frozen[:2].all(0) & (np.abs(own.change[-1]) > 3 * own.bar[-1])
        plateau = np.where(credible & ((flats <= max(SINGLE, 2**8 * pooled)) | coarser), sizes, 0).max(0)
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


def with_input_rounding(noise: Noise, relative: Rungs) -> Noise:
    """A moved point is itself rounded, which shows in a steep output however small its value."""
    size = np.zeros_like(noise.size)
    # The smallest step that shows a slope is the least bent.
    for step, change, bar in zip(relative.steps, relative.change, relative.bar, strict=True):
        shows = (size == 0) & (np.abs(change) > 2 * bar)
        size[shows] = noise.level / 2 * np.abs(change[shows]) / step
    return noise.joined(Noise(size, size, noise.level))


def assumed(level: float, function: Function, point: Point) -> Noise:
    """Rounding of ``level`` in every output."""
    size = np.abs(finite(point.y))
    for part in function.outputs:
        size[part] = level * np.maximum(size[part], typical(size[part]))
    return Noise(size, size, level)


def _signal_above(rungs: Rungs, part: slice, reach: float) -> Array:
    """For each two steps in a row, how far the output moves over ``reach``, judged at those steps or larger.

    Rounding has a clear slope above it. A function that saturates has one only below.
    """
    steps = np.array(rungs.steps)[:, None]
    slope = rungs.change[:, part] / steps
    clear = np.abs(np.diff(slope, axis=0)) + rungs.bar[:-1, part] / steps[:-1] < 0.1 * np.abs(slope[:-1])
    signal = np.where(clear, np.abs(slope[:-1]) * np.maximum(reach, steps[1:]), 0)
    return np.maximum.accumulate(signal[::-1])[::-1]


def _thaw(rungs: Rungs) -> Array:
    """Where kinks leave no flat bar: the first bars, if most outputs stand still at the smallest step."""
    frozen = rungs.frozen[np.array(rungs.steps) <= THAW]
    moves = (~frozen & np.isfinite(rungs.bar[: len(frozen)])).any(0)
    if not moves.any() or frozen[0, moves].mean() <= 0.5:
        return np.zeros(moves.size)
    return np.where(moves & frozen[0], finite(rungs.bar[(~frozen).argmax(0), np.arange(moves.size)]), 0)


def _flat_bars(rungs: Rungs, magnitudes: Array) -> Array:
    """For each two steps in a row, the larger bar if they look like noise, and otherwise 0."""
    bars, steps, starts_frozen = rungs.bar, rungs.steps, rungs.frozen[0]
    flats, floor = np.zeros_like(magnitudes), np.zeros_like(magnitudes[0])
    bending, kinking = np.zeros((2, *floor.shape), bool)
    for k in range(len(steps) - 1):
        low, high, ratio = bars[k], bars[k + 1], steps[k + 1] / steps[k]
        # Noise is flat, a kink grows with the step, and curvature with its cube.
        flat = (high < low * ratio**0.4) & (low < np.inf) & ~(bending | kinking)
        flats[k] = np.where(flat, np.maximum(low, high), 0)
        floor = np.maximum(floor, flats[k])
        real = low > np.where(floor > 0, 8 * floor, 2**10 * EPS64 * magnitudes[k])
        # The first few roundings to flip make a bar that grows quickly, and show no slope.
        real &= ~(starts_frozen & (floor == 0) & (low > np.abs(rungs.change[k]) / 2))
        # Above float32's rounding, dense kinks count as a bend.
        power = np.where(floor > NOISY * magnitudes[k], 1.0, 1.5)
        # A flat bar that curvature leads up to is a ripple or saturation. Rounding sets in abruptly.
        abrupt = high > 16 * low * ratio**3
        bending = (bending | real & (high > low * ratio**power)) & ~abrupt
        # Nor is one that a kink leads up to, whose bar follows the step exactly: it is further kinks.
        kinking = (kinking | real & (np.abs(high - low * ratio) < 0.02 * high)) & (high < 8 * low * ratio)
    return flats
