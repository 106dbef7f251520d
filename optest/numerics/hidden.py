"""Before a verdict stands: does forward round or approximate in a way that small steps cannot see?"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import EPS32, EPS64
from optest.numerics.ladder import COARSE, NOISY
from optest.numerics.noise import assumed
from optest.numerics.sampling import finite, norm
from optest.numerics.site import STEPS, Site
from optest.numerics.witness import Finding

# An approximation that is good to float32 has this much noise, and a slope that is off by at most this.
APPROXIMATE, RIPPLE = 4 * EPS32, 1e-3
# A stretch is halved this often, after which a kink moves an output far less than any such rounding.
HALVINGS = 24
# Starts and widths. Evenly spread jumps look straight, so a search can lose them.
STRETCHES = ((-0.9, 2.0), (-0.37, 0.7), (0.11, 0.23), (-0.06, 0.1))
# Gauss's rule with this many points integrates a smooth slope to well below float32's rounding.
NODES = 6


def hidden_noise(site: Site, witness_site: Site, finding: Finding) -> float:
    """The relative noise that forward turns out to have, or 0."""
    k, eps = site.input_of(finding.element), site.tolerance.eps
    level = witness_site.noise(k).level
    if eps > EPS64 and level < NOISY and finding.error < RIPPLE and _averages_out(witness_site, finding):
        return APPROXIMATE
    if not level < COARSE < site.noise_ceiling:
        return 0.0
    part, (whole, alone) = site.function.inputs[k], np.zeros((2, site.point.x.size))
    alone[finding.element] = STEPS[-1] * site.scales[k]
    # As when a row's statistic is stored in 16 bits: it takes a long step of the whole row to change it.
    whole[part] = STEPS[-1] * finite(site.point.x[part]) * site.draws.positive(part.stop - part.start)
    if eps > EPS32:
        moved = site.function.value(site.point.x + alone)
        if moved is not None and 0 < _jump(site, whole, eps / 32, moved != site.point.y) < 2 * eps:
            return eps
    # As when a few rows of a float32 kernel pass through a large mask.
    jump = _jump(witness_site, alone, 64 * level) if level > NOISY else 0.0
    return jump if jump < site.noise_ceiling else 0.0


def _averages_out(site: Site, finding: Finding) -> bool:
    """Whether backward's integral over a long stretch is forward's change: the error here is a ripple."""
    element, w, point = finding.element, finding.w, site.point
    assert w is not None
    error = abs(finding.claimed - finding.measured)
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    for reach in np.array([1 / 4, 1 / 32]) * min(site.scales[site.input_of(element)], 1.0):
        points = []
        for node in (-1, 1, *nodes):
            x = point.x.copy()
            x[element] += node * reach
            points.append(site.function.at(x))
        if not all(points):
            continue
        low, high, *inner = filter(None, points)
        change = finite(high.y - low.y)
        slopes = finite(np.array([moved.pullback(w)[element] for moved in inner]))
        gap = np.dot(w, change) - reach * np.dot(weights, slopes)
        # The ripple must be forward's: backward has to lie on one smooth curve.
        smooth = abs(np.polyfit(nodes, slopes, NODES - 1)[-1] - finding.claimed) < error / 8
        rounding = norm(w * (change != 0) * assumed(APPROXIMATE, site.function, point).size)
        chance = 8 * norm(w * (change != 0) * site.noise(site.input_of(element)).size)
        if smooth and abs(gap) + chance < min(rounding, error * reach / 2):
            return True
    return False


def _jump(site: Site, direction: Array, least: float, outputs: Array | bool = True) -> float:
    """The relative size of a jump of one of ``outputs`` along ``direction``, if it is ``least`` or more."""
    scale = assumed(1.0, site.function, site.point).size

    def value(t: float) -> Array:
        y = site.function.value(site.point.x + t * direction)
        return np.full_like(scale, np.nan) if y is None else np.where(outputs, y / scale, 0)

    for low, width in STRETCHES:
        if jump := _narrow_down(value, low, width, least):
            return jump
    return 0.0


def _narrow_down(value: Callable[[float], Array], low: float, width: float, least: float) -> float:
    def bend(ys: list[Array]) -> float:
        return float(np.abs(finite(ys[0] - 2 * ys[1] + ys[2])).max())

    ys = [value(low + share * width) for share in (0, 0.5, 1)]
    for _ in range(HALVINGS):
        if bend(ys) < least:
            break
        width /= 2
        left, right = [ys[0], value(low + width / 2), ys[1]], [ys[1], value(low + 1.5 * width), ys[2]]
        low, ys = (low, left) if bend(left) >= bend(right) else (low + width, right)
    # At a pole both halves are steep.
    steeper = np.abs(finite(np.diff(ys, axis=0))).max(1)
    return bend(ys) if bend(ys) >= least and steeper.min() < steeper.max() / 16 else 0.0
