"""The rounding in backward, which may work in a narrower dtype than it is handed."""

from __future__ import annotations

from functools import partial

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import EPS32, EPS64
from optest.numerics.ladder import COARSE, NOISY
from optest.numerics.rounding import UNEVEN, response
from optest.numerics.sampling import finite, norm, typical
from optest.numerics.site import Site, natural_gradient
from optest.numerics.stencil import CENTRAL, changes, fit

# Rounding errors at this many points all but never happen to be equal.
FOLLOWED_POINTS = 6


def backward_eps(site: Site, k: int) -> float:
    """The precision that backward works in, whatever it is handed."""
    if k not in site.known_backward_eps:
        level = site.noise(k).level
        known = max(site.function.backward_eps, EPS32 if level > NOISY else EPS64)
        if level > COARSE:
            known = max(known, min(level, 2.0**-7))
        for eps in sorted({max(site.tolerance.eps, EPS32), EPS32}, reverse=True):
            if eps > known and (_rounds_at(site, k, eps) or _rounds_cotangent(site, k, eps)):
                known = eps
        site.known_backward_eps[k] = known
    return site.known_backward_eps[k]


def backward_noise(site: Site, w: Array, gradient: Array, eps: float) -> Array:
    """How far each element of ``gradient`` may be off through rounding at ``eps`` alone."""
    level = max(4 * eps, 2.0**-40)
    noise = np.zeros_like(gradient)
    # Two samples of the scatter must cover its tail, and float64 has the most room for that.
    cover = 64 if eps <= EPS64 else 2 if eps <= EPS32 else 0.5
    for _ in range(2):
        first, second = _shake(site, w, gradient, level)
        # The arguments' own rounding, and the scatter of the operations.
        noise = np.fmax(noise, 2 * first * eps + cover * second)
    # A jump of the gradient is a kink, which has its own rules.
    most = 1e-4 if eps <= EPS64 else 0.02 if eps <= EPS32 else 0.25
    for part in site.function.inputs:
        natural = natural_gradient(site.point, w, part) * (
            2.0**-30 if eps <= EPS64 else min(2**10 * eps, 2.0**-5)
        )
        ceiling = most * (np.abs(gradient[part]) + typical(gradient[part])) + natural
        np.minimum(noise[part], ceiling, out=noise[part])
    return noise


def _shake(site: Site, w: Array, gradient: Array, level: float) -> tuple[Array, Array]:
    """The sizes of backward's ``response`` when all its arguments move."""
    first, second = response(partial(site.point.shaken, w), gradient, level, site.draws.salt())
    return np.abs(first), np.abs(second)


def _rounds_at(site: Site, k: int, eps: float) -> bool:
    """Whether backward's second difference is rounding: curvature would grow 16-fold here."""
    part = site.function.inputs[k]
    size = np.abs(site.gradient[part]) + typical(site.gradient[part])
    size += 2.0**-12 * natural_gradient(site.point, site.w, part)

    level = eps * (8 if eps <= EPS32 else 1)
    scatters = np.array([_shake(site, site.w, site.gradient, n * level)[1][part] / size for n in (1, 4)])
    # Elements that either jitter takes out of the domain show nothing.
    scatters = np.sort(scatters[:, np.isfinite(scatters).all(0)])
    low, high = scatters[:, scatters.shape[1] * 3 // 4] if scatters.size else (0.0, 0.0)
    # A function that bends within one such step is flat here too, but far above any rounding.
    if not (eps / 32 < low < max(32 * eps, 2.0**-7) and high < 4 * low):
        return False
    return eps <= EPS32 or not _forward_follows(site, k, level, low * size)


def _rounds_cotangent(site: Site, k: int, eps: float) -> bool:
    """Whether backward is linear in the cotangent only to about ``eps``."""
    part = site.function.inputs[k]
    scaled = site.point.pullback(site.function.representable(UNEVEN * site.w))[part] / UNEVEN
    size = norm(site.gradient[part])
    return eps / 32 * size < norm(finite(scaled - site.gradient[part])) < 4 * eps * size


def _forward_follows(site: Site, k: int, level: float, scatter: Array) -> bool:
    """Whether forward's slope scatters along with backward, as among many kinks or sharp bends."""
    function, part = site.function, site.function.inputs[k]
    direction = np.zeros_like(site.point.x)
    direction[part] = site.uniform(2.0**-24, aligned=False)[part]
    gaps, room = [], norm(scatter * direction[part]) / 12
    for _ in range(FOLLOWED_POINTS):
        point = function.at(site.point.x + site.relative(level, zeros=False))
        if point is None:
            return False
        change, bar = fit(changes(function, point, direction, CENTRAL), CENTRAL)
        gaps.append(np.dot(site.w, finite(change)) - np.dot(finite(point.pullback(site.w)), direction))
        if not np.ptp(gaps) + norm(site.w * finite(bar)) < room:
            return False
    return True
