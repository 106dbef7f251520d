"""Mathematical functions of one array, element by element."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import INTEGERS, Array, is_floating
from optest.core.op import define_op
from optest.ops._arguments import require, scalar
from optest.ops._math import power, power_slopes, scalar_grad
from optest.ops._precision import INEXACT, NUMBERS, REALS, double, widened, widened_grad

# Integers of 32 and 64 bits give float64; NumPy would answer narrower ones in narrow floats.
_ANALYTIC = (*INEXACT, *(dtype for dtype in INTEGERS if dtype.itemsize >= 4))


@define_op("abs", ["X"], dtypes=NUMBERS)
@widened
def abs_(x: Array) -> Any:
    """|x|. The gradient at 0 is 0."""
    return np.abs(x)


@abs_.backward
@widened_grad
def abs_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout * (np.where(x == 0, 0, double(x) / np.abs(x)) if x.dtype.kind == "c" else np.sign(x))


@define_op("exp", ["X"], dtypes=_ANALYTIC)
@widened
def exp(x: Array) -> Any:
    """e to the power x."""
    return np.exp(x)


@exp.backward
@widened_grad
def exp_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout * np.exp(x).conj()


@define_op("log", ["X"], dtypes=_ANALYTIC)
@widened
def log(x: Array) -> Any:
    """The natural logarithm."""
    return np.log(x)


@log.backward
@widened_grad
def log_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout / x.conj()


@define_op("sqrt", ["X"], dtypes=_ANALYTIC)
@widened
def sqrt(x: Array) -> Any:
    """The square root."""
    return np.sqrt(x)


@sqrt.backward
@widened_grad
def sqrt_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout / (2 * np.sqrt(x)).conj()


@define_op("rsqrt", ["X"], dtypes=_ANALYTIC)
@widened
def rsqrt(x: Array) -> Any:
    """1 / sqrt(x)."""
    return 1 / np.sqrt(x)


@rsqrt.backward
@widened_grad
def rsqrt_grad(dout: Array, out: Array, x: Array) -> Any:
    return -0.5 * dout / np.sqrt(x).conj() / x.conj()


@define_op("square", ["X"], dtypes=NUMBERS)
@widened
def square(x: Array) -> Any:
    """x * x."""
    return x * x


@square.backward
@widened_grad
def square_grad(dout: Array, out: Array, x: Array) -> Any:
    return 2 * dout * x.conj()


@define_op("reciprocal", ["X"], dtypes=_ANALYTIC)
@widened
def reciprocal(x: Array) -> Any:
    """1 / x."""
    return 1 / x


@reciprocal.backward
@widened_grad
def reciprocal_grad(dout: Array, out: Array, x: Array) -> Any:
    return -dout / x.conj() / x.conj()


@define_op("sin", ["X"], dtypes=_ANALYTIC)
@widened
def sin(x: Array) -> Any:
    """The sine."""
    return np.sin(x)


@sin.backward
@widened_grad
def sin_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout * np.cos(x).conj()


@define_op("cos", ["X"], dtypes=_ANALYTIC)
@widened
def cos(x: Array) -> Any:
    """The cosine."""
    return np.cos(x)


@cos.backward
@widened_grad
def cos_grad(dout: Array, out: Array, x: Array) -> Any:
    return -dout * np.sin(x).conj()


@define_op("tanh", ["X"], dtypes=_ANALYTIC)
@widened
def tanh(x: Array) -> Any:
    """The hyperbolic tangent."""
    return np.tanh(x)


@tanh.backward
@widened_grad
def tanh_grad(dout: Array, out: Array, x: Array) -> Any:
    small = np.exp(-2 * np.where(x.real < 0, -x, x))  # 1 - tanh² would cancel in the tails
    return dout * (4 * small / (1 + small) ** 2).conj()


@define_op("pow", ["X", "FactorTensor?"], dtypes=NUMBERS, exact=["FactorTensor"])
@widened
def pow_(x: Array, factor_tensor: Array | None = None, *, factor: float = 1.0) -> Any:
    """x to the power `factor`, which is truncated for integer x."""
    return power(double(x), _constant(scalar("FactorTensor", factor_tensor, factor), x))


@pow_.backward
@widened_grad
def pow_grad(dout: Array, out: Array, x: Array, factor_tensor: Array | None, *, factor: float) -> Any:
    by_x, by_factor = power_slopes(double(x), scalar("FactorTensor", factor_tensor, factor))
    return dout * by_x.conj(), scalar_grad(dout * by_factor.conj(), factor_tensor)


@define_op("scale", ["X", "ScaleTensor?", "BiasTensor?"], dtypes=NUMBERS, exact=["ScaleTensor", "BiasTensor"])
@widened
def scale(
    x: Array,
    scale_tensor: Array | None = None,
    bias_tensor: Array | None = None,
    *,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
) -> Any:
    """scale * x + bias, or scale * (x + bias). Both are truncated for integer x."""
    a = _constant(scalar("ScaleTensor", scale_tensor, scale), x)
    b = _constant(scalar("BiasTensor", bias_tensor, bias), x)
    return a * x + b if bias_after_scale else a * (x + b)


@scale.backward
@widened_grad
def scale_grad(
    dout: Array,
    out: Array,
    x: Array,
    scale_tensor: Array | None,
    bias_tensor: Array | None,
    *,
    scale: float,
    bias: float,
    bias_after_scale: bool,
) -> Any:
    dx = dout * scalar("ScaleTensor", scale_tensor, scale).conjugate()
    scaled = x if bias_after_scale else x + scalar("BiasTensor", bias_tensor, bias)
    dbias = dout if bias_after_scale else dx
    return dx, scalar_grad(dout * scaled.conj(), scale_tensor), scalar_grad(dbias, bias_tensor)


@define_op("clip", ["X", "Min?", "Max?"], dtypes=REALS, exact=["Min", "Max"])
@widened
def clip(x: Array, low: Array | None = None, high: Array | None = None, *, min: float, max: float) -> Any:
    """x held within [min, max]. On a bound, the gradient goes to the bound."""
    a, b = scalar("Min", low, min), scalar("Max", high, max)
    require(not a > b, f"clip needs min <= max, but min is {a} and max is {b}")
    if not is_floating(x.dtype):
        a, b = _saturated(a, x), _saturated(b, x)
    return np.minimum(np.maximum(x, _constant(a, x)), _constant(b, x))


@clip.backward
@widened_grad
def clip_grad(
    dout: Array, out: Array, x: Array, low: Array | None, high: Array | None, *, min: float, max: float
) -> Any:
    above = double(x) >= scalar("Max", high, max)
    below = (double(x) <= scalar("Min", low, min)) & ~above
    return np.where(above | below, 0, dout), scalar_grad(dout * below, low), scalar_grad(dout * above, high)


def _constant(value: Any, x: Array) -> Any:
    """An attr as arithmetic on ``x`` needs it: integers stay in their own dtype."""
    return value if is_floating(x.dtype) else np.asarray(int(value)).astype(x.dtype)


def _saturated(value: Any, x: Array) -> Any:
    limits = np.iinfo(x.dtype)
    return min(max(value, limits.min), limits.max)
