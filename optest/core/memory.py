"""Where an array's elements lie in memory, and other values laid out in the same way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from optest.core.dtypes import Array, DType

# In bytes: what NumPy's allocator promises, and the most that any allocator for the CPU does.
NUMPY_ALIGNMENT, ALIGNMENT = 16, 64
# Outside the contract's calls, gaps are closed up if they hold this many elements, and times the array's.
WIDE_GAPS, WIDE_GAPS_RATIO = 2**16, 8
# Elements that are transposed at a time, so that both sides stay in cache; and rows that fill a cache line.
BAND, FEWEST_ROWS = 2**15, 16


@dataclass(frozen=True)
class MemoryLayout:
    """In elements, so that it suits a wider dtype too. ``offset`` is how many lie before the lowest one."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    @lru_cache  # a check asks for the same few many times, and each keeps what it has worked out
    def dense(shape: tuple[int, ...]) -> MemoryLayout:
        strides, step = [], 1
        for length in reversed(shape):
            strides.append(step)
            step *= max(length, 1)
        return MemoryLayout(shape, tuple(reversed(strides)))

    @classmethod
    def of(cls, array: Array) -> MemoryLayout:
        """Exact unless ``is_misaligned``. The offset only keeps the distance from an aligned address."""
        size = array.itemsize
        strides = tuple(stride // size for stride in array.strides)
        layout = cls.dense(array.shape) if array.flags.c_contiguous else cls(array.shape, strides)
        lowest = address(array) - layout.first * size
        return cls(array.shape, layout.strides, lowest % NUMPY_ALIGNMENT // size)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def span(self) -> int:
        """From the lowest element to the highest."""
        return self.size and 1 + sum((n - 1) * abs(s) for n, s in zip(self.shape, self.strides, strict=True))

    @cached_property
    def first(self) -> int:
        """How far the first element lies above the lowest."""
        return self.size and -sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True) if s < 0)

    @cached_property
    def may_overlap(self) -> bool:
        reach = 1
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < reach:
                return True
            reach += (length - 1) * stride
        return False

    @cached_property
    def is_packed(self) -> bool:
        """Whether its elements fill their span, each in a place of its own."""
        return self.span == self.size and not self.may_overlap

    @property
    def is_plain(self) -> bool:
        """Whether a new array would have it."""
        return not self.size or self == MemoryLayout.dense(self.shape)

    @cached_property
    def is_contiguous(self) -> bool:
        dense = MemoryLayout.dense(self.shape).strides
        return all(n < 2 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True))

    @cached_property
    def compact(self) -> MemoryLayout:
        """The same order and direction of the axes, with no overlap and with short gaps."""
        inner_first = range(len(self.shape))[::-1]
        moving = iter(sorted((a for a in inner_first if self.strides[a]), key=lambda a: abs(self.strides[a])))
        strides, step, reach = list(self.strides), 1, 1
        for axis in [next(moving) if self.strides[a] else a for a in inner_first]:
            stride, length = self.strides[axis], self.shape[axis]
            step += length > 1 and abs(stride) > reach
            strides[axis] = -step if stride < 0 else step
            step, reach = step * length, max(reach, abs(stride) * length)
        return MemoryLayout(self.shape, tuple(strides), self.offset % ALIGNMENT)

    def ascending(self) -> MemoryLayout:
        """For a framework that has no negative strides."""
        return MemoryLayout(self.shape, tuple(map(abs, self.strides)), self.offset)

    def fitting(self, values: Array) -> MemoryLayout:
        """Itself, unless elements that share memory would have to differ."""
        if not self.may_overlap:
            return self
        trial = Block.of(self, values.dtype).holding(values)
        return self if trial.tobytes() == values.tobytes() else self.compact


Layouts: TypeAlias = dict[str, MemoryLayout]


class Block(np.ndarray[tuple[int], np.dtype[np.uint8]]):
    """The memory of one array, with ``margin`` elements on either side. It is that array's ``base``."""

    layout: MemoryLayout
    element: DType
    margin: int
    length: int  # in elements, margins included
    padding: int  # the bytes before an aligned address
    is_trial: bool = False  # whether the layout is none that the user gave
    is_watched: bool = False  # whether anyone will look at what a kernel has written to it

    @classmethod
    def of(cls, layout: MemoryLayout, dtype: DType, margin: int = 0, multiple: int = 1) -> Block:
        """Uninitialised. Its length is rounded up to a ``multiple``."""
        length = -(-(layout.offset + layout.span + 2 * margin) // multiple) * multiple
        block = cls((length * dtype.itemsize + ALIGNMENT,), np.uint8)
        block.layout, block.element, block.margin, block.length = layout, dtype, margin, length
        block.padding = -address(block) % ALIGNMENT
        return block

    @property
    def lowest(self) -> int:
        return self.margin + self.layout.offset

    def memory(self) -> Array:
        """All of it, flat."""
        return np.ndarray((self.length,), self.element, self, self.padding)

    def raw(self) -> Array:
        return self.memory().view(np.uint8)

    def array(self) -> Array:
        return self.elements(self, self.element, self.padding)

    def holding(self, values: Array) -> Array:
        """Its array, filled."""
        array = self.array()
        for rows in [...] if array.strides == values.strides else bands(values):
            array[rows] = values[rows]
        return array

    def elements(self, buffer: Array, dtype: DType, start: int = 0) -> Array:
        """The array's places in ``buffer``, which stands for the memory from byte ``start`` on."""
        layout, size = self.layout, dtype.itemsize
        strides = tuple(stride * size for stride in layout.strides)
        return np.ndarray(layout.shape, dtype, buffer, start + (self.lowest + layout.first) * size, strides)


def address(array: Array) -> int:
    return int(array.ctypes.data)


def is_misaligned(array: Array) -> bool:
    """Whether an element starts between two places of a plain array, as in a packed record."""
    steps = (stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1)
    return any(step % array.itemsize for step in steps) or not array.flags.aligned


def block_of(array: Array) -> Block | None:
    base = getattr(array, "base", None)
    return base if isinstance(base, Block) else None


def is_watched(array: Array) -> bool:
    """Whether a kernel that works on a copy, as on a device, must bring back what it writes there."""
    block = block_of(array)
    return block is not None and block.is_watched


def laid_out(values: Array, layout: MemoryLayout, *, is_trial: bool = False) -> Array:
    """A copy in ``layout``, or as near to that as holds the values. Zeros are valid values and indices."""
    block = Block.of(layout.fitting(values), values.dtype)
    if block.length != values.size:
        block.fill(0)
    block.is_trial = is_trial
    return block.holding(values)


@contextmanager
def stand_in(array: Array) -> Iterator[Array]:
    """A watched copy that may be overwritten. What is written round its elements shows round the array's."""
    block = block_of(array)
    if block is None:
        twin = Block.of(MemoryLayout.of(np.empty_like(array)), array.dtype)
        twin.is_watched = True
        yield twin.holding(array)
        return
    twin, values = Block.of(block.layout, block.element, block.margin, block.length or 1), array.copy()
    twin.is_trial, twin.is_watched, twin.raw()[...] = block.is_trial, True, block.raw()
    yield twin.array()
    block.raw()[...] = twin.raw()
    block.holding(values)


def bands(array: Array) -> list[slice | EllipsisType]:
    if array.size <= BAND:
        return [...]
    rows = max(BAND * len(array) // array.size, FEWEST_ROWS)
    return [slice(start, start + rows) for start in range(0, len(array), rows)]


def in_bands(a: Array, b: Array) -> Iterator[tuple[Array, Array]]:
    """Both, a band at a time. Columns that lie far apart evict each other from the cache: gather them."""
    if a.size <= BAND or a.ndim < 2 or a.strides == b.strides:
        return ((a[rows], b[rows]) for rows in bands(a))
    return ((_gathered(a[rows]), _gathered(b[rows])) for rows in bands(a))


def _gathered(band: Array) -> Array:
    return band if band.flags.c_contiguous else np.ascontiguousarray(band.copy(order="K"))


def arranged(arrays: dict[str, Array], layouts: Layouts) -> dict[str, Array]:
    """``arrays`` in the user's layouts. Those that were laid out already stay as they are."""
    moved = {}
    for name, layout in layouts.items():
        array = arrays.get(name)
        if array is not None and array.shape == layout.shape and block_of(array) is None:
            is_costly = layout.offset + layout.span > max(WIDE_GAPS, WIDE_GAPS_RATIO * layout.size)
            moved[name] = laid_out(array, layout.compact if is_costly else layout)
    return arrays | moved if moved else arrays
