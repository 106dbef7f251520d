"""bfloat16 that a test stores as uint16 bits, as Paddle's tests and C kernels do."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from optest.core.dtypes import BFLOAT16, Array, DType, as_dtype, from_bfloat16_bits
from optest.core.op import Op

_INDEX_SLOT = re.compile(r"ind(ex|ices)|^ids?$|^idx$|label|target", re.IGNORECASE)

# Given a slot's name and one of its arrays, the array that is meant.
Decode: TypeAlias = Callable[[str, Array], Array]


def as_is(slot: str, array: Array) -> Array:
    return array


def declared_dtype(spec: Any) -> DType | None:
    """A test's dtype. ``np.uint16`` means bfloat16, while the string means the integer type."""
    if spec is None:
        return None
    dtype = as_dtype(spec)
    return BFLOAT16 if dtype == np.uint16 and not isinstance(spec, str) else dtype


def decoder(op: Op, *declared: DType | None) -> Decode:
    """How to read a test's uint16 arrays, given its ``dtype`` and ``output_dtype``."""
    if not any(dtype is not None and dtype == BFLOAT16 for dtype in declared):
        return as_is
    # An op whose inputs are all exact, such as cast, has its data in them.
    indices = op.exact if op.has_kernel and len(op.exact) < len(op.inputs) else frozenset()

    def decode(slot: str, array: Array) -> Array:
        is_data = array.dtype == np.uint16 and slot not in indices and not _INDEX_SLOT.search(slot)
        return from_bfloat16_bits(array) if is_data else array

    return decode
