"""Array arithmetic that several families share."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from optest.core.dtypes import FLOAT64, Array, DType, is_floating, with_precision
from optest.ops._arguments import Shape

# In float64, erfc is 2 below this range and 0 above it.
_ERFC_RANGE = (-6, 28)
# With table entries this close, a Gauss rule of four points is exact to rounding between them.
_ERFC_ENTRIES_PER_UNIT, _GAUSS_POINTS = 256, 4


def accumulator(x: Array) -> DType:
    """The dtype for long sums and products of ``x``. NumPy sums pairwise along one axis only."""
    return with_precision(x.dtype, FLOAT64) if is_floating(x.dtype) else x.dtype


def total(x: Array, axes: Shape, keepdims: bool = True) -> Array:
    return np.asarray(x.sum(axes, accumulator(x), keepdims=keepdims), x.dtype)


def count(x: Array, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def average(x: Array, axes: Shape, keepdims: bool = True) -> Array:
    return np.asarray(x.sum(axes, accumulator(x), keepdims=keepdims) / count(x, axes), x.dtype)


def kept(reduced: Array, x: Array, axes: Shape) -> Array:
    """A reduction of ``x`` with its reduced axes back in place, so that it broadcasts against ``x``."""
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def unbroadcast(grad: Array, shape: Shape) -> Array:
    """Sum ``grad`` over the axes along which an array of ``shape`` was broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != grad.shape[axis])
    return (total(grad, axes) if axes else grad).reshape(shape)


def scalar_grad(grad: Array, tensor: Array | None) -> Array | None:
    """The gradient of a one-value tensor that overrides an attr, from each element's share."""
    return None if tensor is None else unbroadcast(grad, ()).reshape(tensor.shape)


def added_at(shape: Shape, index: Any, values: Array) -> Array:
    """Zeros with ``values`` added at ``index``, repeats included: the transpose of ``x[index]``."""
    result = np.zeros(shape, accumulator(values))
    np.add.at(result, index, values.astype(result.dtype, copy=False))
    return result


def times(a: Any, b: Any) -> Array:
    """``a * b``, where a zero wins over a factor that overflowed."""
    product = a * b
    return np.where(((a == 0) & np.isinf(b)) | ((b == 0) & np.isinf(a)), 0, product)


def divide(x: Array, y: Any) -> Array:
    """``x / y``. Integers truncate toward zero, as in C."""
    if np.result_type(x, y).kind not in "iu":
        return np.asarray(x / y)
    if not np.all(y):
        raise ValueError("integer division by zero")
    return np.asarray((x - np.fmod(x, y)) // y)


def power(x: Array, y: Any) -> Array:
    """``x ** y``. An integer to a negative power truncates toward zero."""
    if np.result_type(x, y).kind not in "iu":
        return np.asarray(x**y)
    return np.asarray(np.where(y < 0, x ** (y % 2) * (np.abs(x) == 1), x ** np.abs(y)))


def power_slopes(x: Array, y: Any) -> tuple[Array, Array]:
    """The derivatives of ``x ** y`` by ``x`` and by ``y``. The second is 0 where ``x`` has no logarithm."""
    has_log = x != 0 if x.dtype.kind == "c" else ~(x <= 0)
    return np.where(y == 0, 0, y * x ** (y - 1)), np.where(has_log, x**y * np.log(x), 0)


def logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def log1p_exp(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def peak(x: Array, axes: Shape) -> Array:
    """What to subtract before ``exp``: the maximum, or 0 where that is not finite."""
    highest = np.max(x, axes, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(highest), highest, 0)


def probabilities(logits: Array, axes: Shape) -> Array:
    weights = np.exp(logits - peak(logits, axes))
    return np.asarray(weights / total(weights, axes))


def log_probabilities(logits: Array, axes: Shape) -> Array:
    shifted = logits - peak(logits, axes)
    return np.asarray(shifted - np.log(total(np.exp(shifted), axes)))


def logits_grad(dlog_p: Array, p: Array, axes: Shape) -> Array:
    """The gradient of the logits of ``p``, from that of ``log(p)``, which is ``p`` times that of ``p``."""
    grad = dlog_p - p * total(dlog_p, axes)
    # It sums to zero. Making it do so restores the element that cancelled, where p is nearly 1.
    return np.asarray(grad - p * total(grad, axes))


def erfc(x: Array) -> Array:
    """erfc in float64, tails included: the nearest table entry, less the integral from there to ``x``."""
    table, points, weights = _erfc_table()
    z = np.clip(np.asarray(x, FLOAT64), *_ERFC_RANGE)
    entry = np.rint(np.nan_to_num(z) * _ERFC_ENTRIES_PER_UNIT)
    start = entry / _ERFC_ENTRIES_PER_UNIT
    half = (z - start) / 2
    heights = sum(w * np.exp(-((start + half * (1 + p)) ** 2)) for p, w in zip(points, weights, strict=True))
    nearest = table[entry.astype(np.intp) - _ERFC_RANGE[0] * _ERFC_ENTRIES_PER_UNIT]
    return np.asarray(nearest - 2 / math.sqrt(math.pi) * half * heights)


@cache
def _erfc_table() -> tuple[Array, Array, Array]:
    from numpy.polynomial.legendre import leggauss

    first, last = (end * _ERFC_ENTRIES_PER_UNIT for end in _ERFC_RANGE)
    table = np.array([math.erfc(entry / _ERFC_ENTRIES_PER_UNIT) for entry in range(first, last + 1)])
    points, weights = leggauss(_GAUSS_POINTS)
    return table, points, weights
