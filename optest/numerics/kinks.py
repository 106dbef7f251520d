"""The gradient on kinks, judged by the subgradient interval of a backward that is verified beside them."""

from __future__ import annotations

from functools import partial

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.coverage import Coverage, examine_some
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite, typical
from optest.numerics.subgradients import Interval

# Off a kink, a gradient may change by this many times the relative distance and this many of backward's
# roundings, up to this share of itself (all empirical).
CURVATURE, ROUNDINGS, MOST_SLACK = 16, 8, 0.25


def check_kinks(at: Linearization, offset: Array, distance: float) -> Coverage:
    """``offset`` leaves the kinks, by about ``distance`` times each input's scale."""
    tolerance, stream = at.tolerance, at.stream.of("kinks")
    # One sign, so that the intervals of the outputs which share an element add up.
    cotangent = np.abs(at.cotangent)
    analytic = at.point.vjp(cotangent)
    scale = np.abs(finite(analytic))
    for part in at.function.inputs:
        scale[part] += typical(analytic[part])
    share = CURVATURE * distance + ROUNDINGS * at.function.backward_precision.eps + tolerance.relative
    slack = scale * min(share, MOST_SLACK) + tolerance.absolute
    interval = Interval(at.point.x, analytic, slack, partial(at.function.vjp_at, cotangent=cotangent))
    interval.sample(offset, stream, tolerance.allowances)
    width, outside = interval.width, interval.outside
    on_kink = width > 2 * slack
    if on_kink.sum() > on_kink[outside].sum() and not at.allows("subgradient"):
        return examine_some(at, np.union1d(outside, np.flatnonzero(on_kink)), cotangent)
    excess = interval.excess(outside) / (width[outside] + slack[outside])
    worst_first = np.argsort(-excess, kind="stable")
    # Just outside the interval of a kink is where a mix of several kinks' sides lies.
    plausible = (on_kink[outside] & (excess < 1))[worst_first]
    examined = examine_some(at, outside[worst_first], cotangent, plausible)
    return Coverage(kinks=np.flatnonzero(on_kink)) | examined
