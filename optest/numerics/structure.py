"""What an array evidently is, such as symmetric or a table of probabilities, and other values made so."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from optest.core.dtypes import Array, doubled, is_floating
from optest.core.precision import FP32, precision_of
from optest.numerics.jitter import jittered
from optest.numerics.sizes import finite

# A product such as ``a @ a.T`` is symmetric to this many roundings of its largest element, and in float64,
# where the matrix may have been inverted or made in float32, to the second share.
ROUNDINGS, LEAST_SHARE = 4, 2.0**-20
# Random data is sorted, or has a triangle of one value, by chance if it has fewer elements than this.
FEWEST = 9
# Other data of the same kind has each value moved by about this share.
ANOTHER_DRAW = 0.25

Side: TypeAlias = Literal["upper", "lower"]
Rows: TypeAlias = Literal["probabilities", "log-probabilities", "unit vectors"]


@dataclass(frozen=True)
class Structure:
    is_symmetric: bool = False
    # Which triangle of the last two axes is all one value, from which diagonal on, and that value.
    triangle: tuple[Side, int, complex] | None = None
    rows: tuple[Rows, int] | None = None  # what the vectors along an axis are, and that axis from the end
    repeats: Literal["halves", "pairs"] | None = None  # along the last axis, as in RoPE's tables
    is_sorted: bool = False  # along the last axis

    @classmethod
    def of(cls, array: Array) -> Structure:
        values = doubled(array)
        if not values.ndim or not values.size or (values == values.flat[0]).all():
            return cls()
        is_sorted = values.size >= FEWEST and array.dtype.kind != "c" and values.shape[-1] > 2
        return cls(
            is_symmetric(array),
            _triangle(values),
            _rows(values, max(precision_of(array.dtype), FP32).eps) if is_floating(array.dtype) else None,
            _repeats(values),
            is_sorted and bool((values[..., 1:] >= values[..., :-1]).all()),
        )

    def free(self, shape: tuple[int, ...]) -> Array:
        """A mask of the elements that are not in the constant triangle."""
        every = np.ones(shape, bool)
        if not self.triangle:
            return every
        side, offset, _ = self.triangle
        return ~np.triu(every, offset) if side == "upper" else ~np.tril(every, -offset)

    def imposed(self, values: Array) -> Array:
        """``values`` have the array's rank, and are in double precision unless the array holds integers."""
        if not values.size:
            return values
        if self.is_sorted:
            values = np.sort(values, -1)
        if self.repeats and not (width := values.shape[-1]) % 2:
            half = values[..., : width // 2]
            values = np.tile(half, 2) if self.repeats == "halves" else np.repeat(half, 2, -1)
        if self.is_symmetric and values.shape[-1] == values.shape[-2]:
            lower = np.tril(values, -1)
            diagonal = np.tril(np.triu(values)).real.astype(values.dtype)
            values = lower + lower.swapaxes(-1, -2).conj().astype(values.dtype) + diagonal
        if self.triangle:
            values = np.where(self.free(values.shape), values, np.array(self.triangle[2], values.dtype))
        return _normalised(values, *self.rows) if self.rows else values


def another_draw(array: Array, salt: int) -> Array:
    """Like values, with the same signs, zeros and ties. Whole numbers may be labels, and stay."""
    if not is_floating(array.dtype) or are_whole(array):
        return array.copy()
    with np.errstate(all="ignore"):
        moved = Structure.of(array).imposed(jittered(doubled(array), ANOTHER_DRAW, salt)).astype(array.dtype)
    return np.where(np.isfinite(moved), moved, array)


def are_whole(array: Array) -> bool:
    values = finite(doubled(array))
    return array.dtype.kind != "c" and bool((values == np.floor(values)).all())


def is_symmetric(array: Array, least_share: float = LEAST_SHARE) -> bool:
    """Or Hermitian, in its last two axes."""
    if array.ndim < 2 or not 1 < array.shape[-1] == array.shape[-2] or not array.size:
        return False
    eps = precision_of(array.dtype).eps if is_floating(array.dtype) else 0
    values, share = finite(doubled(array)), max(ROUNDINGS * eps, least_share)
    return bool(np.abs(values - hermitian(values)).max() <= share * np.abs(values).max())


def hermitian(array: Array) -> Array:
    part: Array = array / 2 + array.swapaxes(-1, -2).conj() / 2
    return part


def _triangle(values: Array) -> tuple[Side, int, complex] | None:
    if values.ndim < 2 or values.size < FEWEST or min(values.shape[-2:]) < 2:
        return None
    corners: dict[Side, Array] = {"upper": values[..., 0, -1], "lower": values[..., -1, 0]}
    for offset in (0, 1):
        for side, corner in corners.items():
            found = side, offset, corner.flat[0].item()
            fixed = values[~Structure(triangle=found).free(values.shape)]
            if fixed.size > 2 and (fixed == corner.flat[0]).all():
                return found
    return None


def _rows(values: Array, eps: float) -> tuple[Rows, int] | None:
    kinds: tuple[Rows, ...] = "probabilities", "log-probabilities", "unit vectors"
    for axis in (axis for axis in range(-1, -values.ndim - 1, -1) if values.shape[axis] > 1):
        for kind in kinds[-1:] if values.dtype.kind == "c" else kinds:
            with np.errstate(all="ignore"):
                # A logarithm's rounding is relative to its own size.
                size = np.log(values.shape[axis]) if kind == "log-probabilities" else np.abs(values)
                made = _normalised(values, kind, axis)
                if ((made == values) | (np.abs(made - values) <= ROUNDINGS * eps * size)).all():
                    return kind, axis
    return None


def _normalised(values: Array, kind: Rows, axis: int) -> Array:
    if kind == "log-probabilities":
        return np.asarray(values - np.logaddexp.reduce(values, axis, keepdims=True))
    values = np.where(values.any(axis, keepdims=True), values, 1)
    if kind == "probabilities":
        return np.asarray(np.abs(values) / np.abs(values).sum(axis, keepdims=True))
    return np.asarray(values / np.linalg.norm(values, axis=axis, keepdims=True))


def _repeats(values: Array) -> Literal["halves", "pairs"] | None:
    if (width := values.shape[-1]) % 2 or width < 4:
        return None
    if np.array_equal(values[..., : width // 2], values[..., width // 2 :]):
        return "halves"
    return "pairs" if np.array_equal(values[..., ::2], values[..., 1::2]) else None
