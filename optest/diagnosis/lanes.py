"""Elements that reach separate outputs, and so can be differenced together (Curtis, Powell and Reid)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.experiment import Experiment
from optest.numerics.linearization import LARGE

# Large enough to move a rounded output; only which outputs move is read.
STEP = 2.0**-6
# Up to this many indices are told apart for certain, at two calls a bit.
FEW, FEW_IN_LARGE = 256, 16
# Up to these sizes, finding the lanes of a pointwise op or of a batch costs more calls than it saves.
SMALL_POINTWISE, SMALL_BATCH = 15, 4


@dataclass(frozen=True)
class Lanes:
    """A batch of independent problems: the elements of a pointwise op, or the rows of a softmax."""

    elements: Array  # flat positions in the input, one row a lane
    owner: Array  # the lane of each packed output

    @classmethod
    def of_one(cls, experiment: Experiment, element: int) -> Lanes:
        return cls(np.array([[element]]), np.broadcast_to(0, experiment.cotangent.shape))

    def total(self, values: Array) -> Array:
        return np.bincount(self.owner, values, len(self.elements))


def find_lanes(experiment: Experiment) -> Lanes:
    shape, outputs = experiment.x.shape, experiment.flat.y
    # For each batch axis of the input, the axis that follows it in each output.
    batch: dict[int, list[int | None]] = {}
    if _pointwise(experiment):
        batch = {axis: [axis] * len(outputs.names) for axis in range(len(shape))}
    elif experiment.x.size > SMALL_BATCH:
        for axis in range(len(shape)):
            if shape[axis] > 1 and (partners := _partners(experiment, axis)):
                batch[axis] = partners
    owner = np.zeros(outputs.size, np.intp)
    for k, (part, out_shape) in enumerate(zip(outputs.parts, outputs.shapes, strict=True)):
        lane = np.zeros(out_shape, np.intp)
        for axis, partners in batch.items():
            if (partner := partners[k]) is not None:
                lane = lane * shape[axis] + _line(np.arange(shape[axis]), partner, len(out_shape))
        owner[part] = lane.reshape(-1).repeat((part.stop - part.start) // max(lane.size, 1))
    positions = np.moveaxis(np.arange(experiment.x.size).reshape(shape), list(batch), range(len(batch)))
    return Lanes(positions.reshape(prod(shape[axis] for axis in batch), -1), owner)


def _touched(experiment: Experiment, mask: Array) -> list[Array]:
    """Which elements of each output change when only ``mask`` moves."""
    size = np.where(np.isfinite(experiment.x) & (experiment.x != 0), np.abs(experiment.x), experiment.scale)
    change = experiment.shift(np.where(mask, STEP * size * experiment.signs(), 0))
    return [view != 0 for view in experiment.flat.y.views(change).values()]


def _pointwise(experiment: Experiment) -> bool:
    alike = all(shape == experiment.x.shape for shape in experiment.flat.y.shapes)
    if experiment.x.size <= SMALL_POINTWISE or not alike:
        return False
    masks = (half.reshape(experiment.x.shape) for half in _halves(experiment, experiment.x.size))
    return all(not (touched & ~mask).any() for mask in masks for touched in _touched(experiment, mask))


def _halves(experiment: Experiment, count: int) -> Iterator[Array]:
    """Sets of indices that part any two of a few, and most pairs of many."""
    few = count <= (FEW_IN_LARGE if experiment.x.size >= LARGE else FEW)
    bits = [np.arange(count) >> bit & 1 == 0 for bit in range((count - 1).bit_length() if few else 1)]
    for half in bits if few else [*bits, experiment.stream.signed(count) > 0]:
        yield from (half, ~half)


def _partners(experiment: Experiment, axis: int) -> list[int | None] | None:
    """If ``axis`` is a batch axis, its counterpart in each output, or None for one that does not change."""
    length, shapes = experiment.x.shape[axis], experiment.flat.y.shapes
    options = [[a for a, n in enumerate(shape) if n == length] for shape in shapes]
    reached = [False] * len(shapes)
    for chosen in _halves(experiment, length) if any(options) else ():
        for k, touched in enumerate(_touched(experiment, _line(chosen, axis, experiment.x.ndim))):
            reached[k] |= bool(touched.any())
            options[k] = [a for a in options[k] if not (touched & ~_line(chosen, a, touched.ndim)).any()]
            if reached[k] and not options[k]:
                return None
    return (
        [axes[0] if r else None for axes, r in zip(options, reached, strict=True)] if any(reached) else None
    )


def _line(values: Array, axis: int, ndim: int) -> Array:
    return values.reshape([-1 if a == axis else 1 for a in range(ndim)])
