"""From a failed dot-product test to the element that is most to blame, by bisection of its direction."""

from __future__ import annotations

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.dot_test import DotTest
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite
from optest.numerics.stencil import PAIR, Stencil, plain_change


def gap_over(
    at: Linearization, test: DotTest, elements: Array, step: float, stencil: Stencil = PAIR
) -> float:
    """The test's gap when only ``elements`` move."""
    moved = np.zeros_like(test.direction)
    moved[elements] = step * test.direction[elements]
    change = finite(plain_change(at.function, at.point, moved, stencil))
    predicted = np.dot(test.gradient[elements], test.direction[elements])
    return float(np.dot(test.cotangent, change) / step - predicted)


def bisect(at: Linearization, test: DotTest, elements: Array, step: float, stencil: Stencil = PAIR) -> int:
    """Halve ``elements``, keeping the half with the larger gap."""
    total = gap_over(at, test, elements, step, stencil)
    while elements.size > 1:
        left, right = np.array_split(elements, 2)
        first = gap_over(at, test, left, step, stencil)
        second = total - first
        # A difference of gaps carries the noise of both, so it only serves while it stands clear of that.
        if max(abs(first), abs(second)) < 2 * test.limit:
            second = gap_over(at, test, right, step, stencil)
        elements, total = (left, first) if abs(first) >= abs(second) else (right, second)
    return int(elements[0])
