"""A differentiable function as the numerics see it: flat float64 vectors in and out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from optest.dtypes import Array

EPS64 = 2.0**-52
EPS32 = 2.0**-23


class Point(Protocol):
    """A function's value at one input, with the gradient that backward claims there."""

    @property
    def x(self) -> Array: ...

    @property
    def y(self) -> Array: ...

    def pullback(self, w: Array) -> Array:
        """Backward's gradient for the cotangent ``w``."""

    def shaken(self, w: Array, level: float, salt: int) -> Array:
        """The same with every argument of backward moved by about ``level`` of itself."""


@dataclass(frozen=True)
class Function:
    inputs: tuple[slice, ...]  # where each input lies in x
    outputs: tuple[slice, ...]
    # Both give None where forward raises. ``value`` may overwrite x, and may reuse its result's buffer.
    value: Callable[[Array], Array | None]
    at: Callable[[Array], Point | None]
    representable: Callable[[Array], Array]  # rounds a cotangent to what backward can be handed
    eps: float  # of the narrowest array that forward takes or gives
    backward_eps: float
