"""Ops that write into a copy of an array at given indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import KNOWN, Array
from optest.core.op import define_op
from optest.ops._arguments import one_of, require, stretch
from optest.ops._indexing import along_axis, index_list, last_writes
from optest.ops._math import added_at, unbroadcast
from optest.ops._precision import NUMBERS, double, widened, widened_grad

_COMBINE: dict[str, np.ufunc] = {
    "assign": np.add,  # of a single term
    "add": np.add,
    "mean": np.add,
    "mul": np.multiply,
    "multiply": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}


@define_op("scatter", ["X", "Ids", "Updates"], dtypes=KNOWN, exact=["Ids"])
@widened
def scatter(x: Array, ids: Array, updates: Array, *, overwrite: bool = True) -> Any:
    """x with the rows `Ids` replaced: by the last of their updates, or without `overwrite` by their sum."""
    rows, new = _rows(x, ids, updates, "Ids")
    counted = last_writes(rows) | (not overwrite)
    result = x.copy()
    result[rows] = added_at(x.shape, rows[counted], new[counted])[rows]
    return result


@scatter.backward
@widened_grad
def scatter_grad(dout: Array, out: Array, x: Array, ids: Array, updates: Array, *, overwrite: bool) -> Any:
    rows, _ = _rows(x, ids, updates, "Ids")
    dx, dnew = dout.copy(), dout[rows]
    dx[rows] = 0
    dnew[~last_writes(rows) & bool(overwrite)] = 0
    return dx, None, _updates_grad(dnew, ids, updates)


@define_op("scatter_add", ["Ref", "Index", "Updates"], dtypes=NUMBERS, exact=["Index"])
@widened
def scatter_add(ref: Array, index: Array, updates: Array) -> Any:
    """`Ref` with the rows of `Updates` added to the rows `Index`."""
    return ref + added_at(ref.shape, *_rows(ref, index, updates, "Index"))


@scatter_add.backward
@widened_grad
def scatter_add_grad(dout: Array, out: Array, ref: Array, index: Array, updates: Array) -> Any:
    rows, _ = _rows(ref, index, updates, "Index")
    return dout, None, _updates_grad(dout[rows], index, updates)


def _rows(x: Array, ids: Array, updates: Array, what: str) -> tuple[Array, Array]:
    """The addressed rows and their updates. As in Paddle, updates beyond the last index are unused."""
    require(x.ndim, "cannot scatter into a 0-d array")
    rows, new = index_list(ids, len(x), what).ravel(), updates if ids.ndim else updates[None]
    fits = new.ndim == x.ndim and new.shape[1:] == x.shape[1:] and len(new) >= len(rows)
    require(fits, f"Updates {updates.shape} must hold a row {x.shape[1:]} for each of {what} {ids.shape}")
    return rows, new[: len(rows)]


def _updates_grad(dnew: Array, ids: Array, updates: Array) -> Array:
    grad = np.zeros_like(updates)
    (grad if ids.ndim else grad[None])[: len(dnew)] = dnew
    return grad


@define_op("put_along_axis", ["Input", "Index", "Value"], ["Result"], dtypes=KNOWN, exact=["Index"])
@widened
def put_along_axis(
    x: Array, index: Array, value: Array, *, Axis: int, Reduce: str = "assign", Include_self: bool = True
) -> Any:
    """Write `Value` where `take_along_axis` reads. `Reduce` is assign, add, mul, mean, amax or amin."""
    places, terms, _ = _terms(x, index, value, Axis, Reduce, Include_self)
    result = _combined(_COMBINE[Reduce], places, terms, x.size)
    if Reduce == "mean":
        counts = np.bincount(places, minlength=x.size)
        result = result // counts.astype(x.dtype) if x.dtype.kind in "iu" else result / counts
    return result.reshape(x.shape)


@put_along_axis.backward
@widened_grad
def put_along_axis_grad(
    dout: Array,
    out: Array,
    x: Array,
    index: Array,
    value: Array,
    *,
    Axis: int,
    Reduce: str,
    Include_self: bool,
) -> Any:
    places, terms, used = _terms(x, index, value, Axis, Reduce, Include_self)
    grads = np.zeros(len(used), terms.dtype)
    grads[used] = dout.ravel()[places] * _slopes(Reduce, places, terms, x.size)
    dx, dput = grads[: x.size].reshape(x.shape), grads[x.size :].reshape(index.shape)
    dvalue = np.zeros_like(value)
    corner = _corner(value, index)
    dvalue[corner] = unbroadcast(dput, value[corner].shape)
    return dx, None, dvalue


def _terms(
    x: Array, index: Array, value: Array, axis: int, mode: str, include_self: bool
) -> tuple[Array, Array, Array]:
    """What is combined: each term's flat place, the terms, and which of x's and the put values they are."""
    one_of(mode, list(_COMBINE), "Reduce")
    ordered = mode not in ("amax", "amin") or x.dtype.kind != "c"
    require(ordered, f"Reduce={mode!r} needs real values, not {x.dtype}")
    targets = along_axis(x, index, axis).ravel()
    values = stretch(value[_corner(value, index)], index.shape, "Value").astype(x.dtype)
    stays = np.ones(x.size, bool)
    stays[targets] = include_self and mode != "assign"
    used = np.concatenate([stays, last_writes(targets) if mode == "assign" else np.ones(len(targets), bool)])
    places, terms = np.concatenate([np.arange(x.size), targets]), np.concatenate([x.ravel(), values.ravel()])
    return places[used], double(terms[used]), used


def _corner(value: Array, index: Array) -> tuple[Any, ...]:
    """The part of ``value`` that is put: one of the index's rank may be larger than the index."""
    return (*map(slice, index.shape), ...) if value.ndim == index.ndim else (...,)


def _combined(combine: np.ufunc, places: Array, terms: Array, size: int) -> Array:
    """For each place, its terms combined. Every place has at least one."""
    order = np.argsort(places, kind="stable")
    return combine.reduceat(terms[order], np.searchsorted(places[order], np.arange(size)), dtype=terms.dtype)


def _slopes(mode: str, places: Array, terms: Array, size: int) -> Any:
    """The derivative of each place's result by each of its terms."""
    combine = _COMBINE[mode]
    if combine is np.add:
        return 1 / np.bincount(places)[places] if mode == "mean" else 1
    if combine is np.multiply:
        zero, nonzero = terms == 0, np.where(terms == 0, 1, terms)
        others = _combined(combine, places, nonzero, size)[places] / nonzero
        return np.where(np.bincount(places, zero)[places] > zero, 0, others).conj()
    wins = terms == _combined(combine, places, terms, size)[places]
    return wins / np.bincount(places, wins)[places]
