"""Strict ties: a dot-product test along a direction that keeps equal elements equal.

Along it a maximum is smooth, so the gradients of tied elements must add up to their common slope.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.dot_test import SMALL_GAIN, Differences, DotTest
from optest.numerics.forward_noise import forward_noise
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite, norm
from optest.numerics.step_sweep import Noise, best_slopes, sweep_steps, usable_steps
from optest.numerics.streams import by_value
from optest.numerics.witness import Finding

# Sharing a gradient wrongly is a gross error; this keeps rounding and approximations out.
LEAST_ERROR = 0.01
# The errors of several ties may cancel in one test, but hardly in this many.
TESTS = 3


def check_ties(at: Linearization) -> Finding | None:
    """A wrong element, with values that are sums over the elements that equal it."""
    x = at.point.x
    values, counts = np.unique(x[np.isfinite(x)], return_counts=True)
    tied = values[counts > 1]
    if not tied.size or not any(_fails(_together(at, tied)) for _ in range(TESTS)):
        return None
    while tied.size > 1:
        tied = max(np.array_split(tied, 2), key=lambda half: abs(_together(at, half).gap))
    test = _together(at, tied)
    if not (_fails(test) and _fails(_together(at, tied))):
        return None
    members = np.flatnonzero(x == tied[0])
    step = float(test.direction[members[0]])
    element = int(members[np.argmax(np.abs(test.gradient[members]))])
    analytic, numeric = float(test.gradient[members].sum()), test.numeric / step
    return Finding("wrong", element, analytic, numeric, _allowed(test) / abs(step), abs(numeric))


def _together(at: Linearization, values: Array) -> DotTest:
    function, x, stream = at.function, at.point.x, at.stream.of("ties")
    direction = np.where(np.isin(x, values), by_value(x, stream.salt()) * min(at.scales), 0)
    noise = reduce(Noise.joined, (forward_noise(at, k) for k in at.inputs))
    slopes = best_slopes(sweep_steps(at, direction, usable_steps(at)), noise)
    # Tied elements that also sit on another kink have no slope even together.
    usable = slopes.resolved(function.outputs) & slopes.changed
    error = np.where(usable, np.maximum(slopes.error, LEAST_ERROR * np.abs(slopes.value)), np.inf)
    differences = Differences(at, direction, slopes.value, error)
    return differences.weighted_test(stream.positive(error.size), SMALL_GAIN)


def _allowed(test: DotTest) -> float:
    size = norm(finite(test.gradient * test.direction))
    return test.limit + (LEAST_ERROR + test.at.tolerance.relative) * size


def _fails(test: DotTest) -> bool:
    return abs(test.gap) > _allowed(test)
