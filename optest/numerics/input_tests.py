"""Dot-product tests of one input at a time, from step-size sweeps and with forward's noise measured.

A test that fails is bisected to an element, which is then examined by itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import HALF_NOISE
from optest.numerics.allowed_error import allowed_error
from optest.numerics.backward_noise import backward_noise
from optest.numerics.dot_test import LARGE_GAIN, SLOPE_ROUNDINGS, SMALL_GAIN, Differences, DotTest
from optest.numerics.forward_noise import forward_noise, input_sweeps, only_input, release_sweeps
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite, norm, typical
from optest.numerics.stencil import CENTRAL, PAIR
from optest.numerics.step_sweep import AGREEMENT, Slopes, Sweep, best_slopes, sweep_steps, usable_steps
from optest.numerics.witness import Finding, examine

# Searches for a witness in one input, at one point. Each costs two calls a halving, and a column.
SEARCHES = 4
# A gap within tolerance gets another search only if it is this many times clearer than those before.
CLEARER = 4
# Among very many noisy outputs some error estimates are too small, so a first search needs this error ratio.
LARGE_NOISY_RATIO = 1.6
# An output has a slope if that is this many error estimates from 0.
SLOPED = 4
# Under noise, outputs are tested in groups of this size or more, so that one element can stand out.
GROUP, MOST_GROUPS = 2**10, 24
# Under a cotangent with the slopes' own signs, this share of the noise is taken to add up (empirical).
COHERENT = 0.25
# A chosen cotangent is this large, and its elements at most this many times that: both suit float16.
SIZE, MOST_WEIGHT = 0.7, 4
# It leaves out the outputs whose error estimate is this many times the usual one (empirical).
ROUGH = 64


@dataclass
class InputTests:
    """What the tests of input ``k`` at one point have shown. They stop at a wrong element."""

    at: Linearization
    k: int
    resolved: Array  # the outputs that some sweep differenced well
    searched: float  # the highest error ratio that was followed up
    kinks: bool = False
    flat: bool = True  # whether no output has a slope
    resolution: float = np.inf
    element_resolution: float = np.inf
    findings: list[Finding] = field(default_factory=list)
    unexplained: DotTest | None = None  # a gap beyond tolerance that no element confirmed

    @property
    def is_wrong(self) -> bool:
        return any(finding.status == "wrong" for finding in self.findings)

    def note(self, test: DotTest) -> None:
        """Count a test that backward has passed."""
        part = self.at.function.inputs[self.k]
        self.resolution = min(self.resolution, test.resolution(part))
        self.element_resolution = min(self.element_resolution, test.element_resolution(part))

    def follow_up(self, sweep: Sweep, slopes: Slopes, test: DotTest) -> None:
        """Look for a witness to a failed test, and go on past the elements that are cleared."""
        at, allowed = self.at, _allowed_gap(self.k, slopes, test)
        within = abs(test.gap) <= allowed
        # Two points gather the least noise, but without noise their curvature would hide a small gap.
        stencil = PAIR if sweep.stencil is CENTRAL and forward_noise(at, self.k).is_rounded else sweep.stencil
        # Even a gap within tolerance gets one search: it may all lie in one element.
        searches = len(self.findings) + (test.error_ratio > CLEARER * self.searched) if within else SEARCHES
        self.searched = max(self.searched, test.error_ratio)
        while len(self.findings) < min(searches, SEARCHES):
            focus, step = _at_one_step(sweep, slopes, test)
            suspects = np.setdiff1d(np.flatnonzero(test.direction), [f.element for f in self.findings])
            if not suspects.size:
                break
            finding = examine(at, focus.bisect(suspects, step, stencil), test.cotangent)
            self.findings.append(finding)
            self.kinks |= finding.status == "kink"
            if finding.status in ("wrong", "kink"):
                break
        if within:
            self.note(test)
        elif self.unexplained is None or abs(test.gap) / allowed > self.unexplained.error_ratio:
            self.unexplained = replace(test, limit=allowed)


def input_tests(at: Linearization, k: int) -> InputTests:
    part, noise, defined = at.function.inputs[k], forward_noise(at, k), ~np.isfinite(at.point.y)
    searched = LARGE_NOISY_RATIO / CLEARER if noise.is_rounded and at.is_large else 0
    found = InputTests(at, k, defined.copy(), searched)
    for sweep in input_sweeps(at, k):
        slopes = best_slopes(sweep, noise)
        found.kinks |= bool(slopes.kinked.any())
        found.flat &= not (np.abs(slopes.value) > SLOPED * slopes.error).any()
        found.resolved |= slopes.resolved(at.function.outputs)
        if sweep.direction[part].all():
            defined |= np.isfinite(slopes.error)
        for test in _random_tests(at, sweep, slopes, noise.is_rounded):
            if test.error_ratio <= 1:
                found.note(test)
                continue
            found.follow_up(sweep, slopes, test)
            if found.is_wrong:
                return found
    del sweep, slopes
    release_sweeps(at, k)
    for sweep, slopes, test in _targeted_tests(at, k) if noise.is_rounded else ():
        if test.error_ratio > 1:
            found.follow_up(sweep, slopes, test)
        if found.is_wrong:
            break
    # If no direction that moves every element stays in the domain, some lie on its edge.
    found.kinks |= not defined.all()
    return found


def _random_tests(at: Linearization, sweep: Sweep, slopes: Slopes, noisy: bool) -> Iterator[DotTest]:
    stream, count = at.stream.of("input tests"), slopes.error.size
    steepest = min(typical(sweep.direction), float(np.abs(slopes.value).max()))
    lost = 0 if noisy else SLOPE_ROUNDINGS * at.function.precision.eps * steepest
    error = np.where(slopes.kinked, np.inf, slopes.error + lost)
    differences = Differences(at, sweep.direction, slopes.value, error)
    factors = stream.signed(count)
    yield differences.weighted_test(at.cotangent, -SMALL_GAIN)
    yield differences.weighted_test(factors, LARGE_GAIN)
    yield differences.test(at.cotangent, 1.0)
    if not noisy:
        return
    # With the slopes' own signs an error of scale adds up, while most of the noise still cancels.
    weights = np.minimum(typical(error) / error, MOST_WEIGHT) * stream.positive(count)
    signed = np.copysign(weights, slopes.value) * (np.abs(slopes.value) > AGREEMENT * error)
    yield differences.test(signed, COHERENT)
    if not slopes.changed.all():
        yield differences.test(at.cotangent * ~slopes.changed, COHERENT)
    groups = min(count // GROUP, MOST_GROUPS)
    for group in np.array_split(np.arange(count), groups) if groups > 1 else ():
        factors = np.zeros(count)
        factors[group] = stream.signed(group.size)
        yield differences.weighted_test(factors, SMALL_GAIN)


def _targeted_tests(at: Linearization, k: int) -> Iterator[tuple[Sweep, Slopes, DotTest]]:
    """Under noise a random test sees only an error that is everywhere. Common faults add up along these."""
    y = finite(at.point.y)
    for direction in _targeted_directions(at, k):
        sweep = sweep_steps(at, only_input(at, k, direction), usable_steps(at))
        slopes = best_slopes(sweep, forward_noise(at, k))
        error = np.where(slopes.kinked, np.inf, slopes.error)
        for pattern in (np.sign(slopes.value), np.clip(y / (typical(y) or 1.0), -MOST_WEIGHT, MOST_WEIGHT)):
            cotangent = np.where(error < ROUGH * typical(error), SIZE * pattern, 0)
            yield sweep, slopes, Differences(at, sweep.direction, slopes.value, error).test(cotangent, 1.0)


def _targeted_directions(at: Linearization, k: int) -> Iterator[Array]:
    zero = at.gradient[at.function.inputs[k]] == 0
    if zero.any() and not zero.all():  # a block that backward never wrote
        yield np.where(at.gradient == 0, at.uniform(1.0, at.stream.of("input tests")), 0)
    if forward_noise(at, k).level > HALF_NOISE:  # a normalisation's forgotten term: a scaling, or a shift
        yield at.held(finite(at.point.x).copy())
        yield at.held(np.full_like(at.point.x, at.scales[k]))


def _at_one_step(sweep: Sweep, slopes: Slopes, test: DotTest) -> tuple[DotTest, float]:
    """The test over only the outputs that use one step, for the step where it fails most clearly."""
    differences = Differences(test.at, test.direction, slopes.value, slopes.error)
    rows, tests = np.unique(slopes.row[test.cotangent != 0]), []
    for row in rows:
        cotangent = np.where(slopes.row == row, test.cotangent, 0)
        gradient = finite(test.at.point.vjp(cotangent)) if rows.size > 1 else test.gradient
        tests.append((differences.compare(cotangent, gradient), sweep.steps[row]))
    return max(tests, key=lambda pair: pair[0].error_ratio, default=(test, sweep.steps[0]))


def _allowed_gap(k: int, slopes: Slopes, test: DotTest) -> float:
    """The largest gap that errors which ``examine`` allows could add up to."""
    at, step = test.at, typical(test.direction) or 1.0
    # Either each output's slope may be off, or each element of the gradient.
    by_output = step * allowed_error(at, k, np.abs(slopes.value) / step, 1, np.abs(finite(at.point.y)))
    by_element = allowed_error(at, k, np.abs(test.gradient))
    both = np.abs(test.cotangent) * by_output, np.abs(test.direction) * by_element
    total = max(float(errors.sum()) if test.aligned else AGREEMENT * norm(errors) for errors in both)
    scatter = finite(backward_noise(at, k, test.cotangent, test.gradient))
    # A gradient that is too small for its dtype is 0, though a long step shows its slope.
    total += at.function.precision.underflow * float(np.abs(test.direction).sum())
    return test.limit + total + AGREEMENT * norm(scatter * test.direction)
