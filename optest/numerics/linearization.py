"""The point at which a function is linearized, backward's gradient there, and random steps away from it.

Steps are scaled to each input's typical size, as is usual for finite differences.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from optest.core.allowances import Allowance, Allowances
from optest.core.dtypes import Array
from optest.core.precision import Precision
from optest.numerics.function import Function, Point
from optest.numerics.sizes import HIGH_DECILE, LEAST_FILL, all_finite, fills, finite, norm, subsample, typical
from optest.numerics.streams import Stream

T = TypeVar("T")

# A random projection can hide most of an error, so error estimates may be this far below what must show...
FLOOR_SHARE = 1 / 640
# ...and testing goes on until it resolves this share of it (both empirical).
TARGET_SHARE = 1 / 5
# With more outputs than this, a search that is unlikely to find anything takes seconds.
LARGE = 2**16
# More inputs than this, such as a model's parameters, are moved one by one only where that is needed.
FEW_INPUTS = 4
# The share of an input's large values that sets its scale, where they span many decades (empirical).
LARGE_VALUES = 1 / 4
# Values whose spread is below this share of their size lie round an offset (empirical).
OFFSET = 1 / 8
# The steps for a smaller scale would underflow.
LEAST_SCALE = 2.0**-1000
# A jitter takes an element at most this share of the way to 0, where many functions have a kink or a pole.
TOWARDS_ZERO = 1 / 4
# At this share of logits up to 30 or so, a softmax or a tanh has not saturated.
UNSATURATED = 1 / 8


@dataclass(frozen=True)
class Tolerance:
    """What counts as an error in a gradient."""

    precision: Precision  # the test's
    relative: float = 0.0  # the user's, which only loosen
    absolute: float = 0.0
    allowances: Allowances = field(default_factory=Allowances)

    @property
    def floor(self) -> float:
        """The least error estimate, relative to the slope."""
        return FLOOR_SHARE * self.precision.formula_error

    @property
    def target(self) -> float:
        """The resolution at which testing stops."""
        return TARGET_SHARE * self.precision.formula_error


@dataclass(frozen=True)
class Linearization:
    function: Function
    point: Point
    cotangent: Array  # of ordinary size, and zero on outputs that are not finite
    analytic: Array  # backward's gradient for it
    tolerance: Tolerance
    stream: Stream
    scales: tuple[float, ...]  # see ``input_scale``; points nearby keep the first one's
    max_noise: float  # bounds forward's relative noise; a real staircase lowers it
    min_noise: float = 0.0  # hidden noise raises it
    # Measurements at this point. A key holds all else that its value depends on, so none goes stale.
    cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def moved(self, offset: Array) -> Linearization | None:
        """The same at a nearby point, if forward is defined there."""
        point = self.function.at(self.point.x + offset)
        if point is None:
            return None
        cotangent = np.where(np.isfinite(point.y), self.cotangent, 0)
        return replace(self, point=point, cotangent=cotangent, analytic=point.vjp(cotangent), cache={})

    def cached(self, key: Hashable, measure: Callable[[], T]) -> T:
        if key not in self.cache:
            self.cache[key] = measure()
        value: T = self.cache[key]
        return value

    @cached_property
    def gradient(self) -> Array:
        """``analytic``, with zeros where it is not finite."""
        return finite(self.analytic)

    @cached_property
    def is_defined(self) -> bool:
        return all_finite(self.point.y)

    @property
    def is_large(self) -> bool:
        return self.point.y.size > LARGE

    @property
    def inputs(self) -> range:
        return range(len(self.function.inputs))

    def allows(self, name: Allowance) -> bool:
        return self.tolerance.allowances.use(name)

    def input_of(self, element: int) -> int:
        return next(k for k, part in enumerate(self.function.inputs) if element < part.stop)

    def unit(self, element: int) -> Array:
        direction = np.zeros_like(self.point.x)
        direction[element] = 1
        return direction

    def only_inputs(self, inputs: Iterable[int], direction: Array) -> Array:
        kept = np.zeros_like(direction)
        for part in (self.function.inputs[k] for k in inputs):
            kept[part] = direction[part]
        return kept

    def uniform(self, step: float, stream: Stream, *, aligned: bool = True) -> Array:
        """A step of one size for each input, which suits sums. It may follow the gradient's signs."""
        drawn = stream.signed(self.point.x.size)
        direction: Array = np.copysign(drawn, self.gradient if aligned else drawn)
        for part, scale in zip(self.function.inputs, self.scales, strict=True):
            direction[part] *= step * scale
        return self.held(direction)

    def relative(self, step: float, stream: Stream, *, zeros: bool = True) -> Array:
        """A random step in proportion to each element, which suits a logarithm near 0."""
        direction: Array = finite(self.point.x) * step
        if zeros and not direction.all():
            for part, scale in zip(self.function.inputs, self.scales, strict=True):
                direction[part][direction[part] == 0] = step * scale
        direction *= stream.signed(direction.size)
        return self.held(direction)

    def jitter(self, step: float, stream: Stream) -> Array:
        """A random offset that breaks every tie and leaves 0, but never crosses 0."""
        size, limit = np.abs(self.uniform(step, stream)), TOWARDS_ZERO * np.abs(self.point.x)
        offset: Array = np.where(limit > 0, np.minimum(size, limit), size) * stream.signed(size.size)
        return offset

    def held(self, direction: Array) -> Array:
        """``direction`` without the elements whose gradient is not finite, which are judged one by one."""
        if self.gradient is not self.analytic:
            direction[~np.isfinite(self.analytic)] = 0
        return direction


def linearize(
    function: Function, point: Point, cotangent: Array, analytic: Array, tolerance: Tolerance, stream: Stream
) -> Linearization:
    scales = tuple(input_scale(point.x[part]) for part in function.inputs)
    max_noise = tolerance.precision.max_noise if tolerance.allowances.offers("forward rounding") else 0
    return Linearization(function, point, cotangent, analytic, tolerance, stream, scales, max_noise)


def input_scale(x: Array) -> float:
    """The distance over which a function of ``x`` is expected to bend."""
    if (large := typical(x, HIGH_DECILE)) > LEAST_FILL:
        is_mask = not x.all() and bool(np.isin(np.abs(x), (0, large)).all())  # one that is to be added
        x = x[x == 0 if is_mask else ~fills(np.abs(finite(x)))]
    # Values over many decades meet in sums, where the larger ones set the rounding.
    size = max(typical(x), min(LARGE_VALUES * typical(x, HIGH_DECILE), 1.0))
    ordered = np.sort(subsample(x))
    if not size or not ordered[0] * ordered[-1] > 0:
        return max(size or 1.0, LEAST_SCALE)
    # Round an offset, balance the rounding error size / h with the truncation error (h / spread)**2.
    spread = typical(ordered - ordered[ordered.size // 2])
    scale = float(size ** (1 / 3) * spread ** (2 / 3)) if 0 < spread < OFFSET * size else size
    return max(scale, LEAST_SCALE)


def term_size(point: Point, cotangent: Array, part: slice) -> float:
    """How large the terms of an input's gradient may be, even where they cancel."""
    count = part.stop - part.start
    scale = min(input_scale(point.x[part]), 1)
    return norm(finite(cotangent * point.y)) / scale / count**0.5 if count else 0.0


def unsaturated_gradient(function: Function, point: Point, cotangent: Array) -> Array:
    """The gradient's size at smaller inputs, where nothing has saturated yet."""
    return np.abs(finite(function.vjp_at(UNSATURATED * point.x, cotangent)))
