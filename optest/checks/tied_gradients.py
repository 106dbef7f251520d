"""Strict ties against a reference: however tied elements share a gradient, its sum is the reference's."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core.dtypes import Array
from optest.core.precision import FP64
from optest.core.result import Failed, Failure
from optest.numerics.jitter import FINE
from optest.numerics.packing import Packing
from optest.numerics.sizes import finite, typical
from optest.numerics.streams import Stream

# An element is tied if its gradient jumps by this share of itself. The sum over a tie is wrong if it is off
# by the same share of the largest such jump: sharing wrongly is a gross error.
GROSS = 0.25
# Pairs of points a few roundings away. What they do to a sum is allowed so many times.
PAIRS, MARGIN = 4, 2


def check_tied_gradients(subject: Evaluation, truth: Evaluation, source: str, stream: Stream) -> None:
    """Both are gradients for one cotangent. Raises ``Failed``."""
    if truth.accuracy is not FP64 or any(a.dtype.kind == "c" for a in subject.values.values()):
        return
    packing = Packing(truth.point.inputs, truth.values)
    x, due, actual = (packing.pack(arrays) for arrays in (truth.point.inputs, truth.values, subject.values))
    values, group, counts = np.unique(x, return_inverse=True, return_counts=True)
    if counts.max(initial=0) < 2:
        return

    def change(moved: Array) -> Array:
        found = truth.at(replace(truth.point, inputs=truth.point.inputs | packing.unpack(moved)))
        return finite(packing.pack(found) - due) if found else np.zeros(x.size)

    def sums(of: Array) -> Array:
        return np.bincount(group, finite(of), values.size)

    # These moves break ties, and are too small to cross any other kink.
    step = FINE * (np.abs(finite(x)) + (typical(x) or 1) * (x == 0)) * stream.signed(x.size)
    jumps = np.maximum(np.abs(change(x + step)), np.abs(change(x - step)))
    jumps *= (jumps > GROSS * np.abs(finite(due))) & (jumps > FINE**0.5 * typical(due)) & (counts[group] > 1)
    largest, precision = np.zeros(values.size), subject.precision
    np.maximum.at(largest, group, jumps)
    gap = np.abs(sums(actual - due))
    allowed = GROSS * largest + precision.gradient_error * sums(np.abs(due) + typical(due))
    # Moving equal values alike keeps their tie, but not a kink at their value, such as relu's at 0.
    size = (np.abs(finite(values)) + (typical(x) or 1)) * precision.kink_distance
    for _ in range(PAIRS):
        if not ((largest > 0) & (gap > allowed)).any():
            return
        shift = (size * stream.signed(values.size))[group]
        allowed += MARGIN * np.maximum(*(np.abs(sums(change(x + side))) for side in (shift, -shift)))
    for wrong in np.flatnonzero((largest > 0) & (gap > allowed)):
        name, index, _ = packing.locate(int(np.argmax(jumps * (group == wrong))))
        figures = sums(actual)[wrong], sums(due)[wrong], allowed[wrong]
        raise Failed(tie_failure(Failure("formula", "", name, index, *figures, source, at=values[wrong])))


def tie_failure(failure: Failure) -> Failure:
    summary = f"the gradients of tied elements of {failure.tensor} do not add up to their common slope"
    note = "Both values are sums over the tied elements. Share a tie, or give it to one element."
    return replace(failure, summary=summary, notes=(note,), evidence=None)
