"""The other ways in which a framework can call a function. ``Kernel.transformed`` gives each as a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias


def tangent_name(name: str) -> str:
    return f"{name}@TANGENT"


@dataclass(frozen=True)
class Jvp:
    """Forward mode. The tangents of ``moving`` are further inputs, and the outputs' are the only outputs."""

    moving: tuple[str, ...]


@dataclass(frozen=True)
class Vmap:
    """Some inputs have a batch axis, at these positions. The outputs have it in front."""

    axes: Mapping[str, int]


@dataclass(frozen=True)
class SecondBackward:
    """Backward is the second pass over its graph."""


@dataclass(frozen=True)
class Interleaved:
    """Forward runs on other values between a call and its backward."""


Transform: TypeAlias = Jvp | Vmap | SecondBackward | Interleaved
