"""The values that a rule computes with, and the record of the primitives that made them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from optest.composite.opaque import Opaque
from optest.composite.primitives import PRIMITIVES, require_primitive
from optest.core.dtypes import FLOAT64, KNOWN, Array, DType, is_floating, with_precision
from optest.core.op import Op
from optest.ops._arguments import UNSET, Shape
from optest.ops._precision import convert

# `array * traced` reaches a traced value as one of these ufuncs.
_REFLECTED = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "power": "__rpow__",
    "matmul": "__rmatmul__",
    "bitwise_and": "__and__",
    "bitwise_or": "__or__",
    "equal": "__eq__",
    "not_equal": "__ne__",
    "less": "__gt__",
    "less_equal": "__ge__",
    "greater": "__lt__",
    "greater_equal": "__le__",
}


@dataclass(frozen=True, eq=False)
class Step:
    """A primitive's call, or with no op an input. Outputs are bare arrays, so steps form no cycle."""

    op: Op | None = None
    inputs: tuple[Any, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[Array, ...] = ()
    time: int = field(default_factory=count().__next__)


def _operator(name: str) -> tuple[Callable[[Traced, Any], Traced], Callable[[Traced, Any], Traced]]:
    def direct(self: Traced, other: Any) -> Traced:
        return _call(name, self, other)

    def reflected(self: Traced, other: Any) -> Traced:
        return _call(name, other, self)

    return direct, reflected


class Traced(Opaque):
    """An array inside a rule. Only primitives and operators take it; its shape and dtype are known."""

    __slots__ = ("_exact", "_position", "_precision", "_step", "_value")

    def __init__(
        self,
        value: Array,
        step: Step | None = None,
        position: int = 0,
        *,
        precision: DType = FLOAT64,
        exact: bool = False,
    ) -> None:
        self._value = value
        # Which output of which step this is. With no step, no gradient flows through it.
        self._step, self._position = step if is_floating(value.dtype) else None, position
        # The floating dtype that constants take beside it. A mask keeps that of what was compared.
        self._precision = value.dtype if is_floating(value.dtype) else precision
        self._exact = exact

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __optest_call__(self, op: Op, inputs: tuple[Any, ...], attrs: Mapping[str, Any]) -> Any:
        require_primitive(op)
        inputs, attrs = _operands(op, inputs, self._precision), op.bind_attrs(attrs)
        returned = op.forward(*values(inputs), **attrs)
        outputs = tuple(map(np.asarray, flattened(returned)))
        moving = any(x._step for x in flattened(inputs) if x is not None)
        step = Step(op, inputs, attrs, outputs) if moving else None
        results = tuple(Traced(out, step, i, precision=self._precision) for i, out in enumerate(outputs))
        return results if len(results) > 1 else results[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        plain = method == "__call__" and not kwargs and isinstance(inputs[0], np.ndarray | np.generic)
        if plain and ufunc.__name__ in _REFLECTED:
            return getattr(self, _REFLECTED[ufunc.__name__])(inputs[0])
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    __add__, __radd__ = _operator("elementwise_add")
    __sub__, __rsub__ = _operator("elementwise_sub")
    __mul__, __rmul__ = _operator("elementwise_mul")
    __pow__, __rpow__ = _operator("elementwise_pow")
    __matmul__, __rmatmul__ = _operator("matmul_v2")

    def __truediv__(self, other: Any) -> Traced:
        return _call("elementwise_div", _inexact(self, other), other)

    def __rtruediv__(self, other: Any) -> Traced:
        return _call("elementwise_div", other, _inexact(self, other))

    def __neg__(self) -> Traced:
        return self * -1

    def __abs__(self) -> Traced:
        return _call("abs", self)

    def __eq__(self, other: object) -> Traced:  # type: ignore[override]
        return _call("equal", self, other)

    def __ne__(self, other: object) -> Traced:  # type: ignore[override]
        return ~(self == other)

    # The maximum with a NaN is a NaN, so these are false for one, as they should be.
    def __ge__(self, other: Any) -> Traced:
        return _call("equal", self, _call("elementwise_max", self, other))

    def __le__(self, other: Any) -> Traced:
        return _call("equal", self, _call("elementwise_min", self, other))

    def __gt__(self, other: Any) -> Traced:
        return _call("where", self == other, False, self >= other)

    def __lt__(self, other: Any) -> Traced:
        return _call("where", self == other, False, self <= other)

    def __invert__(self) -> Traced:
        return _call("equal", _mask(self, "~"), False)

    def __and__(self, other: Any) -> Traced:
        return _call("where", _mask(self, "&"), _mask(other, "&"), False)

    def __or__(self, other: Any) -> Traced:
        return _call("where", _mask(self, "|"), True, _mask(other, "|"))

    __rand__, __ror__ = __and__, __or__


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """``function`` over nested lists and tuples. None stays None."""
    if isinstance(tree, list | tuple):
        return type(tree)(mapped(function, item) for item in tree)
    return None if tree is None else function(tree)


def flattened(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from flattened(item)
    else:
        yield tree


def values(tree: Any) -> Any:
    """The arrays inside nested traced values."""
    return mapped(lambda x: x._value, tree)


def astype(x: Traced, dtype: DType) -> Traced:
    return x if x.dtype == dtype else _call("cast", x, out_dtype=dtype, in_dtype=UNSET)


def numbers(value: Any) -> Array:
    """A constant as an array."""
    array = np.asarray(value)
    if array.dtype not in KNOWN:
        raise TypeError(f"a composite rule computes with traced values, numbers and arrays, not {value!r}")
    return array


def _call(name: str, *inputs: Any, **attrs: Any) -> Traced:
    result: Traced = PRIMITIVES[name](*inputs, **attrs)
    return result


def _dtype(value: Any) -> DType:
    return value.dtype if isinstance(value, Traced) else numbers(value).dtype


def _mask(value: Any, operator: str) -> Any:
    if _dtype(value).kind != "b":
        raise TypeError(f"in a composite rule, {operator} takes bools, not {_dtype(value)}")
    return value


def _inexact(x: Traced, other: Any) -> Traced:
    """The primitive truncates a quotient of integers, which ``/`` must not."""
    return x if is_floating(x.dtype) or is_floating(_dtype(other)) else astype(x, x._precision)


def _operands(op: Op, inputs: tuple[Any, ...], precision: DType) -> tuple[Any, ...]:
    """A primitive's inputs, all traced. Constants adapt to the others, so they never widen a result."""
    if len(inputs) != len(op.inputs):
        slots = ", ".join(map(str, op.inputs))
        raise TypeError(
            f"{op.name} takes {slots} by position and attrs by name, but got {len(inputs)} inputs"
        )
    pairs = list(zip(op.inputs, inputs, strict=True))
    data = flattened([value for slot, value in pairs if slot.name not in op.exact])
    dtypes = [x.dtype for x in data if isinstance(x, Traced)]
    like = next(filter(is_floating, dtypes), dtypes[0] if dtypes else None)

    def lift(value: Any, slot: str) -> Traced:
        if isinstance(value, Traced):
            return value
        array = numbers(value)
        return Traced(array, exact=True) if slot in op.exact else Traced(_adapted(array, like, precision))

    operands: list[Any] = []
    for slot, value in pairs:
        if value is None and slot.optional:
            operands.append(None)
        else:
            operands.append([lift(x, slot.name) for x in value] if slot.is_list else lift(value, slot.name))
    return tuple(operands)


def _adapted(array: Array, like: DType | None, precision: DType) -> Array:
    if like is not None and is_floating(like):
        return convert(array, with_precision(array.dtype, like))
    if is_floating(array.dtype):
        return convert(array, with_precision(array.dtype, precision))
    if like is not None and like.kind in "iu" and (array.astype(like) == array).all():
        return array.astype(like)
    return array
