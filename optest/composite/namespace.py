"""``optest.prim``: all that a rule's author needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from optest.composite import traced
from optest.composite.opaque import refuse
from optest.composite.primitives import PRIMITIVES
from optest.composite.traced import Traced
from optest.core.dtypes import as_dtype
from optest.core.errors import unknown
from optest.core.op import Op
from optest.ops._arguments import ints
from optest.ops._precision import convert

_HELPERS = ("astype", "constant", "integers", "reshape")


class _NoSuchPrimitive(ValueError, AttributeError):
    """A misdeclared test, in a form that ``hasattr`` understands too."""


class Primitives:
    """The primitive ops by name, as in ``prim.exp(x)``, and four helpers. Shadowing never changes them."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Op:
        if name not in PRIMITIVES:
            raise _NoSuchPrimitive(unknown("primitive", name, dir(self)))
        return PRIMITIVES[name]

    def __dir__(self) -> list[str]:
        return [*PRIMITIVES, *_HELPERS]

    @staticmethod
    def constant(value: Any, dtype: Any = None) -> Traced:
        """A number, an array or a traced value, as a traced value through which no gradient flows."""
        array = value._value if isinstance(value, Traced) else traced.numbers(value)
        return Traced(array if dtype is None else convert(array, as_dtype(dtype)))

    @staticmethod
    def astype(x: Traced, dtype: Any) -> Traced:
        """``cast``, with a dtype or its name."""
        return traced.astype(_traced(x, "astype"), as_dtype(dtype))

    @staticmethod
    def reshape(x: Traced, shape: Iterable[int]) -> Traced:
        """``reshape2``'s first output, where a size of 0 means 0."""
        reshape2, sizes = PRIMITIVES["reshape2"], tuple(ints("shape", list(shape)))
        if _traced(x, "reshape").shape == sizes:
            return x
        if x.size and 0 in sizes:
            raise ValueError(f"cannot reshape X {x.shape} to {list(sizes)}")
        # To reshape2 a 0 means "as in x", which is harmless once an empty x is flat.
        result: Traced = reshape2(x if x.size else reshape2(x, shape=[-1])[0], shape=sizes)[0]
        return result

    @staticmethod
    def integers(*sources: Any) -> list[int]:
        """The first source that is given, as a flat list: a tensor that overrides an attr, then the attr."""

        def read(value: Any) -> Any:
            if not isinstance(value, Traced):
                return value
            if not (value._exact or value.dtype.kind in "iu"):
                refuse(
                    "prim.integers", "it reads only integer tensors, and inputs that the op declares exact"
                )
            return value._value

        return ints("a source of prim.integers", *traced.mapped(read, sources))


def _traced(x: Any, helper: str) -> Traced:
    if not isinstance(x, Traced):
        raise TypeError(f"prim.{helper} takes a traced value, not {type(x).__name__}; see prim.constant")
    return x


prim = Primitives()
