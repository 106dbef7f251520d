"""An op that gives values with their indices, such as top-k, may list equal values in any order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core.dtypes import Array


@dataclass(frozen=True)
class TiedOrder:
    note: str | None  # a weakness, where their order may have been promised


def tied_indices(run: Evaluation, name: str, expected: Array) -> TiedOrder | None:
    """Whether the output ``name`` and ``expected`` differ, but index the same values of an input.

    Another output must hold those values: that shows that these integers are indices, and along which axis.
    """
    actual = run.outs[name]
    others = [out for other, out in run.outs.items() if other != name and out.shape == actual.shape]
    for source, axis, picked in same_picks(run, name, expected):
        if any(_equal(picked, other.reshape(picked.shape)) for other in others):
            # A stable sort has one order, and a maximum most often means the first. Top-k has no rule.
            has_rule = picked.shape[axis] in (1, run.point.inputs[source].shape[axis])
            note = f"{name} breaks the ties of {source} otherwise than expected, and was let pass"
            return TiedOrder(note if has_rule else None)
    return None


def same_picks(run: Evaluation, name: str, expected: Array) -> Iterator[tuple[str, int, Array]]:
    """Each input and axis along which both, as indices, pick the same values; and those values."""
    actual = run.outs[name]
    if actual.dtype.kind not in "iu" or expected.dtype.kind not in "iu" or np.array_equal(actual, expected):
        return
    for source, array in run.point.inputs.items():
        for axis, shape in _axes(array.shape, actual.shape):
            ours, theirs = (_taken(array, indices.reshape(shape), axis) for indices in (actual, expected))
            if ours is not None and theirs is not None and _equal(ours, theirs):
                yield source, axis, ours


def _axes(source: tuple[int, ...], indices: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each axis that the indices may run along, and their shape with that axis kept."""
    for axis in range(len(source)):
        shape = indices if len(indices) == len(source) else (*indices[:axis], 1, *indices[axis:])
        if len(shape) == len(source) and (*shape[:axis], source[axis], *shape[axis + 1 :]) == source:
            yield axis, shape


def _taken(array: Array, indices: Array, axis: int) -> Array | None:
    """None unless the indices are in range, and name no element twice."""
    in_range = indices.min() >= 0 and indices.max() < array.shape[axis]
    is_valid = in_range and np.diff(np.sort(indices, axis), axis=axis).all()
    return np.take_along_axis(array, indices.astype(np.intp), axis) if is_valid else None


def _equal(a: Array, b: Array) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())
