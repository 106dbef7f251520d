"""From a suspicious direction to the one element most to blame."""

from __future__ import annotations

import numpy as np

from optest.dtypes import Array
from optest.numerics.probe import Probe
from optest.numerics.sampling import finite
from optest.numerics.site import Site
from optest.numerics.stencil import PAIR, Stencil, changes


def gap_over(site: Site, probe: Probe, elements: Array, step: float, stencil: Stencil = PAIR) -> float:
    """The probe's gap when only ``elements`` move."""
    moved = np.zeros_like(probe.direction)
    moved[elements] = step * probe.direction[elements]
    change = finite(stencil.rows[0] @ changes(site.function, site.point, moved, stencil))
    predicted = np.dot(probe.gradient[elements], probe.direction[elements])
    return float(np.dot(probe.w, change) / step - predicted)


def bisect(site: Site, probe: Probe, elements: Array, step: float, stencil: Stencil = PAIR) -> int:
    """Halve ``elements``, keeping the half with the larger gap."""
    total = gap_over(site, probe, elements, step, stencil)
    while elements.size > 1:
        left, right = np.array_split(elements, 2)
        first = gap_over(site, probe, left, step, stencil)
        second = total - first
        # A difference of gaps carries the noise of both, so it only serves while it stands clear of that.
        if max(abs(first), abs(second)) < 2 * probe.limit:
            second = gap_over(site, probe, right, step, stencil)
        elements, total = (left, first) if abs(first) >= abs(second) else (right, second)
    return int(elements[0])
