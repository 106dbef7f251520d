"""Backward rules of the primitives that read and write at indices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from optest.composite.namespace import prim
from optest.composite.rules._shared import at, conj, placed, unbroadcast, widened_grad, window, zeros_like
from optest.composite.traced import Traced
from optest.core.dtypes import FLOAT64
from optest.ops._arguments import axis_of


@prim.gather.composite_backward
def gather_rule(
    dout: Traced, out: Traced, x: Traced, index: Traced, axis_tensor: Traced | None, *, axis: int
) -> Any:
    axis = axis_of(prim.integers(axis_tensor, axis), x.ndim)
    shape = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    places = prim.expand_v2(prim.reshape(index, [index.size] + [1] * (x.ndim - axis - 1)), shape=shape)
    dx = prim.put_along_axis(zeros_like(x), places, prim.reshape(dout, shape), Axis=axis, Reduce="add")
    return dx, None, None


@prim.take_along_axis.composite_backward
def take_rule(dout: Traced, out: Traced, x: Traced, index: Traced, *, Axis: int) -> Any:
    return prim.put_along_axis(zeros_like(x), index, dout, Axis=Axis, Reduce="add"), None


@prim.put_along_axis.composite_backward
@widened_grad
def put_rule(
    dout: Traced,
    out: Traced,
    x: Traced,
    index: Traced,
    value: Traced,
    *,
    Axis: int,
    Reduce: str,
    Include_self: bool,
) -> Any:
    origin = (0,) * value.ndim
    # A value of the index's rank may be larger than the index.
    shape = tuple(map(min, value.shape, index.shape))
    part = window(value, origin, shape) if value.ndim == index.ndim else value
    places, put = _Places(index, Axis), prim.expand_v2(prim.astype(part, x.dtype), shape=index.shape)
    unwritten = places.combined("add", prim.constant(np.zeros(x.shape, np.int64)), 1) == 0
    stays = unwritten | bool(Include_self and Reduce != "assign")
    by_x, by_put = _slopes(Reduce, places, stays, x, put)
    dput = unbroadcast(places.read(dout) * by_put, part.shape)
    return prim.where(stays, dout * by_x, 0), None, placed(dput, origin, value.shape)


@dataclass(frozen=True)
class _Places:
    """Where ``put_along_axis`` writes."""

    index: Traced
    axis: int

    def read(self, x: Traced) -> Any:
        return prim.take_along_axis(x, self.index, Axis=self.axis)

    def combined(self, mode: str, x: Traced, put: Any) -> Any:
        return prim.put_along_axis(x, self.index, put, Axis=self.axis, Reduce=mode)

    def count(self, in_x: Traced, in_put: Any) -> Any:
        """For each place, how many of its terms are marked."""
        return self.combined("add", prim.astype(in_x, "int64"), in_put)


def _slopes(mode: str, places: _Places, stays: Traced, x: Traced, put: Traced) -> tuple[Any, Any]:
    """The slope of each place's result by x, where that stays, and by each value put there."""
    if mode == "add":
        return 1, 1
    if mode == "assign":
        order = prim.constant(np.arange(put.size).reshape(put.shape))
        return 1, places.read(
            places.combined(mode, prim.constant(np.zeros(x.shape, np.int64)), order)
        ) == order
    if mode in ("mul", "multiply"):
        return _products_of_others(places, prim.where(stays, at(x, FLOAT64), 1), at(put, FLOAT64))
    x_counts, put_counts = stays, prim.constant(True)
    if mode != "mean":
        best = places.combined(mode, prim.where(stays, x, -np.inf if mode == "amax" else np.inf), put)
        x_counts, put_counts = stays & (x == best), put == places.read(best)
    share = 1 / prim.astype(places.count(x_counts, put_counts), x.dtype)
    return prim.where(x_counts, share, 0), prim.where(put_counts, places.read(share), 0)


def _products_of_others(places: _Places, x: Traced, put: Traced) -> tuple[Traced, Traced]:
    product = places.combined("mul", prim.where(x == 0, 1, x), prim.where(put == 0, 1, put))
    zeros = places.count(x == 0, put == 0)
    # Its value is 0, but it has the slope of a lone zero among the others, which second order needs.
    zero_sum = places.combined("add", prim.where(x == 0, x, 0), prim.where(put == 0, put, 0))

    def without(term: Traced, product: Traced, zeros: Traced, zero_sum: Traced) -> Traced:
        zero = term == 0
        lone = prim.where(zeros - zero == 1, zero_sum - prim.where(zero, term, 0), 0)
        return conj(product / prim.where(zero, 1, term) * prim.where(zeros - zero == 0, 1, lone))

    sums = product, zeros, zero_sum
    return without(x, *sums), without(put, *map(places.read, sums))
