"""Arrays between guards, which show a kernel's reads and writes out of bounds."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from optest.core.dtypes import Array, DType, is_floating
from optest.core.memory import Block, Layouts, MemoryLayout, block_of

# What the guards and the gaps hold. A result that differs between two of these has read them.
Poison: TypeAlias = Literal["nan", "large", "zero"]

# In elements. Guards are whole tiles, which keeps any allocator's alignment, and as long as their array up to
# the second number: more than a kernel's last block overruns.
TILE, LONGEST_GUARD = 1024, 2**16
# It wins any maximum, which may skip a NaN, and its square is finite in float32.
LARGE = 1e15
# In a dtype that cannot hold it, it is this share of the largest value.
OF_LARGEST = 1 / 4


class _Guarded(Block):
    is_watched = True
    tile: Array  # the bits that the memory is filled with

    def tiles(self) -> Array:
        return np.ndarray((self.length // TILE, self.tile.size), self.tile.dtype, self, self.padding)

    def exposed(self) -> list[Array]:
        """The tiles that may hold something besides the array's elements."""
        tiles = self.tiles()
        if not self.layout.is_packed:
            return [tiles]
        return [tiles[: self.lowest // TILE + 1], tiles[(self.lowest + self.layout.span) // TILE :]]

    def has_whole_margins(self) -> bool:
        """Whether the poison before and after a packed array is as it was."""
        before, after = ((tiles != self.tile).reshape(-1) for tiles in self.exposed())
        parts, end = self.tile.size // TILE, (self.lowest + self.layout.span) % TILE
        return not (before[: self.lowest * parts].any() or after[end * parts :].any())


def guarded(values: Array, layout: MemoryLayout | None, poison: Poison, *, is_trial: bool = False) -> Array:
    """A copy in ``layout``, with poison before it, after it and in its gaps."""
    if layout is None or layout.shape != values.shape:
        layout = MemoryLayout.dense(values.shape)
    layout = layout.fitting(values)
    # A kernel that ignores these strides runs on for the whole of the array's size.
    reach = layout.size if layout.first or layout.may_overlap else min(layout.size, LONGEST_GUARD)
    block = _Guarded.of(layout, values.dtype, TILE * (1 + reach // TILE), TILE)
    assert isinstance(block, _Guarded)
    block.is_trial, block.tile = is_trial, _tile(values, poison, block.lowest + layout.span)
    for tiles in block.exposed():
        tiles[...] = block.tile
    return block.holding(values)


def all_guarded(arrays: dict[str, Array], layouts: Layouts, poison: Poison = "nan") -> dict[str, Array]:
    return {name: guarded(array, layouts.get(name), poison) for name, array in arrays.items()}


def are_alike(a: Array, b: Array) -> bool:
    """Whether both were ``guarded`` in one layout, by the same poison."""
    ours, theirs = block_of(a), block_of(b)
    if not (isinstance(ours, _Guarded) and isinstance(theirs, _Guarded)):
        return False
    return ours.layout == theirs.layout and np.array_equal(ours.tile, theirs.tile)


def breach(array: Array) -> tuple[str, str] | None:
    """Where a ``guarded`` array's poison was overwritten, and how much of it, in words."""
    block = block_of(array)
    assert isinstance(block, _Guarded)
    if block.layout.is_packed and block.has_whole_margins():
        return None
    changed = block.tiles() != block.tile
    if block.tile.size != TILE:  # a complex element has two parts
        changed = changed[:, ::2] | changed[:, 1::2]
    changed = changed.reshape(-1)
    block.elements(changed, changed.dtype)[...] = False
    if not changed.any():
        return None
    places, span = np.flatnonzero(changed) - block.lowest, block.layout.span
    count = f"{places.size:,} element{'s' * (places.size > 1)}"
    if places[-1] >= span:
        return "past the end of", f"{count}, up to {places[-1] - span + 1:,} past the last"
    if places[0] < 0:
        return "before the start of", f"{count}, up to {-places[0]:,} before the first"
    return "into the gaps of", f"{count} between those of a strided array"


def _tile(values: Array, poison: Poison, end: int) -> Array:
    """``end`` is the place just past the array's last element."""
    if is_floating(values.dtype):
        return _floating_tile(values.dtype, poison, end % TILE)
    # Integers may be indices, so they get values that the array has. A constant one gets zero or one.
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    value = low if poison != "large" else high if high != low else not low
    return np.full(TILE, value, values.dtype).view(f"u{values.itemsize}")


@lru_cache
def _floating_tile(dtype: DType, poison: Poison, end: int) -> Array:
    following = _following(dtype, poison)
    return np.roll(following, end * (following.size // TILE))


@lru_cache
def _following(dtype: DType, poison: Poison) -> Array:
    """What follows the array's end. Large values alternate in sign, and start with a positive one."""
    info = ml_dtypes.finfo(dtype)
    real, parts = info.dtype, dtype.itemsize // info.dtype.itemsize
    bits = f"u{real.itemsize}"
    if poison == "zero":
        return np.zeros(TILE * parts, bits)
    if poison == "large":
        signs = np.repeat(1 - 2 * (np.arange(TILE) % 2), parts)
        return np.asarray(signs * min(LARGE, OF_LARGEST * float(info.max))).astype(real).view(bits)
    # A signalling NaN: adding to it makes it a quiet one, so an accumulation out of bounds shows too.
    signalling = np.full(TILE * parts, np.inf).astype(real).view(bits)
    signalling |= 1
    # A maximum or minimum may skip NaN, so a last block that is not masked meets both infinities too.
    signalling[parts : 3 * parts] = np.repeat([np.inf, -np.inf], parts).astype(real).view(bits)
    return signalling
