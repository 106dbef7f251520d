"""Strict ties: when equal elements move together, their gradients must add up to the slope."""

from __future__ import annotations

import numpy as np

from optest.dtypes import Array
from optest.numerics.ladder import best_slopes, climb
from optest.numerics.probe import Probe, weighted
from optest.numerics.sampling import by_value, finite, norm
from optest.numerics.screen import GAINS
from optest.numerics.site import STEPS, Site
from optest.numerics.witness import Finding

# Sharing a gradient wrongly is a gross error; this keeps rounding and approximations out.
LEAST_ERROR = 0.01


def check_ties(site: Site) -> Finding | None:
    """A finding whose values are sums over the elements that equal its own."""
    x = site.point.x
    values, counts = np.unique(x[np.isfinite(x)], return_counts=True)
    tied = values[counts > 1]
    if not tied.size or not any(_wrong(site, _together(site, tied)) for _ in range(3)):
        return None
    while tied.size > 1:
        halves = np.array_split(tied, 2)
        tied = max(halves, key=lambda half: abs(_together(site, half).gap))
    probe = _together(site, tied)
    if not (_wrong(site, probe) and _wrong(site, _together(site, tied))):
        return None
    members = np.flatnonzero(x == tied[0])
    step = float(probe.direction[members[0]])
    element = int(members[np.argmax(np.abs(probe.gradient[members]))])
    claimed, measured = float(probe.gradient[members].sum()), probe.measured / step
    return Finding("wrong", element, claimed, measured, _allowed(site, probe) / abs(step), abs(measured))


def _together(site: Site, values: Array) -> Probe:
    function, x = site.function, site.point.x
    direction = np.where(np.isin(x, values), by_value(x, site.draws.salt()) * min(site.scales), 0)
    noise = site.noise(0)
    for k in range(1, len(function.inputs)):
        noise = noise.joined(site.noise(k))
    steps = [step for step in STEPS if step >= function.eps / 16]
    slopes = best_slopes(climb(function, site.point, direction, steps), noise, site.tolerance.floor)
    # Tied elements that also sit on another kink have no slope even together.
    usable = slopes.resolved(function.outputs) & slopes.touched
    bar = np.where(usable, np.maximum(slopes.bar, LEAST_ERROR * np.abs(slopes.value)), np.inf)
    return weighted(
        function, site.point, direction, slopes.value, bar, site.draws.positive(bar.size), GAINS[0]
    )


def _allowed(site: Site, probe: Probe) -> float:
    terms = finite(probe.gradient * probe.direction)
    return probe.limit + (LEAST_ERROR + site.tolerance.relative) * norm(terms)


def _wrong(site: Site, probe: Probe) -> bool:
    return abs(probe.gap) > _allowed(site, probe)
