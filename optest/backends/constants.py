"""The NumPy arrays among a call's arguments that are no inputs of the check, such as those in ``kwargs``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optest.backends.attributes import in_class_of
from optest.core.dtypes import KNOWN, Array
from optest.core.errors import ContractError
from optest.core.memory import MemoryLayout, is_misaligned
from optest.numerics.guards import breach, guarded
from optest.numerics.layouts import same_bits

__unittest = True


class Constants:
    """One copy of each, between guards. All calls of one function share it, as it may be their workspace."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self.leaves = leaves
        self.copies: dict[str, Array] = {}  # by path
        self._guarded: dict[str, Array] = {}
        made: dict[int, Array] = {}
        for path, value in leaves.items():
            if isinstance(value, np.ndarray) and value.dtype in KNOWN and not is_misaligned(value):
                if id(value) not in made:
                    self._guarded[path] = copy = guarded(np.asarray(value), MemoryLayout.of(value), "nan")
                    copy.flags.writeable = value.flags.writeable
                    made[id(value)] = copy if type(value) is np.ndarray else in_class_of(value, copy)
                self.copies[path] = made[id(value)]

    def written(self, returned: Iterable[Any]) -> list[str]:
        """Those that a function has changed, and that are not among what it ``returned``."""
        arrays = [value for value in returned if isinstance(value, np.ndarray)]
        return [
            path
            for path, copy in self._guarded.items()
            if not same_bits(copy, np.asarray(self.leaves[path]))
            and not any(np.may_share_memory(copy, array) for array in arrays)
        ]

    def check_guards(self, writer: str) -> None:
        for path, array in self._guarded.items():
            if found := breach(array):
                raise ContractError(f"{writer} writes out of bounds, {found[0]} its argument {path}")
