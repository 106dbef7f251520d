"""Ops that read an array at given indices. Their gradients add up where an index repeats."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import KNOWN, Array
from optest.core.op import define_op
from optest.ops._arguments import axis_of, indices, ints, require, whole
from optest.ops._indexing import along_axis, index_list
from optest.ops._math import added_at
from optest.ops._precision import widened, widened_grad

_NO_PADDING = -1  # Paddle's padding_idx for "none"


@define_op("gather", ["X", "Index", "Axis?"], dtypes=KNOWN, exact=["Index", "Axis"])
@widened
def gather(x: Array, index: Array, axis_tensor: Array | None = None, *, axis: int = 0) -> Any:
    """The slices of x along `axis` that `Index` lists. It is 1-d or [n, 1]; a 0-d one drops the axis."""
    return x[_slices(x, index, ints("axis", axis_tensor, axis))]


@gather.backward
@widened_grad
def gather_grad(dout: Array, out: Array, x: Array, index: Array, axis_tensor: Any, *, axis: int) -> Any:
    return added_at(x.shape, _slices(x, index, ints("axis", axis_tensor, axis)), dout), None, None


@define_op("index_select", ["X", "Index"], dtypes=KNOWN, exact=["Index"])
@widened
def index_select(x: Array, index: Array, *, dim: int = 0) -> Any:
    """As `gather`, along `dim`."""
    return x[_slices(x, index, dim)]


@index_select.backward
@widened_grad
def index_select_grad(dout: Array, out: Array, x: Array, index: Array, *, dim: int) -> Any:
    return added_at(x.shape, _slices(x, index, dim), dout), None


def _slices(x: Array, index: Array, axis: Any) -> tuple[Any, ...]:
    require(x.ndim, "X must have at least one axis")
    along = axis_of(axis, x.ndim)
    return (slice(None),) * along + (index_list(index, x.shape[along], "Index"),)


@define_op("gather_nd", ["X", "Index"], dtypes=KNOWN, exact=["Index"])
@widened
def gather_nd(x: Array, index: Array) -> Any:
    """The parts of x whose leading coordinates are the rows of `Index`."""
    return x[None][_coordinates(x, index)]


@gather_nd.backward
@widened_grad
def gather_nd_grad(dout: Array, out: Array, x: Array, index: Array) -> Any:
    return added_at((1, *x.shape), _coordinates(x, index), dout)[0], None


def _coordinates(x: Array, index: Array) -> tuple[Array, ...]:
    """An index into ``x[None]``: the extra axis lets rows with no coordinate repeat all of ``x``."""
    fits = index.ndim and index.shape[-1] <= x.ndim
    require(fits, f"the last axis of Index {index.shape} must address leading axes of X {x.shape}")
    found = indices(index, np.array(x.shape[: index.shape[-1]], np.int64), "Index")
    return np.zeros(index.shape[:-1], np.int64), *np.moveaxis(found, -1, 0)


@define_op("take_along_axis", ["Input", "Index"], ["Result"], dtypes=KNOWN, exact=["Index"])
@widened
def take_along_axis(x: Array, index: Array, *, Axis: int) -> Any:
    """Input's elements with the coordinate on `Axis` replaced by `Index`, whose shape the result has."""
    return x.ravel()[along_axis(x, index, Axis)]


@take_along_axis.backward
@widened_grad
def take_along_axis_grad(dout: Array, out: Array, x: Array, index: Array, *, Axis: int) -> Any:
    return added_at((x.size,), along_axis(x, index, Axis), dout).reshape(x.shape), None


@define_op(
    "lookup_table_v2",
    ["Ids", "W"],
    dtypes=KNOWN,
    exact=["Ids"],
    ignored_attrs=["is_distributed", "is_sparse", "remote_prefetch"],
)
def lookup_table_v2(ids: Array, table: Array, *, padding_idx: int = _NO_PADDING) -> Any:
    """The rows of `W` that `Ids` name, with zeros for `padding_idx`. -1 means no padding."""
    real, rows = _rows(ids, table, padding_idx)
    result = np.zeros((*real.shape, table.shape[1]), table.dtype)
    result[real] = table[rows]
    return result


@lookup_table_v2.backward
@widened_grad
def lookup_table_v2_grad(dout: Array, out: Array, ids: Array, table: Array, *, padding_idx: int) -> Any:
    real, rows = _rows(ids, table, padding_idx)
    return None, added_at(table.shape, rows, dout[real])


def _rows(ids: Array, table: Array, padding_idx: int) -> tuple[Array, Array]:
    require(table.ndim == 2, f"W must be 2-d, but has shape {table.shape}")
    ids = whole(ids, "Ids")
    real = (ids != padding_idx) | (padding_idx == _NO_PADDING)
    return real, indices(ids[real], len(table), "Ids", from_end=False)
