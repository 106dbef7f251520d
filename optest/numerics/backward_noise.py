"""The precision that backward works in, and its rounding error, by stochastic arithmetic.

Backward runs again with its arguments moved by a few roundings. The first difference of the results is its
condition number, and the second difference is its own scatter. All constants here are empirical.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import DOUBLE_NOISE, FP32, FP64, HALF_NOISE, Precision, like_half
from optest.numerics.forward_noise import forward_noise
from optest.numerics.jitter import JITTER_ROUNDINGS, UNEVEN, response
from optest.numerics.linearization import Linearization, term_size
from optest.numerics.sizes import HIGH_QUARTILE, finite, norm, typical
from optest.numerics.stencil import CENTRAL, changes, fit
from optest.numerics.step_sweep import Noise

# A smaller jitter than this would be mostly its own rounding.
LEAST_JITTER = 2.0**-40
# Scatter is rounding at some eps if it lies within this factor of that eps, or below bfloat16's eps.
WITHIN, MOST_SCATTER = 32, 2.0**-7
# A jitter this many times larger leaves rounding as it is, while curvature grows by its square.
LARGER = 4
# Scatter is relative to the element, a typical one, and this share of the terms that may have cancelled.
CANCELLED = 2.0**-12
# Rounding errors at this many points all but never happen to be equal.
FOLLOWED_POINTS = 6
# Forward follows backward if their gap varies by less than this share of the scatter, at this step.
FOLLOWS, FOLLOW_STEP = 1 / 12, 2.0**-24


def backward_precision(at: Linearization, k: int) -> Precision:
    """The precision that backward works in for input ``k``, whatever it is handed."""
    noise = forward_noise(at, k)
    return at.cached(("backward", k, noise.level), partial(_measure, at, k, noise))


def finest_precision(at: Linearization, level: float) -> Precision:
    """At best backward is as exact as a forward with noise of that ``level``."""
    found = max(at.function.backward_precision, FP32 if level > DOUBLE_NOISE else FP64)
    return max(found, like_half(level)) if level > HALF_NOISE else found


def backward_noise(at: Linearization, k: int, cotangent: Array, gradient: Array) -> Array:
    """How far each element of ``gradient`` may be off through backward's rounding alone."""
    precision = backward_precision(at, k)
    level, noise = max(JITTER_ROUNDINGS * precision.eps, LEAST_JITTER), np.zeros_like(gradient)
    for _ in range(2):
        slope, scatter = _response(at, cotangent, gradient, level)
        noise = np.fmax(noise, 2 * slope * precision.eps + precision.scatter_factor * scatter)
    # A jump of the gradient is a kink, which has its own rules.
    for part in at.function.inputs:
        most = precision.max_scatter * (np.abs(gradient[part]) + typical(gradient[part]))
        most += precision.max_cancellation * term_size(at.point, cotangent, part)
        np.minimum(noise[part], most, out=noise[part])
    return noise


def _measure(at: Linearization, k: int, noise: Noise) -> Precision:
    # At worst it works in the test's dtype.
    found = finest_precision(at, noise.level)
    for candidate in dict.fromkeys((max(at.tolerance.precision, FP32), FP32)):
        if candidate > found and (_scatters(at, k, candidate) or _rounds_cotangent(at, k, candidate)):
            return candidate
    return found


def _response(at: Linearization, cotangent: Array, gradient: Array, level: float) -> tuple[Array, Array]:
    salt = at.stream.of("backward noise").salt()
    slope, scatter = response(partial(at.point.jittered_vjp, cotangent), gradient, level, salt)
    return np.abs(slope), np.abs(scatter)


def _scatters(at: Linearization, k: int, precision: Precision) -> bool:
    """Whether backward's second difference is that of rounding in ``precision``."""
    part, eps = at.function.inputs[k], precision.eps
    size = np.abs(at.gradient[part]) + typical(at.gradient[part])
    size += CANCELLED * term_size(at.point, at.cotangent, part)
    level = precision.argument_roundings * eps
    responses = (_response(at, at.cotangent, at.gradient, n * level) for n in (1, LARGER))
    scatters = np.array([scatter[part] / size for _, scatter in responses])
    # Elements that either jitter takes out of the domain show nothing.
    scatters = np.sort(scatters[:, np.isfinite(scatters).all(0)])
    low, high = scatters[:, int(HIGH_QUARTILE * scatters.shape[1])] if scatters.size else (0.0, 0.0)
    # A function that bends within one jitter has a constant scatter too, but far above any rounding.
    if not (eps / WITHIN < low < max(WITHIN * eps, MOST_SCATTER) and high < LARGER * low):
        return False
    return precision.width != "half" or not _forward_follows(at, k, level, low * size)


def _rounds_cotangent(at: Linearization, k: int, precision: Precision) -> bool:
    """Whether backward is linear in the cotangent only to about ``precision``."""
    part = at.function.inputs[k]
    scaled = at.point.vjp(at.function.representable(UNEVEN * at.cotangent))[part] / UNEVEN
    rounding = precision.eps * norm(at.gradient[part])
    return rounding / WITHIN < norm(finite(scaled - at.gradient[part])) < JITTER_ROUNDINGS * rounding


def _forward_follows(at: Linearization, k: int, level: float, scatter: Array) -> bool:
    """Whether forward's slope scatters along with backward, as among many kinks or sharp bends."""
    function, stream, cotangent = at.function, at.stream.of("backward noise"), at.cotangent
    direction = at.only_inputs([k], at.uniform(FOLLOW_STEP, stream, aligned=False))
    gaps, room = [], FOLLOWS * norm(scatter * direction[function.inputs[k]])
    for _ in range(FOLLOWED_POINTS):
        point = function.at(at.point.x + at.relative(level, stream, zeros=False))
        if point is None:
            return False
        change, error = fit(changes(function, point, direction, CENTRAL), CENTRAL)
        gaps.append(np.dot(cotangent, finite(change)) - np.dot(finite(point.vjp(cotangent)), direction))
        if not np.ptp(gaps) + norm(cotangent * finite(error)) < room:
            return False
    return True
