"""The true gradient, element by element, from differences."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from optest.dtypes import Array
from optest.numerics.sampling import finite, typical
from optest.report.diagnosis.bench import Bench, Change
from optest.report.diagnosis.errors import Errors
from optest.report.diagnosis.lanes import Lanes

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

    def __init__(self, bench: Bench, lanes: Lanes) -> None:
        self.bench, self.lanes = bench, lanes
        size = bench.x.size
        self.truth = np.zeros(size, bench.x.dtype)
        self.bar = np.full(size, np.inf)
        self.size = np.zeros(size)  # of the terms that make up each element
        self.kink, self.flat = np.zeros((2, size), bool)
        self.steps = _steps(bench)
        self.calls = STENCIL_CALLS * (2 if bench.x.dtype.kind == "c" else 1)  # for one column

    def add(self, columns: Sequence[int], calls: int) -> None:
        """Measure each column once, and the blunt ones at other steps while ``calls`` last."""
        stop = self.bench.budget.spent + calls
        for turn, step in enumerate(self.steps):
            for column in columns:
                if not turn or (self.bench.budget.spent + self.calls <= stop and self._blunt(column)):
                    self._measure(column, step)

    def start(self, element: int) -> int:
        """Measure the column of ``element``, and put the step that suits it first."""
        column = int(np.argwhere(self.lanes.elements == element)[0, 1])
        best = 0
        for turn, step in enumerate(self.steps):
            before = self.bar[element]
            # A wrong element that shows no slope may only need a larger step.
            if not turn or self._blunt(column) or self.flat[element]:
                self._measure(column, step)
                best = turn if self.bar[element] < before / SHARPER else best
        self.steps.insert(0, self.steps.pop(best))
        return column

    @cached_property
    def overall(self) -> tuple[Array, Change]:
        """A random step of all elements, and the outputs' change over it."""
        step = self.steps[0].reshape(self.bench.x.shape) * self.bench.signs()
        return step, self.bench.change(step)

    def errors(self, witness: int | None) -> Errors:
        bench, tolerance = self.bench, self.bench.site.tolerance
        claimed = bench.claimed.reshape(-1)
        usual = typical(np.abs(self.truth))
        allowed = BARS * self.bar + 2 * tolerance.formula * self.size + tolerance.absolute
        allowed += np.minimum(tolerance.formula * usual, tolerance.tail * self.size)
        allowed += tolerance.relative * np.maximum(self.size, usual)
        # A slope such as 1 - y * y loses the last bits of 1, however small it is.
        allowed += ROUNDINGS * bench.backward_eps * (self.size + min(float(np.abs(self.truth).max()), 1.0))
        judged = np.isfinite(self.bar) & ~self.kink
        wrong = judged & ~(np.abs(claimed - self.truth) <= allowed)
        if (ties := self._ties(wrong)).any():
            self.kink |= ties
            judged, wrong = judged & ~ties, wrong & ~ties
        undefined = ~np.isfinite(claimed)
        if witness is not None and undefined[witness]:
            wrong |= undefined & self.kink
        elif not np.isfinite(bench.point.y).all():  # zero times an infinite output is no fault
            judged, wrong = judged & ~undefined, wrong & ~undefined
        if witness is not None:
            wrong[witness] = True
        arrays = (claimed, self.truth.copy(), allowed, wrong, judged)
        return Errors(*(array.reshape(bench.x.shape) for array in arrays))

    def _ties(self, wrong: Array) -> Array:
        """In a three-way tie of a median no element has a slope of its own, yet one may take the gradient."""
        suspects: Array = wrong & self.flat & np.isfinite(self.bench.claimed.reshape(-1))
        if suspects.any():
            _, which, counts = np.unique(self.bench.x.reshape(-1), return_inverse=True, return_counts=True)
            suspects &= counts[which] > 1
        if suspects.any():
            change = self.overall[1]
            kinked = self.lanes.total(change.rough > KINK * np.abs(change.value)) > 0
            suspects[self.lanes.elements[~kinked]] = False
        return suspects

    def _blunt(self, column: int) -> bool:
        elements = self.lanes.elements[:, column]
        goal = max(SHARP * self.bench.site.tolerance.formula, SHARPER * self.bench.precision)
        idle = self.flat[elements] & (self.bench.claimed.reshape(-1)[elements] == 0)
        return bool((~(self.bar[elements] <= goal * self.size[elements]) & ~idle).any())

    def _measure(self, column: int, steps: Array) -> None:
        bench, total, elements = self.bench, self.lanes.total, self.lanes.elements[:, column]
        step = steps[elements]
        truth = np.zeros(step.size, self.truth.dtype)
        variance, rough, size, moved = np.zeros((4, step.size))
        for unit in (1, 1j) if truth.dtype.kind == "c" else (1,):
            direction = np.zeros_like(self.truth)
            direction[elements] = unit * step
            change = bench.change(direction)
            terms = bench.w * change.value
            truth += unit * total(terms)
            size += total(terms**2)
            moved += total(change.moved)
            rough += total(np.where(bench.w == 0, 0, bench.w * change.rough) ** 2)
            variance += total(np.where(bench.w == 0, 0, bench.w * change.bar) ** 2)
            # A slope may hide in the rounding of an output that did not move.
            still = ~change.moved
            variance += total(still * (bench.w * bench.noise.quantum) ** 2) / np.maximum(total(still), 1)
        truth, bar, size = truth / step, np.sqrt(variance) / step, np.sqrt(size) / step
        kink = np.sqrt(rough) / step > KINK * size
        old, was_kink = self.bar[elements], self.kink[elements]
        # A kink a little way off spoils only the larger steps.
        agrees = was_kink | (np.abs(truth - self.truth[elements]) <= BARS * (bar + old))
        better = agrees & (bar < old)
        kept = elements[better]
        self.truth[kept], self.bar[kept] = truth[better], bar[better]
        self.size[kept] = np.maximum(size, np.abs(truth))[better]
        self.kink[kept], self.flat[kept] = kink[better], moved[better] == 0


def _steps(bench: Bench) -> list[Array]:
    """Steps of one size, steps in proportion to each element, and then larger and smaller ones."""
    share, ratio = (bench.noise.level ** (1 / 3), NOISY_STEP_RATIO) if bench.noisy else (STEP, STEP_RATIO)
    own = np.abs(finite(bench.x.reshape(-1)))
    even = np.broadcast_to(share * bench.scale, own.shape)
    relative = np.where(own > 0, share * own, even)
    steps = [even, relative, even * min(ratio, LARGEST_STEP / share), relative / ratio]
    # Tiny or huge inputs may go into a function that bends on the scale of 1.
    return steps if 1 / ratio <= bench.scale <= ratio else [*steps, np.broadcast_to(share, own.shape)]
