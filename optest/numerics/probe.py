"""One comparison of backward with differences: a whole direction against one cotangent."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import EPS32, EPS64, Function, Point
from optest.numerics.sampling import BLOCK, all_finite, finite, product_norm, sample, typical
from optest.numerics.stencil import CENTRAL, fit

# An output is sharp when its bar is below this share of its change.
SHARP = 2.0**-18
# How far a weight may exceed the usual one: inside float32's range, or well inside float16's.
WIDE_RANGE, NARROW_RANGE = 2.0**40, 2.0**3


@dataclass(frozen=True)
class Probe:
    direction: Array
    w: Array
    gradient: Array  # backward's, with zeros where it is not finite
    measured: float  # the change of <w, y> along the direction
    gap: float  # that, less what the gradient predicts
    limit: float
    # Whether errors were expected to add up along the direction, and not to cancel at random.
    aligned: bool

    @property
    def suspicion(self) -> float:
        """Above 1, the gap is more than the error bars explain."""
        return abs(self.gap) / self.limit if self.limit else np.inf if self.gap else 0.0

    def signal(self, part: slice) -> float:
        """The gap that an error of 100% in one input's gradient would make."""
        if self.aligned:
            return abs(float(np.dot(self.gradient[part], self.direction[part])))
        return product_norm(self.gradient[part], self.direction[part])

    def resolution(self, part: slice) -> float:
        signal = self.signal(part)
        return self.limit / signal if signal else np.inf


def single_step(
    function: Function, point: Point, table: Array, floor: float, size: float
) -> tuple[Array, Array, Array]:
    """Each output's change, its bar, and whether that is sharp, in a float64 kernel. It overwrites ``table``.

    ``floor`` is the least relative bar, and ``size`` the usual size of the step's elements.
    """
    change, bar, sharp = table[0], table[1], np.empty(point.y.size, bool)
    for part in function.outputs:
        usual = typical(table[0, part])
        # Backward may lose the last bits of a slope of order 1, and an unmoved output those of its value.
        least = 16 * EPS64 * min(size, float(np.fmax.reduce(np.abs(sample(table[0, part])), initial=0)))
        quantum = 2 * EPS64 * max(typical(point.y[part]), 1.0)
        for start in range(part.start, part.stop, BLOCK):
            block = slice(start, min(start + BLOCK, part.stop))
            d, e = fit(table[:, block], CENTRAL)
            magnitude = np.abs(d)
            frozen = None if e.all() else (e + magnitude) == 0
            rounding = np.abs(point.y[block])
            rounding *= 2 * EPS64
            rounding += least
            e += rounding
            np.multiply(magnitude, floor, out=rounding)
            e += rounding
            magnitude += usual
            magnitude *= SHARP
            np.less_equal(e, magnitude, out=sharp[block])
            if frozen is not None:
                e += frozen * quantum
                sharp[block] |= frozen & (usual > 0)
            change[block], bar[block] = d, e
    if not all_finite(bar):
        undefined = ~np.isfinite(bar)
        change[undefined], bar[undefined] = 0, np.inf
        sharp[undefined] = ~np.isfinite(point.y[undefined])
    return change, bar, sharp


def weighted(
    function: Function, point: Point, direction: Array, change: Array, bar: Array, factors: Array, gain: float
) -> Probe:
    """Test with each output weighted by its bar: kinks drop out, and tiny outputs count like huge ones."""
    usual = typical(bar) or 1.0
    ranges = (WIDE_RANGE, NARROW_RANGE) if function.backward_eps <= EPS32 else (NARROW_RANGE,)
    for spread in ranges:
        w = np.maximum(bar, usual / spread)
        np.divide(factors, w, out=w)
        w *= usual * (gain if spread == WIDE_RANGE else 1.0)
        w = function.representable(w)
        gradient = point.pullback(w)
        if all_finite(gradient):
            break
    else:
        gradient = finite(gradient)
    return compare(direction, change, bar, w, gradient)


def compare(
    direction: Array, change: Array, bar: Array, w: Array, gradient: Array, coherent: float = 0
) -> Probe:
    """``coherent`` is the share of the bars that may add up, because the signs were not drawn at random."""
    spread = product_norm(w, bar)
    if not spread < np.inf:  # an undefined output: it counts only if it has weight
        bar = np.where(w == 0, 0, bar)
        spread = product_norm(w, bar)
    # A sum over many outputs is nearly normal; a bar from two residuals alone has heavy tails.
    limit = (3 + 5 / max(w.size, 1) ** 0.25) * spread
    if coherent:
        limit += coherent * sum(
            float(np.dot(np.abs(w[i : i + BLOCK]), bar[i : i + BLOCK])) for i in range(0, w.size, BLOCK)
        )
    measured = float(np.dot(w, change))
    gap = measured - float(np.dot(gradient, direction))
    return Probe(direction, w, gradient, measured, gap, limit, bool(coherent))
