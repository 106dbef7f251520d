"""The range of slopes that forward shows around one element, for judging a kink or a tie."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from optest.dtypes import Array
from optest.numerics.column import Column
from optest.numerics.ladder import NOISY
from optest.numerics.sampling import finite, norm
from optest.numerics.site import Site

JITTERS = 3
# Halvings in search of the stretch where this element decides the output: ties up to about 250 ways.
HALVINGS = 8


class _Range:
    """The lowest and highest secant of each output, each less its noise."""

    def __init__(self, site: Site, column: Column, w: Array, bars: float) -> None:
        self.column, self.w, self.bars = column, w, bars
        self.slope, self.bar = np.zeros((2, w.size))
        self.slope[column.outputs], self.bar[column.outputs] = column.slope, column.bar
        self.low, self.high = self.slope.copy(), self.slope.copy()
        self.low[column.outputs[column.kinked]], self.high[column.outputs[column.kinked]] = np.inf, -np.inf
        self.margin = np.zeros_like(w)
        # A spread of slopes beyond this share is a kink: over one step, curvature gives far less.
        self.wide = 0.1 if column.noise.level > NOISY else 0.01
        self.several = np.zeros(w.shape, bool)

    def add(self, left: Array, right: Array, width: float) -> float:
        secant = (right - left) / width
        noise = 2 * self.column.noise.size / width
        for bound, value, sign in ((self.low, secant + noise, -1), (self.high, secant - noise, 1)):
            beyond = sign * value > sign * bound
            bound[beyond], self.margin[beyond] = value[beyond], np.maximum(self.margin, 2 * noise)[beyond]
        return float(np.dot(self.w, finite(secant)))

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


def slopes_nearby(
    site: Site, column: Column, w: Array, claimed: float, bars: float
) -> Iterator[tuple[float, float, bool]]:
    """Ever wider ranges for the gradient's element, each with whether it comes from a kink."""
    seen, step, element = _Range(site, column, w, bars), column.step, column.element

    def value(x: Array, offset: float) -> Array:
        moved = x.copy()
        moved[element] += offset
        y = site.function.value(moved)
        return np.full_like(w, np.nan) if y is None else y.copy()

    def secants(values: list[tuple[float, Array]]) -> list[float]:
        return [seen.add(a, b, end - start) for (start, a), (end, b) in pairwise(values)]

    x = site.point.x
    secants([(-step, value(x, -step)), (0.0, site.point.y), (step, value(x, step))])
    yield seen.summed()
    one_sided = finite(seen.high - seen.low)
    two_slopes = one_sided > seen.wide * finite(np.maximum(np.abs(seen.low), np.abs(seen.high)))
    toward = np.sign(claimed - float(np.dot(w, seen.slope)))
    # One-sided slopes miss a three-way tie, so jitter the whole input and sweep the element across it.
    for _ in range(JITTERS):
        offset = site.jitter(step / site.scales[site.input_of(element)])
        offset[element] = 0
        shaken = x + offset
        values = [(t * step, value(shaken, t * step)) for t in (-2.0, -1.0, 0.0, 1.0, 2.0)]
        for _ in range(HALVINGS):
            best = int(np.argmax(toward * np.array(secants(values))))
            seen.several = two_slopes & (finite(seen.high - seen.low) > 1.1 * one_sided + seen.margin)
            bracket = seen.summed()
            yield bracket
            if not bracket[2]:
                break
            (start, left), (end, right) = values[best : best + 2]
            middle = (start + end) / 2
            values = [(start, left), (middle, value(shaken, middle)), (end, right)]
