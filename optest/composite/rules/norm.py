"""Normalisations, decomposed. Moments are taken in float64, where no narrower square overflows."""

from __future__ import annotations

import math
from typing import Any

from optest.composite.namespace import prim
from optest.composite.rules._shared import at, total, working_precision
from optest.composite.traced import Traced
from optest.core.dtypes import FLOAT64
from optest.ops._arguments import Ints, Shape, require
from optest.ops.norm import layer_norm, rms_norm


@layer_norm.composite
def layer_norm_rule(
    x: Traced, scale: Traced | None, bias: Traced | None, *, epsilon: float, begin_norm_axis: int
) -> Any:
    first = begin_norm_axis
    require(-x.ndim <= first < x.ndim, f"begin_norm_axis {first} is out of range for X {x.shape}")
    wide, row = at(x, FLOAT64), x.shape[first:]
    mean = _row_mean(wide, row)
    centred = wide - mean
    centred -= _row_mean(centred, row)  # the mean's own rounding, which is all that a constant row leaves
    variance = _row_mean(centred * centred, row)
    y = _affine(centred * prim.rsqrt(variance + epsilon), scale, bias, row)
    precision = working_precision(x, scale, bias)
    statistics = (at(prim.reshape(s, x.shape[:first]), precision) for s in (mean, variance))
    return prim.astype(y, x.dtype), *statistics


@rms_norm.composite
def rms_norm_rule(x: Traced, scale: Traced | None, *, epsilon: float, normalized_shape: Ints) -> Any:
    wide, row = at(x, FLOAT64), tuple(prim.integers(normalized_shape)) or x.shape[-1:]
    require(row and x.shape[-len(row) :] == row, f"x {x.shape} must have axes, and end in {row}")
    inverse = prim.rsqrt(_row_mean(wide * wide, row) + epsilon)
    y = prim.astype(_affine(wide * inverse, scale, None, row), x.dtype)
    return y, at(prim.reshape(inverse, x.shape[: -len(row)]), working_precision(x, scale))


def _row_mean(x: Traced, row: Shape) -> Any:
    return total(x, tuple(range(x.ndim - len(row), x.ndim))) / math.prod(row)


def _affine(z: Traced, scale: Traced | None, bias: Traced | None, row: Shape) -> Traced:
    scaled = z if scale is None else z * _as_row(scale, row, "Scale")
    return scaled if bias is None else scaled + _as_row(bias, row, "Bias")


def _as_row(parameter: Traced, row: Shape, what: str) -> Traced:
    size = math.prod(row)
    require(parameter.size == size, f"{what} must hold {size} values, but has shape {parameter.shape}")
    return prim.reshape(at(parameter, FLOAT64), row)
