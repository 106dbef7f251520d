"""Ops between one array and a list of arrays."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from optest.core.dtypes import KNOWN, Array
from optest.core.op import define_op
from optest.ops._arguments import Ints, axis_of, ints, require
from optest.ops._precision import promoted, widened, widened_grad


@define_op("concat", ["X[]", "AxisTensor?"], dtypes=KNOWN, exact=["AxisTensor"])
@promoted
def concat(xs: list[Array], axis_tensor: Array | None = None, *, axis: int = 0) -> Any:
    """The arrays joined along an existing axis."""
    shapes = [x.shape for x in xs]
    require(xs and xs[0].ndim, f"X must hold arrays with at least one axis, not shapes {shapes}")
    axis = axis_of(ints("axis", axis_tensor, axis), xs[0].ndim)
    rest = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    require(len(rest) == 1, f"the shapes {shapes} of X may differ along axis {axis} only")
    return np.concatenate(xs, axis)


@concat.backward
@widened_grad
def concat_grad(dout: Array, out: Array, xs: list[Array], axis_tensor: Array | None, *, axis: int) -> Any:
    axis = axis_of(ints("axis", axis_tensor, axis), dout.ndim)
    return _pieces(dout, [x.shape[axis] for x in xs], axis), None


@define_op(
    "split",
    ["X", "AxisTensor?", "SectionsTensorList[]?"],
    ["Out[]"],
    dtypes=KNOWN,
    exact=["AxisTensor", "SectionsTensorList"],
)
@widened
def split(
    x: Array,
    axis_tensor: Array | None = None,
    section_tensors: list[Array] | None = None,
    *,
    sections: Ints = (),
    num: int = 0,
    axis: int = 0,
) -> Any:
    """x cut into pieces of the sizes `sections`, of which one may be -1, or else into `num` equal ones."""
    require(x.ndim, "X must have at least one axis")
    axis = axis_of(ints("axis", axis_tensor, axis), x.ndim)
    length, asked = x.shape[axis], ints("sections", section_tensors, sections)
    if not asked:
        require(num > 0 and length % num == 0, f"cannot split size {length} into num={num} equal parts")
        return _pieces(x, [length // num] * num, axis)
    sizes = [length - sum(asked) - 1 if size == -1 else size for size in asked]
    valid = asked.count(-1) <= 1 and min(sizes) >= 0 and sum(sizes) == length
    require(valid, f"cannot split size {length} into sections {asked}")
    return _pieces(x, sizes, axis)


@split.backward
@widened_grad
def split_grad(
    dout: list[Array], out: Any, x: Array, axis_tensor: Array | None, section_tensors: Any, *, axis: int
) -> Any:
    return np.concatenate(dout, axis_of(ints("axis", axis_tensor, axis), x.ndim)), None, None


@define_op("stack", ["X[]"], ["Y"], dtypes=KNOWN)
@promoted
def stack(xs: list[Array], *, axis: int = 0) -> Any:
    """Arrays of one shape, joined along a new axis."""
    shapes = [x.shape for x in xs]
    require(len({*shapes}) == 1, f"X must hold arrays of one shape, not {shapes}")
    return np.stack(xs, axis_of(axis, xs[0].ndim + 1))


@stack.backward
@widened_grad
def stack_grad(dout: Array, out: Array, xs: list[Array], *, axis: int) -> Any:
    return list(np.moveaxis(dout, axis, 0))


def _pieces(x: Array, sizes: list[int], axis: int) -> list[Array]:
    return np.split(x, list(accumulate(sizes[:-1])), axis)
