"""Inputs of other ranks: with a leading axis more, or with a broadcast argument at full shape."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optest.core.dtypes import Array, is_floating
from optest.core.kernel import Arrays, Sample
from optest.numerics.streams import Stream
from optest.numerics.structure import ANOTHER_DRAW, Structure, another_draw, are_whole
from optest.sweeping.case import Rank

# The first of these that no axis has, so that the new axis cannot be taken for another.
LEADING = (2, 3, 5, 7, 11, 13)
# A member of a batch has the reference's result for that member alone, to this share.
SAME_RESULT = 1e-3


def other_ranks(sample: Sample) -> Iterator[tuple[Rank, tuple[str, ...]]]:
    """Each with the inputs that change. Which of them share a batch is a guess, which the reference tests."""
    arrays = _arguments(sample)
    if not arrays:
        return
    main = _main(arrays)
    alike = [name for name, array in arrays.items() if array.shape[0] == arrays[main].shape[0]]
    as_deep = [name for name in alike if arrays[name].ndim == arrays[main].ndim]
    twins = [name for name in alike if arrays[name].shape == arrays[main].shape]
    for group in dict.fromkeys(map(tuple, (alike, as_deep, twins, arrays))):
        yield "a leading axis", group
    for name, array in arrays.items():
        full = arrays[main].shape
        fits = array.ndim <= len(full) and all(
            n in (1, m) for n, m in zip(array.shape[::-1], full[::-1], strict=False)
        )
        if fits and array.shape != full and is_floating(array.dtype) and name not in sample.exact:
            yield "a full shape", (name,)


def reranked(sample: Sample, rank: Rank, names: tuple[str, ...]) -> Arrays:
    stream, inputs = Stream(sample.seed).of("rank"), sample.inputs
    if rank == "a leading axis":
        taken = {length for array in inputs.values() for length in array.shape}
        count = next((n for n in LEADING if n not in taken), LEADING[0])
        others = {n: [another_draw(inputs[n], stream.salt()) for _ in range(count - 1)] for n in names}
        return {name: np.stack([inputs[name], *others[name]]) for name in names}
    arrays = _arguments(sample)
    full = arrays[_main(arrays)].shape
    if rank == "a full shape":
        return {name: _spread(inputs[name], full, stream) for name in names}
    # The axes that it had are broadcast, and the others are its own.
    padded = {name: (1,) * (len(full) - inputs[name].ndim) + inputs[name].shape for name in names}
    columns = {
        name: tuple(m if n == 1 else 1 for n, m in zip(shape, full, strict=True))
        for name, shape in padded.items()
    }
    return {name: np.resize(inputs[name], shape) for name, shape in columns.items()}


def keeps_its_meaning(rank: Rank, before: Arrays, after: Arrays) -> bool:
    """Of the reference's outputs. If it counts axes from the front, another rank is another function."""
    if before.keys() != after.keys():
        return False
    if rank != "a leading axis":
        return all(out.shape == after[name].shape for name, out in before.items())
    batched = [
        name for name, out in before.items() if after[name].ndim and after[name].shape[1:] == out.shape
    ]
    return bool(batched) and all(
        np.allclose(
            after[name][0], before[name], SAME_RESULT, SAME_RESULT * np.abs(before[name]).mean(), True
        )
        for name in batched
        if before[name].size
    )


def _arguments(sample: Sample) -> Arrays:
    return {name: a for name, a in sample.inputs.items() if a.ndim and a.size and name not in sample.held}


def _main(arrays: Arrays) -> str:
    return max(arrays, key=lambda name: (is_floating(arrays[name].dtype), arrays[name].ndim))


def _spread(array: Array, shape: tuple[int, ...], stream: Stream) -> Array:
    """Each copy differs, so that reading only the first shows."""
    full = np.broadcast_to(array, shape)
    if are_whole(array) or Structure.of(array) != Structure():
        return full.copy()
    factors = 1 - ANOTHER_DRAW * stream.positive(full.size).reshape(shape)
    return np.asarray(full * factors).astype(array.dtype)
