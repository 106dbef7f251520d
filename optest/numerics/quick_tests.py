"""A rounded forward at a fraction of the calls: one step-size sweep of all inputs measures the noise.

Each input is then differenced only at the steps that this sweep found best. As that noise need not be the
input's own, these tests may clear a gradient, and never fail it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from optest.numerics.dot_test import DotTest
from optest.numerics.forward_noise import common_noise, input_steps
from optest.numerics.input_tests import InputTests
from optest.numerics.linearization import Linearization
from optest.numerics.noise import with_input_rounding
from optest.numerics.sizes import typical
from optest.numerics.step_sweep import Noise, Sweep, sweep_steps
from optest.numerics.sweep_tests import SweepTests
from optest.numerics.targeted_tests import BLIND, targeted_tests

# Of more inputs than this, only those in which an element could hide are also moved one by one.
FEW_INPUTS = 4
# An input whose residuals are this many times below the common noise deserves to have its own measured.
QUIETER = 64
# A longer step is tried while the residuals are below this many times the noise.
STRAIGHT = 2


def quick_tests(at: Linearization, inputs: Sequence[int], *, jointly: bool = False) -> dict[int, InputTests]:
    """Those of ``inputs`` that pass; the others need ``input_tests``. ``jointly`` moves none by itself."""
    if not (inputs and (common := _common_sweeps(at))):
        return {}
    noise, (uniform, *others) = common
    del common
    resolved = ~np.isfinite(at.point.y)
    kinks = False
    for swept in (uniform, *others):
        resolved |= swept.slopes.resolved(at.function.outputs)
        kinks |= bool(swept.slopes.kinked.any())
    found = {k: InputTests(at, k, noise, resolved, kinks=kinks, flat=False, is_quick=True) for k in inputs}
    is_only = len(at.inputs) == 1

    def passes(swept: SweepTests, tests: Iterable[DotTest]) -> bool:
        """A test of all inputs that fails takes out the input that is most to blame."""
        if not (failed := _first_failure(list(found.values()), tests)):
            return True
        found.pop(0 if is_only else at.input_of(swept.most_to_blame(failed)), None)
        return False

    is_clear = passes(uniform, uniform.ordinary())
    while others and found:
        swept = others.pop()
        is_clear &= passes(swept, [swept.random(0 if is_only else None)[0]])
    del swept
    are_many = len(at.inputs) > FEW_INPUTS
    if found and (jointly or are_many):
        is_clear &= passes(uniform, chain([uniform.random()[0]], uniform.aligned()))
    needs_groups = False
    for k, tests in list(found.items()):
        if is_clear and (jointly or (are_many and tests.element_resolution <= BLIND)):
            continue
        own = uniform if is_only else _alone(at, k, noise, uniform.best_step)
        if own is None or not (blocks := _blocks_passed(tests, own)):
            del found[k]
        elif blocks < uniform.group_count and tests.element_resolution > BLIND:
            needs_groups = True
    if needs_groups:
        passes(uniform, uniform.groups())
    return found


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
        relative = sweep_steps(at, direction, [sweeps[0].best_step])
        noise = with_input_rounding(noise, relative)
        sweeps.append(SweepTests.of(at, relative, noise))
    return noise, sweeps


def _alone(at: Linearization, k: int, noise: Noise, first: float) -> SweepTests | None:
    """Input ``k`` from the step ``first`` up, until it bends. None if it is not like the others."""
    direction = at.only_input(k, at.uniform(1.0, at.stream.of("noise")))
    sweep: Sweep | None = None
    for step in (step for step in input_steps(at, k) if step >= first):
        row = sweep_steps(at, direction, [step])
        residual = typical(row.error[0] / noise.size)
        if 0 < residual < 1 / QUIETER:
            return None
        sweep = sweep.below(row) if sweep else row
        if residual > STRAIGHT:
            break
    assert sweep
    swept = SweepTests.of(at, sweep, noise)
    return None if swept.is_flat else swept


def _blocks_passed(tests: InputTests, own: SweepTests) -> int:
    """In how many blocks one input has passed its own tests; 0 if it has not."""
    test, blocks = own.random(tests.k)
    if _first_failure([tests], chain([test], own.aligned())):
        return 0
    del test
    targeted = targeted_tests(tests.at, tests.k, tests.noise, [own.best_step], tests.element_resolution)
    return blocks.agreeing * all(test.error_ratio <= 1 for _, test in targeted)


def _first_failure(found: Sequence[InputTests], tests: Iterable[DotTest]) -> DotTest | None:
    for test in tests:
        if not test.error_ratio <= 1:
            return test
        for each in found:
            each.note(test)
    return None
