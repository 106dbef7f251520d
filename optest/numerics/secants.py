"""The range of slopes that forward shows around one element: Clarke's generalized gradient, by sampling.

The whole input is jittered, which breaks its ties, and the element is moved across the kinks. Stretches that
bend are bisected. Each output's secants span an interval, and only then are the outputs summed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.allowed_error import CONFIRMED
from optest.numerics.column import Column
from optest.numerics.sizes import finite, norm

# A three-way tie needs several jitters. At a domain's edge about three in four leave the domain.
JITTERS, ONE_SIDED_JITTERS = 3, 12
# Where the element is put first, in steps: past the jittered ties on both sides, and off centre.
OFFSETS = (-2.0, 0.1, 2.0)
# Stretches that bend are halved this often, within this many calls a jitter: enough for a median
# of 250 ties, or a sort of 15.
HALVINGS, SPLITS = 8, 96
# A spread of slopes beyond this share is a kink: over one step, curvature gives far less.
SPREAD, NOISY_SPREAD = 0.01, 0.1
# A second difference weighs its three outputs by 1, 2 and 1.
SECOND_DIFFERENCE = 4
# A kink's ends are known only to this fraction of a spread (empirical).
ENDS = 1 / 8
# A range that jitters widen by this factor holds more than one kink (empirical).
WIDER = 1.1


class Sample(NamedTuple):
    offset: float  # how far the element was moved
    y: Array


class Range(NamedTuple):
    """The values that the gradient's element may have."""

    low: float
    high: float
    kinked: bool
    # Where several kinks meet, a kernel may choose a side of each that no nearby point has.
    beyond: float


class _Secants:
    """The lowest and highest secant of each output, each less its noise."""

    def __init__(self, column: Column, cotangent: Array) -> None:
        self.cotangent, self.noise, slopes = cotangent, column.noise.size, column.slopes
        self.slope, self.error, self.margin = np.zeros((3, cotangent.size))
        self.slope[column.outputs], self.error[column.outputs] = slopes.value, slopes.error
        self.kinked = column.outputs[slopes.kinked]
        self.low, self.high = self.slope.copy(), self.slope.copy()
        self.low[self.kinked], self.high[self.kinked] = np.inf, -np.inf
        self.spread = NOISY_SPREAD if column.noise.is_rounded else SPREAD
        self.several = np.zeros(cotangent.shape, bool)  # the outputs where kinks meet

    @property
    def width(self) -> Array:
        return finite(self.high - self.low)

    @property
    def size(self) -> Array:
        return finite(np.maximum(np.abs(self.low), np.abs(self.high)))

    def add(self, left: Sample, right: Sample) -> None:
        width = right.offset - left.offset
        secant, noise = (right.y - left.y) / width, 2 * self.noise / width
        for bound, value, sign in ((self.low, secant + noise, -1), (self.high, secant - noise, 1)):
            beyond = sign * value > sign * bound
            bound[beyond], self.margin[beyond] = value[beyond], np.maximum(self.margin, 2 * noise)[beyond]

    def bends(self, left: Sample, middle: Sample, right: Sample) -> Array:
        rise, next_rise = middle.y - left.y, right.y - middle.y
        straight = self.spread * (np.abs(rise) + np.abs(next_rise)) + SECOND_DIFFERENCE * self.noise
        edge = (np.isfinite(left.y) != np.isfinite(right.y)) & (self.cotangent != 0)
        bent: Array = (np.abs(next_rise - rise) > straight) | edge
        return bent

    def summed(self) -> Range:
        width, size, weight = self.width, self.size, np.abs(self.cotangent)
        kinked = width > self.spread * size
        kinked[self.kinked] = True
        kinked &= np.isfinite(self.low) & np.isfinite(self.high) & (weight != 0)
        half = np.abs(width) / 2 + self.margin + ENDS * self.spread * size
        reach = float(np.dot(weight, np.where(kinked, half, 0)))
        reach += CONFIRMED * norm(np.where(kinked, 0, weight * self.error))
        centre = float(np.dot(self.cotangent, np.where(kinked, (self.low + self.high) / 2, self.slope)))
        beyond = float(np.dot(weight, np.where(kinked & self.several, np.abs(width), 0)))
        return Range(centre - reach, centre + reach, bool(kinked.any()), beyond)


def secant_ranges(column: Column, cotangent: Array) -> Iterator[Range]:
    """Ever wider ranges, each for one more call of forward."""
    at, element, step = column.at, column.element, column.secant_step
    seen, here = _Secants(column, cotangent), Sample(0.0, at.point.y)

    def sample(x: Array, offset: float) -> Sample:
        moved = x.copy()
        moved[element] += offset
        y = at.function.value(moved)
        return Sample(offset, np.full_like(cotangent, np.nan) if y is None else y.copy())

    seen.add(sample(at.point.x, -step), here)
    seen.add(here, sample(at.point.x, step))
    yield seen.summed()
    first_width, two_slopes = seen.width, seen.width > seen.spread * seen.size
    for _ in range(ONE_SIDED_JITTERS if column.is_one_sided else JITTERS):
        offset = at.jitter(step / at.scales[at.input_of(element)], at.stream.of("secants"))
        offset[element] = 0
        x = at.point.x + offset
        stretches = deque((a, b, 0) for a, b in pairwise([sample(x, t * step) for t in OFFSETS]))
        for _ in range(SPLITS):
            if not stretches:
                break
            left, right, depth = stretches.popleft()
            middle = sample(x, (left.offset + right.offset) / 2)
            seen.add(left, middle)
            seen.add(middle, right)
            bent = seen.bends(left, middle, right)
            if depth < HALVINGS and bent.any():
                stretches += (left, middle, depth + 1), (middle, right, depth + 1)
            seen.several |= two_slopes & (seen.width > WIDER * first_width + seen.margin)
            yield seen.summed()
        else:
            seen.several[:] = True  # more kinks than could be visited
            yield seen.summed()
