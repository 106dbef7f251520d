"""Ops that combine arrays element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from optest.core.dtypes import BOOL, KNOWN, Array
from optest.core.op import define_op
from optest.ops._arguments import broadcast_shape, require
from optest.ops._math import divide, power, power_slopes, unbroadcast
from optest.ops._precision import NUMBERS, REALS, double, promoted, widened_grad


def _aligned(x: Array, y: Array, axis: int) -> tuple[Array, Array]:
    """Both operands, ready for NumPy's broadcasting. That of lower rank starts at ``axis``."""
    if x.ndim < y.ndim:
        x = _starting_at(x, axis, y.ndim)
    elif y.ndim < x.ndim:
        y = _starting_at(y, axis, x.ndim)
    broadcast_shape(X=x.shape, Y=y.shape)
    return x, y


def _starting_at(x: Array, axis: int, ndim: int) -> Array:
    if axis == -1:
        return x
    start = axis if axis >= 0 else ndim - x.ndim + axis + 1
    shape = (1,) * start + x.shape + (1,) * ndim
    fits = 0 <= start <= ndim and all(size == 1 for size in shape[ndim:])
    require(fits, f"axis {axis} is out of range for placing shape {x.shape} within {ndim} dimensions")
    return x.reshape(shape[:ndim])


def _broadcast_grad(rule: Callable[[Array, Array, Array], tuple[Any, Any]]) -> Callable[..., Any]:
    """Decorator: make a backward kernel of ``rule(dout, x, y)``, which knows nothing of broadcasting."""

    @widened_grad
    def backward(dout: Array, out: Array, x: Array, y: Array, *, axis: int) -> Any:
        a, b = _aligned(x, y, axis)
        da, db = rule(dout, a, b)
        return unbroadcast(da, a.shape).reshape(x.shape), unbroadcast(db, b.shape).reshape(y.shape)

    backward.__name__ = backward.__qualname__ = rule.__name__
    return backward


@define_op("elementwise_add", ["X", "Y"], dtypes=KNOWN)
@promoted
def elementwise_add(x: Array, y: Array, *, axis: int = -1) -> Any:
    """x + y. `axis` is where the operand of lower rank starts; -1 is NumPy's broadcasting."""
    return np.add(*_aligned(x, y, axis))


@elementwise_add.backward
@_broadcast_grad
def elementwise_add_grad(dout: Array, x: Array, y: Array) -> Any:
    return dout, dout


@define_op("elementwise_sub", ["X", "Y"], dtypes=NUMBERS)
@promoted
def elementwise_sub(x: Array, y: Array, *, axis: int = -1) -> Any:
    """x - y, aligned as in `elementwise_add`."""
    return np.subtract(*_aligned(x, y, axis))


@elementwise_sub.backward
@_broadcast_grad
def elementwise_sub_grad(dout: Array, x: Array, y: Array) -> Any:
    return dout, -dout


@define_op("elementwise_mul", ["X", "Y"], dtypes=KNOWN)
@promoted
def elementwise_mul(x: Array, y: Array, *, axis: int = -1) -> Any:
    """x * y, aligned as in `elementwise_add`."""
    return np.multiply(*_aligned(x, y, axis))


@elementwise_mul.backward
@_broadcast_grad
def elementwise_mul_grad(dout: Array, x: Array, y: Array) -> Any:
    return dout * y.conj(), dout * x.conj()


@define_op("elementwise_div", ["X", "Y"], dtypes=NUMBERS)
@promoted
def elementwise_div(x: Array, y: Array, *, axis: int = -1) -> Any:
    """x / y, aligned as in `elementwise_add`. Integers truncate toward zero."""
    return divide(*_aligned(x, y, axis))


@elementwise_div.backward
@_broadcast_grad
def elementwise_div_grad(dout: Array, x: Array, y: Array) -> Any:
    return dout / y.conj(), -dout * (x / y / y).conj()


@define_op("elementwise_max", ["X", "Y"], dtypes=(*REALS, BOOL))
@promoted
def elementwise_max(x: Array, y: Array, *, axis: int = -1) -> Any:
    """The larger of x and y, aligned as in `elementwise_add`. A tie shares the gradient."""
    return np.maximum(*_aligned(x, y, axis))


@elementwise_max.backward
@_broadcast_grad
def elementwise_max_grad(dout: Array, x: Array, y: Array) -> Any:
    return _to_winner(dout, x > y, x == y), _to_winner(dout, y > x, x == y)


@define_op("elementwise_min", ["X", "Y"], dtypes=(*REALS, BOOL))
@promoted
def elementwise_min(x: Array, y: Array, *, axis: int = -1) -> Any:
    """The smaller of x and y, aligned as in `elementwise_add`. A tie shares the gradient."""
    return np.minimum(*_aligned(x, y, axis))


@elementwise_min.backward
@_broadcast_grad
def elementwise_min_grad(dout: Array, x: Array, y: Array) -> Any:
    return _to_winner(dout, x < y, x == y), _to_winner(dout, y < x, x == y)


def _to_winner(dout: Array, wins: Array, ties: Array) -> Array:
    return np.where(ties, dout / 2, np.where(wins, dout, 0))


@define_op("elementwise_pow", ["X", "Y"], dtypes=NUMBERS)
@promoted
def elementwise_pow(x: Array, y: Array, *, axis: int = -1) -> Any:
    """x to the power y, aligned as in `elementwise_add`. The gradient of y is 0 where x <= 0."""
    return power(*_aligned(double(x), double(y), axis))


@elementwise_pow.backward
@_broadcast_grad
def elementwise_pow_grad(dout: Array, x: Array, y: Array) -> Any:
    by_x, by_y = power_slopes(double(x), double(y))
    return dout * by_x.conj(), dout * by_y.conj()


@define_op("rowwise_add", ["X", "b"], dtypes=NUMBERS)
@promoted
def rowwise_add(x: Array, b: Array) -> Any:
    """Add `b` to every row of x."""
    require(0 < b.ndim < x.ndim and x.shape[-b.ndim :] == b.shape, f"b {b.shape} is no row of X {x.shape}")
    return x + b


@rowwise_add.backward
@widened_grad
def rowwise_add_grad(dout: Array, out: Array, x: Array, b: Array) -> Any:
    return dout, unbroadcast(dout, b.shape)


@define_op("sum", ["X[]"], dtypes=NUMBERS, ignored_attrs=["axis"])
@promoted
def sum_(xs: list[Array]) -> Any:
    """Add a list of arrays of one shape. For a reduction, see `reduce_sum`."""
    shapes = [x.shape for x in xs]
    require(len({*shapes}) == 1, f"X must hold arrays of one shape, not {shapes}")
    return reduce(np.add, map(double, xs))


@sum_.backward
@widened_grad
def sum_grad(dout: Array, out: Array, xs: list[Array]) -> Any:
    return [dout] * len(xs)


@define_op("equal", ["X", "Y"], dtypes=KNOWN)
@promoted
def equal(x: Array, y: Array, *, axis: int = -1) -> Any:
    """x == y as bools, aligned as in `elementwise_add`."""
    return np.equal(*_aligned(x, y, axis))


@define_op("where", ["Condition", "X", "Y"], dtypes=KNOWN, exact=["Condition"])
def where(condition: Array, x: Array, y: Array) -> Any:
    """x where the condition holds, otherwise y. All three broadcast."""
    return _select(np.asarray(condition, bool), x, y)


@promoted
def _select(condition: Array, x: Array, y: Array) -> Any:
    broadcast_shape(Condition=condition.shape, X=x.shape, Y=y.shape)
    return np.where(condition, x, y)


@where.backward
@widened_grad
def where_grad(dout: Array, out: Array, condition: Array, x: Array, y: Array) -> Any:
    dx, dy = np.where(condition, dout, 0), np.where(condition, 0, dout)
    return None, unbroadcast(dx, x.shape), unbroadcast(dy, y.shape)
