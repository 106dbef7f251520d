"""The dtypes that optest knows, and how they are spelt."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from optest.core.errors import unknown

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
COMPLEX128: DType = np.dtype(np.complex128)
COMPLEX64: DType = np.dtype(np.complex64)

FLOAT8S = (E4M3, E5M2)
FLOATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16, *FLOAT8S)
COMPLEXES = (COMPLEX128, COMPLEX64)
INTEGERS: tuple[DType, ...] = tuple(
    np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (64, 32, 16, 8)
)
BOOL: DType = np.dtype(np.bool_)
KNOWN = (*FLOATS, *COMPLEXES, *INTEGERS, BOOL)
_INEXACT = frozenset((*FLOATS, *COMPLEXES))


def as_dtype(spec: Any) -> DType:
    """Read anything that ``np.dtype`` takes, ``"bfloat16"`` or a framework's dtype, as a native dtype."""
    framework, _, name = str(spec).partition(".")
    given = name if framework in ("torch", "paddle") else spec
    try:
        dtype: DType | None = None if spec is None else native(np.dtype(given))
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype not in KNOWN:
        raise ValueError(unknown("dtype", spec, (d.name for d in KNOWN)))
    return dtype


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_floating(dtype: DType) -> bool:
    """True for the real and complex floating dtypes: those that can have a gradient."""
    return dtype in _INEXACT


def with_precision(dtype: DType, precision: DType) -> DType:
    """``dtype`` at the precision of another: complex stays complex, and real stays real."""
    if dtype.kind == "c":
        return COMPLEX128 if precision in (FLOAT64, COMPLEX128) else COMPLEX64
    return {COMPLEX128: FLOAT64, COMPLEX64: FLOAT32}.get(precision, precision)


def doubled(array: Array) -> Array:
    """A copy in float64, or in complex128."""
    return np.array(array, with_precision(array.dtype, FLOAT64), order="C")


def as_double(array: Array) -> Array:
    """``doubled``, for reading only: it may be ``array`` itself."""
    return np.asarray(array, with_precision(array.dtype, FLOAT64), order="C")


def from_bfloat16_bits(bits: Array) -> Array:
    """Read uint16 values as the bits of bfloat16 values."""
    return np.array(bits, dtype=np.uint16, order="C").view(BFLOAT16)
