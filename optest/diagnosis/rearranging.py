"""The ways in which kernels put right values in wrong places."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from optest.core.dtypes import Array

Move = Callable[[Array], Array]

# The axes, counted from the last, that are tried: enough for NCHW.
MOST_AXES = 4


def moves(label: str, values: Array) -> Iterator[tuple[str, Move]]:
    """Ways to mend a result that has the right values, each with the cause that it would show."""
    for words, move in rearrangements(values.shape):
        yield f"the values are in the wrong places: {label} is right once it is {words}", move
    if values.dtype.kind == "c":
        yield f"{label} is the conjugate of the true one", np.conj


def rearrangements(shape: tuple[int, ...]) -> Iterator[tuple[str, Move]]:
    """Moves that keep the shape, each with words that read after "is"."""
    axes = long_axes(shape)
    for a, b in combinations(axes, 2):
        which = "transposed" if len(shape) == 2 else f"transposed (axes {a} and {b})"
        if shape[a] == shape[b]:
            yield which, partial(np.swapaxes, axis1=a, axis2=b)
        else:
            yield f"{which} and reshaped back", partial(_swap_and_reshape, a=a, b=b)
            yield f"reshaped to the other order and {which}", partial(_reshape_and_swap, a=a, b=b)
    for axis in axes:
        yield f"reversed along axis {axis}", partial(np.flip, axis=axis)
    if len(axes) > 1:
        yield f"reversed along axes {axes[-2]} and {axes[-1]}", partial(np.flip, axis=tuple(axes[-2:]))
    for axis in axes:
        for shift in (1, -1) if shape[axis] > 2 else ():
            yield f"rolled by {shift} along axis {axis}", partial(np.roll, shift=shift, axis=axis)


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > 1][-MOST_AXES:]


def _swap_and_reshape(array: Array, a: int, b: int) -> Array:
    return array.swapaxes(a, b).reshape(array.shape)


def _reshape_and_swap(array: Array, a: int, b: int) -> Array:
    return array.reshape(array.swapaxes(a, b).shape).swapaxes(a, b)
