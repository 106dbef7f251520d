"""NumPy's arrays as PyTorch's tensors, with the same strides and the same memory round them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from optest.backends.devices import parse_device
from optest.core.dtypes import BFLOAT16, FLOAT8S, KNOWN, Array
from optest.core.memory import Block, MemoryLayout, block_of, is_watched, laid_out

__unittest = True

NATIVE = {dtype: getattr(torch, dtype.name) for dtype in KNOWN if hasattr(torch, dtype.name)}
# Those that PyTorch cannot exchange with NumPy, and the integers that carry their bits.
AS_BITS = {BFLOAT16: "int16"} | dict.fromkeys(FLOAT8S, "int8")
# Where a storage is an address, and so can start inside another.
_ADDRESSED = ("cpu", "cuda", "xpu")


def shared(array: Array) -> Any:
    """A tensor on the array's own memory, if PyTorch can have that."""
    dtype = NATIVE[array.dtype]
    if not array.size:  # NumPy gives an empty array strides of zero, which PyTorch reads as overlap
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if (block := block_of(array)) is not None:
        return _view(torch.from_numpy(block.raw()[_head(block) :]).untyped_storage(), block)
    if array.dtype in AS_BITS:
        return torch.from_numpy(array.view(AS_BITS[array.dtype])).view(dtype)
    return torch.from_numpy(array)


@contextmanager
def mirrored(array: Array, device: str, *, conj: bool = False, neg: bool = False) -> Iterator[Any]:
    """A tensor on a copy of all the array's memory, guards and gaps too. A watched one is copied back.

    With ``conj`` or ``neg`` it has that bit set, so that its memory holds other values than it does.
    """
    if not array.size:
        yield shared(array).to(device)
        return

    def flipped(values: Array) -> Array:
        values = np.conj(values) if conj else values
        return -values if neg else values

    placed = array
    if block_of(array) is None or min(array.strides, default=0) < 0:
        placed = laid_out(array, replace(MemoryLayout.of(array).ascending(), offset=0))
    block = block_of(placed)
    assert block is not None
    skipped = 0 if parse_device(device)[0] in _ADDRESSED else _head(block)
    host = torch.from_numpy(block.raw()[skipped:])
    if conj or neg:
        placed[...] = flipped(placed)
    try:
        memory = host.to(device, copy=True)
        storage, head = memory.untyped_storage(), _head(block) - skipped
        tensor = _view(storage[head:] if head else storage, block)
        tensor = tensor.conj() if conj else tensor
        yield torch._neg_view(tensor) if neg else tensor
        if is_watched(array):
            host.copy_(memory)
    finally:
        is_stale = conj or neg if placed is array else is_watched(array)
        if is_stale and array.flags.writeable:
            array[...] = flipped(placed)


def _head(block: Block) -> int:
    """The bytes of the guard before the array. The storage starts after them, so offsets are the user's."""
    return block.margin * block.element.itemsize


def _view(storage: Any, block: Block) -> Any:
    tensor = torch.empty(0, dtype=NATIVE[block.element], device=storage.device)
    return tensor.set_(storage, block.layout.offset, block.layout.shape, block.layout.strides)
