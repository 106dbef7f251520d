"""Elements that reach separate outputs, and so can all be differenced in one go."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from optest.dtypes import Array
from optest.report.diagnosis.bench import Bench
from optest.report.diagnosis.budget import LARGE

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

    def total(self, values: Array) -> Array:
        return np.bincount(self.owner, values, len(self.elements))


def find_lanes(bench: Bench) -> Lanes:
    shape, outputs = bench.x.shape, bench.flat.y
    # For each batch axis of the input, the axis that follows it in each output.
    batch: dict[int, list[int | None]] = {}
    if _pointwise(bench):
        batch = {axis: [axis] * len(outputs.names) for axis in range(len(shape))}
    elif bench.x.size > SMALL_BATCH:
        for axis in range(len(shape)):
            if shape[axis] > 1 and (partners := _partners(bench, axis)):
                batch[axis] = partners
    owner = np.zeros(outputs.size, np.intp)
    for k, (part, out_shape) in enumerate(zip(outputs.parts, outputs.shapes, strict=True)):
        lane = np.zeros(out_shape, np.intp)
        for axis, partners in batch.items():
            if (partner := partners[k]) is not None:
                lane = lane * shape[axis] + _line(np.arange(shape[axis]), partner, len(out_shape))
        owner[part] = lane.reshape(-1).repeat((part.stop - part.start) // max(lane.size, 1))
    positions = np.moveaxis(np.arange(bench.x.size).reshape(shape), list(batch), range(len(batch)))
    return Lanes(positions.reshape(prod(shape[axis] for axis in batch), -1), owner)


def _touched(bench: Bench, mask: Array) -> list[Array]:
    """Which elements of each output change when only ``mask`` moves."""
    size = np.where(np.isfinite(bench.x) & (bench.x != 0), np.abs(bench.x), bench.scale)
    change = bench.shift(np.where(mask, STEP * size * bench.signs(), 0))
    return [view != 0 for view in bench.flat.y.views(change).values()]


def _pointwise(bench: Bench) -> bool:
    if bench.x.size <= SMALL_POINTWISE or any(shape != bench.x.shape for shape in bench.flat.y.shapes):
        return False
    masks = (half.reshape(bench.x.shape) for half in _halves(bench, bench.x.size))
    return all(not (touched & ~mask).any() for mask in masks for touched in _touched(bench, mask))


def _halves(bench: Bench, count: int) -> Iterator[Array]:
    """Sets of indices that part any two of a few, and most pairs of many."""
    few = count <= (FEW_IN_LARGE if bench.x.size >= LARGE else FEW)
    bits = [np.arange(count) >> bit & 1 == 0 for bit in range((count - 1).bit_length() if few else 1)]
    for half in bits if few else [*bits, bench.draws.signed(count) > 0]:
        yield from (half, ~half)


def _partners(bench: Bench, axis: int) -> list[int | None] | None:
    length, shapes = bench.x.shape[axis], bench.flat.y.shapes
    options = [[a for a, n in enumerate(shape) if n == length] for shape in shapes]
    reached = [False] * len(shapes)
    for chosen in _halves(bench, length) if any(options) else ():
        for k, touched in enumerate(_touched(bench, _line(chosen, axis, bench.x.ndim))):
            reached[k] |= bool(touched.any())
            options[k] = [a for a in options[k] if not (touched & ~_line(chosen, a, touched.ndim)).any()]
            if reached[k] and not options[k]:
                return None
    return (
        [axes[0] if r else None for axes, r in zip(options, reached, strict=True)] if any(reached) else None
    )


def _line(values: Array, axis: int, ndim: int) -> Array:
    return values.reshape([-1 if a == axis else 1 for a in range(ndim)])
