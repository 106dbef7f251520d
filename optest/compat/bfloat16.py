"""Paddle stores bfloat16 as uint16 bits."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from optest.declaration import Decode, as_is
from optest.dtypes import BFLOAT16, Array, DType, as_dtype, from_bfloat16_bits
from optest.registry import Op

_INDEX_SLOT = re.compile(r"ind(ex|ices)|^ids?$|^idx$|label|target", re.IGNORECASE)


def convert_float_to_uint16(float_list: Any, data_format: str = "NCHW") -> Array:
    """The bfloat16 bits of each value. It truncates, as Paddle does. The layout makes no difference."""
    bits = np.array(float_list, np.float32).view(np.uint32)
    return np.asarray(bits >> np.uint32(16)).astype(np.uint16)


def convert_uint16_to_float(in_list: Any) -> Array:
    """bfloat16 bits as float32 values."""
    array = np.asarray(in_list)
    return (array if array.dtype == BFLOAT16 else from_bfloat16_bits(array)).astype(np.float32)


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
    indices = op.exact if len(op.exact) < len(op.inputs) else frozenset()

    def decode(slot: str, array: Array) -> Array:
        is_data = array.dtype == np.uint16 and slot not in indices and not _INDEX_SLOT.search(slot)
        return from_bfloat16_bits(array) if is_data else array

    return decode
