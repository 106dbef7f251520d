"""What the tests of each input left open, settled by the same tests at two points beside the first.

A gap that no element confirms is an error only if it shows at all three points.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import DOUBLE_NOISE
from optest.numerics.backward_noise import backward_noise
from optest.numerics.coverage import (
    FEWEST_EXAMINED,
    Coverage,
    Refuted,
    Rounded,
    accept,
    accept_beside,
    examine_some,
)
from optest.numerics.elements import visit
from optest.numerics.input_tests import InputTests
from optest.numerics.kinks import check_kinks
from optest.numerics.linearization import Linearization
from optest.numerics.noise import OWN_ROUNDINGS
from optest.numerics.quick_tests import QuickTests, quick_tests
from optest.numerics.sizes import typical
from optest.numerics.step_sweep import STEPS
from optest.numerics.streams import COTANGENT

# How far the points beside are in float64: past the steps that it needs.
BESIDE = 2.0**-13
# Backward is not differenced, so for its subgradient interval this many times the noise is far enough.
CLEAR_OF_NOISE = 64
# With this share of the outputs resolved at the test's point, the inputs are only moved jointly beside it.
MOSTLY = 0.75
# With this share of the outputs resolved, the few rough ones are chance, and need no second side.
NEARLY_ALL = 0.999
# A direction alone fails the check only at this many times the allowed gap (empirical).
DIFFUSE_MARGIN = 2.5
# A gradient within this many times backward's own rounding is zero (empirical).
ZERO = 8


def settle(at: Linearization, tested: Sequence[InputTests], known: Coverage) -> Coverage:
    """``known`` is what the check has covered so far."""
    unsettled = [t.k for t in tested if t.kinks or t.unexplained or not (t.flat or t.resolved.all())]
    level = max(here.noise.level for here in tested)
    # Past the step that suits this noise, so that the differences stay on one side of the kinks.
    distance = min(2 * level ** (1 / 3), STEPS[-1]) if level > DOUBLE_NOISE else BESIDE
    offset = at.jitter(distance, at.stream.of("beside"))
    besides = [moved for sign in (1, -1) if unsettled and (moved := at.moved(sign * offset))]
    quick = [here.k for here in tested if here.is_quick and here.k in unsettled]
    for here in tested:
        nearby = []
        for beside in besides if here.k in unsettled else ():
            there = QuickTests()
            if here.is_quick:
                jointly = here.resolved.mean() > MOSTLY
                there = beside.cached("quick tests", partial(quick_tests, beside, quick, jointly=jointly))
            nearby.append(there.or_input_tests(beside, here.k))
            accept_beside(at, beside, nearby[-1].findings)
            by_chance = not here.unexplained and here.resolved.mean() > NEARLY_ALL
            if by_chance and (here.resolved | nearby[0].resolved).all():
                break
        known |= _account(at, [here, *nearby], known.resolution.get(here.k, np.inf))
    if not any(here.kinks for here in tested):
        return known
    near = min(distance, max(BESIDE, CLEAR_OF_NOISE * level))
    return known | check_kinks(at, offset * (near / distance), near)


def only_through(at: Linearization, outputs: Array, rest: Array | None = None) -> Array:
    """The finite elements whose gradient, by backward's own account, comes from ``outputs`` alone.

    ``rest`` is the gradient from the other outputs, if that is known.
    """
    through = at.point.vjp(at.function.representable(np.where(outputs, COTANGENT, 0.0)))
    rest = at.point.vjp(np.where(outputs, 0, at.cotangent)) if rest is None else rest
    return np.flatnonzero((through != 0) & (rest == 0) & np.isfinite(at.point.x))


def _account(at: Linearization, tested: Sequence[InputTests], resolution: float) -> Coverage:
    """For one input: its tests at the test's own point, and then those beside it."""
    here, k = tested[0], tested[0].k
    part, noise, doubts = at.function.inputs[k], here.noise, []
    gaps = [t.unexplained for t in tested if t.unexplained and all(f.status != "kink" for f in t.findings)]
    if len(gaps) == len(tested):
        if len(gaps) > 1 and min(gap.error_ratio for gap in gaps) > DIFFUSE_MARGIN:
            raise Refuted(at, k, gaps[0])
        doubts.append("backward and differences disagree slightly, but no element confirms it")
    # Under noise no one element may show the error, and a direction alone needs its margin.
    margin = DIFFUSE_MARGIN if noise.is_rounded else 1
    resolution = min(resolution, *(margin * t.resolution for t in tested))
    single = margin * min(t.element_resolution for t in tested)
    if all(t.flat for t in tested) and _is_zero(at, k):
        resolution = 0.0
    if noise.level > max(DOUBLE_NOISE, OWN_ROUNDINGS * at.function.precision.eps):
        at.allows("forward rounding")

    found, unobserved = Coverage(), ~np.logical_or.reduce([t.resolved for t in tested])
    if unobserved.any() and not here.flat and resolution != 0:
        elements = only_through(at, unobserved)
        found = examine_some(at, elements[(elements >= part.start) & (elements < part.stop)])
    elif unobserved.all() and resolution == np.inf:
        found = examine_some(at, np.arange(part.start, part.stop))
        # At a jump any value passes.
        is_open = found.unverified.size or found.kinks.size == part.stop - part.start
        resolution = single = np.inf if is_open else at.tolerance.precision.formula_error
    if not gaps and all(t.unexplained for t in tested):
        # Every search ended at a kink, so the gaps may as well be those of other elements.
        others = at.stream.of("others").choose(np.arange(part.start, part.stop), FEWEST_EXAMINED)
        found |= accept(at, visit(at, others.tolist()))
    noted = tuple((k, doubt) for doubt in doubts)
    scattered = margin * min(t.scattered_resolution for t in tested) if resolution else 0.0
    rounded = {k: Rounded(noise.level, scattered)} if noise.is_rounded else {}
    return found | Coverage({k: resolution}, doubts=noted, element_resolution={k: single}, rounded=rounded)


def _is_zero(at: Linearization, k: int) -> bool:
    """Whether backward gives nothing but its own rounding for this input."""
    part = at.function.inputs[k]
    size = typical(at.gradient[part])
    return not size or size < ZERO * typical(backward_noise(at, k, at.cotangent, at.gradient)[part])
