"""The table of precisions: what each floating format is, and how much error the checks grant it.

The limits are empirical: each sits between the right and the wrong kernels of ``tests/zoo``.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import ml_dtypes

from optest.core import dtypes
from optest.core.dtypes import Array, DType
from optest.core.errors import unknown

# A name, or the dtype of that name in NumPy or a framework.
PrecisionLike: TypeAlias = (
    Literal["float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"] | Any
)


@dataclass(frozen=True, eq=False)
class Precision:
    """One row. Unless a comment says otherwise, a limit is relative to the value that it is for."""

    name: str
    dtype: DType  # the real dtype that holds it
    width: Literal["double", "single", "half"]  # "half" stands for all that is narrower than float32
    eps: float  # the gap between 1 and the next value
    underflow: float  # the size below which a result may be lost

    # A gradient against differences.
    formula_error: float  # of an element plus a typical one, so about a sixth of what must show
    tail_error: float  # of an element that is tiny beside a typical one
    max_noise: float  # rougher than this, forward jumps; a few bfloat16 roundings

    # A backward that works in this precision, whatever it is handed.
    backward_roundings: float  # its error, in eps
    scatter_factor: float  # how many times two samples of its scatter cover that scatter's tail
    max_scatter: float  # a larger change under a jitter is a kink
    max_cancellation: float  # the same, relative to the size of terms that cancel

    # How good a result in this precision is taken to be, where its rounding cannot be measured.
    output_error: float
    gradient_error: float  # right kernels need up to 18 eps in float32, and 3.6 eps in 16 bits
    repeat_error: float  # a sum in another order: far above one rounding, far below a stale value
    argument_roundings: float  # a stable kernel is exact for arguments this many eps away
    kink_distance: float  # how far its rounding may move an intermediate across a kink

    @cached_property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    def __lt__(self, other: Precision) -> bool:
        """Finer comes first, so ``max`` gives the narrowest."""
        return self.eps < other.eps

    def __repr__(self) -> str:
        return f"<Precision {self.name}>"


FP64 = Precision(
    "float64",
    dtypes.FLOAT64,
    "double",
    eps=2.0**-52,
    underflow=2.0**-1022,
    formula_error=1.5e-7,
    tail_error=0.01,
    max_noise=2.0**-6,
    backward_roundings=2**10,
    scatter_factor=64,
    max_scatter=1e-4,
    max_cancellation=2.0**-30,
    output_error=1e-10,
    gradient_error=1.5e-7,  # two float64 kernels may differ as a formula may
    repeat_error=2.0**-18,
    argument_roundings=8,
    kink_distance=2.0**-38,
)
FP32 = Precision(
    "float32",
    dtypes.FLOAT32,
    "single",
    eps=2.0**-23,
    underflow=2.0**-126,  # hardware may flush subnormals to zero
    formula_error=1.5e-6,  # such kernels use approximations that are good to float32
    tail_error=0.15,
    max_noise=2.0**-6,
    backward_roundings=32,
    scatter_factor=2,
    max_scatter=0.02,
    max_cancellation=2.0**-13,
    output_error=5e-6,
    gradient_error=48 * 2.0**-23,
    repeat_error=2.0**-12,
    argument_roundings=8,
    kink_distance=32 * 2.0**-23,
)


def _half(dtype: DType, eps: float, underflow: float) -> Precision:
    return Precision(
        dtype.name,
        dtype,
        "half",
        eps,
        underflow,
        formula_error=FP32.formula_error,
        tail_error=FP32.tail_error,
        max_noise=2.0**-5,
        backward_roundings=2,
        scatter_factor=0.5,
        max_scatter=0.25,
        max_cancellation=2.0**-5,
        output_error=1.5 * eps,
        gradient_error=5 * eps,
        repeat_error=min(8 * eps, 2.0**-4),
        argument_roundings=1,
        kink_distance=2 * eps,
    )


FP16 = _half(dtypes.FLOAT16, 2.0**-10, underflow=2.0**-24)  # hardware keeps its subnormals
BF16 = _half(dtypes.BFLOAT16, 2.0**-7, FP32.underflow)
E4M3 = _half(dtypes.E4M3, 2.0**-3, underflow=2.0**-9)
E5M2 = _half(dtypes.E5M2, 2.0**-2, underflow=2.0**-16)
# Tensor cores cut float32 operands to 10 bits. The hardware's fast tanh is as coarse.
TF32 = replace(FP16, name="tf32", dtype=dtypes.FLOAT32, underflow=FP32.underflow, argument_roundings=2)

# Measured relative noise. Above the first it is not float64's, even in an ill-conditioned kernel. A few
# float32 roundings make at most the second. Above the third it is 16-bit rounding, or a real staircase.
DOUBLE_NOISE, SINGLE_NOISE, HALF_NOISE = 2.0**-32, 2.0**-18, 2.0**-14

_BY_DTYPE = {row.dtype: row for row in (FP64, FP32, FP16, BF16, E4M3, E5M2)}
_BY_DTYPE |= {dtypes.COMPLEX128: FP64, dtypes.COMPLEX64: FP32}


def precision_of(dtype: DType) -> Precision:
    return _BY_DTYPE[dtype]


def read_precision(spec: PrecisionLike | None) -> Precision | None:
    """A user's ``precision=``."""
    if spec is None:
        return None
    rows = {row.name: row for row in (FP32, TF32, FP16, BF16, E4M3, E5M2, FP64)}
    try:
        return rows[spec if isinstance(spec, str) and spec in rows else dtypes.as_dtype(spec).name]
    except (KeyError, ValueError):
        raise ValueError(unknown("precision", spec, rows)) from None


def arithmetic_of(*groups: Mapping[str, Array]) -> Precision:
    """The narrowest precision that a kernel on these arrays is taken to compute in.

    Hardware stores float8 but computes in something wider, so that counts as bfloat16 at most.
    """
    rows = _rows(groups)
    return max(rows - {E4M3, E5M2}, default=BF16 if rows else FP64)


def float8_only(*groups: Mapping[str, Array]) -> Precision | None:
    """The narrowest float8, if the arrays have no other floating dtype."""
    rows = _rows(groups)
    return max(rows) if rows and rows <= {E4M3, E5M2} else None


def narrowest(*groups: Mapping[str, Array]) -> Precision:
    """The narrowest precision among floating arrays, or float64 if there are none."""
    return max(_rows(groups), default=FP64)


def _rows(groups: Iterable[Mapping[str, Array]]) -> set[Precision]:
    return {_BY_DTYPE[a.dtype] for arrays in groups for a in arrays.values() if a.dtype in _BY_DTYPE}


def like_half(eps: float) -> Precision:
    """A 16-bit precision whose eps was measured."""
    return replace(BF16, eps=min(eps, BF16.eps))
