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
Mode: TypeAlias = Literal["reverse", "forward", "vmap"]
MODES: tuple[Mode, ...] = get_args(Mode)
NAME_TYPES = (str, list, tuple, set, frozenset)  # those in which a user gives names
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


def require_count(name: str, value: object) -> None:
    require_number(name, value, positive=True)
    if not isinstance(value, Integral | None):
        raise TypeError(f"{name} must be a whole number, not {value!r}")


def switch(name: str, value: object) -> bool:
    """Read an on/off option. A tolerance that slipped into its position must not switch it on."""
    if value is not None and not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def read_in_place(value: object) -> InPlace:
    """True or False, or the names of the arguments that may be overwritten."""
    if isinstance(value, NAME_TYPES):
        return frozenset(name_list(value, "in_place"))
    return switch("in_place", value)


def read_modes(modes: object) -> tuple[Mode, ...]:
    """A user's ``modes=``, in the order in which they are checked."""
    named = ["reverse"] if modes is None else name_list(modes, "modes")
    for mode in named:
        if mode not in MODES:
            raise ValueError(unknown("mode", mode, MODES))
    return tuple(mode for mode in MODES if mode in named)


def require_order(order: object, modes: Sequence[Mode] = MODES) -> None:
    if isinstance(order, bool) or order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}")
    if order == 2 and "reverse" not in modes:
        raise ValueError('order=2 checks the gradient of the backward, so it needs the mode "reverse"')


def require_ties(ties: object) -> None:
    if ties not in get_args(Ties):
        raise ValueError(unknown("value of ties", ties, get_args(Ties)))


@dataclass(frozen=True)
class Loosening:
    """A user's tolerance. It is tried only after a failure, and a pass that needs it is weak."""

    max_relative_error: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        require_number("max_relative_error", self.max_relative_error)
        require_number("atol", self.atol)

    def __str__(self) -> str:
        """As the test wrote it. Empty if it gave none."""
        given = {"max_relative_error": self.max_relative_error, "atol": self.atol}
        return " and ".join(f"{name}={value:g}" for name, value in given.items() if value)

    def __bool__(self) -> bool:
        return bool(self.max_relative_error or self.atol)

    @property
    def amounts(self) -> tuple[float, float]:
        return self.max_relative_error or 0.0, self.atol or 0.0


@dataclass(frozen=True)
class OutputOptions:
    atol: float | None = None
    rtol: float | None = None
    skipped: frozenset[str] = frozenset()
    equal_nan: bool = False
    expected: Arrays | None = None  # the test's values
    is_stable: bool = False  # the order of tied indices is part of the result
    named: tuple[str, ...] = ()  # a sweep's output_names, where no gradient check goes with it
    loosening: Loosening = Loosening()
    needs_formula: bool = True  # false where a gradient check goes with it, so that it may lack a truth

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
    modes: tuple[Mode, ...] = ("reverse",)

    def __post_init__(self) -> None:
        Loosening(self.max_relative_error, self.atol)
        require_number("numeric_grad_delta", self.delta, positive=True)
        switch("exhaustive", self.exhaustive)
        require_ties(self.ties)
        if not self.modes:
            raise ValueError("modes is empty, so there is no gradient to check; name at least one")
        if not self.checked:
            raise ValueError("inputs_to_check is empty: name at least one input whose gradient to check")
        if self.outputs is not None and not self.outputs:
            raise ValueError("output_names is empty: name at least one output")

    @property
    def loosening(self) -> Loosening:
        return Loosening(self.max_relative_error, self.atol)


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
    loosening: Loosening = Loosening()
    modes: tuple[Mode, ...] = ("reverse",)


def gradient_of(options: OutputOptions | GradOptions | CompareOptions) -> GradOptions | None:
    """The part that is about gradients or tangents, if any is."""
    if isinstance(options, CompareOptions):
        return options.gradient
    return options if isinstance(options, GradOptions) else None
