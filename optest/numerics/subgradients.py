"""The subgradient interval of every element at once, by gradient sampling.

On a kink, a gradient may lie anywhere between the gradients at nearby points that are on none.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optest.core.allowances import Allowances
from optest.core.dtypes import Array
from optest.numerics.sizes import finite
from optest.numerics.streams import Stream

# Further points that may be visited: enough for overlapping 3x3 windows that are all tied.
POINTS = 16
# In units of the first offset: how far the search pushes an element, and how near a swapped one lies.
SEARCH_REACH, SWAP_REACH = 1.5, 4
# The search ends after this many points in a row that bring no element in (empirical).
STALLED = 4
# It turns round if more than this share of the elements stay outside (empirical).
SLOW = 0.9
# In a tie, some element's own interval is at least this share of the shared one.
JUMPED = 1 / 16


class Interval:
    """For each element of ``analytic``, the lowest and highest gradient seen near ``x``."""

    def __init__(
        self, x: Array, analytic: Array, slack: Array, gradient_at: Callable[[Array], Array]
    ) -> None:
        self.x, self.analytic, self.slack, self.gradient_at = x, analytic, slack, gradient_at
        self.low, self.high = np.full_like(x, np.inf), np.full_like(x, -np.inf)
        self.outside = np.flatnonzero(np.isfinite(analytic))

    @property
    def width(self) -> Array:
        return finite(self.high - self.low)

    def excess(self, elements: Array) -> Array:
        analytic = self.analytic[elements]
        beyond: Array = np.maximum(self.low[elements] - analytic, analytic - self.high[elements])
        return beyond - self.slack[elements]

    def add(self, gradient: Array) -> None:
        np.fmin(self.low, gradient, out=self.low)
        np.fmax(self.high, gradient, out=self.high)
        self.outside = self.outside[self.excess(self.outside) > 0]

    def sample(self, offset: Array, stream: Stream, allowances: Allowances) -> None:
        """Visit ``x + offset`` and ``x - offset``, and then more points while elements lie outside."""
        for sign in (1, -1):
            self.add(beside := self.gradient_at(self.x + sign * offset))
        if self.outside.size:
            self._clear_swapped(beside, SWAP_REACH * float(np.abs(offset).max()), allowances)
            self._share_ties(allowances)
            self._search(SEARCH_REACH * np.abs(offset), stream)

    def _clear_swapped(self, gradient: Array, distance: float, allowances: Allowances) -> None:
        """An element may have the very gradient that a nearby point gives to another of about its value."""
        # Complex numbers sort by their real parts first.
        pairs = np.sort(gradient + 1j * finite(self.x))
        own = (self.analytic + 1j * finite(self.x))[self.outside]
        first, last = (np.searchsorted(pairs, own + 1j * shift) for shift in (-distance, distance))
        swapped = (first != last) & (own.real != 0)
        if swapped.any() and allowances.use("swapped tie"):
            self.low[self.outside[swapped]] = np.fmin(self.low, self.analytic)[self.outside[swapped]]
            self.high[self.outside[swapped]] = np.fmax(self.high, self.analytic)[self.outside[swapped]]
            self.outside = self.outside[~swapped]

    def _share_ties(self, allowances: Allowances) -> None:
        """Elements with one value and one nonzero gradient are a tie, and share one interval."""
        members = np.flatnonzero(np.isin(self.analytic, self.analytic[self.outside]) & (self.analytic != 0))
        if not members.size or not allowances.offers("shared tie"):
            return
        order = members[np.lexsort((self.x[members], self.analytic[members]))]
        differs = (np.diff(self.analytic[order]) != 0) | (np.diff(self.x[order]) != 0)
        starts = np.flatnonzero(np.r_[True, differs])
        counts = np.diff(np.r_[starts, order.size])
        low = np.minimum.reduceat(self.low[order], starts)
        high = np.maximum.reduceat(self.high[order], starts)
        # Where no member's gradient jumps, they are equal by chance, as in a symmetric matrix.
        is_tie = np.repeat(np.maximum.reduceat(self.width[order], starts) >= JUMPED * (high - low), counts)
        self.low[order[is_tie]], self.high[order[is_tie]] = (
            np.repeat(end, counts)[is_tie] for end in (low, high)
        )
        inside = self.excess(self.outside) <= 0
        if inside.any() and allowances.use("shared tie"):
            self.outside = self.outside[~inside]

    def _search(self, size: Array, stream: Stream) -> None:
        """Push the elements outside past their neighbours, so that they win their ties."""
        sign, stalled = 1.0, 0
        for _ in range(POINTS):
            before = self.outside
            if not before.size or stalled == STALLED:
                return
            offset = size * stream.signed(size.size) / 2
            push = np.where(self.analytic[before] > self.high[before], sign, -sign)
            offset[before] = push * size[before] * (1 + stream.positive(before.size))
            self.add(self.gradient_at(self.x + offset))
            # A maximum wants its elements pushed one way, and a minimum the other.
            if self.outside.size > SLOW * before.size:
                sign = -sign
            stalled = stalled + 1 if self.outside.size == before.size else 0
