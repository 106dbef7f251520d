"""Paddle stores bfloat16 as uint16 bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import BFLOAT16, Array, from_bfloat16_bits


def convert_float_to_uint16(float_list: Any, data_format: str = "NCHW") -> Array:
    """The bfloat16 bits of each value. It truncates, as Paddle does. The layout makes no difference."""
    bits = np.array(float_list, np.float32).view(np.uint32)
    return np.asarray(bits >> np.uint32(16)).astype(np.uint16)


def copy_bits_from_float_to_uint16(f: float) -> int:
    """The same for one number."""
    return int(convert_float_to_uint16(f))


def convert_uint16_to_float(in_list: Any) -> Array:
    """bfloat16 bits as float32 values."""
    array = np.asarray(in_list)
    return (array if array.dtype == BFLOAT16 else from_bfloat16_bits(array)).astype(np.float32)
