"""How far an element of a gradient may be from exact differences: a mixed relative and absolute tolerance.

The arguments are numbers or arrays. ``size`` is that of the terms that the element sums. Among the outputs
that it reaches, ``weight`` is the largest cotangent, and ``output`` the largest cotangent times its output.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.allowances import Terms
from optest.core.precision import Precision
from optest.numerics.backward_noise import backward_precision, finest_precision
from optest.numerics.forward_noise import is_measured
from optest.numerics.linearization import Linearization, unsaturated_gradient
from optest.numerics.sizes import HIGH_QUARTILE, LOW_DECILE, finite, rms, subsample, typical

# A gap of this many error estimates is not chance.
CONFIRMED = 4.0
# Slopes above 1 that are this many times the small ones lie near a pole (empirical).
POLE = 64
# One element shows under some cotangents only, so it must be off by this many times the share (empirical).
ONE_ELEMENT = 4


def allowed_error(
    at: Linearization, k: int, size: Any, weight: Any = 0, output: Any = 0, usual: Any = None
) -> Any:
    """All of it, for elements of input ``k``. Backward's scatter is measured apart, for each cotangent."""
    terms = formula_terms(at, k, size, weight, output, usual) | rounding_terms(at, k, size, weight)
    return at.tolerance.precision.formula_error * size + at.tolerance.allowances.total(terms)


def least_resolutions(at: Linearization, k: int, noise: float) -> tuple[float, float]:
    """What passes however exact the differences are: in all elements, and in one of the rms size.

    ``noise`` is forward's level, or 0 if it is exact.
    """
    size, share = rms(at.gradient[at.function.inputs[k]]), at.tolerance.precision.formula_error
    cotangent, y = np.abs(subsample(at.cotangent)), finite(np.abs(subsample(at.point.y)))
    weight = cotangent.max(initial=0)
    terms = formula_terms(at, k, size, weight, (cotangent * y).max(initial=0)) if size else {}
    if size and is_measured(at, k):
        terms |= rounding_terms(at, k, size, weight)
    elif size and noise:
        terms |= _rounding_in(finest_precision(at, noise), at, k, size, weight)
    allowed = float(at.tolerance.allowances.total(terms)) / (size or 1)
    least = share + max(allowed, share + at.tolerance.relative)
    return least, max(least, ONE_ELEMENT * share)


def formula_terms(at: Linearization, k: int, size: Any, weight: Any, output: Any, usual: Any = None) -> Terms:
    """The allowances that cost no kernel call. ``usual`` is a typical slope, by default backward's."""
    tolerance = at.tolerance
    usual = weight * (at.cached(("usual slope", k), lambda: _usual_slope(at, k)) if usual is None else usual)
    share = tolerance.precision.formula_error
    # An approximation that is good to a share of the output has a slope that is good to about that share.
    tail = tolerance.precision.tail_error * size + share * output / min(at.scales[k], 1.0)
    return {
        "backward approximation": np.minimum(share * usual, tail),
        "user tolerance": tolerance.relative * np.maximum(size, usual) + tolerance.absolute,
    }


def rounding_terms(at: Linearization, k: int, size: Any, weight: Any) -> Terms:
    """The allowances for the precision that backward is found to work in."""
    return _rounding_in(backward_precision(at, k), at, k, size, weight)


def _rounding_in(precision: Precision, at: Linearization, k: int, size: Any, weight: Any) -> Terms:
    share = precision.backward_roundings * precision.eps
    # 1 - exp(-y) loses eps of a slope of order 1, however small the result.
    steepest = min(at.cached("steepest", lambda: _steepest(at))[k], 1.0)
    return {"backward rounding": share * size, "cancellation": share * weight * steepest}


def _steepest(at: Linearization) -> list[float]:
    """Each input's largest slope, here or where nothing has saturated."""
    sizes = np.maximum(np.abs(at.gradient), unsaturated_gradient(at.function, at.point, at.cotangent))
    return [float(sizes[part].max()) for part in at.function.inputs]


def _usual_slope(at: Linearization, k: int) -> float:
    """The scale of an approximation's absolute error."""
    gradient = at.gradient[at.function.inputs[k]]
    usual = min(typical(gradient, HIGH_QUARTILE), max(POLE * typical(gradient, LOW_DECILE), 1.0))
    if at.tolerance.precision.width == "double":
        return usual
    return max(usual, min(float(np.abs(gradient).max()), 1.0))
