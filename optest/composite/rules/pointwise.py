"""Backward rules of the arithmetic primitives. They recompute ``out``, which may be rounded to 16 bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from optest.composite.namespace import prim
from optest.composite.rules._shared import at, conj, real, unbroadcast, widened_grad
from optest.composite.traced import Traced
from optest.core.dtypes import FLOAT64
from optest.core.op import Function


def _binary(rule: Callable[[Traced, Traced, Traced], tuple[Any, Any]]) -> Function:
    """Decorator: make a backward rule of ``rule(dout, x, y)``, which knows nothing of broadcasting."""

    @widened_grad
    def backward(dout: Traced, out: Traced, x: Traced, y: Traced, *, axis: int) -> Any:
        a, b = _aligned(x, dout.ndim, axis), _aligned(y, dout.ndim, axis)
        da, db = rule(dout, a, b)
        return prim.reshape(unbroadcast(da, a.shape), x.shape), prim.reshape(
            unbroadcast(db, b.shape), y.shape
        )

    backward.__name__ = backward.__qualname__ = rule.__name__
    return backward


def _aligned(x: Traced, ndim: int, axis: int) -> Traced:
    """An operand of lower rank, with its axes starting at ``axis``."""
    if x.ndim == ndim or axis == -1:
        return x
    start = axis if axis >= 0 else ndim - x.ndim + axis + 1
    return prim.reshape(x, ((1,) * start + x.shape + (1,) * ndim)[:ndim])


@prim.elementwise_add.composite_backward
@_binary
def add_rule(dout: Traced, x: Traced, y: Traced) -> Any:
    return dout, dout


@prim.elementwise_sub.composite_backward
@_binary
def sub_rule(dout: Traced, x: Traced, y: Traced) -> Any:
    return dout, -dout


@prim.elementwise_mul.composite_backward
@_binary
def mul_rule(dout: Traced, x: Traced, y: Traced) -> Any:
    return dout * conj(y), dout * conj(x)


@prim.elementwise_div.composite_backward
@_binary
def div_rule(dout: Traced, x: Traced, y: Traced) -> Any:
    return dout / conj(y), -dout * conj(x / y / y)


@prim.elementwise_pow.composite_backward
@_binary
def pow_rule(dout: Traced, x: Traced, y: Traced) -> Any:
    x, y = at(x, FLOAT64), at(y, FLOAT64)
    # Where a slope is 0 by convention the operands are replaced, so that no infinity meets a zero.
    by_x = y * prim.where((x == 0) & (y == 0), 1, x) ** (y - 1)
    base = prim.where(x == 0 if x.dtype.kind == "c" else x <= 0, 1, x)
    return dout * conj(by_x), dout * conj(base**y * prim.log(base))


@prim.elementwise_max.composite_backward
@_binary
def max_rule(dout: Traced, x: Traced, y: Traced) -> Any:
    shared = prim.where(x == y, dout / 2, dout)
    return prim.where(x >= y, shared, 0), prim.where(y >= x, shared, 0)


@prim.elementwise_min.composite_backward
@_binary
def min_rule(dout: Traced, x: Traced, y: Traced) -> Any:
    shared = prim.where(x == y, dout / 2, dout)
    return prim.where(x <= y, shared, 0), prim.where(y <= x, shared, 0)


@prim.where.composite_backward
@widened_grad
def where_rule(dout: Traced, out: Traced, condition: Traced, x: Traced, y: Traced) -> Any:
    dx, dy = prim.where(condition, dout, 0), prim.where(condition, 0, dout)
    return None, unbroadcast(dx, x.shape), unbroadcast(dy, y.shape)


@prim.cast.composite_backward
def cast_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return prim.astype(dout, x.dtype)


@prim.matmul_v2.composite_backward
@widened_grad
def matmul_rule(dout: Traced, out: Traced, x: Traced, y: Traced, *, trans_x: bool, trans_y: bool) -> Any:
    a, flip_a = (prim.reshape(x, (1, x.size)), False) if x.ndim == 1 else (x, trans_x)
    b, flip_b = (prim.reshape(y, (y.size, 1)), False) if y.ndim == 1 else (y, trans_y)
    batch = dout.shape[: max(a.ndim, b.ndim) - 2]
    d = prim.reshape(dout, (*batch, a.shape[-1 if flip_a else -2], b.shape[-2 if flip_b else -1]))
    if flip_a:
        da = prim.matmul_v2(conj(b), d, trans_x=flip_b, trans_y=True)
    else:
        da = prim.matmul_v2(d, conj(b), trans_y=not flip_b)
    if flip_b:
        db = prim.matmul_v2(d, conj(a), trans_x=True, trans_y=flip_a)
    else:
        db = prim.matmul_v2(conj(a), d, trans_x=not flip_a)
    return prim.reshape(unbroadcast(da, a.shape), x.shape), prim.reshape(unbroadcast(db, b.shape), y.shape)


@prim.abs.composite_backward
@widened_grad
def abs_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    if x.dtype.kind == "c":
        return dout * (x / prim.where(x == 0, 1, abs(x)))
    return prim.where(x == 0, 0, prim.where(x <= 0, -dout, dout))


@prim.exp.composite_backward
@widened_grad
def exp_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return dout * prim.exp(conj(x))


@prim.log.composite_backward
@widened_grad
def log_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return dout / conj(x)


@prim.sqrt.composite_backward
@widened_grad
def sqrt_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return dout * conj(prim.rsqrt(x)) / 2


@prim.rsqrt.composite_backward
@widened_grad
def rsqrt_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return dout / -2 * conj(prim.rsqrt(x)) / conj(x)


@prim.sin.composite_backward
@widened_grad
def sin_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return dout * prim.cos(conj(x))


@prim.cos.composite_backward
@widened_grad
def cos_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return -dout * prim.sin(conj(x))


@prim.tanh.composite_backward
@widened_grad
def tanh_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    small = prim.exp(-2 * prim.where(real(x) >= 0, x, -x))  # 1 - tanh² would cancel in the tails
    return dout * conj(4 * small / (1 + small) ** 2)


@prim.sigmoid.composite_backward
@widened_grad
def sigmoid_rule(dout: Traced, out: Traced, x: Traced) -> Any:
    return dout * prim.sigmoid(x) * prim.sigmoid(-x)
