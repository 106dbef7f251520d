"""A differentiable function as the numerics see it: flat float64 vectors, and a vector-Jacobian product."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import Precision

Shape: TypeAlias = tuple[int, ...]


class Point(Protocol):
    """A function's value ``y`` at ``x``, and its backward there."""

    @property
    def x(self) -> Array: ...

    @property
    def y(self) -> Array: ...

    def vjp(self, cotangent: Array) -> Array:
        """Backward's gradient."""

    def jittered_vjp(self, cotangent: Array, level: float, salt: int) -> Array:
        """The same with every argument of backward moved by about ``level`` of itself."""


@dataclass(frozen=True)
class Function:
    inputs: tuple[slice, ...]  # where each input lies in x
    outputs: tuple[slice, ...]
    # Both give None where forward raises. ``value`` may overwrite x, and may reuse its result's buffer.
    value: Callable[[Array], Array | None]
    at: Callable[[Array], Point | None]
    representable: Callable[[Array], Array]  # rounds a cotangent to what backward can be handed
    precision: Precision  # of the narrowest array that forward takes or gives
    backward_precision: Precision
    input_shapes: tuple[Shape, ...]  # a complex array has a last axis of two parts
    output_shapes: tuple[Shape, ...]

    def vjp_at(self, x: Array, cotangent: Array) -> Array:
        """Backward's gradient at another point; NaN outside forward's domain."""
        point = self.at(x)
        return np.full_like(x, np.nan) if point is None else point.vjp(cotangent)
