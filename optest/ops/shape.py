"""Ops that rearrange, repeat, pad or cut one array."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from optest.core.dtypes import KNOWN, Array
from optest.core.op import define_op
from optest.ops._arguments import Ints, axes_of, axis_of, ints, require, stretch
from optest.ops._math import unbroadcast
from optest.ops._precision import convert, widened, widened_grad

_WITH_XSHAPE = ["Out", "XShape"]
_BOUNDS = ["StartsTensor?", "EndsTensor?", "StartsTensorList[]?", "EndsTensorList[]?"]


@define_op(
    "reshape2", ["X", "Shape?", "ShapeTensor[]?"], _WITH_XSHAPE, dtypes=KNOWN, exact=["Shape", "ShapeTensor"]
)
@widened
def reshape2(
    x: Array, tensor: Array | None = None, tensors: list[Array] | None = None, *, shape: Ints = ()
) -> Any:
    """x in a new shape, where 0 copies x's size and -1 is inferred. `ShapeTensor` comes before `Shape`."""
    asked = ints("shape", tensors, tensor, shape)
    sizes = [x.shape[i] if size == 0 and i < x.ndim else size for i, size in enumerate(asked)]
    if x.size == 0 and 0 not in sizes and -1 not in sizes:
        sizes = asked  # only a literal 0 can describe an empty array
    known = math.prod(size for size in sizes if size != -1)
    fits = known > 0 and x.size % known == 0 if -1 in sizes else known == x.size
    valid = fits and sizes.count(-1) <= 1 and min(sizes, default=0) >= -1
    require(valid, f"cannot reshape X {x.shape} to {asked}")
    return x.reshape(sizes), _xshape(x)


@define_op("squeeze2", ["X"], _WITH_XSHAPE, dtypes=KNOWN)
@widened
def squeeze2(x: Array, *, axes: Ints = ()) -> Any:
    """x without those of `axes` that have size 1. Empty means all axes."""
    listed = [axis_of(axis, x.ndim) for axis in ints("axes", axes)] or range(x.ndim)
    return x.reshape([size for i, size in enumerate(x.shape) if size != 1 or i not in listed]), _xshape(x)


@define_op(
    "unsqueeze2",
    ["X", "AxesTensor?", "AxesTensorList[]?"],
    _WITH_XSHAPE,
    dtypes=KNOWN,
    exact=["AxesTensor", "AxesTensorList"],
)
@widened
def unsqueeze2(
    x: Array, tensor: Array | None = None, tensors: list[Array] | None = None, *, axes: Ints = ()
) -> Any:
    """x with axes of size 1, inserted one after another."""
    sizes = list(x.shape)
    for axis in ints("axes", tensors, tensor, axes):
        sizes.insert(axis_of(axis, len(sizes) + 1), 1)
    return x.reshape(sizes), _xshape(x)


@reshape2.backward
@unsqueeze2.backward
@widened_grad
def reshape2_grad(dout: tuple[Array, Array], out: Any, x: Array, tensor: Any, tensors: Any) -> Any:
    return dout[0].reshape(x.shape), None, None


@squeeze2.backward
@widened_grad
def squeeze2_grad(dout: tuple[Array, Array], out: Any, x: Array) -> Any:
    return dout[0].reshape(x.shape)


@define_op("transpose2", ["X"], _WITH_XSHAPE, dtypes=KNOWN, ignored_attrs=["data_format"])
@widened
def transpose2(x: Array, *, axis: Ints) -> Any:
    """x with its axes in the order `axis`."""
    order = axes_of(axis, x.ndim)
    require(len(order) == x.ndim, f"axis {axis} is no permutation of X's {x.ndim} axes")
    return x.transpose(order), _xshape(x)


@transpose2.backward
@widened_grad
def transpose2_grad(dout: tuple[Array, Array], out: Any, x: Array, *, axis: Ints) -> Any:
    return np.moveaxis(dout[0], range(x.ndim), axes_of(axis, x.ndim))


def _xshape(x: Array) -> Array:
    """Paddle's record of an input's shape, which holds no element."""
    return np.empty((0, *x.shape), x.dtype)


@define_op("flip", ["X"], dtypes=KNOWN)
@widened
def flip(x: Array, *, axis: Ints) -> Any:
    """x reversed along each of `axis`."""
    return np.flip(x, axes_of(axis, x.ndim))


@flip.backward
def flip_grad(dout: Array, out: Array, x: Array, *, axis: Ints) -> Any:
    return flip(dout, axis=axis)


@define_op(
    "tile",
    ["X", "RepeatTimes?", "repeat_times_tensor[]?"],
    dtypes=KNOWN,
    exact=["RepeatTimes", "repeat_times_tensor"],
)
@widened
def tile(
    x: Array, tensor: Array | None = None, tensors: list[Array] | None = None, *, repeat_times: Ints = ()
) -> Any:
    """NumPy's tile."""
    repeats = ints("repeat_times", tensor, tensors, repeat_times)
    require(min(repeats, default=0) >= 0, f"repeat_times {repeats} must not be negative")
    return np.tile(x, repeats)


@tile.backward
@widened_grad
def tile_grad(dout: Array, out: Array, x: Array, tensor: Any, tensors: Any) -> Any:
    sizes = (1,) * (dout.ndim - x.ndim) + x.shape
    copies = [n for full, size in zip(dout.shape, sizes, strict=True) for n in (full // max(size, 1), size)]
    one_copy = tuple(n for size in sizes for n in (1, size))
    return unbroadcast(dout.reshape(copies), one_copy).reshape(x.shape), None, None


@define_op(
    "expand_v2",
    ["X", "Shape?", "expand_shapes_tensor[]?"],
    dtypes=KNOWN,
    exact=["Shape", "expand_shapes_tensor"],
)
@widened
def expand_v2(
    x: Array, tensor: Array | None = None, tensors: list[Array] | None = None, *, shape: Ints = ()
) -> Any:
    """x broadcast to `shape`, where -1 keeps x's size."""
    asked = ints("shape", tensor, tensors, shape)
    sizes = (x.shape[i] if n == -1 and i >= -x.ndim else n for i, n in enumerate(asked, -len(asked)))
    return stretch(x, tuple(sizes), "X").copy()


@expand_v2.backward
@widened_grad
def expand_v2_grad(dout: Array, out: Array, x: Array, tensor: Any, tensors: Any) -> Any:
    return unbroadcast(dout, x.shape), None, None


@define_op("pad", ["X"], dtypes=KNOWN)
@widened
def pad(x: Array, *, paddings: Ints, pad_value: float = 0.0) -> Any:
    """x inside a border of `pad_value`. `paddings` is flat: before and after, for each axis."""
    widths = ints("paddings", paddings)
    valid = len(widths) == 2 * x.ndim and min(widths, default=0) >= 0
    require(valid, f"paddings must be {2 * x.ndim} sizes for X {x.shape}, none negative, not {widths}")
    sizes = [size + widths[2 * i] + widths[2 * i + 1] for i, size in enumerate(x.shape)]
    padded = np.full(sizes, convert(np.asarray(pad_value), x.dtype))
    padded[_interior(x, paddings)] = x
    return padded


@pad.backward
@widened_grad
def pad_grad(dout: Array, out: Array, x: Array, *, paddings: Ints) -> Any:
    return dout[_interior(x, paddings)]


def _interior(x: Array, paddings: Ints) -> tuple[slice, ...]:
    before = ints("paddings", paddings)[::2]
    return tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))


@define_op("slice", ["Input", *_BOUNDS], dtypes=KNOWN, exact=[slot.rstrip("[]?") for slot in _BOUNDS])
@widened
def slice_(
    x: Array,
    starts_tensor: Array | None = None,
    ends_tensor: Array | None = None,
    starts_list: list[Array] | None = None,
    ends_list: list[Array] | None = None,
    *,
    axes: Ints,
    starts: Ints = (),
    ends: Ints = (),
    infer_flags: Ints = (),
    decrease_axis: Ints = (),
) -> Any:
    """Python's slicing on each of `axes`. `decrease_axis` drops axes that are left with size 1."""
    part = x[_window(x, axes, (starts_tensor, starts_list, starts), (ends_tensor, ends_list, ends))]
    dropped = axes_of(decrease_axis, x.ndim)
    single = all(part.shape[axis] == 1 for axis in dropped)
    require(single, f"decrease_axis {decrease_axis} needs size 1, but the slice has shape {part.shape}")
    return part.squeeze(dropped)


@slice_.backward
@widened_grad
def slice_grad(
    dout: Array,
    out: Array,
    x: Array,
    starts_tensor: Array | None,
    ends_tensor: Array | None,
    starts_list: list[Array] | None,
    ends_list: list[Array] | None,
    *,
    axes: Ints,
    starts: Ints,
    ends: Ints,
) -> Any:
    window = _window(x, axes, (starts_tensor, starts_list, starts), (ends_tensor, ends_list, ends))
    dx = np.zeros_like(x)
    dx[window] = dout.reshape(x[window].shape)
    return dx, None, None, None, None


def _window(x: Array, axes: Ints, starts: tuple[Any, ...], ends: tuple[Any, ...]) -> tuple[slice, ...]:
    cut, first, last = axes_of(axes, x.ndim), ints("starts", *starts), ints("ends", *ends)
    require(
        len(cut) == len(first) == len(last), f"axes {axes}, starts {first} and ends {last} differ in length"
    )
    slices = dict(zip(cut, map(slice, first, last), strict=True))
    return tuple(slices.get(axis, slice(None)) for axis in range(x.ndim))


@define_op("tril_triu", ["X"], dtypes=KNOWN)
@widened
def tril_triu(x: Array, *, diagonal: int = 0, lower: bool = False) -> Any:
    """The upper triangle of the last two axes, or the lower one, with zeros elsewhere."""
    require(x.ndim >= 2, f"X must have at least 2 axes, but has shape {x.shape}")
    return np.tril(x, diagonal) if lower else np.triu(x, diagonal)


@tril_triu.backward
def tril_triu_grad(dout: Array, out: Array, x: Array, *, diagonal: int, lower: bool) -> Any:
    return tril_triu(dout, diagonal=diagonal, lower=lower)
