"""Is backward the derivative of forward? Dot-product tests, from the cheapest to the most careful.

This module only decides which stage comes next. ``docs/method.md`` draws that as a flow chart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import FP64, HALF_NOISE, SINGLE_NOISE
from optest.numerics.coverage import FEWEST_EXAMINED, Coverage, Refuted, accept, accept_beside, examine_some
from optest.numerics.elements import visit
from optest.numerics.forward_noise import forward_noise
from optest.numerics.hidden_noise import hidden_noise
from optest.numerics.input_tests import input_tests
from optest.numerics.joint_tests import BESIDE, SHORT_STEP, JointTests, joint_tests, joint_tests_beside
from optest.numerics.kinks import check_kinks
from optest.numerics.linearization import Linearization
from optest.numerics.settling import only_through, settle
from optest.numerics.sizes import all_finite
from optest.numerics.witness import Finding, examine

# A joint test with this error ratio is bisected at once, before any noise is measured (empirical).
CLEAR_RATIO = 4
# If the tests would miss an error of this size in one element, this many stretches get a spot check.
BLIND, SPOTS = 0.01, 24
# The most noise that a real staircase is taken to have: a few float32 roundings.
STAIRCASE_NOISE = SINGLE_NOISE / 4


def check_derivative(at: Linearization, first_step: float | None = None) -> tuple[Linearization, Coverage]:
    """Raises ``Refuted``, or gives what was covered, and ``at`` with the bounds on noise that it found."""
    singular = Coverage()
    if not all_finite(at.analytic):
        singular = examine_some(at, np.flatnonzero(~np.isfinite(at.analytic) & ~np.isnan(at.point.x)))
    try:
        at, covered = _check_finite_part(at, first_step)
    except Refuted as refuted:
        witness = refuted.witness
        if not (isinstance(witness, Finding) and (level := hidden_noise(at, refuted.at, witness))):
            raise
        at, covered = replace(at, max_noise=refuted.at.max_noise, min_noise=level), None
    if covered is None:  # outside the handler, which holds the first attempt's arrays
        at, covered = _check_finite_part(at, first_step)
    if not at.is_defined:
        # An infinite output that an infinite input accounts for, such as a mask's, hides nothing.
        lost = np.isnan(at.point.y) if np.isinf(at.point.x).any() else ~np.isfinite(at.point.y)
        covered |= Coverage(unverified=only_through(at, lost, at.analytic))
    return at, singular | covered


def _check_finite_part(at: Linearization, first_step: float | None) -> tuple[Linearization, Coverage]:
    inputs, covered, joint = list(at.inputs), Coverage(), []
    if max(at.function.backward_precision, at.function.precision) is FP64 and not at.min_noise:
        joint.append(here := joint_tests(at, first_step))
        if here.suspect is None and here.resolved.all():
            inputs, covered = here.unresolved(at), _resolution(here)
            if not inputs:
                return at, covered
        else:
            offset = at.jitter(BESIDE, at.stream.of("beside"))
            joint.append(beside := joint_tests_beside(at, offset))
            if on_kinks := _only_kinks(at, here, beside, offset):
                return at, on_kinks
            covered = _confirm(at, here, joint) | _confirm(at, beside, joint)
    tested = []
    for k in inputs:
        if _is_staircase(at, k, joint):
            at = replace(at, max_noise=STAIRCASE_NOISE)
            if at.tolerance.precision.width == "half":
                doubt = "forward is a fine staircase, which may be 16-bit rounding"
                covered |= Coverage(doubts=((k, doubt),))
        tested.append(found := input_tests(at, k))
        covered |= accept(at, found.findings) | _spot_check(at, k, found.resolution)
    return at, settle(at, tested, covered)


def _resolution(tests: JointTests) -> Coverage:
    whole, single = (dict(enumerate(each.tolist())) for each in (tests.resolution, tests.element_resolution))
    return Coverage(whole, element_resolution=single)


def _only_kinks(at: Linearization, here: JointTests, beside: JointTests, offset: Array) -> Coverage | None:
    """If all is well on both sides of the point, it was the point's kinks that upset the tests there."""
    if here.suspect is None:
        resolved = beside.resolved | (here.resolved & beside.resolved.any())
        beside = replace(beside, resolved=resolved, resolution=np.fmin(beside.resolution, here.resolution))
    if not beside.are_conclusive(at):
        return None
    covered = _resolution(beside)
    # Elements next to 0 have hardly moved, so the points beside say nothing of them.
    if (test := here.suspect) and (cramped := np.abs(offset) < SHORT_STEP * np.abs(test.direction)).any():
        test = replace(test, gap=test.gap_over(elements := np.flatnonzero(cramped)))
        covered |= _confirm(at, replace(here, suspect=test), [beside], elements)
    return covered | check_kinks(at, offset, BESIDE)


def _confirm(
    at: Linearization, tests: JointTests, joint: Sequence[JointTests], among: Array | None = None
) -> Coverage:
    """Follow a joint test that failed clearly straight to an element. This only saves calls."""
    if (test := tests.suspect) is None or not test.error_ratio > CLEAR_RATIO:
        return Coverage()
    if at.is_large and not tests.mostly_resolved and any(forward_noise(at, k).is_rounded for k in at.inputs):
        return Coverage()  # the test took rounded outputs for exact ones
    where, element = test.at, test.bisect(np.flatnonzero(test.direction) if among is None else among)
    if _is_staircase(where, at.input_of(element), joint):
        where = replace(where, max_noise=STAIRCASE_NOISE)
    finding = examine(where, element, test.cotangent)
    if where.point is at.point:
        return accept(where, [finding])
    accept_beside(at, where, [finding])
    return Coverage()


def _is_staircase(at: Linearization, k: int, joint: Sequence[JointTests]) -> bool:
    """16-bit rounding and a real staircase look alike, and round(x, 3) has a zero gradient.

    So where backward fits the plateaus that small steps see, the jumps are not taken for noise.
    """
    is_zero = not at.gradient[at.function.inputs[k]].any()
    fits = any(tests.fit or is_zero for tests in joint)
    return fits and forward_noise(at, k).level > HALF_NOISE and at.allows("staircase")


def _spot_check(at: Linearization, k: int, resolution: float) -> Coverage:
    """Where noise hides one element from the tests: visit both ends, and the steepest of each stretch."""
    part = at.function.inputs[k]
    elements = np.arange(part.start, part.stop)
    if not (forward_noise(at, k).is_rounded and resolution * elements.size**0.5 > BLIND):
        return Coverage()
    stretches = np.array_split(elements, min(SPOTS, elements.size))
    steepest = [int(some[np.abs(at.gradient[some]).argmax()]) for some in stretches]
    spots = dict.fromkeys([part.stop - 1, part.start, *steepest])
    return accept(at, islice(visit(at, spots), FEWEST_EXAMINED))
