"""Where the wrong elements are, in a tensor too large to measure: by dot-product tests of whole parts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.errors import Errors
from optest.diagnosis.measuring import Measurement
from optest.diagnosis.regions import Region, borders, box, run
from optest.numerics.allowed_error import CONFIRMED, allowed_error
from optest.numerics.sizes import finite, norm, typical

# Outputs on kinks are left out of a test, as long as they are this few.
MOST_KINKS = 0.25
# A test sums many outputs, so an error of even this share of an output's change spoils it (empirical).
SLIGHT_KINK = 8e-5


def left_out(measurement: Measurement) -> Array:
    """The packed outputs that a test ignores, because they are on kinks."""
    slopes, noisy = measurement.overall[1], measurement.experiment.noise.is_rounded
    usual = np.abs(slopes.value) + np.median(np.abs(slopes.value))
    kinked: Array = ~(measurement.rough(slopes) <= SLIGHT_KINK * usual) & (not noisy) | np.isinf(slopes.error)
    return kinked if kinked.mean() <= MOST_KINKS else np.zeros_like(kinked)


class SubsetTest:
    """A dot-product test of any set of elements, for two calls."""

    def __init__(self, measurement: Measurement) -> None:
        self.experiment = experiment = measurement.experiment
        (self.step, slopes), kinked = measurement.overall, left_out(measurement)
        self.cotangent = np.where(kinked, 0, experiment.cotangent)
        self.analytic = experiment.vjp(self.cotangent) if kinked.any() else experiment.analytic
        self.error = np.where(self.cotangent == 0, 0, self.cotangent * slopes.error)

    def gap(self, mask: Array) -> tuple[float, float]:
        """How far the gradient of these elements is off along a random step, and how far it may be."""
        experiment, terms = self.experiment, (self.analytic[mask].conj() * self.step[mask]).real
        if not np.isfinite(terms).all():
            return np.inf, 0.0
        step = np.where(mask, self.step, 0)
        change = (experiment.shift(step) - experiment.shift(-step)) / 2
        allowed = allowed_error(experiment.at, experiment.k, np.abs(self.analytic[mask])) * np.abs(step[mask])
        limit = CONFIRMED * (norm(self.error[change != 0]) + norm(allowed))
        return abs(float(np.dot(self.cotangent, finite(change)) - terms.sum())), limit

    def clean(self, mask: Array, errors: Errors) -> bool:
        """Whether these elements are right: the test passes, and would not if they had such errors."""
        if not mask.any():
            return True
        gap, limit = self.gap(mask)
        error = errors.actual - errors.expected if errors.finite else errors.expected
        one = typical(np.abs(error[errors.wrong] * self.step[errors.wrong])) or np.inf
        # Beside one huge element, all the others may be off by the same share and add up to less.
        every = errors.relative * norm(np.abs(self.analytic[mask] * self.step[mask]))
        return gap <= limit < one / 2 and limit <= every / 2


def enclose(test: SubsetTest, errors: Errors, guess: Region | None) -> Region | None:
    """A region outside which all is right. ``errors`` has the wrong elements found so far."""
    wrong = errors.wrong
    name, shape = test.experiment.name, wrong.shape

    def holds(region: Region) -> bool:
        return not (wrong & ~region.mask).any() and test.clean(~region.mask, errors)

    # The edges of a block are worth finding exactly.
    if guess and not guess.solid and holds(guess):
        return guess
    ranges = [range(length) for length in shape]
    for axis, length in enumerate(shape):
        used = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(length, -1).any(1))

        def spares(low: int, high: int, axis: int = axis, length: int = length) -> bool:
            return holds(box(name, shape, [*ranges[:axis], range(low, length - high), *ranges[axis + 1 :]]))

        low = largest(partial(spares, high=0), int(used[0]))
        ranges[axis] = range(low, length - largest(partial(spares, low), length - 1 - int(used[-1])))
    hull = box(name, shape, ranges)
    inside = np.flatnonzero(hull.mask)
    if inside.size == wrong.size:
        return next(filter(holds, borders(name, shape)), None)
    if inside[0] + inside.size == wrong.size:  # a tail, which may start within a row
        start = int(inside[0])
        most = int(wrong.argmax()) - start
        start += largest(lambda n: holds(run(name, shape, start + n, wrong.size)), most)
        if len(shape) == 1 or start % shape[-1]:
            return run(name, shape, start, wrong.size)
    return hull


def largest(test: Callable[[int], bool], most: int) -> int:
    """By bisection, the largest count up to ``most`` that passes. Both ends are likely, so they go first."""
    if not most or not test(1):
        return 0
    if most == 1 or test(most):
        return most
    low, high = 1, most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if test(middle) else (low, middle)
    return low
