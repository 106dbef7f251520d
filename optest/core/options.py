"""What a caller may ask of a check, validated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from optest.core.errors import name_list, unknown
from optest.core.kernel import Arrays, InPlace

Ties: TypeAlias = Literal["any", "strict"]
# One array for each of some names: in their order, or by name.
UserArrays: TypeAlias = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]


def require_number(name: str, value: object, *, positive: bool = False) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not isfinite(value) or value < 0 or (positive and value == 0):
        rule = "positive" if positive else "non-negative"
        raise ValueError(f"{name} must be a finite, {rule} number, not {value!r}")


def switch(name: str, value: object) -> bool:
    """Read an on/off option. A tolerance that slipped into its position must not switch it on."""
    if value is not None and not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def read_in_place(value: object) -> InPlace:
    """True or False, or the names of the arguments that may be overwritten."""
    if isinstance(value, str | list | tuple | set | frozenset):
        return frozenset(name_list(value, "in_place"))
    return switch("in_place", value)


@dataclass(frozen=True)
class OutputOptions:
    atol: float | None = None
    rtol: float | None = None
    skipped: frozenset[str] = frozenset()
    equal_nan: bool = False
    expected: Arrays | None = None  # the test's values
    is_stable: bool = False  # the order of tied indices is part of the result

    def __post_init__(self) -> None:
        require_number("atol", self.atol)
        require_number("rtol", self.rtol)


@dataclass(frozen=True)
class GradOptions:
    checked: tuple[str, ...]
    outputs: tuple[str, ...] | None = None  # None: every floating output
    max_relative_error: float | None = None
    atol: float | None = None
    delta: float | None = None
    exhaustive: bool = False
    ties: Ties = "any"
    in_place: InPlace = False
    with_outputs: bool = False  # also judge forward in the test's dtype by its wider run
    numeric: bool = True  # false where backward is not forward's derivative by design
    may_vanish: bool = False  # a zero gradient is no weakness, as for a linear op's second derivative
    cotangents: Arrays | None = None  # the user's, one for each of ``outputs``
    expected: Arrays | None = None  # the user's gradients: for those cotangents, or of the outputs' mean

    def __post_init__(self) -> None:
        require_number("max_relative_error", self.max_relative_error)
        require_number("atol", self.atol)
        require_number("numeric_grad_delta", self.delta, positive=True)
        switch("exhaustive", self.exhaustive)
        if self.ties not in get_args(Ties):
            raise ValueError(unknown("value of ties", self.ties, get_args(Ties)))
        if not self.checked:
            raise ValueError("inputs_to_check is empty: name at least one input whose gradient to check")
        if self.outputs is not None and not self.outputs:
            raise ValueError("output_names is empty: name at least one output")

    @property
    def user_tolerance(self) -> str:
        """As the test wrote it. Empty if it gave none."""
        return _tolerance_text(self.max_relative_error, self.atol)


@dataclass(frozen=True)
class CompareOptions:
    """Outputs and gradients against a reference, in one check."""

    outputs: tuple[str, ...] | None  # None: all
    gradient: GradOptions | None  # None: outputs only
    # Checked inputs that nobody asked a gradient for. They count only where the kernel gives one.
    optional: frozenset[str] = frozenset()
    warns_of_omitted: bool = False  # where arrays cannot require a gradient, leaving one out may be a slip
    is_named: bool = False  # whether the user asked for gradients in so many words
    parameters: frozenset[str] = frozenset()  # the inputs that a module holds
    order: int = 1
    max_relative_error: float | None = None
    atol: float | None = None
    max_calls: int | None = None

    def __post_init__(self) -> None:
        require_number("max_relative_error", self.max_relative_error)
        require_number("atol", self.atol)
        require_number("max_calls", self.max_calls, positive=True)
        if not isinstance(self.max_calls, Integral | None):
            raise TypeError(f"max_calls must be a whole number, not {self.max_calls!r}")

    @property
    def user_tolerance(self) -> str:
        return _tolerance_text(self.max_relative_error, self.atol)


def _tolerance_text(max_relative_error: float | None, atol: float | None) -> str:
    given = {"max_relative_error": max_relative_error, "atol": atol}
    return " and ".join(f"{name}={value:g}" for name, value in given.items() if value)
