"""The true gradient, element by element, from differences."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.errors import Errors
from optest.diagnosis.experiment import Change, Experiment
from optest.diagnosis.lanes import Lanes
from optest.numerics.sizes import finite, typical

# A gap of this many bars is not chance, even among a million elements.
BARS = 6.0
# An element whose bar is above this share of its slope, and is not rounding, is on a kink.
KINK = 0.02
# Backward's formula may take this many roundings.
ROUNDINGS = 16
# In float64: about the cube root of eps, as a share of the input, and the ratio to the other steps tried.
STEP, STEP_RATIO = 2.0**-17, 2**7
# Noise leaves a narrower range of useful steps, which ends at this share of the input.
NOISY_STEP_RATIO, LARGEST_STEP = 8, 0.25
# Another step is preferred only if it is this many times sharper.
SHARPER = 8
# A bar below this share of the error that a formula may have needs no other step.
SHARP = 1 / 16
# The calls of one central stencil.
STENCIL_CALLS = 4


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
        self.calls = STENCIL_CALLS * (2 if experiment.x.dtype.kind == "c" else 1)  # for one column

    def add(self, columns: Sequence[int], calls: int) -> None:
        """Measure each column once, and the blunt ones at other steps while ``calls`` last."""
        stop = self.experiment.flat.runner.budget.spent + calls
        for turn, step in enumerate(self.steps):
            for column in columns:
                if not turn or (
                    self.experiment.flat.runner.budget.spent + self.calls <= stop and self._blunt(column)
                ):
                    self._measure(column, step)

    def start(self, element: int) -> int:
        """Measure the column of ``element``, and put the step that suits it first."""
        column = int(np.argwhere(self.lanes.elements == element)[0, 1])
        best = 0
        for turn, step in enumerate(self.steps):
            before = self.error[element]
            # A wrong element that shows no slope may only need a larger step.
            if not turn or self._blunt(column) or self.flat[element]:
                self._measure(column, step)
                best = turn if self.error[element] < before / SHARPER else best
        self.steps.insert(0, self.steps.pop(best))
        return column

    @cached_property
    def overall(self) -> tuple[Array, Change]:
        """A random step of all elements, and the outputs' change over it."""
        step = self.steps[0].reshape(self.experiment.x.shape) * self.experiment.signs()
        return step, self.experiment.change(step)

    def errors(self, witness: int | None) -> Errors:
        experiment, tolerance = self.experiment, self.experiment.at.tolerance
        analytic = experiment.analytic.reshape(-1)
        usual = typical(np.abs(self.truth))
        allowed = BARS * self.error + 2 * tolerance.precision.formula_error * self.size + tolerance.absolute
        allowed += np.minimum(
            tolerance.precision.formula_error * usual, tolerance.precision.tail_error * self.size
        )
        allowed += tolerance.relative * np.maximum(self.size, usual)
        # A slope such as 1 - y * y loses the last bits of 1, however small it is.
        allowed += (
            ROUNDINGS * experiment.backward_eps * (self.size + min(float(np.abs(self.truth).max()), 1.0))
        )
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
            _, which, counts = np.unique(
                self.experiment.x.reshape(-1), return_inverse=True, return_counts=True
            )
            suspects &= counts[which] > 1
        if suspects.any():
            change = self.overall[1]
            kinked = self.lanes.total(change.rough > KINK * np.abs(change.value)) > 0
            suspects[self.lanes.elements[~kinked]] = False
        return suspects

    def _blunt(self, column: int) -> bool:
        elements = self.lanes.elements[:, column]
        goal = max(SHARP * self.experiment.formula_error, SHARPER * self.experiment.precision)
        idle = self.flat[elements] & (self.experiment.analytic.reshape(-1)[elements] == 0)
        return bool((~(self.error[elements] <= goal * self.size[elements]) & ~idle).any())

    def _measure(self, column: int, steps: Array) -> None:
        experiment, total, elements = self.experiment, self.lanes.total, self.lanes.elements[:, column]
        step = steps[elements]
        truth = np.zeros(step.size, self.truth.dtype)
        variance, rough, size, moved = np.zeros((4, step.size))
        for unit in (1, 1j) if truth.dtype.kind == "c" else (1,):
            direction = np.zeros_like(self.truth)
            direction[elements] = unit * step
            change = experiment.change(direction)
            terms = experiment.cotangent * change.value
            truth += unit * total(terms)
            size += total(terms**2)
            moved += total(change.moved)
            rough += total(np.where(experiment.cotangent == 0, 0, experiment.cotangent * change.rough) ** 2)
            variance += total(
                np.where(experiment.cotangent == 0, 0, experiment.cotangent * change.error) ** 2
            )
            # A slope may hide in the rounding of an output that did not move.
            still = ~change.moved
            variance += total(still * (experiment.cotangent * experiment.noise.quantum) ** 2) / np.maximum(
                total(still), 1
            )
        truth, bar, size = truth / step, np.sqrt(variance) / step, np.sqrt(size) / step
        kink = np.sqrt(rough) / step > KINK * size
        old, was_kink = self.error[elements], self.kink[elements]
        # A kink a little way off spoils only the larger steps.
        agrees = was_kink | (np.abs(truth - self.truth[elements]) <= BARS * (bar + old))
        better = agrees & (bar < old)
        kept = elements[better]
        self.truth[kept], self.error[kept] = truth[better], bar[better]
        self.size[kept] = np.maximum(size, np.abs(truth))[better]
        self.kink[kept], self.flat[kept] = kink[better], moved[better] == 0


def _steps(experiment: Experiment) -> list[Array]:
    """Steps of one size, steps in proportion to each element, and then larger and smaller ones."""
    share, ratio = (
        (experiment.noise.level ** (1 / 3), NOISY_STEP_RATIO) if experiment.noisy else (STEP, STEP_RATIO)
    )
    own = np.abs(finite(experiment.x.reshape(-1)))
    even = np.broadcast_to(share * experiment.scale, own.shape)
    relative = np.where(own > 0, share * own, even)
    steps = [even, relative, even * min(ratio, LARGEST_STEP / share), relative / ratio]
    # Tiny or huge inputs may go into a function that bends on the scale of 1.
    return steps if 1 / ratio <= experiment.scale <= ratio else [*steps, np.broadcast_to(share, own.shape)]
