"""A test's arrays at other sizes. Axes of equal length count as one size."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from optest.core.dtypes import Array, doubled, is_floating
from optest.core.errors import unknown
from optest.core.kernel import Arrays, Sample
from optest.numerics.structure import Structure, are_whole
from optest.sweeping.case import Sizes
from optest.sweeping.subject import Draft, Space, read_sizes

# With fewer distinct values than this share of its elements and this many, an array has no others.
DISCRETE, FEW_VALUES = 1 / 4, 16


def resampled_space(
    draft: Callable[[Mapping[str, Any]], Draft], sizes: object, attrs: Mapping[str, list[Any]]
) -> tuple[Space, Callable[[Sizes, Mapping[str, Any]], Draft]]:
    """``draft`` is for the test's own arrays. An axis of length 1 stays, as do those that modules hold."""
    # By their places, as values need not be hashable.
    drafted = cache(
        lambda places: draft({name: attrs[name][i] for name, i in zip(attrs, places, strict=True)})
    )
    sample = drafted((0,) * len(attrs)).sample
    fixed = {0, 1, *(length for name in sample.held for length in sample.inputs[name].shape)}
    names: dict[int, str] = {}
    for name, array in sample.inputs.items():
        for axis, length in enumerate(array.shape):
            names.setdefault(length, f"{name}.shape[{axis}]")
    own = {name: length for length, name in names.items() if length not in fixed}
    ordinary, allowed = read_sizes(sizes, own)
    for name in ordinary.keys() - own.keys():
        raise ValueError(unknown("size", name, own, "in sizes"))

    def elements(sizes: Sizes) -> float:
        lengths = {own[name]: size for name, size in sizes.items()}
        return sum(prod(_shape(array, lengths)) for array in sample.inputs.values())

    def at(sizes: Sizes, values: Mapping[str, Any]) -> Draft:
        found = drafted(tuple(next(i for i, v in enumerate(attrs[n]) if v is values[n]) for n in attrs))
        lengths = {own[name]: size for name, size in sizes.items() if size != own[name]}
        return replace(found, sample=_resampled(found.sample, lengths)) if lengths else found

    # The arrays as given are the ordinary case, whichever sizes are listed for the others.
    allowed = {name: list(dict.fromkeys([own[name], *listed])) for name, listed in allowed.items()}
    for name in (name for name in own if name not in allowed and ordinary[name] != own[name]):
        raise ValueError(f"sizes[{name!r}] is {ordinary[name]}, but that axis has length {own[name]}")
    return Space(own, allowed, attrs, elements), at


def redrawn(sample: Sample, like: Sample, seed: int) -> Sample:
    """With other floating values, which are drawn from those of ``like``."""
    rng, inputs = np.random.default_rng([sample.seed, seed]), dict(sample.inputs)
    for name, array in sample.without_exact(sample.inputs).items():
        pool = like.inputs[name]
        if (
            is_floating(array.dtype)
            and pool.size
            and array.size
            and pool.ndim == array.ndim
            and not are_whole(pool)
        ):
            inputs[name] = _values_like(pool, array.shape, rng)
    return replace(sample, inputs=inputs)


def _shape(array: Array, lengths: Mapping[int, int]) -> tuple[int, ...]:
    return tuple(lengths.get(length, length) for length in map(int, array.shape))


def _resampled(sample: Sample, lengths: Mapping[int, int]) -> Sample:
    rng = np.random.default_rng([sample.seed, *lengths.keys(), *lengths.values()])
    axes = {n for array in sample.inputs.values() if is_floating(array.dtype) for n in array.shape}
    inputs: Arrays = {}
    for name, array in sample.inputs.items():
        shape = _shape(array, lengths)
        is_exact = name in sample.exact and array.size == 1
        inputs[name] = array if is_exact or name in sample.held else _like(array, shape, lengths, axes, rng)
    return replace(sample, inputs=inputs, originals={})


def _like(
    array: Array,
    shape: tuple[int, ...],
    lengths: Mapping[int, int],
    axes: Collection[int],
    rng: np.random.Generator,
) -> Array:
    """Values with the distribution and the structure of ``array``."""
    if not array.size or not prod(shape):
        return np.zeros(shape, array.dtype)
    if (
        are_whole(array)
        and array.dtype.kind != "b"
        and (indices := _indices(array, shape, lengths, axes, rng)) is not None
    ):
        return indices
    return array if shape == array.shape else _values_like(array, shape, rng)


def _values_like(array: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    structure, values = Structure.of(array), doubled(array) if is_floating(array.dtype) else array
    pool = values[structure.free(array.shape)]
    draw = partial(_drawn, shape=shape, rng=rng)
    drawn = draw(pool.real) + 1j * draw(pool.imag) if array.dtype.kind == "c" else draw(pool)
    with np.errstate(all="ignore"):
        return np.asarray(_with_diagonal(values, structure, structure.imposed(drawn), rng)).astype(
            array.dtype
        )


def _drawn(pool: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Where the values are continuous, new ones lie between neighbours."""
    ordered = np.sort(pool, axis=None)
    places = rng.integers(ordered.size, size=shape)
    drawn, following = ordered[places], ordered[np.minimum(places + 1, ordered.size - 1)]
    distinct = np.unique(ordered).size
    if pool.dtype.kind != "f" or are_whole(pool) or distinct < min(DISCRETE * pool.size, FEW_VALUES):
        return np.asarray(drawn)
    # Neither a mask's fill, nor the zeros of a sparse array, nor a gap round zero is filled in.
    with np.errstate(all="ignore"):
        is_near = (drawn * following > 0) & (np.abs(following - drawn) < np.abs(following + drawn) / 2)
        return np.where(is_near, drawn + rng.random(shape) * (following - drawn), drawn)


def _with_diagonal(like: Array, structure: Structure, values: Array, rng: np.random.Generator) -> Array:
    """A matrix that is positive definite, or whose diagonal stands out, gets a diagonal that dominates."""
    is_square = like.ndim > 1 and 1 < like.shape[-1] == like.shape[-2] and like.dtype.kind in "fc"
    if not (is_square and np.isfinite(like).all()):
        return values
    diagonal, eye = np.diagonal(like, axis1=-2, axis2=-1), np.eye(like.shape[-1], dtype=bool)
    is_definite = structure.is_symmetric and (np.linalg.eigvalsh(like) > 0).all()
    if not (is_definite or np.abs(diagonal).min() > np.abs(like[..., ~eye]).max()) or structure.rows:
        return values
    new_eye = np.eye(values.shape[-1], dtype=bool)
    off = np.where(new_eye, 0, np.where(np.abs(values) < np.abs(diagonal).min(), values, 0))
    own = rng.choice(diagonal.reshape(-1), values.shape[:-1])
    own = own + np.sign(own.real) * np.abs(off).sum(-1)
    return np.asarray(off + own[..., None] * new_eye)


def _indices(
    array: Array,
    shape: tuple[int, ...],
    lengths: Mapping[int, int],
    axes: Collection[int],
    rng: np.random.Generator,
) -> Array | None:
    """Whole numbers index the shortest axis that holds them all. None if its length has not changed."""
    values = doubled(array)
    is_mask = is_floating(array.dtype) and np.isin(values, (0, 1, -np.inf)).all()
    bound = min((length for length in axes if length > values.max() > 0), default=None)
    is_distinct = array.ndim == 1 and np.unique(values).size == array.size > 2
    if is_mask or bound is None or (bound not in lengths and (not is_distinct or shape == array.shape)):
        return None
    bound = max(lengths.get(bound, bound), 1)
    is_distinct &= shape[0] <= bound if shape else False
    drawn = rng.permutation(bound)[: shape[0]] if is_distinct else rng.integers(bound, size=shape)
    # A negative one is a marker, such as a label to ignore.
    markers = rng.choice(values.reshape(-1), shape)
    return np.asarray(Structure.of(array).imposed(np.where(markers < 0, markers, drawn))).astype(array.dtype)
