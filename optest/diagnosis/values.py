"""A tensor whose right values are all known: its extent, and how it relates to those values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from optest.checks.evidence import Mismatch
from optest.core import dtypes
from optest.core.dtypes import Array, DType
from optest.core.kernel import Arrays
from optest.core.precision import precision_of
from optest.core.result import Failure
from optest.diagnosis.cause import Cause, attempt, explained
from optest.diagnosis.error_map import coarse
from optest.diagnosis.errors import ENOUGH, MOST_DIGITS, Errors, number
from optest.diagnosis.extent import counted_extent
from optest.diagnosis.factors import fit_factor
from optest.diagnosis.rearranging import Move, moves
from optest.diagnosis.regions import Region, affected, find_region, guides_for

GRADIENT, TRUTH = "the gradient", "what it should be"
# With too few values to show a pattern, a common factor such as 2 counts only if it matches this closely.
LONE_MATCH = 1e-3
# Flags and small integers fall into place by chance, unless this many are wrong.
MANY = 4 * ENOUGH
# The repeated call is the second, or the third if one on strided arrays came in between.
LATER_CALLS = (2, 3)

# What a pattern leaves of the error, for any actual and expected values.
Residual = Callable[[Array, Array], Array]
Patterns = Iterator[tuple[str, Residual]]


@dataclass(frozen=True)
class Tensor:
    label: str  # "Out", or "the gradient"
    dtype: DType
    errors: Errors
    region: Region | None
    arrays: Arrays  # the op's, whose sizes may explain a factor

    def cause(self, lasts: Callable[[Residual], bool] = bool) -> Cause | None:
        """The first pattern that accounts for every element, and that ``lasts``."""
        errors = self.errors
        if not errors.finite:
            return None
        mask, what = affected(self.label, errors, self.region, bool(errors.right.any()))
        hold = self._holding(self._zeros_and_moves(mask, what))
        constants = self._holding(self._constants(mask, what))
        if len(constants) == 1:  # values that are all alike cannot tell a factor from an offset
            hold += constants
        return next((Cause(text) for text, residual in hold if attempt(lasts, residual)), None)

    def _holding(self, patterns: Patterns) -> list[tuple[str, Residual]]:
        actual, expected = self.errors.actual, self.errors.expected
        return [(text, left) for text, left in patterns if self.errors.explained(left(actual, expected))]

    def _zeros_and_moves(self, mask: Array, what: str) -> Patterns:
        errors, floating = self.errors, dtypes.is_floating(self.dtype)
        # A wrong index or flag is 0 as easily as anything else.
        if not errors.actual[errors.wrong].any() and (floating or errors.varied):
            yield f"a factor of 0: {what} is zero", lambda a, e: np.where(mask & (a == 0), 0, a - e)
        if errors.varied or errors.count >= MANY or (errors.count > 1 and floating):
            yield from ((text, partial(_moved, move)) for text, move in moves(self.label, errors.actual))

    def _constants(self, mask: Array, what: str) -> Patterns:
        errors, floating = self.errors, dtypes.is_floating(self.dtype)
        factor = fit_factor(errors, self.arrays, precision_of(self.dtype).eps if floating else 0.0)
        named = floating and factor and factor.name is not None and factor.uncertainty < LONE_MATCH
        if factor and (errors.varied or named):
            ratio = np.where(mask, 1 / factor.value, 1)
            yield f"a constant factor: {what} is {factor.times(TRUTH)}", lambda a, e: a * ratio - e
        if errors.varied:
            gaps = (errors.actual - errors.expected)[errors.wrong].real
            middle = float(np.median(gaps))
            offset = number(middle, float(np.median(np.abs(gaps - middle))) + abs(middle) / 10**MOST_DIGITS)
            size = f"{abs(offset):.12g} too {'large' if offset > 0 else 'small'}"
            yield f"a constant offset: {what} is {size}", lambda a, e: a - offset * mask - e


def explain_values(failure: Failure, mismatch: Mismatch, dtype: str) -> Failure:
    """For a mismatch that comes with no kernel to call: a repeated call, or a gradient that the test gave."""
    failure, tensor = described(failure, mismatch, GRADIENT, dtypes.as_dtype(dtype), {}, {})
    if failure.kind != "contract":
        return explained(failure, tensor.cause())
    errors = tensor.errors
    for calls in LATER_CALLS if errors.varied and not failure.cause else ():
        if errors.explained(errors.actual / calls - errors.expected):
            text = f"each call adds to the last one's result: call {calls} returns {calls} times the first"
            return explained(failure, Cause(text))
    return failure


def described(
    failure: Failure, mismatch: Mismatch, label: str, dtype: DType, inputs: Arrays, outs: Arrays
) -> tuple[Failure, Tensor]:
    sides = mismatch.actual, mismatch.expected, mismatch.limit, mismatch.wrong
    actual, expected, limit, wrong = map(np.atleast_1d, sides)
    errors = Errors(actual, expected, limit, wrong, wrong | (np.isfinite(expected) & np.isfinite(actual)))
    region = attempt(find_region, mismatch.name, errors, guides_for(wrong.shape, inputs))
    extent = counted_extent(replace(errors, judged=np.ones_like(wrong)), region)
    error_map = partial(coarse, np.asarray(np.abs(mismatch.actual - mismatch.expected)))
    tensor = Tensor(label, dtype, errors, region, inputs | outs)
    return replace(failure, extent=extent, error_map=error_map), tensor


def _moved(move: Move, actual: Array, expected: Array) -> Array:
    return np.asarray(move(actual) - expected)
