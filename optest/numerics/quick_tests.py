"""A rounded forward at a fraction of the calls: one step-size sweep of all inputs measures the noise.

Each input is then differenced only from the step that this sweep found best. As that noise need not be the
input's own, these tests may clear a gradient, and never fail it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from optest.core.precision import HALF_NOISE
from optest.numerics.dot_test import DotTest
from optest.numerics.forward_noise import common_noise, input_steps
from optest.numerics.input_tests import InputTests
from optest.numerics.linearization import FEW_INPUTS, Linearization
from optest.numerics.noise import with_input_rounding
from optest.numerics.sizes import typical
from optest.numerics.step_sweep import Noise, sweep_upwards, usable_steps
from optest.numerics.sweep_tests import SweepTests
from optest.numerics.targeted_tests import BLIND, targeted_tests

# Of many inputs, so many are moved one by one, and the others in so many groups.
MOST_ALONE, GROUPS = 12, 8
# An input whose residuals are this many times below the common noise deserves to have its own measured.
QUIETER = 64
# The noise is the largest of several residuals. A usual one is at least this share of it (empirical).
USUAL_RESIDUAL = 0.4
# Kinks may cut the steps to this share of what float32's noise calls for. An input whose resolution is then
# coarser than the second number gets its own sweeps, in which the others' kinks are not met.
SHORT, SPOILT = 1 / 8, 0.03


def quick_tests(at: Linearization, inputs: Sequence[int], *, jointly: bool = False) -> dict[int, InputTests]:
    """Those of ``inputs`` that pass; the others need ``input_tests``. ``jointly`` moves none by itself."""
    if not (inputs and at.gradient.any() and (common := _common_sweeps(at))):
        return {}
    tests, sweeps = _Tests(at, inputs, *common), common[1]
    is_clear = tests.all_at_once(sweeps, is_last=jointly or len(at.inputs) > FEW_INPUTS)
    if jointly and is_clear:
        return tests.passed
    left = list(tests.passed.values())
    if is_clear and len(at.inputs) > FEW_INPUTS:
        left = [each for each in left if each.element_resolution > BLIND]
    left.sort(key=lambda each: -each.element_resolution)
    has_blocks = [tests.alone(each) for each in left[:MOST_ALONE]]
    for group in filter(None, (left[MOST_ALONE + i :: GROUPS] for i in range(GROUPS))):
        tests.together(group)
    if not all(has_blocks):
        tests.count(tests.uniform, tests.uniform.groups(), list(tests.passed.values()))
    noise, step = tests.noise, tests.uniform.best_step
    if noise.level < HALF_NOISE and step < SHORT * noise.best_step and len(left) <= MOST_ALONE:
        return {k: each for k, each in tests.passed.items() if each.scattered_resolution <= SPOILT}
    return tests.passed


class _Tests:
    """``passed`` has the inputs that no test has put under suspicion so far."""

    def __init__(
        self, at: Linearization, inputs: Sequence[int], noise: Noise, sweeps: list[SweepTests]
    ) -> None:
        self.at, self.noise, self.uniform = at, noise, sweeps[0]
        resolved, kinks = ~np.isfinite(at.point.y), any(swept.slopes.kinked.any() for swept in sweeps)
        for swept in sweeps:
            resolved |= swept.slopes.resolved(at.function.outputs)
        self.passed = {
            k: InputTests(at, k, noise, resolved, kinks=kinks, flat=False, is_quick=True) for k in inputs
        }

    def all_at_once(self, sweeps: list[SweepTests], is_last: bool) -> bool:
        """Whether no test fails. It ``is_last`` for some inputs if they may get no tests of their own."""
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
        at, k = self.at, tests.k
        own, noise = (
            self._sweep([k], input_steps(at, k)) if len(at.inputs) > 1 else (self.uniform, self.noise)
        )
        if own.is_flat or noise.level < self.noise.level / QUIETER:
            del self.passed[k]
            return True
        test, blocks = own.random(k)
        if not self.count(own, chain([test], own.aligned(k)), [tests]):
            return True
        del test
        targeted = targeted_tests(
            at, k, replace(noise, level=self.noise.level), own.best_step, tests.element_resolution
        )
        if not all(test.error_ratio <= 1 for _, test in targeted):
            del self.passed[k]
        return blocks.agreeing >= own.group_count or tests.element_resolution <= BLIND

    def together(self, group: Sequence[InputTests]) -> None:
        swept, _ = self._sweep([each.k for each in group], usable_steps(self.at))
        self.count(swept, chain([swept.random()[0]], swept.aligned()), group)

    def count(self, swept: SweepTests, tests: Iterable[DotTest], moved: Sequence[InputTests]) -> bool:
        """Whether all ``tests`` pass. One that fails takes out the input that is most to blame."""
        for test in tests if self.passed else ():
            if not test.error_ratio <= 1:
                blamed = moved[0].k if len(moved) == 1 else self.at.input_of(swept.most_to_blame(test))
                self.passed.pop(blamed, None)
                return False
            for each in moved:
                each.note(test)
        return True

    def _sweep(self, inputs: Sequence[int], steps: list[float]) -> tuple[SweepTests, Noise]:
        """With these inputs' share of the noise: they may pass through fewer roundings than the others."""
        at, noise = self.at, self.noise
        direction = at.only_inputs(inputs, at.uniform(1.0, at.stream.of("noise")))
        sweep = sweep_upwards(at, direction, steps, self.uniform.best_step, noise)
        share = min(typical(sweep.error[0] / noise.size) / USUAL_RESIDUAL or 1, 1)
        noise = Noise(share * noise.size, noise.quantum, share * noise.level) if share < 1 else noise
        return SweepTests.of(at, sweep, noise), noise


def _common_sweeps(at: Linearization) -> tuple[Noise, list[SweepTests]] | None:
    """Along a step of one size, and one in proportion to each element."""
    if not (common := common_noise(at)):
        return None
    noise, tables = common
    sweeps = [SweepTests.of(at, tables.pop(0), noise) for _ in range(len(tables))]
    if sweeps[0].is_flat:
        return None
    if len(sweeps) == 1 and at.point.x.any():
        direction = at.relative(1.0, at.stream.of("noise"), zeros=False)
        relative = sweep_upwards(at, direction, usable_steps(at), sweeps[0].best_step, noise)
        noise = with_input_rounding(noise, relative)
        sweeps.append(SweepTests.of(at, relative, noise))
    return noise, sweeps
