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


class _Moved(NamedTuple):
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
    """The lowest and highest secant of each output, each less its noise. Only outputs that move are kept."""

    def __init__(self, column: Column, cotangent: Array) -> None:
        self._cotangent, self._noise, slopes = cotangent, column.noise.size, column.slopes
        self.outputs, self.slope, self.error = column.outputs, slopes.value, slopes.error
        self.kinked = slopes.kinked
        self.low, self.high = (np.where(self.kinked, end, self.slope) for end in (np.inf, -np.inf))
        self.margin, self.first_width = np.zeros((2, self.outputs.size))
        self.two_slopes, self.several = np.zeros((2, self.outputs.size), bool)  # the second: where kinks meet
        self.spread = NOISY_SPREAD if column.noise.is_rounded else SPREAD

    @property
    def width(self) -> Array:
        return finite(self.high - self.low)

    @property
    def size(self) -> Array:
        return finite(np.maximum(np.abs(self.low), np.abs(self.high)))

    def add(self, left: _Moved, right: _Moved) -> None:
        self._include(left.y != right.y)
        width, outputs = right.offset - left.offset, self.outputs
        secant, noise = (right.y[outputs] - left.y[outputs]) / width, 2 * self._noise[outputs] / width
        for bound, value, sign in ((self.low, secant + noise, -1), (self.high, secant - noise, 1)):
            beyond = sign * value > sign * bound
            bound[beyond], self.margin[beyond] = value[beyond], np.maximum(self.margin, 2 * noise)[beyond]

    def bends(self, *samples: _Moved) -> bool:
        left, middle, right = (sample.y[self.outputs] for sample in samples)
        rise, next_rise = middle - left, right - middle
        straight = (
            self.spread * (np.abs(rise) + np.abs(next_rise)) + SECOND_DIFFERENCE * self._noise[self.outputs]
        )
        edge = (np.isfinite(left) != np.isfinite(right)) & (self._cotangent[self.outputs] != 0)
        return bool(((np.abs(next_rise - rise) > straight) | edge).any())

    def summed(self) -> Range:
        width, size, cotangent = self.width, self.size, self._cotangent[self.outputs]
        weight = np.abs(cotangent)
        kinked = (width > self.spread * size) | self.kinked
        kinked &= np.isfinite(self.low) & np.isfinite(self.high) & (weight != 0)
        half = np.abs(width) / 2 + self.margin + ENDS * self.spread * size
        reach = float(np.dot(weight, np.where(kinked, half, 0)))
        reach += CONFIRMED * norm(np.where(kinked, 0, weight * self.error))
        centre = float(np.dot(cotangent, np.where(kinked, (self.low + self.high) / 2, self.slope)))
        beyond = float(np.dot(weight, np.where(kinked & self.several, np.abs(width), 0)))
        return Range(centre - reach, centre + reach, bool(kinked.any()), beyond)

    def _include(self, moved: Array) -> None:
        """Outputs that have not moved before have had a slope of 0 so far."""
        moved[self.outputs] = False
        if (new := np.flatnonzero(moved)).size:
            self.outputs = np.r_[self.outputs, new]
            for name in (
                "slope",
                "error",
                "kinked",
                "low",
                "high",
                "margin",
                "first_width",
                "two_slopes",
                "several",
            ):
                setattr(self, name, np.pad(getattr(self, name), (0, new.size)))


def secant_ranges(column: Column, cotangent: Array) -> Iterator[Range]:
    """Ever wider ranges, each for one more call of forward."""
    at, element, step = column.at, column.element, column.secant_step
    seen, here = _Secants(column, cotangent), _Moved(0.0, at.point.y)

    def sample(x: Array, offset: float) -> _Moved:
        moved = x.copy()
        moved[element] += offset
        y = at.function.value(moved)
        return _Moved(offset, np.full_like(cotangent, np.nan) if y is None else y.copy())

    seen.add(sample(at.point.x, -step), here)
    seen.add(here, sample(at.point.x, step))
    yield seen.summed()
    seen.first_width, seen.two_slopes = seen.width, seen.width > seen.spread * seen.size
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
            if depth < HALVINGS and seen.bends(left, middle, right):
                stretches += (left, middle, depth + 1), (middle, right, depth + 1)
            seen.several |= seen.two_slopes & (seen.width > WIDER * seen.first_width + seen.margin)
            yield seen.summed()
        else:
            seen.several[:] = True  # more kinks than could be visited
            yield seen.summed()
