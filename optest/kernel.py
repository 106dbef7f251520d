"""The one shape in which checks see every form of an op: a forward/backward pair over named arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from optest.dtypes import Array, DType

Arrays: TypeAlias = dict[str, Array]
Forward: TypeAlias = Callable[[Arrays], Arrays]
Backward: TypeAlias = Callable[[Arrays, Arrays, Arrays], dict[str, Array | None]]


def grad_name(name: str) -> str:
    return f"{name}@GRAD"


@dataclass(frozen=True)
class Kernel:
    """One form of an op with its attrs bound.

    ``forward(inputs)`` gives the outputs. ``backward(douts, outs, inputs)`` gets a cotangent for every
    output, zeros for those that are not checked, and gives the gradients by input name.
    Arrays are NumPy's, writable, and may be strided. Checks call it in wider dtypes too.

    ``second_order(checked, outputs)`` gives the backward as a kernel of its own. Its inputs are this
    kernel's plus ``grad_name(o)`` for each of ``outputs``; its outputs are ``grad_name(x)`` for each
    of ``checked``.
    """

    name: str
    forward: Forward
    backward: Backward | None
    dtypes: tuple[DType, ...] | None = None
    device: str = "cpu"
    contiguous: bool = False
    in_place: bool = False
    # A framework's function: a None gradient means zero, and refusing strided arrays is no weakness.
    autograd: bool = False
    second_order: Callable[[Sequence[str], Sequence[str]], Kernel] | None = None


@dataclass(frozen=True)
class Subject:
    """The data that a check runs a kernel on."""

    op: str
    inputs: Arrays
    dtype: DType
    seed: int
    # Inputs that keep their dtype when the others are widened, unless their gradient is checked.
    exact: frozenset[str] = frozenset()
    # The inputs as declared, for those that the test's dtype cast.
    originals: Arrays = field(default_factory=dict)
