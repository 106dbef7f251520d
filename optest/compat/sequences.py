"""Paddle's sequence tensors, which a test writes as ``(array, lod)``. The lod has their lengths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optest.backends.adapter import Tensors
from optest.declare.arrays import is_named_list, is_sequence_tensor


def without_lods(slots: Any) -> tuple[Any, dict[str, Any]]:
    """A test's ``inputs`` or ``outputs`` with plain arrays, and the lods by the arrays' names."""
    lods = {}

    def plain(name: str, value: Any) -> Any:
        if is_named_list(value):
            return [(inner, plain(inner, member)) for inner, member in value]
        if is_sequence_tensor(value):
            value, lods[name] = value
        return value

    if isinstance(slots, Mapping):
        slots = {name: plain(name, value) for name, value in slots.items()}
    return slots, lods


def set_lods(tensors: Tensors, lods: Mapping[str, Any]) -> None:
    for name, lod in lods.items():
        tensors[name].get_tensor().set_recursive_sequence_lengths(lod)
