"""All kinks at once: a gradient must lie within what backward gives at nearby points."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optest.dtypes import Array
from optest.numerics.sampling import Draws, finite


class Bracket:
    """For each element of ``claimed``, the lowest and highest gradient seen nearby."""

    def __init__(self, x: Array, claimed: Array, slack: Array) -> None:
        self.x, self.claimed, self.slack = x, claimed, slack
        self.low, self.high = np.full_like(x, np.inf), np.full_like(x, -np.inf)
        self.outside = np.flatnonzero(np.isfinite(claimed))

    def add(self, gradient: Array) -> None:
        np.fmin(self.low, gradient, out=self.low)
        np.fmax(self.high, gradient, out=self.high)
        self.outside = self.outside[self.excess(self.outside) > 0]

    def excess(self, elements: Array) -> Array:
        claimed = self.claimed[elements]
        beyond: Array = np.maximum(self.low[elements] - claimed, claimed - self.high[elements])
        return beyond - self.slack[elements]

    @property
    def width(self) -> Array:
        return finite(self.high - self.low)

    def clear_swapped(self, gradient: Array, distance: float) -> None:
        """An element may have the very gradient that a nearby point gives to another of about its value."""
        # Complex numbers sort by their real parts first.
        pairs = np.sort(gradient + 1j * finite(self.x))
        own = (self.claimed + 1j * finite(self.x))[self.outside]
        first, last = (np.searchsorted(pairs, own + 1j * shift) for shift in (-distance, distance))
        self.outside = self.outside[(first == last) | (own.real == 0)]

    def clear_twins(self) -> None:
        """Elements with one value and one nonzero gradient are a tie: any of them vouches for all."""
        members = np.flatnonzero(np.isin(self.claimed, self.claimed[self.outside]) & (self.claimed != 0))
        if not members.size:
            return
        order = members[np.lexsort((self.x[members], self.claimed[members]))]
        differs = (np.diff(self.claimed[order]) != 0) | (np.diff(self.x[order]) != 0)
        starts = np.flatnonzero(np.r_[True, differs])
        counts = np.diff(np.r_[starts, order.size])
        self.low[order] = np.repeat(np.minimum.reduceat(self.low[order], starts), counts)
        self.high[order] = np.repeat(np.maximum.reduceat(self.high[order], starts), counts)
        self.outside = self.outside[self.excess(self.outside) > 0]

    def widen(self, gradient_at: Callable[[Array], Array], size: Array, draws: Draws, points: int) -> None:
        """Visit up to ``points`` more offsets of about ``size``, which let the outsiders win their ties."""
        sign, stalled = 1.0, 0
        for _ in range(points):
            before = self.outside
            if not before.size or stalled == 4:
                return
            offset = size * draws.signed(size.size) / 2
            push = np.where(self.claimed[before] > self.high[before], sign, -sign)
            offset[before] = push * size[before] * (1 + draws.positive(before.size))
            self.add(gradient_at(offset))
            # A maximum wants its elements pushed one way, and a minimum the other.
            if self.outside.size > 0.9 * before.size:
                sign = -sign
            stalled = stalled + 1 if self.outside.size == before.size else 0
