"""Is backward the derivative of forward? Dot-product tests, from the cheapest to the most careful.

This module only decides which stage comes next. ``docs/method.md`` draws that as a flow chart.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import FP64, HALF_NOISE, SINGLE_NOISE
from optest.numerics.coverage import Coverage, Refuted, accept, accept_beside, examine_some
from optest.numerics.dot_test import DotTest
from optest.numerics.forward_noise import forward_noise
from optest.numerics.hidden_noise import hidden_noise
from optest.numerics.joint_tests import BESIDE, SHORT_STEP, JointTests, joint_tests, joint_tests_beside
from optest.numerics.kinks import check_kinks
from optest.numerics.linearization import Linearization
from optest.numerics.quick_tests import QuickTests, quick_tests
from optest.numerics.settling import only_through, settle
from optest.numerics.witness import Finding, examine

# A joint test with this error ratio is bisected at once, before any noise is measured (empirical).
CLEAR_RATIO = 4
# The most noise that a real staircase is taken to have: a few float32 roundings.
STAIRCASE_NOISE = SINGLE_NOISE / 4


class _Left(NamedTuple):
    """The inputs that are still to be tested, and what is known of the others."""

    inputs: list[int]
    covered: Coverage = Coverage()
    fits: bool | None = None  # whether backward agreed at float64's small steps, if those were taken
    may_be_rounded: bool = False


def check_derivative(at: Linearization, first_step: float | None = None) -> tuple[Linearization, Coverage]:
    """Raises ``Refuted``, or gives what was covered, and ``at`` with the bounds on noise that it found."""
    singular = Coverage()
    if at.gradient is not at.analytic:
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
    left = _Left(list(at.inputs), may_be_rounded=not at.min_noise)
    if max(at.function.backward_precision, at.function.precision) is FP64 and not at.min_noise:
        left = _in_float64(at, first_step)
    if not left.inputs:
        return at, left.covered
    quick = quick_tests(at, left.inputs) if left.may_be_rounded else QuickTests()
    covered, tested = left.covered, []
    for k in sorted(left.inputs, key=lambda k: k not in quick.suspects):
        if k not in quick.passed and _is_staircase(at, k, left.fits):
            at = replace(at, max_noise=STAIRCASE_NOISE)
            if at.tolerance.precision.width == "half":
                doubt = "forward is a fine staircase, which may be 16-bit rounding"
                covered |= Coverage(doubts=((k, doubt),))
        tested.append(found := quick.or_input_tests(at, k))
        covered |= accept(at, found.findings)
    return at, settle(at, tested, covered)


def _in_float64(at: Linearization, first_step: float | None) -> _Left:
    """The tests that take forward to be exact."""
    here = joint_tests(at, first_step)
    if here.suspect is None and here.resolved.all():
        return _Left(here.unresolved(at), _resolution(here), here.fit)
    offset = at.jitter(BESIDE, at.stream.of("beside"))
    beside = joint_tests_beside(at, offset)
    if on_kinks := _only_kinks(at, here, beside, offset):
        return _Left([], on_kinks)
    left = _Left(list(at.inputs), fits=here.fit or beside.fit)
    # Tests that are inconclusive beside the point too suggest rounding, unless backward fits plateaus.
    is_inconclusive = beside.is_rough or not (beside.suspect or beside.resolved.all())
    if is_inconclusive and not any(tests.fit and not tests.is_rough for tests in (here, beside)):
        return left._replace(may_be_rounded=True)
    is_wrong_beside = _is_clear(beside.suspect)
    del beside  # it holds a whole point, and is seldom needed again
    covered = _confirm(at, here.suspect, left.fits)
    if is_wrong_beside:
        _confirm(at, joint_tests_beside(at, offset).suspect, left.fits)
    return left._replace(covered=covered)


def _resolution(tests: JointTests) -> Coverage:
    whole, single = (dict(enumerate(each.tolist())) for each in (tests.resolution, tests.element_resolution))
    return Coverage(whole, element_resolution=single)


def _only_kinks(at: Linearization, here: JointTests, beside: JointTests, offset: Array) -> Coverage | None:
    """If all is well on both sides of the point, kinks explain the tests at the point itself."""
    if here.suspect is None:
        resolved = beside.resolved | (here.resolved & beside.resolved.any())
        beside = replace(beside, resolved=resolved, resolution=np.fmin(beside.resolution, here.resolution))
    if not beside.are_conclusive(at):
        return None
    covered = _resolution(beside)
    # Elements next to 0 have hardly moved, so the points beside say nothing of them.
    if (test := here.suspect) and (unmoved := np.abs(offset) < SHORT_STEP * np.abs(test.direction)).any():
        test = replace(test, gap=test.gap_over(elements := np.flatnonzero(unmoved)))
        covered |= _confirm(at, test, beside.fit, elements)
    return covered | check_kinks(at, offset, BESIDE)


def _is_clear(test: DotTest | None) -> TypeGuard[DotTest]:
    return test is not None and test.error_ratio > CLEAR_RATIO


def _confirm(
    at: Linearization, test: DotTest | None, fits: bool | None, among: Array | None = None
) -> Coverage:
    """Follow a joint test that failed clearly straight to an element. This only saves calls."""
    if not _is_clear(test):
        return Coverage()
    where, element = test.at, test.bisect(np.flatnonzero(test.direction) if among is None else among)
    if _is_staircase(where, at.input_of(element), fits):
        where = replace(where, max_noise=STAIRCASE_NOISE)
    finding = examine(where, element, test.cotangent)
    if where.point is at.point:
        return accept(where, [finding])
    accept_beside(at, where, [finding])
    return Coverage()


def _is_staircase(at: Linearization, k: int, fits: bool | None) -> bool:
    """16-bit rounding and a real staircase look alike, and round(x, 3) has a zero gradient.

    So where backward fits the plateaus that small steps see, the jumps are not taken for noise.
    """
    if fits is None or not (fits or not at.gradient[at.function.inputs[k]].any()):
        return False
    return forward_noise(at, k).level > HALF_NOISE and at.allows("staircase")
