"""What rules share, written in primitives: precision, broadcasting and conjugation."""

from __future__ import annotations

from functools import wraps
from typing import Any, cast

import numpy as np

from optest.composite.namespace import prim
from optest.composite.traced import Traced, flattened, mapped
from optest.core.dtypes import FLOAT32, FLOAT64, DType, is_floating, with_precision
from optest.core.op import F
from optest.ops._arguments import Shape


def working_precision(*values: Any) -> DType:
    """float64 if any of ``values`` has that precision, otherwise float32."""
    dtypes = [x.dtype for x in flattened(values) if x is not None and is_floating(x.dtype)]
    narrow = dtypes and all(with_precision(FLOAT64, dtype) != FLOAT64 for dtype in dtypes)
    return FLOAT32 if narrow else FLOAT64


def at(x: Traced, precision: DType) -> Traced:
    """A floating ``x`` at this precision. Others stay as they are."""
    return prim.astype(x, with_precision(x.dtype, precision)) if is_floating(x.dtype) else x


def widened(rule: F) -> F:
    """Decorator for a forward rule of one input: compute in float32 at least, and round once."""

    @wraps(rule)
    def run(x: Traced, **attrs: Any) -> Traced:
        return prim.astype(rule(at(x, working_precision(x)), **attrs), x.dtype)

    return cast(F, run)


def widened_grad(rule: F) -> F:
    """Decorator for a backward rule: compute in float32 at least, and round to each input's dtype."""

    @wraps(rule)
    def run(dout: Any, out: Any, *inputs: Any, **attrs: Any) -> Any:
        precision = working_precision(inputs)
        dout, *wide = mapped(lambda x: at(x, precision), (dout, *inputs))
        return _like(rule(dout, out, *wide, **attrs), inputs if len(inputs) > 1 else inputs[0])

    return cast(F, run)


def _like(grad: Any, x: Any) -> Any:
    if grad is None:
        return None
    if isinstance(x, list | tuple):
        return type(x)(_like(g, item) for g, item in zip(grad, x, strict=True))
    return prim.astype(grad, x.dtype) if is_floating(x.dtype) else None


def zeros_like(x: Traced) -> Traced:
    return prim.constant(np.zeros(x.shape, x.dtype))


def real(x: Traced) -> Traced:
    return prim.astype(x, with_precision(FLOAT64, x.dtype)) if x.dtype.kind == "c" else x


def conj(x: Traced) -> Traced:
    return real(x) - (x - real(x)) if x.dtype.kind == "c" else x


def total(x: Traced, axes: Shape) -> Any:
    """The sum with its axes kept. To ``reduce_sum``, no axes would mean all."""
    return prim.reduce_sum(x, dim=axes, keep_dim=True) if axes else x


def kept(reduced: Traced, x: Traced, axes: Shape) -> Traced:
    """A reduction of ``x`` with its reduced axes back in place."""
    return prim.reshape(reduced, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def unbroadcast(grad: Traced, shape: Shape) -> Traced:
    """Sum ``grad`` over the axes along which an array of ``shape`` was broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    return prim.reshape(total(grad, tuple(i for i, n in enumerate(padded) if n != grad.shape[i])), shape)


def window(x: Traced, starts: Shape, shape: Shape) -> Any:
    """The part of ``x`` of this shape. The transpose of ``placed``."""
    ends = [start + size for start, size in zip(starts, shape, strict=True)]
    return prim.slice(x, axes=list(range(x.ndim)), starts=starts, ends=ends)


def placed(x: Traced, starts: Shape, shape: Shape) -> Any:
    """Zeros of this shape, with ``x`` at ``starts``."""
    borders = [(start, full - start - size) for start, size, full in zip(starts, x.shape, shape, strict=True)]
    return prim.pad(x, paddings=list(flattened(borders)))
