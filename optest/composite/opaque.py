"""Refuses, by name, each way in which NumPy or Python would read a traced value's numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

_IN_PRIMITIVES = "write it with operators and the ops of optest.prim"


def refuse(what: str, advice: str = _IN_PRIMITIVES) -> NoReturn:
    raise TypeError(f"a composite rule used {what} on a traced value, but may use only primitives: {advice}")


def _refusal(what: str, advice: str = _IN_PRIMITIVES) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(what, advice)

    return method


class Opaque:
    __slots__ = ()

    __array__ = _refusal("numpy.asarray or numpy.array")
    __bool__ = _refusal("bool() (as `if`, `and`, `max` and the like do)", "choose with prim.where")
    __float__ = _refusal("float() (as the math module does)")
    __complex__ = _refusal("complex()")
    __int__ = __index__ = _refusal("int()", "read a tensor that stands for an attr with prim.integers")
    __iter__ = _refusal("iteration", "take parts with prim.slice or prim.gather")
    __getitem__ = _refusal("NumPy's indexing", "take parts with prim.slice or prim.gather")
    __setitem__ = _refusal("item assignment", "write with prim.where or prim.put_along_axis")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        refuse(f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__"))

    def __array_function__(self, function: Callable[..., Any], *rest: Any) -> NoReturn:
        refuse(f"{function.__module__}.{function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            refuse(f"numpy.ndarray.{name}")
        raise AttributeError(f"a traced value has shape, ndim, size and dtype, but no {name!r}")
