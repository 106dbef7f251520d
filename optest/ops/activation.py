"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from optest.core.dtypes import FLOATS, Array
from optest.core.op import define_op
from optest.ops._arguments import broadcast_shape, require
from optest.ops._math import erfc, log1p_exp, logistic, times, unbroadcast
from optest.ops._precision import REALS, double, promoted, widened, widened_grad

# GELU's tanh form is x * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x³))) / 2, and (1 + tanh(u)) / 2 = sigmoid(2u).
GELU_SCALE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@define_op("sigmoid", ["X"], dtypes=FLOATS, aliases={"Y": "Out"})
@widened
def sigmoid(x: Array) -> Any:
    """1 / (1 + exp(-x))."""
    return logistic(x)


@sigmoid.backward
@widened_grad
def sigmoid_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout * logistic(x) * logistic(-x)


@define_op("relu", ["X"], dtypes=REALS)
@widened
def relu(x: Array) -> Any:
    """max(x, 0). The gradient at 0 is 0."""
    return np.maximum(x, x.dtype.type(0))


@relu.backward
@widened_grad
def relu_grad(dout: Array, out: Array, x: Array) -> Any:
    return np.where(x > 0, dout, 0)


@define_op("relu6", ["X"], dtypes=REALS, ignored_attrs=["threshold"])
@widened
def relu6(x: Array) -> Any:
    """x held within [0, 6]."""
    return np.clip(x, x.dtype.type(0), x.dtype.type(6))


@relu6.backward
@widened_grad
def relu6_grad(dout: Array, out: Array, x: Array) -> Any:
    return np.where((x > 0) & (x < 6), dout, 0)


@define_op("leaky_relu", ["X"], dtypes=FLOATS)
@widened
def leaky_relu(x: Array, *, alpha: float = 0.02) -> Any:
    """x where it is positive, otherwise alpha * x."""
    return np.where(x > 0, x, alpha * x)


@leaky_relu.backward
@widened_grad
def leaky_relu_grad(dout: Array, out: Array, x: Array, *, alpha: float) -> Any:
    return np.where(x > 0, dout, alpha * dout)


@define_op("elu", ["X"], dtypes=FLOATS, ignored_attrs=["scale"])
@widened
def elu(x: Array, *, alpha: float = 1.0) -> Any:
    """x where it is positive, otherwise alpha * (exp(x) - 1)."""
    return np.where(x > 0, x, alpha * np.expm1(x))


@elu.backward
@widened_grad
def elu_grad(dout: Array, out: Array, x: Array, *, alpha: float) -> Any:
    return np.where(x > 0, dout, dout * alpha * np.exp(x))


@define_op("gelu", ["X"], dtypes=FLOATS)
@widened
def gelu(x: Array, *, approximate: bool = False) -> Any:
    """x times the normal distribution function of x, or its tanh form if `approximate`."""
    x = double(x)
    return x * (logistic(_gelu_logit(x)) if approximate else erfc(-x / math.sqrt(2)) / 2)


@gelu.backward
@widened_grad
def gelu_grad(dout: Array, out: Array, x: Array, *, approximate: bool) -> Any:
    x = double(x)
    if not approximate:
        return dout * (erfc(-x / math.sqrt(2)) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))
    u, du = _gelu_logit(x), GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x)
    return dout * (logistic(u) + times(logistic(u) * logistic(-u), x * du))


def _gelu_logit(x: Array) -> Any:
    return GELU_SCALE * x * (1 + GELU_CUBIC * x * x)


@define_op("silu", ["X"], dtypes=FLOATS)
@widened
def silu(x: Array) -> Any:
    """x * sigmoid(x)."""
    return x * logistic(x)


@define_op("swish", ["X"], dtypes=FLOATS, ignored_attrs=["beta"])
def swish(x: Array) -> Any:
    """The same as `silu`."""
    return silu(x)


@silu.backward
@swish.backward
@widened_grad
def silu_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout * _silu_slope(x)


def _silu_slope(x: Array) -> Any:
    return logistic(x) * (1 + x * logistic(-x))


@define_op("swiglu", ["x", "y?"], ["out"], dtypes=FLOATS, aliases={"X": "x", "Y": "y", "Out": "out"})
@promoted
def swiglu(x: Array, y: Array | None = None) -> Any:
    """silu(x) * y. Without `y`, the two are the halves of x's last axis."""
    gate, value = _gate_and_value(x, y)
    return gate * logistic(gate) * value


@swiglu.backward
@widened_grad
def swiglu_grad(dout: Array, out: Array, x: Array, y: Array | None) -> Any:
    gate, value = _gate_and_value(x, y)
    dgate, dvalue = dout * _silu_slope(gate) * value, dout * (gate * logistic(gate))
    if y is None:
        return np.concatenate([dgate, dvalue], -1), None
    return unbroadcast(dgate, x.shape), unbroadcast(dvalue, y.shape)


def _gate_and_value(x: Array, y: Array | None) -> list[Array]:
    if y is not None:
        broadcast_shape(x=x.shape, y=y.shape)
        return [x, y]
    require(x.ndim and x.shape[-1] % 2 == 0, f"without y, x needs a last axis of even size, not {x.shape}")
    return np.split(x, 2, -1)


@define_op("softplus", ["X"], dtypes=FLOATS)
@widened
def softplus(x: Array, *, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """log(1 + exp(beta * x)) / beta, or x where beta * x > threshold."""
    z = beta * double(x)
    return np.where(z > threshold, x, log1p_exp(z) / beta)


@softplus.backward
@widened_grad
def softplus_grad(dout: Array, out: Array, x: Array, *, beta: float, threshold: float) -> Any:
    z = beta * double(x)
    return np.where(z > threshold, dout, dout * logistic(z))


@define_op("softrelu", ["X"], dtypes=FLOATS)
@widened
def softrelu(x: Array) -> Any:
    """log(1 + exp(x)), with no threshold."""
    return log1p_exp(x)


@softrelu.backward
@widened_grad
def softrelu_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout * logistic(x)


@define_op("hard_sigmoid", ["X"], dtypes=FLOATS)
@widened
def hard_sigmoid(x: Array, *, slope: float = 0.2, offset: float = 0.5) -> Any:
    """slope * x + offset, held within [0, 1]."""
    return np.clip(slope * double(x) + offset, 0, 1)


@hard_sigmoid.backward
@widened_grad
def hard_sigmoid_grad(dout: Array, out: Array, x: Array, *, slope: float, offset: float) -> Any:
    line = slope * double(x) + offset
    return np.where((line > 0) & (line < 1), slope * dout, 0)


@define_op("hard_swish", ["X"], dtypes=FLOATS)
@widened
def hard_swish(x: Array, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0) -> Any:
    """x * clip(x + 3, 0, 6) / 6. As in Paddle, the attrs change nothing."""
    return x * (np.clip(x + 3, 0, 6) / 6)


@hard_swish.backward
@widened_grad
def hard_swish_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout * np.where(np.abs(x) < 3, (2 * x + 3) / 6, x > 0)
