"""Reading and checking what a kernel is given: axes, indices, names, and tensors that override attrs."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from optest.core.dtypes import Array, DType, as_dtype, is_floating
from optest.core.errors import unknown

Ints: TypeAlias = int | Sequence[int]
Shape: TypeAlias = tuple[int, ...]

# Paddle's numbers for its dtypes.
DTYPE_CODES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
}
UNSET = -1
_CHANNELS_FIRST = ("NCHW", "NC", "NCL", "NCDHW", "AnyLayout")
_CHANNELS_LAST = ("NHWC", "NLC", "NDHWC")


def require(holds: Any, message: str) -> None:
    if not holds:
        raise ValueError(message)


def one_of(value: str, valid: Sequence[str], attr: str) -> str:
    if value not in valid:
        raise ValueError(unknown(attr, value, valid))
    return value


def channel_axis(layout: str, ndim: int) -> int:
    return ndim - 1 if one_of(layout, _CHANNELS_FIRST + _CHANNELS_LAST, "layout") in _CHANNELS_LAST else 1


def coded_dtype(code: Any, attr: str) -> DType:
    """The dtype with this number in Paddle. A dtype or its name stands for itself."""
    # Paddle's dtypes convert to numbers too, but not all of them to these.
    if not isinstance(code, Real | np.ndarray):
        return as_dtype(code)
    number, listing = np.asarray(code).item(), ", ".join(f"{n} ({name})" for n, name in DTYPE_CODES.items())
    require(number in DTYPE_CODES, f"{attr} is {code}, which is no dtype code. Valid: {listing}.")
    return as_dtype(DTYPE_CODES[number])


def whole(values: Any, what: str) -> Array:
    """``values`` as int64. Floats must hold whole numbers."""
    array = np.asarray(values)
    if is_floating(array.dtype):
        array = array.astype(np.float64)
        if (broken := ~np.isfinite(array) | (array != np.rint(array))).any():
            raise ValueError(f"{what} must hold whole numbers, but holds {array[broken][0]}")
    return array.astype(np.int64, copy=False)


def indices(values: Any, size: Any, what: str, *, from_end: bool = True) -> Array:
    """``values`` as positions in ``range(size)``. With ``from_end``, negative ones count from the end."""
    index = whole(values, what)
    if (outside := (index >= size) | (index < -size * from_end)).any():
        limit = np.broadcast_to(size, index.shape)[outside][0]
        raise ValueError(f"{what} holds {index[outside][0]}, which is out of range for size {limit}")
    return np.where(index < 0, index + size, index)


def ints(what: str, *sources: Any) -> list[int]:
    """The first source that is given (a tensor, a list of tensors, an attr) as a flat list."""
    for source in sources:
        if isinstance(source, list | tuple):
            if source:
                return [number for item in source for number in ints(what, item)]
        elif source is not None:
            return [int(number) for number in whole(source, what).flat]
    return []


def scalar(what: str, tensor: Array | None, attr: Any) -> Any:
    """The one value of ``tensor`` if it is given, otherwise ``attr``."""
    if tensor is None:
        return attr
    require(tensor.size == 1, f"{what} must hold one value, but has shape {tensor.shape}")
    return tensor.item()


def axis_of(axis: Any, ndim: int) -> int:
    """``axis`` counted from the front. A 0-d array has the axes of a 1-d one."""
    rank, found = max(ndim, 1), ints("axis", axis)
    require(len(found) == 1, f"axis must be one number, not {axis!r}")
    require(-rank <= found[0] < rank, f"axis {found[0]} is out of range [{-rank}, {rank - 1}] for {ndim}-d")
    return found[0] % rank


def axes_of(axes: Ints, ndim: int) -> Shape:
    """Distinct ``axes`` counted from the front, in a form that NumPy takes for 0-d arrays too."""
    found = tuple(axis_of(axis, ndim) for axis in ints("axis", axes))
    require(len({*found}) == len(found), f"axes {axes} name an axis twice")
    return found if ndim else ()


def reduced_axes(axes: Ints, ndim: int, reduce_all: bool) -> Shape:
    """The axes of a reduction, for which none means all."""
    return tuple(range(ndim)) if reduce_all else axes_of(axes, ndim) or tuple(range(ndim))


def broadcast_shape(**shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the shapes of {listing} do not broadcast") from None


def stretch(x: Array, shape: Shape, what: str) -> Array:
    try:
        return np.broadcast_to(x, shape)
    except ValueError:
        raise ValueError(f"{what} has shape {x.shape}, which does not broadcast to {shape}") from None
