"""Central differences of one element at a time, with a step-size sweep only where one step fails."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from optest.numerics.allowed_error import CONFIRMED, allowed_error
from optest.numerics.column import column_at, measure_column
from optest.numerics.forward_noise import forward_noise
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite, norm
from optest.numerics.stencil import CENTRAL, plain_change
from optest.numerics.witness import Finding, examine

CALLS_AN_ELEMENT = len(CENTRAL.nodes)
# One step is enough where its error estimate is below this share of the slope.
SETTLED = 1e-4


def visit(at: Linearization, elements: Iterable[int]) -> Iterator[Finding]:
    """Examine each element that one step does not clear. Only noise counts here, not truncation error."""
    for element in elements:
        k = at.input_of(element)
        noise = forward_noise(at, k)
        column = column_at(at, element, [step := noise.best_step * at.scales[k]], noise)
        weights = at.cotangent[column.outputs]
        numeric, error, size = column.slopes.project(weights)
        allowed = allowed_error(at, k, size) + CONFIRMED * norm(weights * noise.size[column.outputs]) / step
        if not (error <= allowed + SETTLED * size and abs(at.analytic[element] - numeric) <= allowed):
            yield examine(at, element)


def numeric_slope(at: Linearization, element: int, first_step: float) -> float:
    """The gradient's element by differences. On a kink it is the mean of both sides."""
    column = column_at(at, element, [first_step], forward_noise(at, at.input_of(element)))
    weights = at.cotangent[column.outputs]
    numeric, error, size = column.slopes.project(weights)
    if column.outputs.size and not column.noise.is_rounded:  # a small output does not have the others' noise
        error = norm(weights * column.sweep.error[0]) / first_step
    if not error <= SETTLED * size:
        column = measure_column(at, element)
        numeric = column.slopes.project(at.cotangent[column.outputs])[0]
    if not column.is_defined or (column.is_one_sided and column.is_singular):
        return np.nan
    if column.slopes.kinked.any() and not column.is_one_sided:
        change = plain_change(at.function, at.point, column.secant_step * at.unit(element))
        return float(np.dot(at.cotangent, finite(change)) / column.secant_step)
    return float(numeric)
