"""A few dot-product tests of all inputs at once, each at one step. Most float64 kernels need no more.

They take forward's noise to be float64's, so they may clear a gradient or point to an element, never fail it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import DOUBLE_NOISE, FP64
from optest.numerics.dot_test import LARGE_GAIN, SLOPE_ROUNDINGS, SMALL_GAIN, Differences, DotTest
from optest.numerics.linearization import FEW_INPUTS, Linearization
from optest.numerics.sizes import BLOCK, SUBSAMPLE, all_finite, subsample, typical
from optest.numerics.stencil import CENTRAL, LAST, SHORT, Stencil, changes, fit, is_curved
from optest.numerics.step_sweep import STEP

# While an input is unresolved the step changes by these factors: up for long sums, down for quick bends.
RESCALINGS = (2.0**6, 2.0**3)
# An output is resolved when its error estimate is below this share of its change (empirical).
RESOLVED = 2.0**-18
# With an error estimate above this share of its change, no other step of that order resolves an output.
ROUGH_SHARE = 2.0**-12
# One element off by 1% must show even if it has a third of the usual share of the signal.
ELEMENT_TARGET = 3e-3
# Where a few elements carry that signal, one more test is made unless this shows in a median element.
MEDIAN_TARGET = 5e-4
# How far the points beside a kink are: a few steps.
BESIDE = 2.0**-15
# If the points beside resolve this share of the outputs, the others have met another kink by chance...
MOST_OUTPUTS = 0.99
# ...which a step of this share of the way back is unlikely to meet again.
SHORT_STEP = 1 / 64


@dataclass(frozen=True)
class JointTests:
    """What the tests so far have shown."""

    resolved: Array  # for each output
    resolution: Array  # for each input: of an error in all its elements
    usual_resolution: Array  # of an error in one of the usual size
    element_resolution: Array  # and of an error in any one
    suspect: DotTest | None = None  # a test that failed
    mostly_resolved: bool = False
    is_rough: bool = False  # whether the latest test moved no output, or met rounding or kinks in most
    hides_small: bool = False  # whether the latest test could miss 1% in one of the smaller elements
    is_curved: bool = False  # whether its error estimates came from curvature

    @classmethod
    def none(cls, at: Linearization) -> JointTests:
        unknown = np.full(len(at.inputs), np.inf)
        return cls(np.zeros(at.point.y.size, bool), unknown, unknown, unknown)

    def unresolved(self, at: Linearization) -> list[int]:
        """The inputs in which an error could still hide."""
        hides = (self.resolution > _target(at)) | (self.usual_resolution > ELEMENT_TARGET)
        return [k for k in at.inputs if hides[k]]

    def are_conclusive(self, at: Linearization) -> bool:
        return self.suspect is None and bool(self.resolved.all()) and not self.unresolved(at)

    @property
    def fit(self) -> bool:
        """Whether backward agreed with most outputs, at steps too small to cross a rounding."""
        return self.mostly_resolved and not self.suspect

    def plus(
        self, at: Linearization, direction: Array, factors: Array, gain: float, aligned: bool = False
    ) -> JointTests:
        """With one more test, or two if ``direction`` is ``aligned`` with the gradient."""
        table, stencil = _changes(at, direction)
        curved = stencil is CENTRAL and is_curved(subsample(table), CENTRAL)
        differences, resolved = _fit_exact(at, direction, table, stencil)
        rough = not (curved or resolved.all()) and _is_rough(differences)
        resolved |= self.resolved
        test = differences.weighted_test(factors, gain)
        terms = (subsample(test.gradient[part]) * subsample(direction[part]) for part in at.function.inputs)
        hides = aligned and any(0 < MEDIAN_TARGET * typical(values) < test.limit for values in terms)
        mostly = 2 * int(np.count_nonzero(resolved)) > resolved.size
        found = replace(
            self,
            resolved=resolved,
            suspect=None,
            mostly_resolved=mostly,
            is_rough=rough,
            hides_small=hides,
            is_curved=curved,
        )._with(test)
        if aligned and not found.suspect:
            return found._with(differences.compare(at.cotangent, at.gradient, coherent=1.0))
        return found

    def _with(self, test: DotTest) -> JointTests:
        if not test.error_ratio <= 1:
            return replace(self, suspect=test)
        parts = test.at.function.inputs
        whole = np.array([test.resolution(part) for part in parts])
        usual = np.inf if test.aligned else whole * [(part.stop - part.start) ** 0.5 for part in parts]
        return replace(
            self,
            resolution=np.fmin(self.resolution, whole),
            usual_resolution=np.fmin(self.usual_resolution, usual),
            element_resolution=np.fmin(self.element_resolution, [*map(test.element_resolution, parts)]),
        )


def joint_tests(at: Linearization, first_step: float | None = None) -> JointTests:
    stream, none = at.stream.of("joint tests"), JointTests.none(at)
    # Against the ordinary cotangent's signs, so that every output meets both.
    found = none.plus(at, at.relative(STEP, stream), at.cotangent, -SMALL_GAIN)
    if first_step is not None and not found.suspect:
        # The user's step may be past a bend, so it can only improve the resolution.
        users = none.plus(at, at.uniform(first_step / max(at.scales), stream), at.cotangent, SMALL_GAIN)
        found = replace(found, resolution=np.fmin(found.resolution, users.resolution))
    step = STEP
    for factor in (*RESCALINGS, 1.0):
        if found.suspect or found.is_rough:
            break
        # Following the gradient's signs shows an error of scale; random signs let one element stand out.
        left = found.unresolved(at)
        aligned = bool(step == STEP or (found.resolution.max() > _target(at) and len(left) <= FEW_INPUTS))
        direction = at.uniform(step, stream, aligned=aligned)
        if step != STEP and left and found.resolved.all():  # the others would only add to the errors
            direction = at.only_inputs(left, direction)
        found = found.plus(at, direction, stream.signed(at.point.y.size), LARGE_GAIN, aligned)
        everywhere = found.resolved.all()
        if everywhere and not found.unresolved(at) and not (step == STEP and found.hides_small):
            break
        curved = found.is_curved
        # Another step does not help outputs that are kinked among others that are resolved.
        if not (everywhere or curved or found.unresolved(at)) and found.resolved.any():
            break
        step *= 1 / factor if curved else factor
    return found


def joint_tests_beside(at: Linearization, offset: Array) -> JointTests:
    """The tests at ``x + offset`` and ``x - offset``, which are off the kinks that pass through ``x``."""
    found = none = JointTests.none(at)
    sides = []
    for sign, gain in ((1, SMALL_GAIN), (-1, LARGE_GAIN)):
        if found.suspect or found.is_rough or (beside := at.moved(sign * offset)) is None:
            break
        # Straight away from x, which crosses none of those kinks.
        found = found.plus(beside, offset / 2, sign * at.cotangent, gain)
        sides.append(found.resolved)
        found = replace(found, resolved=none.resolved)
    if len(sides) == 2 and min(side.mean() for side in sides) > MOST_OUTPUTS:
        found = replace(found, resolved=sides[0] | sides[1])
        if beside and not found.suspect and not found.resolved.all():
            return found.plus(beside, SHORT_STEP * offset, at.cotangent, SMALL_GAIN)
    return found


def _target(at: Linearization) -> float:
    """Many inputs are resolved as the parts of one array are, each with its share of the signal."""
    return float(at.tolerance.target * max(len(at.inputs) / FEW_INPUTS, 1) ** 0.5)


def _changes(at: Linearization, direction: Array) -> tuple[Array, Stencil]:
    """The last node is left out where many outputs lie on a parabola, as far as the tests can tell."""
    table = changes(at.function, at.point, direction, SHORT)
    change, error = fit(subsample(table), SHORT)
    if table.shape[1] >= SUBSAMPLE and typical(error) <= at.tolerance.floor * typical(change):
        return table, SHORT
    return np.vstack([table, changes(at.function, at.point, direction, LAST)]), CENTRAL


def _is_rough(differences: Differences) -> bool:
    size, moved = np.abs(differences.change), differences.change != 0
    rough = differences.error > np.maximum(ROUGH_SHARE * size, DOUBLE_NOISE * np.abs(differences.at.point.y))
    return bool(2 * np.count_nonzero(rough & moved) >= np.count_nonzero(moved))


def _fit_exact(
    at: Linearization, direction: Array, table: Array, stencil: Stencil
) -> tuple[Differences, Array]:
    """The differences with float64's rounding in their errors, and which outputs they resolve.

    This is most of a passing check's own time, so it works in blocks and overwrites ``table``.
    """
    y, floor, step = at.point.y, at.tolerance.floor, typical(direction)
    moves, errors, resolved = table[0], table[1], np.empty(y.size, bool)
    for part in at.function.outputs:
        usual = typical(table[0, part])
        largest = float(np.fmax.reduce(np.abs(subsample(table[0, part])), initial=0))
        least = SLOPE_ROUNDINGS * FP64.eps * min(step, largest)
        quantum = 2 * FP64.eps * max(typical(y[part]), 1.0)
        for start in range(part.start, part.stop, BLOCK):
            block = slice(start, min(start + BLOCK, part.stop))
            change, error = fit(table[:, block], stencil)
            magnitude = np.abs(change)
            unchanged = None if error.all() else (error + magnitude) == 0
            rounding = np.abs(y[block])
            rounding *= 2 * FP64.eps
            rounding += least
            error += rounding
            error += np.multiply(magnitude, floor, out=rounding)
            magnitude += usual
            magnitude *= RESOLVED
            np.less_equal(error, magnitude, out=resolved[block])
            if unchanged is not None:
                error += unchanged * quantum
                resolved[block] |= unchanged & (usual > 0)
            moves[block], errors[block] = change, error
    if not all_finite(errors):
        undefined = ~np.isfinite(errors)
        moves[undefined], errors[undefined] = 0, np.inf
        resolved[undefined] = ~np.isfinite(y[undefined])
    return Differences(at, direction, moves, errors), resolved
