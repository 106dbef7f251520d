"""Softmax and its logarithm."""

from __future__ import annotations

from typing import Any

from optest.core.dtypes import FLOATS, Array
from optest.core.op import define_op
from optest.ops._arguments import Shape, axes_of, axis_of
from optest.ops._math import log_probabilities, logits_grad, probabilities
from optest.ops._precision import widened, widened_grad


@define_op("softmax", ["X"], dtypes=FLOATS, aliases={"Y": "Out"})
@widened
def softmax(x: Array, *, axis: int = -1) -> Any:
    """exp(x) / sum(exp(x)) along `axis`."""
    return probabilities(x, _along(x, axis))


@softmax.backward
@widened_grad
def softmax_grad(dout: Array, out: Array, x: Array, *, axis: int) -> Any:
    axes = _along(x, axis)
    p = probabilities(x, axes)
    return logits_grad(dout * p, p, axes)


@define_op("log_softmax", ["X"], dtypes=FLOATS)
@widened
def log_softmax(x: Array, *, axis: int = -1) -> Any:
    """x - log(sum(exp(x))) along `axis`."""
    return log_probabilities(x, _along(x, axis))


@log_softmax.backward
@widened_grad
def log_softmax_grad(dout: Array, out: Array, x: Array, *, axis: int) -> Any:
    axes = _along(x, axis)
    return logits_grad(dout, probabilities(x, axes), axes)


def _along(x: Array, axis: int) -> Shape:
    return axes_of(axis_of(axis, x.ndim), x.ndim)
