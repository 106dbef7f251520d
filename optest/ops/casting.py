"""Conversion between dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import BFLOAT16, KNOWN, Array, from_bfloat16_bits
from optest.core.op import define_op
from optest.ops._arguments import UNSET, coded_dtype
from optest.ops._precision import convert, widened_grad


@define_op("cast", ["X"], dtypes=KNOWN, exact=["X"])
def cast(x: Array, *, out_dtype: int, in_dtype: int) -> Any:
    """x in the dtype with the code `out_dtype`. `in_dtype` only tells that uint16 holds bfloat16 bits."""
    x = np.array(x)
    if x.dtype == np.uint16 and in_dtype != UNSET and coded_dtype(in_dtype, "in_dtype") == BFLOAT16:
        x = from_bfloat16_bits(x)
    return convert(x, coded_dtype(out_dtype, "out_dtype"))


@cast.backward
@widened_grad
def cast_grad(dout: Array, out: Array, x: Array) -> Any:
    return dout if out.dtype.kind in "fc" else np.zeros_like(x)
