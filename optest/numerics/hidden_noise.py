"""Noise that small steps cannot see, looked for before a wrong element fails the check.

Rounding of a slowly varying intermediate is found as a jump, by bisection on the second difference. The error
of an approximation is found by Gauss-Legendre quadrature: backward's integral still gives forward's change.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import FP32, FP64, HALF_NOISE
from optest.numerics.backward_noise import WITHIN
from optest.numerics.forward_noise import forward_noise
from optest.numerics.linearization import Linearization
from optest.numerics.noise import uniform_noise
from optest.numerics.sizes import finite, norm
from optest.numerics.step_sweep import STEPS
from optest.numerics.witness import Finding

# An approximation that is good to float32 has this much noise, and a slope that is off by at most this.
APPROXIMATION_NOISE, APPROXIMATION_SLOPE = 4 * FP32.eps, 1e-3
# The half-widths of the integrals, in the input's scale: several of a table's intervals (empirical).
REACHES = (1 / 4, 1 / 32)
# Gauss's rule with this many points integrates a smooth slope to well below float32's rounding.
NODES = 6
# What should explain an error must be this many times clearer than the alternatives (empirical).
MARGIN = 8
# A jump is new only if it is this many times the noise that is known (empirical).
OVER_NOISE = 64
# A stretch is halved this often, after which a kink moves an output far less than any such rounding.
HALVINGS = 24
# Starts and widths. Evenly spread jumps look straight, so a search can lose them.
STRETCHES = ((-0.9, 2.0), (-0.37, 0.7), (0.11, 0.23), (-0.06, 0.1))
# A jump lies in one half of a stretch, which is then this many times steeper. At a pole both are steep.
ONE_HALF = 16


def hidden_noise(at: Linearization, found_at: Linearization, finding: Finding) -> float:
    """The relative noise that forward turns out to have, or 0. ``finding`` may be from beside ``at``."""
    k, precision = at.input_of(finding.element), at.tolerance.precision
    noise = forward_noise(found_at, k)
    slight = precision > FP64 and finding.error < APPROXIMATION_SLOPE and not noise.is_rounded
    if slight and _integrates(found_at, finding) and at.allows("forward approximation"):
        return APPROXIMATION_NOISE
    if not noise.level < HALF_NOISE < found_at.max_noise:
        return 0.0
    part, whole = at.function.inputs[k], np.zeros_like(at.point.x)
    alone = STEPS[-1] * at.scales[k] * at.unit(finding.element)
    # As when a row's statistic is stored in 16 bits: it takes a long step of the whole row to change it.
    factors = at.stream.of("hidden noise").positive(part.stop - part.start)
    whole[part] = STEPS[-1] * finite(at.point.x[part]) * factors
    if precision.width == "half" and (moved := at.function.value(at.point.x + alone)) is not None:
        jump = _jump(at, whole, precision.eps / WITHIN, moved != at.point.y)
        if 0 < jump < 2 * precision.eps and at.allows("stored statistic"):
            return precision.eps
    # As when a few rows of a float32 kernel pass through a large mask.
    jump = _jump(found_at, alone, OVER_NOISE * noise.level) if noise.is_rounded else 0.0
    return jump if 0 < jump < found_at.max_noise and at.allows("coarse outputs") else 0.0


def _integrates(at: Linearization, finding: Finding) -> bool:
    """Whether backward lies on one smooth curve, whose integral over a long stretch is forward's change."""
    element, cotangent, k = finding.element, finding.cotangent, at.input_of(finding.element)
    assert cotangent is not None
    error = abs(finding.analytic - finding.numeric)
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    for reach in np.array(REACHES) * min(at.scales[k], 1.0):
        points = [at.function.at(at.point.x + node * reach * at.unit(element)) for node in (-1, 1, *nodes)]
        if not all(points):
            continue
        low, high, *inner = filter(None, points)
        change = finite(high.y - low.y)
        slopes = finite(np.array([point.vjp(cotangent)[element] for point in inner]))
        gap = np.dot(cotangent, change) - reach * np.dot(weights, slopes)
        smooth = abs(np.polyfit(nodes, slopes, NODES - 1)[-1] - finding.analytic) < error / MARGIN
        reached = cotangent * (change != 0)
        allowed = norm(reached * uniform_noise(APPROXIMATION_NOISE, at.function, at.point).size)
        chance = MARGIN * norm(reached * forward_noise(at, k).size)
        if smooth and abs(gap) + chance < min(allowed, error * reach / 2):
            return True
    return False


def _jump(at: Linearization, direction: Array, least: float, outputs: Array | bool = True) -> float:
    """The relative size of a jump of one of ``outputs`` along ``direction``, if it is ``least`` or more."""
    scale = uniform_noise(1.0, at.function, at.point).size

    def value(t: float) -> Array:
        y = at.function.value(at.point.x + t * direction)
        return np.full_like(scale, np.nan) if y is None else np.where(outputs, y / scale, 0)

    return next(filter(None, (_narrow_down(value, low, width, least) for low, width in STRETCHES)), 0.0)


def _narrow_down(value: Callable[[float], Array], low: float, width: float, least: float) -> float:
    def bend(ys: list[Array]) -> float:
        return float(np.abs(finite(ys[0] - 2 * ys[1] + ys[2])).max())

    ys = [value(low + share * width) for share in (0, 0.5, 1)]
    for _ in range(HALVINGS):
        if bend(ys) < least:
            break
        width /= 2
        middle = low + width
        left, right = [ys[0], value(low + width / 2), ys[1]], [ys[1], value(middle + width / 2), ys[2]]
        low, ys = (low, left) if bend(left) >= bend(right) else (middle, right)
    rises = np.abs(finite(np.diff(ys, axis=0))).max(1)
    return bend(ys) if bend(ys) >= least and rises.min() < rises.max() / ONE_HALF else 0.0
