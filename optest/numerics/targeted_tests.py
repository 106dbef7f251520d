"""Under noise a random test sees only an error that is everywhere. These look where faults gather."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import HALF_NOISE
from optest.numerics.dot_test import DotTest
from optest.numerics.forward_noise import input_steps
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite
from optest.numerics.step_sweep import Noise, sweep_upwards
from optest.numerics.sweep_tests import SweepTests

# If the tests would miss an error of this size in one element, this many stretches get a spot check.
SPOT_RESOLUTION, SPOTS = 0.01, 24


def targeted_tests(
    at: Linearization, k: int, noise: Noise, step: float, element_resolution: float
) -> Iterator[tuple[SweepTests, DotTest]]:
    """The random tests of input ``k`` have reached ``element_resolution``, at ``step``."""

    def along(direction: Array) -> SweepTests:
        return SweepTests.of(
            at, sweep_upwards(at, at.only_inputs([k], direction), input_steps(at, k), step, noise), noise
        )

    stream, zero = at.stream.of("input tests"), at.gradient[at.function.inputs[k]] == 0
    if element_resolution > SPOT_RESOLUTION:
        directions = [_spots(at, k)]
        if zero.any() and not zero.all():  # a block that backward never wrote
            directions.insert(0, at.gradient == 0)
        for moved in directions:
            tests = along(at.uniform(1.0, stream) * moved)
            yield tests, tests.random(k, tests.sloped)[0]
            yield from ((tests, test) for test in tests.aligned(k))
            if moved is not directions[-1]:
                yield from ((tests, test) for test in tests.patterns())
    if noise.level > HALF_NOISE:  # a normalisation's forgotten term: a scaling, or a shift
        for direction in (finite(at.point.x).copy(), np.full_like(at.point.x, at.scales[k])):
            tests = along(at.held(direction))
            yield from ((tests, test) for test in tests.patterns())


def _spots(at: Linearization, k: int) -> Array:
    """Both ends of the input, and the steepest element of each stretch."""
    part, spots = at.function.inputs[k], np.zeros(at.point.x.size, bool)
    count = min(SPOTS, part.stop - part.start)
    for gradient, marks in zip(*(np.array_split(a[part], count) for a in (at.gradient, spots)), strict=True):
        marks[np.abs(gradient).argmax()] = True
    spots[[part.start, part.stop - 1]] = True
    return spots
