"""A rounded forward at a fraction of the calls: one step-size sweep of all inputs measures the noise.

Each input is then differenced only near the step that this sweep found best. As that noise need not be the
input's own, these tests may clear a gradient or point to an element, and never fail it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from optest.core.precision import HALF_NOISE
from optest.numerics.dot_test import DotTest
from optest.numerics.forward_noise import common_noise, input_steps
from optest.numerics.input_tests import InputTests, Suspect, input_tests, note_sweep
from optest.numerics.linearization import FEW_INPUTS, Linearization
from optest.numerics.noise import with_input_rounding
from optest.numerics.sizes import typical
from optest.numerics.step_sweep import Noise, sweep_upwards, usable_steps
from optest.numerics.sweep_tests import OUTLYING_ERROR, SweepTests
from optest.numerics.targeted_tests import SPOT_RESOLUTION, targeted_tests

# Of many inputs, so many are moved one by one, and the others in so many groups.
MOST_ALONE, GROUPS = 12, 8
# An input whose residuals are this many times below the common noise deserves to have its own measured.
QUIETER = 64
# The noise is the largest of several residuals. A usual one is at least this share of it (empirical).
USUAL_RESIDUAL = 0.4
# Kinks may cut the steps to this share of what float32's noise calls for. An input whose resolution is then
# coarser than the second number gets its own sweeps, in which the others' kinks are not met.
CUT_SHORT, SPOILT = 1 / 8, 0.03


@dataclass
class QuickTests:
    """What they have shown at one point."""

    passed: dict[int, InputTests] = field(default_factory=dict)
    suspects: dict[int, Suspect] = field(default_factory=dict)

    def or_input_tests(self, at: Linearization, k: int) -> InputTests:
        return self.passed.get(k) or input_tests(at, k, self.suspects.get(k))


def quick_tests(at: Linearization, inputs: Sequence[int], *, jointly: bool = False) -> QuickTests:
    """With ``jointly``, no input is moved by itself unless a test fails."""
    if not (inputs and at.gradient.any() and (common := _common_sweeps(at))):
        return QuickTests()
    tests, are_many = _Tests(at, inputs, *common), len(at.inputs) > FEW_INPUTS
    is_clear = tests.all_at_once(common[1], is_last=jointly or are_many)
    left = [] if jointly and is_clear else list(tests.passed.values())
    if is_clear and are_many:
        left = [each for each in left if each.element_resolution > SPOT_RESOLUTION]
    left.sort(key=lambda each: -each.element_resolution)
    has_blocks = [tests.alone(each) for each in left[:MOST_ALONE]]
    for group in filter(None, (left[MOST_ALONE + i :: GROUPS] for i in range(GROUPS))):
        tests.together(group)
    if not all(has_blocks):
        tests.count(tests.uniform, tests.uniform.groups(), list(tests.passed.values()))
    noise, step = tests.noise, tests.uniform.best_step
    is_cut_short = (
        noise.level < HALF_NOISE and step < CUT_SHORT * noise.best_step and 0 < len(left) <= MOST_ALONE
    )

    def has_shown_enough(each: InputTests) -> bool:
        is_spoilt = is_cut_short and each.scattered_resolution > SPOILT
        return not is_spoilt and each.resolution < np.inf and bool(each.resolved.mean() > 0.5)

    return QuickTests({k: each for k, each in tests.passed.items() if has_shown_enough(each)}, tests.suspects)


class _Tests:
    """``passed`` has the inputs that no test has put under suspicion so far."""

    def __init__(
        self, at: Linearization, inputs: Sequence[int], noise: Noise, sweeps: list[SweepTests]
    ) -> None:
        self.at, self.noise, self.uniform = at, noise, sweeps[0]
        self.passed = {k: InputTests(at, k, noise, ~np.isfinite(at.point.y), is_quick=True) for k in inputs}
        self.suspects: dict[int, Suspect] = {}
        for swept in sweeps:
            note_sweep(swept, self.passed.values())

    def all_at_once(self, sweeps: list[SweepTests], is_last: bool) -> bool:
        """Whether no test fails. ``is_last`` says that some inputs may get no tests of their own."""
        everyone, k = list(self.passed.values()), 0 if len(self.at.inputs) == 1 else None
        tests = self.uniform.ordinary(k)
        if is_last:
            tests = chain(tests, [self.uniform.random(k)[0]], self.uniform.aligned(k))
        is_clear = self.count(self.uniform, tests, everyone)
        while len(sweeps) > 1 and self.passed:
            swept = sweeps.pop()
            is_clear &= self.count(swept, [swept.random(k)[0]], everyone)
        return is_clear

    def alone(self, tests: InputTests) -> bool:
        """One input's own tests. Tells whether groups of outputs could add nothing to them."""
        at, k, own, noise = self.at, tests.k, self.uniform, self.noise
        if len(at.inputs) > 1:
            own, noise, is_quieter = self._sweep([tests], input_steps(at, k))
            if is_quieter or own.is_flat:
                del self.passed[k]
                return True
        test, blocks = own.random(k)
        if not self.count(own, chain([test], own.aligned(k)), [tests]):
            return True
        del test
        further = targeted_tests(at, k, noise, own.best_step, tests.element_resolution)
        # Elements far smaller than the step, as under a root, need one in proportion to them.
        if own is not self.uniform and (own.slopes.error > OUTLYING_ERROR * noise.size / own.best_step).any():
            relative = _relative_sweep(at, [k], own.best_step, self.noise)[0]
            further = chain([(relative, relative.random(k)[0])], further)
        # These move some elements only, so they give no resolution.
        for swept, test in further:
            if not self.count(swept, [test], []):
                return True
        return blocks.agreeing >= own.group_count or tests.element_resolution <= SPOT_RESOLUTION

    def together(self, group: Sequence[InputTests]) -> None:
        swept, *_ = self._sweep(group, usable_steps(self.at))
        self.count(swept, chain([swept.random()[0]], swept.aligned()), group)

    def count(self, swept: SweepTests, tests: Iterable[DotTest], moved: Sequence[InputTests]) -> bool:
        """Whether all ``tests`` pass. One that fails takes out the input that is most to blame."""
        for test in tests if self.passed else ():
            if not test.error_ratio <= 1:
                k = self.at.input_of(element := swept.most_to_blame(test))
                self.suspects.setdefault(k, Suspect(element, test.cotangent))
                self.passed.pop(k, None)
                return False
            for each in moved:
                each.note(test)
        return True

    def _sweep(self, moved: Sequence[InputTests], steps: list[float]) -> tuple[SweepTests, Noise, bool]:
        """With these inputs' share of the noise, and whether they pass through far less rounding."""
        at, noise = self.at, self.noise
        direction = at.only_inputs([each.k for each in moved], at.uniform(1.0, at.stream.of("noise")))
        # At the best step, curvature alone may be as large as the others' noise.
        first = max((step for step in steps if step < self.uniform.best_step), default=0)
        sweep = sweep_upwards(at, direction, steps, first, noise)
        shares = [typical(error / noise.size) for error in sweep.error[:2]]
        noise = replace(noise, size=min(max(shares) / USUAL_RESIDUAL or 1, 1) * noise.size)
        note_sweep(swept := SweepTests.of(at, sweep, noise), moved)
        return swept, noise, 0 < shares[0] < 1 / QUIETER


def _common_sweeps(at: Linearization) -> tuple[Noise, list[SweepTests]] | None:
    """Along a step of one size, and one in proportion to each element."""
    if not (common := common_noise(at)):
        return None
    noise, tables = common
    sweeps = [SweepTests.of(at, tables.pop(0), noise) for _ in range(len(tables))]
    if sweeps[0].is_flat:
        return None
    if len(sweeps) == 1 and at.point.x.any():
        relative, noise = _relative_sweep(at, at.inputs, sweeps[0].best_step, noise)
        sweeps.append(relative)
    return noise, sweeps


def _relative_sweep(
    at: Linearization, inputs: Iterable[int], step: float, noise: Noise
) -> tuple[SweepTests, Noise]:
    direction = at.only_inputs(inputs, at.relative(1.0, at.stream.of("noise"), zeros=False))
    sweep = sweep_upwards(at, direction, usable_steps(at), step, noise)
    noise = with_input_rounding(noise, sweep)
    return SweepTests.of(at, sweep, noise), noise
