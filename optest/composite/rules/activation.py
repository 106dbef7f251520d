"""Activations and softmax, decomposed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from optest.composite.namespace import prim
from optest.composite.rules._shared import at, total, widened
from optest.composite.traced import Traced
from optest.core.dtypes import FLOAT64
from optest.ops._arguments import Shape, axes_of, axis_of
from optest.ops.activation import GELU_CUBIC, GELU_SCALE, gelu, silu
from optest.ops.softmax import log_softmax, softmax

# Beyond this, both of GELU's gates are exactly 0 or 1 in float64.
_SATURATED = 40.0
# The midpoint rule for erfc errs by exp(-(pi / step)²), which is 7e-18; later nodes weigh less than that.
_STEP, _NODES = 0.5, 13


@silu.composite
@widened
def silu_rule(x: Traced) -> Any:
    return x * prim.sigmoid(x)


@gelu.composite
def gelu_rule(x: Traced, *, approximate: bool) -> Any:
    wide = at(x, FLOAT64)
    z = prim.elementwise_min(prim.elementwise_max(wide, -_SATURATED), _SATURATED)  # so z * z cannot overflow
    if approximate:
        gate = prim.sigmoid(GELU_SCALE * z * (1 + GELU_CUBIC * z * z))
    else:
        gate = _erfc(z / -math.sqrt(2)) / 2
    return prim.astype(wide * gate, x.dtype)


def _erfc(z: Traced) -> Any:
    """erfc(z) is z / pi times the integral of exp(-z² - t²) / (z² + t²) over all t, for z > 0.

    The midpoint rule misses only the residue of the poles at t = ±iz. With that added, it holds for any z.
    """
    squares, nodes = z * z, (_STEP * (np.arange(_NODES) + 0.5)) ** 2
    terms = np.exp(-nodes) / (prim.reshape(squares, (*z.shape, 1)) + nodes)
    integral = 2 * _STEP * prim.exp(-squares) * prim.reduce_sum(terms, dim=[-1])
    poles = prim.where(z <= math.pi / _STEP, 2 * prim.sigmoid(-2 * math.pi / _STEP * z), 0)
    return z / math.pi * integral + poles


@softmax.composite
@widened
def softmax_rule(x: Traced, *, axis: int) -> Any:
    shifted, axes = _below_peak(x, axis)
    weights = prim.exp(shifted)
    return weights / total(weights, axes)


@log_softmax.composite
@widened
def log_softmax_rule(x: Traced, *, axis: int) -> Any:
    shifted, axes = _below_peak(x, axis)
    return shifted - prim.log(total(prim.exp(shifted), axes))


def _below_peak(x: Traced, axis: int) -> tuple[Traced, Shape]:
    """``x`` less its finite maximum. The shift cancels, so its gradient would be nothing but rounding."""
    axes = axes_of(axis_of(axis, x.ndim), x.ndim)
    if not x.size:
        return x, axes
    peak = prim.reduce_max(prim.constant(x), dim=axes, keep_dim=True)
    return x - prim.where(abs(peak) == math.inf, 0, peak), axes
