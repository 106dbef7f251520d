"""Reductions over some or all axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import BOOL, FLOATS, KNOWN, Array, is_floating
from optest.core.op import define_op
from optest.ops._arguments import UNSET, Ints, Shape, coded_dtype, reduced_axes, require
from optest.ops._math import average, count, divide, kept, peak, probabilities, total
from optest.ops._precision import NUMBERS, REALS, convert, double, widened, widened_grad
from optest.ops._products import product, products_of_others


@define_op("reduce_sum", ["X"], dtypes=KNOWN)
def reduce_sum(
    x: Array,
    *,
    dim: Ints = (0,),
    keep_dim: bool = False,
    reduce_all: bool = False,
    in_dtype: int = UNSET,
    out_dtype: int = UNSET,
) -> Any:
    """The sum over `dim`, or over all axes if that is empty. bool and int32 give int64; `out_dtype` casts."""
    x = np.asarray(x)
    axes = reduced_axes(dim, x.ndim, reduce_all)
    if out_dtype == UNSET:
        return _sum(x.astype(np.int64) if x.dtype in (BOOL, np.int32) else x, axes=axes, keepdims=keep_dim)
    dtype = coded_dtype(out_dtype, "out_dtype")
    terms = (
        double(x if is_floating(x.dtype) else x.astype(float)) if is_floating(dtype) else convert(x, dtype)
    )
    return convert(_sum(terms, axes=axes, keepdims=keep_dim), dtype)


_sum = widened(total)


@reduce_sum.backward
@widened_grad
def reduce_sum_grad(dout: Array, out: Array, x: Array, *, dim: Ints, reduce_all: bool) -> Any:
    if not is_floating(out.dtype):
        return np.zeros_like(x)
    return _spread(dout, x, reduced_axes(dim, x.ndim, reduce_all))


@define_op("reduce_mean", ["X"], dtypes=NUMBERS)
@widened
def reduce_mean(
    x: Array,
    *,
    dim: Ints = (0,),
    keep_dim: bool = False,
    reduce_all: bool = False,
    in_dtype: int = UNSET,
    out_dtype: int = UNSET,
) -> Any:
    """The mean over axes as in `reduce_sum`. Integers truncate. The dtype attrs change nothing."""
    return _mean(x, reduced_axes(dim, x.ndim, reduce_all), keep_dim)


@reduce_mean.backward
@widened_grad
def reduce_mean_grad(dout: Array, out: Array, x: Array, *, dim: Ints, reduce_all: bool) -> Any:
    axes = reduced_axes(dim, x.ndim, reduce_all)
    return _spread(dout / count(x, axes), x, axes)


@define_op("mean", ["X"], dtypes=NUMBERS)
@widened
def mean(x: Array) -> Any:
    """The mean of all elements, 0-d."""
    return _mean(x, tuple(range(x.ndim)), False)


@mean.backward
@widened_grad
def mean_grad(dout: Array, out: Array, x: Array) -> Any:
    return np.full(x.shape, dout / x.size)


@define_op("reduce_max", ["X"], dtypes=(*REALS, BOOL))
@widened
def reduce_max(
    x: Array,
    *,
    dim: Ints = (0,),
    keep_dim: bool = False,
    reduce_all: bool = False,
    in_dtype: int = UNSET,
    out_dtype: int = UNSET,
) -> Any:
    """The maximum over axes as in `reduce_sum`. Ties share the gradient. The dtype attrs change nothing."""
    return x.max(_filled_axes(x, dim, reduce_all), keepdims=keep_dim)


@reduce_max.backward
@widened_grad
def reduce_max_grad(dout: Array, out: Array, x: Array, *, dim: Ints, reduce_all: bool) -> Any:
    axes = reduced_axes(dim, x.ndim, reduce_all)
    return _shared(dout, x == x.max(axes, keepdims=True), axes)


@define_op("reduce_min", ["X"], dtypes=(*REALS, BOOL))
@widened
def reduce_min(
    x: Array,
    *,
    dim: Ints = (0,),
    keep_dim: bool = False,
    reduce_all: bool = False,
    in_dtype: int = UNSET,
    out_dtype: int = UNSET,
) -> Any:
    """The minimum, otherwise as `reduce_max`."""
    return x.min(_filled_axes(x, dim, reduce_all), keepdims=keep_dim)


@reduce_min.backward
@widened_grad
def reduce_min_grad(dout: Array, out: Array, x: Array, *, dim: Ints, reduce_all: bool) -> Any:
    axes = reduced_axes(dim, x.ndim, reduce_all)
    return _shared(dout, x == x.min(axes, keepdims=True), axes)


@define_op("reduce_prod", ["X"], dtypes=NUMBERS)
@widened
def reduce_prod(
    x: Array,
    *,
    dim: Ints = (0,),
    keep_dim: bool = False,
    reduce_all: bool = False,
    in_dtype: int = UNSET,
    out_dtype: int = UNSET,
) -> Any:
    """The product over axes as in `reduce_sum`, in x's dtype. The dtype attrs change nothing."""
    return product(double(x), reduced_axes(dim, x.ndim, reduce_all), keep_dim)


@reduce_prod.backward
@widened_grad
def reduce_prod_grad(dout: Array, out: Array, x: Array, *, dim: Ints, reduce_all: bool) -> Any:
    axes = reduced_axes(dim, x.ndim, reduce_all)
    return kept(dout, x, axes) * products_of_others(double(x), axes).conj()


@define_op("logsumexp", ["X"], dtypes=FLOATS)
@widened
def logsumexp(x: Array, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Any:
    """log(sum(exp(x))) over `axis`, or over all axes if that is empty."""
    axes = reduced_axes(axis, x.ndim, reduce_all)
    shift = peak(x, axes)
    result = shift + np.log(total(np.exp(x - shift), axes))
    return result if keepdim else result.squeeze(axes)


@logsumexp.backward
@widened_grad
def logsumexp_grad(dout: Array, out: Array, x: Array, *, axis: Ints, reduce_all: bool) -> Any:
    axes = reduced_axes(axis, x.ndim, reduce_all)
    return kept(dout, x, axes) * probabilities(x, axes)


def _mean(x: Array, axes: Shape, keepdims: bool) -> Array:
    if is_floating(x.dtype):
        return average(x, axes, keepdims)
    sums = np.asarray(x.sum(axes, keepdims=keepdims))
    return divide(sums, sums.dtype.type(count(x, axes))).astype(x.dtype)


def _spread(dout: Array, x: Array, axes: Shape) -> Array:
    return np.broadcast_to(kept(dout, x, axes), x.shape).copy()


def _filled_axes(x: Array, dim: Ints, reduce_all: bool) -> Shape:
    axes = reduced_axes(dim, x.ndim, reduce_all)
    require(count(x, axes), f"X has shape {x.shape}, so axes {list(axes)} hold no element to choose")
    return axes


def _shared(dout: Array, winners: Array, axes: Shape) -> Array:
    return np.where(winners, kept(dout, winners, axes) / winners.sum(axes, keepdims=True), 0)
