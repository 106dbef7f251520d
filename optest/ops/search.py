"""Ops that find the largest or smallest elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import BOOL, Array
from optest.core.op import define_op
from optest.ops._arguments import UNSET, axis_of, coded_dtype, require, scalar, whole
from optest.ops._indexing import along_axis
from optest.ops._math import added_at
from optest.ops._precision import REALS, widened, widened_grad

_INT64 = 3  # its dtype code


@define_op("top_k_v2", ["X", "K?"], ["Out", "Indices"], dtypes=REALS, exact=["K"])
@widened
def top_k_v2(
    x: Array,
    k_tensor: Array | None = None,
    *,
    k: int = 1,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Any:
    """The k largest or smallest elements and their int64 indices, always sorted. The first of a tie wins."""
    index = _top(x, int(whole(scalar("K", k_tensor, k), "k")), axis, largest)
    return x.ravel()[along_axis(x, index, axis)], index


@top_k_v2.backward
@widened_grad
def top_k_v2_grad(
    dout: tuple[Array, Array], out: tuple[Array, Array], x: Array, k_tensor: Any, *, axis: int
) -> Any:
    return added_at((x.size,), along_axis(x, out[1], axis), dout[0]).reshape(x.shape), None


def _top(x: Array, k: int, axis: int, largest: bool) -> Array:
    axis = axis_of(axis, x.ndim)
    rows = np.atleast_1d(x).swapaxes(axis, -1)
    size = rows.shape[-1]
    require(0 <= k <= size and (k or x.ndim), f"k is {k}, but axis {axis} of X {x.shape} has size {size}")
    if largest:  # negating would break unsigned integers and move NaN
        order = size - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    index: Array = order[..., :k].swapaxes(axis, -1).astype(np.int64)
    return index if x.ndim else index.reshape(())


@define_op("arg_max", ["X"], dtypes=(*REALS, BOOL))
@widened
def arg_max(
    x: Array, *, axis: int, keepdims: bool = False, flatten: bool = False, dtype: int = _INT64
) -> Any:
    """The index of the first maximum along `axis`, or in all of x if `flatten`. `dtype` is a dtype code."""
    index_dtype = coded_dtype(_INT64 if dtype == UNSET else dtype, "dtype")
    require(index_dtype in (np.int32, np.int64), f"dtype must be 2 (int32) or 3 (int64), not {dtype}")
    along = None if flatten else axis_of(axis, x.ndim)
    if not x.ndim:
        return np.zeros((), index_dtype)
    require(x.size if along is None else x.shape[along], f"X {x.shape} holds no element to choose")
    return np.argmax(x, along, keepdims=keepdims).astype(index_dtype)
