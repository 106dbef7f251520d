"""The precision in which kernels compute, and the dtypes in which they answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, cast

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import FLOAT32, FLOAT64, Array, DType, is_floating, with_precision
from optest.core.op import F

# What ops declare as their dtypes, beside those that optest.core.dtypes names.
INEXACT = (*dtypes.FLOATS, *dtypes.COMPLEXES)
REALS = (*dtypes.FLOATS, *dtypes.INTEGERS)
NUMBERS = (*INEXACT, *dtypes.INTEGERS)


def widened(forward: F) -> F:
    """Decorator: compute in float32 at least, and round to the first floating input's precision."""
    return _forward(forward, lambda precisions: precisions[0])


def promoted(forward: F) -> F:
    """Decorator: as ``widened``, but inputs of several precisions give one that holds them all."""
    return _forward(forward, lambda precisions: precisions[0] if len({*precisions}) == 1 else FLOAT64)


def widened_with_statistics(forward: F) -> F:
    """Decorator: as ``widened``, but outputs after the first are not rounded to 16 bits."""
    return _forward(forward, lambda precisions: precisions[0], rounded=1)


def widened_grad(backward: F) -> F:
    """Decorator: compute in float32 at least, and give each gradient its input's dtype."""

    @wraps(backward)
    def run(dout: Any, out: Any, *inputs: Any, **attrs: Any) -> Any:
        working = _working(_precisions(inputs))
        with np.errstate(all="ignore"):
            grads = backward(*_widen((dout, out, *inputs), working), **attrs)
            return _like(grads, inputs if len(inputs) > 1 else inputs[0], working)

    return cast(F, run)


def double(x: Array) -> Array:
    """A floating ``x`` in double precision, for steps that float32 would overflow or cancel in."""
    return _at(x, FLOAT64)


def convert(x: Array, dtype: DType) -> Array:
    """``x`` in any dtype. A real dtype keeps the real part, and overflow is silent."""
    with np.errstate(all="ignore"):
        return np.asarray(x if dtype.kind in "cb" else np.real(x)).astype(dtype, copy=False)


def _forward(forward: F, choose: Callable[[list[DType]], DType], rounded: int | None = None) -> F:
    @wraps(forward)
    def run(*inputs: Any, **attrs: Any) -> Any:
        precisions = _precisions(inputs)
        working = _working(precisions)
        chosen = min(working, choose(precisions or [working]), key=lambda dtype: dtype.itemsize)

        def finish(result: Any, precision: DType) -> Array:
            array = _at(_at(result, working), precision)
            return array.copy() if any(np.may_share_memory(array, x) for x in _arrays(inputs)) else array

        # Infinities and NaNs are results like any other, not warnings.
        with np.errstate(all="ignore"):
            results = forward(*_widen(inputs, working), **attrs)
            if rounded is None:
                return _map(lambda result: finish(result, chosen), results)
            first = _map(lambda result: finish(result, chosen), results[:rounded])
            return first + _map(lambda result: finish(result, working), results[rounded:])

    return cast(F, run)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map(function, item) for item in value)
    return None if value is None else function(value)


def _arrays(values: Any) -> Iterator[Array]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _arrays(value)
        elif hasattr(value, "dtype"):  # Python's scalars adapt to the arrays
            yield value


def _precisions(inputs: Any) -> list[DType]:
    given = (dtypes.native(array.dtype) for array in _arrays(inputs))
    return [with_precision(FLOAT64, dtype) for dtype in given if is_floating(dtype)]


def _working(precisions: list[DType]) -> DType:
    return FLOAT32 if precisions and FLOAT64 not in precisions else FLOAT64


def _at(value: Any, precision: DType) -> Array:
    array = np.asarray(value)
    dtype = dtypes.native(array.dtype)
    return array.astype(with_precision(dtype, precision) if is_floating(dtype) else dtype, copy=False)


def _widen(values: Any, working: DType) -> Any:
    return type(values)(
        None if value is None else _widen(value, working) if _holds_arrays(value) else _at(value, working)
        for value in values
    )


def _holds_arrays(value: Any) -> bool:
    """True for a list slot or several outputs; false for one array written as a list of numbers."""
    return isinstance(value, list | tuple) and (not value or next(_arrays(value), None) is not None)


def _like(grad: Any, x: Any, working: DType) -> Any:
    if grad is None or x is None:
        return None
    if _holds_arrays(x):
        return type(x)(_like(g, item, working) for g, item in zip(grad, x, strict=True))
    dtype = dtypes.native(np.asarray(x).dtype)
    return convert(_at(grad, working), dtype) if is_floating(dtype) else None
