"""How a tensor relates to the values that it should hold, when all of those are known."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array, DType, doubled
from optest.core.kernel import Arrays
from optest.core.precision import precision_of
from optest.diagnosis.errors import ENOUGH, Errors, number, varied
from optest.diagnosis.factors import fit_factor
from optest.diagnosis.rearranging import Move, rearrangements
from optest.diagnosis.regions import Region, place_words

# With too few values to show a pattern, a usual suspect counts only if it matches this closely.
LONE_MATCH = 1e-3
# A narrower dtype explains errors up to this many of its roundings.
ROUNDINGS = 16
# Sorted values match if all are within this share of their limit; in 16 bits, if this share is equal.
NEAR_EXACT, MOSTLY_EQUAL = 1 / 8, 0.9
# Flags and small integers fall into place by chance, unless this many are wrong.
MANY = 4 * ENOUGH
# An offset is shown to about this share of itself at most.
OFFSET_DIGITS = 1e-12


@dataclass(frozen=True)
class Pattern:
    text: str
    residual: Callable[[Array, Array], Array]  # what it leaves of the error, for any actual and expected


@dataclass(frozen=True)
class Tensor:
    label: str  # "Out", or "the gradient"
    dtype: DType
    errors: Errors
    region: Region | None
    inputs: Arrays
    outs: Arrays


def find_patterns(tensor: Tensor) -> Iterator[Pattern]:
    """The patterns that account for every element, the most telling first."""
    errors = tensor.errors
    if not errors.finite:
        return

    def hold(patterns: Iterator[Pattern]) -> list[Pattern]:
        return [p for p in patterns if errors.explained(p.residual(errors.actual, errors.expected))]

    for family in (_zeros, _moves):
        yield from hold(family(tensor))
    linear = hold(_linear(tensor))
    if len(linear) == 1:  # values that are all alike cannot tell a factor from an offset
        yield from linear
    yield from hold(_copies(tensor))
    yield from hold(_permutation(tensor))
    yield from _narrower(tensor)


def _part(tensor: Tensor) -> tuple[Array, str]:
    """The elements that a pattern is tried on, and words for them."""
    errors, region = tensor.errors, tensor.region
    if not errors.right.any():
        return np.ones_like(errors.wrong), tensor.label
    where = place_words(region, errors.count, errors.right)
    mask = errors.wrong | (region.mask & ~errors.right) if region else errors.wrong
    return mask, f"{where}, and only there, {tensor.label}"


def _zeros(tensor: Tensor) -> Iterator[Pattern]:
    mask, subject = _part(tensor)
    errors = tensor.errors
    # A wrong index or flag is 0 as easily as anything else.
    if not errors.actual[errors.wrong].any() and (dtypes.is_floating(tensor.dtype) or errors.varied):
        yield Pattern(f"a factor of 0: {subject} is zero", lambda a, e: np.where(mask & (a == 0), 0, a - e))


def _linear(tensor: Tensor) -> Iterator[Pattern]:
    errors, (mask, subject) = tensor.errors, _part(tensor)
    eps = precision_of(tensor.dtype).eps if dtypes.is_floating(tensor.dtype) else 0.0
    factor = fit_factor(errors, {**tensor.inputs, **tensor.outs}, eps)
    if factor and (errors.varied or (eps and factor.name is not None and factor.sharpness < LONE_MATCH)):
        ratio = np.where(mask, 1 / factor.value, 1)
        yield Pattern(
            f"a constant factor: {subject} is {factor.times('what it should be')}", lambda a, e: a * ratio - e
        )
    if errors.varied:
        gaps = (errors.actual - errors.expected)[errors.wrong].real
        middle = float(np.median(gaps))
        offset = number(middle, float(np.median(np.abs(gaps - middle))) + OFFSET_DIGITS * abs(middle))
        text = f"a constant offset: {subject} is {abs(offset):.12g} too {'large' if offset > 0 else 'small'}"
        yield Pattern(text, lambda a, e: a - offset * mask - e)


def _moves(tensor: Tensor) -> Iterator[Pattern]:
    def residual(move: Move, actual: Array, expected: Array) -> Array:
        left: Array = move(actual) - expected
        return left

    errors, label = tensor.errors, tensor.label
    for words, move in rearrangements(errors.wrong.shape) if _telling(tensor) else ():
        yield Pattern(
            f"the values are in the wrong places: {label} is right once it is {words}",
            partial(residual, move),
        )
    if errors.actual.dtype.kind == "c":
        yield Pattern(f"{label} is the conjugate of what it should be", partial(residual, np.conj))


def _copies(tensor: Tensor) -> Iterator[Pattern]:
    errors = tensor.errors
    for name, array in tensor.inputs.items() if errors.varied else ():
        if array.shape == errors.wrong.shape and np.array_equal(doubled(array), errors.actual):
            yield Pattern(f"{tensor.label} is a plain copy of {name}", partial(_beside, doubled(array), 0))
    for name, array in tensor.outs.items() if errors.varied else ():
        if array.shape == errors.wrong.shape and name != tensor.label:
            yield Pattern(
                f"the values due in {tensor.label} came back in {name}", partial(_beside, doubled(array), 1)
            )


def _beside(values: Array, side: int, *sides: Array) -> Array:
    """How far ``values`` are from the actual ones (side 0) or the expected ones (side 1)."""
    left: Array = values - sides[side]
    return left


def _permutation(tensor: Tensor) -> Iterator[Pattern]:
    def residual(actual: Array, expected: Array) -> Array:
        placed = np.empty(actual.size, actual.dtype)
        placed[np.argsort(expected, None)] = np.sort(actual, None)
        left: Array = placed.reshape(actual.shape) - expected
        return left

    errors = tensor.errors
    # Any two large samples of one distribution are close once sorted, so the match must be near exact.
    left = np.abs(residual(errors.actual, errors.expected))
    if tensor.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
        exact = (left == 0).mean() > MOSTLY_EQUAL
    else:
        exact = (left <= NEAR_EXACT * errors.allowed).all()
    if errors.varied and exact:
        yield Pattern(f"a permutation: {tensor.label} holds the right values in another order", residual)


def _narrower(tensor: Tensor) -> Iterator[Pattern]:
    errors = tensor.errors
    is_real = tensor.dtype in dtypes.FLOATS and not np.iscomplexobj(errors.actual)
    if not is_real or not varied(errors.actual[errors.wrong]):
        return
    size = np.abs(errors.expected) + np.median(np.abs(errors.expected))
    for dtype in (dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32):
        close = np.abs(errors.actual - errors.expected) <= ROUNDINGS * precision_of(dtype).eps * size
        held = np.array_equal(errors.actual.astype(dtype).astype(float), errors.actual)
        if precision_of(dtype) > precision_of(tensor.dtype) and held and close.all():
            text = f"{tensor.label} has been rounded to {dtype}: it is right only to that precision"
            yield Pattern(text, partial(_unrounded, dtype))


def _unrounded(dtype: DType, actual: Array, expected: Array) -> Array:
    left: Array = actual.astype(dtype).astype(float) - actual
    return left


def _telling(tensor: Tensor) -> bool:
    """Few distinct values, such as flags, fall into place by chance unless there are many of them."""
    errors = tensor.errors
    return errors.varied or errors.count >= MANY or (errors.count > 1 and dtypes.is_floating(tensor.dtype))
