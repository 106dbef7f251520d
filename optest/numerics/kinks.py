"""The range of slopes that forward shows around one element, for judging a kink or a tie."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from optest.dtypes import Array
from optest.numerics.column import Column
from optest.numerics.ladder import NOISY
from optest.numerics.sampling import finite, norm
from optest.numerics.site import Site

JITTERS = 3
# Stretches that bend are halved this often, within this many calls a jitter: enough for a median
# of 250 ties, or a sort of 15.
HALVINGS, SPLITS = 8, 96


# How far the element was moved, and the outputs there.
Sample: TypeAlias = tuple[float, Array]


class _Range:
    """The lowest and highest secant of each output, each less its noise."""

    def __init__(self, column: Column, w: Array, bars: float) -> None:
        self.column, self.w, self.bars = column, w, bars
        self.slope, self.bar = np.zeros((2, w.size))
        self.slope[column.outputs], self.bar[column.outputs] = column.slope, column.bar
        self.low, self.high = self.slope.copy(), self.slope.copy()
        self.low[column.outputs[column.kinked]], self.high[column.outputs[column.kinked]] = np.inf, -np.inf
        self.margin = np.zeros_like(w)
        # A spread of slopes beyond this share is a kink: over one step, curvature gives far less.
        self.wide = 0.1 if column.noise.level > NOISY else 0.01
        self.several = np.zeros(w.shape, bool)

    def add(self, left: Sample, right: Sample) -> None:
        width = right[0] - left[0]
        secant, noise = (right[1] - left[1]) / width, 2 * self.column.noise.size / width
        for bound, value, sign in ((self.low, secant + noise, -1), (self.high, secant - noise, 1)):
            beyond = sign * value > sign * bound
            bound[beyond], self.margin[beyond] = value[beyond], np.maximum(self.margin, 2 * noise)[beyond]

    def bends(self, left: Sample, middle: Sample, right: Sample) -> Array:
        rise, next_rise = middle[1] - left[1], right[1] - middle[1]
        straight = self.wide * (np.abs(rise) + np.abs(next_rise)) + 4 * self.column.noise.size
        edge = (np.isfinite(left[1]) != np.isfinite(right[1])) & (self.w != 0)
        bent: Array = (np.abs(next_rise - rise) > straight) | edge
        return bent

    def is_between(self, left: Sample, right: Sample) -> Array:
        """The outputs whose slope on this stretch is at neither end of their range."""
        secant, edge = (right[1] - left[1]) / (right[0] - left[0]), (self.high - self.low) / 8 + self.margin
        wide = self.high - self.low > 8 * self.wide * np.maximum(np.abs(self.low), np.abs(self.high))
        inside: Array = wide & (self.low + edge < secant) & (secant < self.high - edge)
        return inside

    def take_from(self, kinked: Array, curved: Array) -> None:
        """Give the ``curved`` outputs every slope that the ``kinked`` ones have."""
        self.several |= curved & ~kinked.any()
        self.low[curved] = np.minimum(self.low[curved], self.low[kinked].min(initial=np.inf))
        self.high[curved] = np.maximum(self.high[curved], self.high[kinked].max(initial=-np.inf))

    def summed(self) -> tuple[float, float, bool]:
        """Bracket each output, and only then sum."""
        width = finite(self.high - self.low)
        size = finite(np.maximum(np.abs(self.low), np.abs(self.high)))
        kinked = width > self.wide * size
        kinked[self.column.outputs[self.column.kinked]] = True
        kinked &= np.isfinite(self.low) & np.isfinite(self.high) & (self.w != 0)
        middle = np.where(kinked, (self.low + self.high) / 2, self.slope)
        # Where several kinks meet, the kernel may choose a side of each that no nearby point has.
        half = np.abs(width) * np.where(self.several, 1.5, 0.5) + self.margin + self.wide * size / 8
        reach = float(np.dot(np.abs(self.w), np.where(kinked, half, 0)))
        reach += self.bars * norm(np.where(kinked, 0, self.w * self.bar))
        centre = float(np.dot(self.w, middle))
        return centre - reach, centre + reach, bool(kinked.any())


def slopes_nearby(site: Site, column: Column, w: Array, bars: float) -> Iterator[tuple[float, float, bool]]:
    """Ever wider ranges for the gradient's element, each with whether it comes from a kink."""
    seen, step, element = _Range(column, w, bars), column.step, column.element

    def sample(x: Array, offset: float) -> Sample:
        moved = x.copy()
        moved[element] += offset
        y = site.function.value(moved)
        return offset, np.full_like(w, np.nan) if y is None else y.copy()

    x = site.point.x
    seen.add(sample(x, -step), (0.0, site.point.y))
    seen.add((0.0, site.point.y), sample(x, step))
    yield seen.summed()
    one_sided = finite(seen.high - seen.low)
    two_slopes = one_sided > seen.wide * finite(np.maximum(np.abs(seen.low), np.abs(seen.high)))
    # One-sided slopes miss a three-way tie, so jitter the whole input and sweep the element across it.
    for _ in range(JITTERS * (4 if column.one_sided else 1)):
        offset = site.jitter(step / site.scales[site.input_of(element)])
        offset[element] = 0
        shaken = x + offset
        stretches = deque(
            (a, b, 0) for a, b in pairwise([sample(shaken, t * step) for t in (-2.0, 0.1, 2.0)])
        )
        for _ in range(SPLITS):
            if not stretches:
                break
            left, right, depth = stretches.popleft()
            middle = sample(shaken, (left[0] + right[0]) / 2)
            seen.add(left, middle)
            seen.add(middle, right)
            bent = seen.bends(left, middle, right)
            if depth < HALVINGS and bent.any():
                stretches += (left, middle, depth + 1), (middle, right, depth + 1)
            # A curved kink, as at equal eigenvalues, has more slopes than any jitter finds.
            if column.noise.level < NOISY:
                seen.take_from(two_slopes, ~(two_slopes | bent) & seen.is_between(left, right))
            seen.several |= two_slopes & (finite(seen.high - seen.low) > 1.1 * one_sided + seen.margin)
            yield seen.summed()
        else:
            seen.several[:] = True  # more kinks than could be visited
            yield seen.summed()
