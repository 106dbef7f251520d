"""Running sums and products."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import Array
from optest.core.op import define_op
from optest.ops._arguments import axis_of
from optest.ops._math import accumulator, times
from optest.ops._precision import NUMBERS, double, widened, widened_grad
from optest.ops._products import discounted_sums, running_product, shifted


@define_op("cumsum", ["X"], dtypes=NUMBERS)
@widened
def cumsum(
    x: Array, *, axis: int = -1, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Any:
    """The running sum, in x's dtype. `exclusive` leaves out the current element; `flatten` gives 1-d."""
    return _running_sum(x.ravel() if flatten else x, -1 if flatten else axis, exclusive, reverse)


@cumsum.backward
@widened_grad
def cumsum_grad(
    dout: Array, out: Array, x: Array, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Any:
    return _running_sum(dout, -1 if flatten else axis, exclusive, not reverse).reshape(x.shape)


@define_op("cumprod", ["X"], dtypes=NUMBERS)
@widened
def cumprod(x: Array, *, dim: int = -1, exclusive: bool = False, reverse: bool = False) -> Any:
    """The running product along `dim`, in x's dtype. `exclusive` leaves out the current element."""
    products = running_product(_rows(double(x), dim, reverse))
    return _restored(shifted(products, 1) if exclusive else products, x, dim, reverse)


@cumprod.backward
@widened_grad
def cumprod_grad(dout: Array, out: Array, x: Array, *, dim: int, exclusive: bool, reverse: bool) -> Any:
    factors, douts = _rows(double(x).conj(), dim, reverse), _rows(dout, dim, reverse)
    if exclusive:
        douts = shifted(douts[..., ::-1], 0)[..., ::-1]
    grads = times(shifted(running_product(factors), 1), discounted_sums(douts, factors))
    return _restored(grads, x, dim, reverse)


def _running_sum(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    sums = np.cumsum(_rows(x, axis, reverse), -1, accumulator(x))
    return _restored(shifted(sums, 0) if exclusive else sums, x, axis, reverse)


def _rows(x: Array, axis: int, reverse: bool) -> Array:
    """``x`` arranged so that the scan runs forward along the last axis."""
    rows = np.atleast_1d(x).swapaxes(axis_of(axis, x.ndim), -1)
    return rows[..., ::-1] if reverse else rows


def _restored(rows: Array, x: Array, axis: int, reverse: bool) -> Array:
    return (rows[..., ::-1] if reverse else rows).swapaxes(axis_of(axis, x.ndim), -1).reshape(x.shape)
