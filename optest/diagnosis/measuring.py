"""The true gradient, element by element, from central differences of one element in each lane at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.errors import Errors
from optest.diagnosis.experiment import Experiment
from optest.diagnosis.lanes import Lanes
from optest.numerics.allowed_error import allowed_error
from optest.numerics.elements import CALLS_AN_ELEMENT
from optest.numerics.sizes import blocks, finite, typical
from optest.numerics.step_sweep import Slopes

# A gap of this many error estimates is not chance, even among a million elements.
SIGNIFICANT = 6.0
# An error estimate of this many times the noise is not rounding.
ROUGH = 8
# Such an estimate shows a kink if it is above this share of the slope.
KINK = 0.02
# How many times larger and smaller the other steps are than the first. Noise leaves a narrower range.
STEP_RATIO, NOISY_STEP_RATIO = 2**7, 8
# As a share of the input's scale.
LARGEST_STEP = 0.25
# Another step is worth its calls only if it may be this many times better.
BETTER = 8
# An error estimate below this share of the error that a formula may have needs no other step.
RESOLVED = 1 / 16


class Step(NamedTuple):
    """A share of the input's scale, or of each element that is not 0."""

    share: float
    is_relative: bool = False

    def at(self, x: Array, scale: float) -> Array:
        if not self.is_relative:
            return np.broadcast_to(self.share * scale, x.shape)
        size = np.abs(finite(x))
        return self.share * np.where(size > 0, size, scale)


class _Change(NamedTuple):
    """Of ``<cotangent, forward>`` over one step, with one value for each lane."""

    value: Array
    error: Array
    size: Array  # of the terms that make up the value
    rough_square: Array  # the square of the part of the error that is not rounding
    moved: Array  # whether any output changed


class Measurement:
    """Grows as columns are added. A column is one element of each lane."""

    def __init__(self, experiment: Experiment, lanes: Lanes, steps: list[Step] | None = None) -> None:
        self.experiment, self.lanes = experiment, lanes
        size = experiment.x.size
        self.truth = np.zeros(size, experiment.x.dtype)
        self.error = np.full(size, np.inf)
        self.size = np.zeros(size)  # of the terms that make up each element
        self.kink, self.flat = np.zeros((2, size), bool)
        self.steps = steps or _steps(experiment)
        self.calls = CALLS_AN_ELEMENT * (2 if experiment.x.dtype.kind == "c" else 1)  # for one column

    def add(self, columns: Sequence[int], calls: int) -> None:
        """Measure each column once, and the unresolved ones at other steps while ``calls`` last."""
        budget = self.experiment.flat.runner.budget
        stop = budget.spent + calls
        for turn, step in enumerate(self.steps):
            for column in columns:
                if not turn or (budget.spent + self.calls <= stop and self._is_unresolved(column)):
                    self._measure(column, step)

    def start(self, element: int) -> int:
        """Measure the column of ``element``, and put the step that suits it first."""
        column = int(np.argwhere(self.lanes.elements == element)[0, 1])
        best = 0
        for turn, step in enumerate(self.steps):
            before = self.error[element]
            # A wrong element that shows no slope may only need a larger step.
            if not turn or self._is_unresolved(column) or self.flat[element]:
                self._measure(column, step)
                best = turn if self.error[element] < before / BETTER else best
        self.steps.insert(0, self.steps.pop(best))
        return column

    @cached_property
    def overall(self) -> tuple[Array, Slopes]:
        """A random step of all elements, and the outputs' change over it."""
        step = self.steps[0].at(self.experiment.x, self.experiment.scale) * self.experiment.signs()
        return step, self.experiment.slopes(step)

    def rough(self, slopes: Slopes) -> Array:
        """The error estimates that are not rounding, and zeros for the others."""
        return np.where(slopes.changed & (slopes.error > ROUGH * self.experiment.noise.size), slopes.error, 0)

    def errors(self, witness: int | None) -> Errors:
        experiment, analytic = self.experiment, self.experiment.analytic.reshape(-1)
        usual, allowed = typical(np.abs(self.truth)), SIGNIFICANT * self.error
        for block in blocks(allowed.size):
            allowed[block] += allowed_error(experiment.at, experiment.k, self.size[block], 1, 0, usual)
        judged = np.isfinite(self.error) & ~self.kink
        wrong = judged & ~(np.abs(analytic - self.truth) <= allowed)
        if (ties := self._ties(wrong)).any():
            self.kink |= ties
            judged, wrong = judged & ~ties, wrong & ~ties
        undefined = ~np.isfinite(analytic)
        if witness is not None and undefined[witness]:
            wrong |= undefined & self.kink
        elif not np.isfinite(experiment.point.y).all():  # zero times an infinite output is no fault
            judged, wrong = judged & ~undefined, wrong & ~undefined
        if witness is not None:
            wrong[witness] = True
        arrays = (analytic, self.truth.copy(), allowed, wrong, judged)
        return Errors(*(array.reshape(experiment.x.shape) for array in arrays))

    def _ties(self, wrong: Array) -> Array:
        """In a three-way tie of a median no element has a slope of its own, yet one may take the gradient."""
        tied: Array = wrong & self.flat & np.isfinite(self.experiment.analytic.reshape(-1))
        if tied.any():
            _, which, counts = np.unique(self.experiment.x.ravel(), return_inverse=True, return_counts=True)
            tied &= counts[which] > 1
        if tied.any():
            slopes = self.overall[1]
            kinked = self.lanes.total(self.rough(slopes) > KINK * np.abs(slopes.value)) > 0
            tied[self.lanes.elements[~kinked]] = False
        return tied

    def _is_unresolved(self, column: int) -> bool:
        elements = self.lanes.elements[:, column]
        formula = self.experiment.at.tolerance.precision.formula_error
        goal = max(RESOLVED * formula, BETTER * self.experiment.accuracy)
        idle = self.flat[elements] & (self.experiment.analytic.reshape(-1)[elements] == 0)
        return bool((~(self.error[elements] <= goal * self.size[elements]) & ~idle).any())

    def _measure(self, column: int, kind: Step) -> None:
        experiment, elements = self.experiment, self.lanes.elements[:, column]
        step = kind.at(experiment.x.reshape(-1)[elements], experiment.scale)
        truth, error, size, rough, moved = self._along(elements, step)
        if experiment.x.dtype.kind == "c":
            other = self._along(elements, 1j * step)
            truth, rough, moved = truth + 1j * other.value, rough + other.rough_square, moved | other.moved
            error, size = np.hypot(error, other.error), np.hypot(size, other.size)
        kink = np.sqrt(rough) > KINK * size
        for values in (truth, error, size):
            values /= step
        for block in blocks(elements.size):
            some, old = elements[block], self.error[elements[block]]
            # A kink a little way off spoils only the larger steps.
            agrees = np.abs(truth[block] - self.truth[some]) <= SIGNIFICANT * (error[block] + old)
            kept = some[better := (agrees | self.kink[some]) & (error[block] < old)]
            self.truth[kept], self.error[kept] = truth[block][better], error[block][better]
            self.size[kept], self.kink[kept] = size[block][better], kink[block][better]
            self.flat[kept] = ~moved[block][better]

    def _along(self, elements: Array, step: Array) -> _Change:
        experiment, total = self.experiment, self.lanes.total
        direction = np.zeros_like(self.truth)
        direction[elements] = step
        slopes = experiment.slopes(direction)
        del direction
        rough = total(np.where(experiment.cotangent == 0, 0, experiment.cotangent * self.rough(slopes)) ** 2)
        # A slope may hide in the rounding of one of the outputs that did not change, not of all.
        weights = experiment.cotangent / np.sqrt(
            np.where(slopes.changed, 1, total(~slopes.changed)[self.lanes.owner])
        )
        return _Change(*slopes.project(weights, total), rough, total(slopes.changed) > 0)


def _steps(experiment: Experiment) -> list[Step]:
    """Steps of one size, steps in proportion to each element, and then larger and smaller ones."""
    share, ratio = experiment.noise.best_step, NOISY_STEP_RATIO if experiment.noise.is_rounded else STEP_RATIO
    steps = [
        Step(share),
        Step(share, True),
        Step(min(share * ratio, LARGEST_STEP)),
        Step(share / ratio, True),
    ]
    # Tiny or huge inputs may go into a function that bends on the scale of 1.
    return steps if 1 / ratio <= experiment.scale <= ratio else [*steps, Step(share / experiment.scale)]
