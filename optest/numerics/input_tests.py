"""Dot-product tests of one input at a time, from step-size sweeps and with forward's noise measured.

A test that fails is bisected to an element, which is then examined by itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.allowed_error import allowed_error
from optest.numerics.backward_noise import backward_noise
from optest.numerics.dot_test import DotTest
from optest.numerics.forward_noise import noise_and_sweeps
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite, norm, typical
from optest.numerics.step_sweep import AGREEMENT, Noise, Slopes
from optest.numerics.sweep_tests import SweepTests
from optest.numerics.targeted_tests import targeted_tests
from optest.numerics.witness import Finding, examine

# Searches for a witness in one input, at one point. Each costs two calls a halving, and a column.
SEARCHES = 4
# A gap within tolerance gets another search only if it is this many times clearer than those before.
CLEARER = 4
# Among very many noisy outputs some error estimates are too small, so a first search needs this error ratio.
LARGE_NOISY_RATIO = 1.6


class Suspect(NamedTuple):
    """An element that a failed test was bisected to."""

    element: int
    cotangent: Array


@dataclass
class InputTests:
    """What the tests of input ``k`` at one point have shown. They stop at a wrong element."""

    at: Linearization
    k: int
    noise: Noise
    resolved: Array  # the outputs that some sweep differenced well
    searched: float = 0.0  # the highest error ratio that was followed up
    kinks: bool = False
    flat: bool = True  # whether no output has a slope
    is_quick: bool = False  # whether ``quick_tests`` made them
    resolution: float = np.inf
    scattered_resolution: float = np.inf  # of an error with random signs
    element_resolution: float = np.inf
    findings: list[Finding] = field(default_factory=list)
    unexplained: DotTest | None = None  # a gap beyond tolerance that no element confirmed

    @property
    def is_wrong(self) -> bool:
        return any(finding.status == "wrong" for finding in self.findings)

    def note(self, test: DotTest) -> None:
        """Count a test that backward has passed."""
        part = self.at.function.inputs[self.k]
        self.resolution = min(self.resolution, resolution := test.resolution(part))
        self.scattered_resolution = min(self.scattered_resolution, np.inf if test.aligned else resolution)
        self.element_resolution = min(self.element_resolution, test.element_resolution(part))

    def follow_up(self, swept: SweepTests, test: DotTest) -> None:
        """Look for a witness to a failed test, and go on past the elements that are cleared."""
        at, allowed = self.at, _allowed_gap(self.k, swept.slopes, test)
        within = abs(test.gap) <= allowed
        # Even a gap within tolerance gets one search: it may all lie in one element.
        searches = len(self.findings) + (test.error_ratio > CLEARER * self.searched) if within else SEARCHES
        self.searched = max(self.searched, test.error_ratio)
        while len(self.findings) < min(searches, SEARCHES):
            cleared = [finding.element for finding in self.findings]
            if np.count_nonzero(test.direction) == np.count_nonzero(test.direction[cleared]):
                break
            finding = examine(at, swept.most_to_blame(test, cleared), test.cotangent)
            self.findings.append(finding)
            self.kinks |= finding.status == "kink"
            if finding.status in ("wrong", "kink"):
                break
        if within:
            self.note(test)
        elif self.unexplained is None or abs(test.gap) / allowed > self.unexplained.error_ratio:
            self.unexplained = replace(test, limit=allowed)


def note_sweep(swept: SweepTests, moved: Iterable[InputTests]) -> None:
    """What a sweep shows of forward, for the inputs that it has moved."""
    slopes, is_flat = swept.slopes, swept.is_flat
    resolved, kinks = slopes.resolved(swept.at.function.outputs), bool(slopes.kinked.any())
    for tests in moved:
        tests.resolved |= resolved
        tests.kinks |= kinks
        tests.flat &= is_flat


def input_tests(at: Linearization, k: int, suspect: Suspect | None = None) -> InputTests:
    part, defined = at.function.inputs[k], ~np.isfinite(at.point.y)
    noise, tables = noise_and_sweeps(at, k)
    searched = LARGE_NOISY_RATIO / CLEARER if noise.is_rounded and at.is_large else 0
    found = InputTests(at, k, noise, defined.copy(), searched)
    sweeps = [SweepTests.of(at, sweep, noise) for sweep in tables]
    if suspect:
        found.findings.append(examine(at, *suspect))
        if found.is_wrong:
            return found
    for swept in sweeps:
        note_sweep(swept, [found])
        if swept.direction[part].all():
            defined |= np.isfinite(swept.slopes.error)
        for test in _random_tests(swept, k):
            if test.error_ratio <= 1:
                found.note(test)
                continue
            found.follow_up(swept, test)
            if found.is_wrong:
                return found
    targeted = targeted_tests(at, k, noise, sweeps[0].best_step, found.element_resolution)
    for swept, test in targeted if noise.is_rounded else ():
        if test.error_ratio > 1:
            found.follow_up(swept, test)
        if found.is_wrong:
            break
    # If no direction that moves every element stays in the domain, some lie on its edge.
    found.kinks |= not defined.all()
    return found


def _random_tests(swept: SweepTests, k: int) -> Iterator[DotTest]:
    yield from swept.ordinary(k)
    test, blocks = swept.random(k)
    yield test
    if swept.is_noisy:
        yield from swept.aligned(k)
        if blocks.agreeing < swept.group_count:
            yield from swept.groups()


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
