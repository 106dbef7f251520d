"""The true gradient, element by element, from central differences of one element in each lane at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.errors import Errors
from optest.diagnosis.experiment import Experiment
from optest.diagnosis.lanes import Lanes
from optest.numerics.allowed_error import allowed_error
from optest.numerics.elements import CALLS_AN_ELEMENT
from optest.numerics.sizes import finite, typical
from optest.numerics.step_sweep import Slopes

# A gap of this many error estimates is not chance, even among a million elements.
SIGNIFICANT = 6.0
# An error estimate this many times the noise is not rounding. Above this share of the slope it shows a kink.
ROUGH, KINK = 8, 0.02
# The ratio to the other steps tried. Noise leaves a narrower range, which ends at this share of the input.
STEP_RATIO, NOISY_STEP_RATIO, LARGEST_STEP = 2**7, 8, 0.25
# Another step is worth its calls only if it may be this many times better.
BETTER = 8
# An error estimate below this share of the error that a formula may have needs no other step.
RESOLVED = 1 / 16


class Measurement:
    """Grows as columns are added. A column is one element of each lane."""

    def __init__(self, experiment: Experiment, lanes: Lanes) -> None:
        self.experiment, self.lanes = experiment, lanes
        size = experiment.x.size
        self.truth = np.zeros(size, experiment.x.dtype)
        self.error = np.full(size, np.inf)
        self.size = np.zeros(size)  # of the terms that make up each element
        self.kink, self.flat = np.zeros((2, size), bool)
        self.steps = _steps(experiment)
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
        step = self.steps[0].reshape(self.experiment.x.shape) * self.experiment.signs()
        return step, self.experiment.slopes(step)

    def rough(self, slopes: Slopes) -> Array:
        """The error estimates that are not rounding, and zeros for the others."""
        return np.where(slopes.changed & (slopes.error > ROUGH * self.experiment.noise.size), slopes.error, 0)

    def errors(self, witness: int | None) -> Errors:
        experiment, analytic = self.experiment, self.experiment.analytic.reshape(-1)
        usual = typical(np.abs(self.truth))
        allowed = allowed_error(experiment.at, experiment.k, self.size, 1, 0, usual)
        allowed = SIGNIFICANT * self.error + allowed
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
        suspects: Array = wrong & self.flat & np.isfinite(self.experiment.analytic.reshape(-1))
        if suspects.any():
            _, which, counts = np.unique(self.experiment.x.ravel(), return_inverse=True, return_counts=True)
            suspects &= counts[which] > 1
        if suspects.any():
            slopes = self.overall[1]
            kinked = self.lanes.total(self.rough(slopes) > KINK * np.abs(slopes.value)) > 0
            suspects[self.lanes.elements[~kinked]] = False
        return suspects

    def _is_unresolved(self, column: int) -> bool:
        elements = self.lanes.elements[:, column]
        formula = self.experiment.at.tolerance.precision.formula_error
        goal = max(RESOLVED * formula, BETTER * self.experiment.accuracy)
        idle = self.flat[elements] & (self.experiment.analytic.reshape(-1)[elements] == 0)
        return bool((~(self.error[elements] <= goal * self.size[elements]) & ~idle).any())

    def _measure(self, column: int, steps: Array) -> None:
        experiment, total, elements = self.experiment, self.lanes.total, self.lanes.elements[:, column]
        truth, step = np.zeros(elements.size, self.truth.dtype), steps[elements]
        error, rough, size, moved = np.zeros((4, step.size))
        for unit in (1, 1j) if truth.dtype.kind == "c" else (1,):
            direction = np.zeros_like(self.truth)
            direction[elements] = unit * step
            slopes = experiment.slopes(direction)
            # A slope may hide in the rounding of one of the outputs that did not change, not of all.
            still = np.where(slopes.changed, 1, total(~slopes.changed)[self.lanes.owner])
            found = slopes.project(experiment.cotangent / np.sqrt(still), total)
            truth, error, size = truth + unit * found[0], np.hypot(error, found[1]), np.hypot(size, found[2])
            weighted = np.where(experiment.cotangent == 0, 0, experiment.cotangent * self.rough(slopes))
            rough += total(weighted**2)
            moved += total(slopes.changed)
        truth, error, old = truth / step, error / step, self.error[elements]
        # A kink a little way off spoils only the larger steps.
        agrees = self.kink[elements] | (np.abs(truth - self.truth[elements]) <= SIGNIFICANT * (error + old))
        kept = elements[better := agrees & (error < old)]
        self.truth[kept], self.error[kept] = truth[better], error[better]
        self.size[kept] = (size / step)[better]
        self.kink[kept], self.flat[kept] = (np.sqrt(rough) > KINK * size)[better], moved[better] == 0


def _steps(experiment: Experiment) -> list[Array]:
    """Steps of one size, steps in proportion to each element, and then larger and smaller ones."""
    share, ratio = experiment.noise.best_step, NOISY_STEP_RATIO if experiment.noise.is_rounded else STEP_RATIO
    own = np.abs(finite(experiment.x.reshape(-1)))
    even = np.broadcast_to(share * experiment.scale, own.shape)
    relative = np.where(own > 0, share * own, even)
    steps = [even, relative, even * min(ratio, LARGEST_STEP / share), relative / ratio]
    # Tiny or huge inputs may go into a function that bends on the scale of 1.
    return steps if 1 / ratio <= experiment.scale <= ratio else [*steps, np.broadcast_to(share, own.shape)]
