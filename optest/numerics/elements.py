"""Differences one element at a time, for when every element is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.forward_noise import forward_noise
from optest.numerics.function import Function, Point
from optest.numerics.joint_tests import STEP
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite, norm
from optest.numerics.stencil import CENTRAL, PAIR, changes, fit
from optest.numerics.witness import Finding, examine

CALLS_AN_ELEMENT = len(CENTRAL.nodes)
# A slope is settled when its bar is below this share of it. Until then the step shrinks, a few times.
SETTLED, SHRINK, TRIES = 1e-4, 32, 4


def visit(at: Linearization, elements: Iterable[int]) -> Iterator[Finding]:
    """Examine each element that one quick difference does not clear."""
    for element in elements:
        k = at.input_of(element)
        noise = forward_noise(at, k)
        step = at.scales[k] * (noise.level ** (1 / 3) if noise.is_rounded else STEP)
        change, bar = _column(at.function, at.point, element, step)
        terms = finite(at.cotangent * change) / step
        allowed = 4 * norm(
            at.cotangent * noise.size * (change != 0)
        ) / step + at.tolerance.precision.formula_error * norm(terms)
        smooth = norm(np.where(at.cotangent == 0, 0, bar)) / step <= allowed + SETTLED * norm(terms)
        if not (smooth and abs(at.analytic[element] - terms.sum()) <= allowed):
            yield examine(at, element)


def slope_of_sum(function: Function, point: Point, w: Array, element: int, step: float) -> float:
    """The slope of the sum of the outputs that ``w`` marks. On a kink it is the mean of both sides."""
    alive = np.isfinite(point.y) & (w != 0)
    best, least = np.nan, np.inf
    for shrunk in step / SHRINK ** np.arange(TRIES):
        change, bar = (values[alive] / shrunk for values in _column(function, point, element, shrunk))
        error, size = norm(bar), norm(change)
        # An output that stops moving as the step shrinks is rounded, not flat.
        if not size and least < np.inf and least < 0.1 * abs(best):
            break
        if error < least:
            best, least = float(change.sum()), error
        if error <= SETTLED * size:
            return best
    if least > 0.1 * abs(best):
        table = changes(function, point, _unit(point, element, shrunk), PAIR)
        return float((PAIR.rows[0] @ table)[alive].sum() / shrunk)
    return best


def _column(function: Function, point: Point, element: int, step: float) -> tuple[Array, Array]:
    return fit(changes(function, point, _unit(point, element, step), CENTRAL), CENTRAL)


def _unit(point: Point, element: int, step: float) -> Array:
    direction = np.zeros_like(point.x)
    direction[element] = step
    return direction
