"""A tensor whose right values are all known: its extent, and the first pattern that holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from optest.checks.evidence import Mismatch
from optest.core.dtypes import DType
from optest.core.kernel import Arrays
from optest.core.precision import precision_of
from optest.core.result import Failure
from optest.diagnosis.cause import Cause, attempt
from optest.diagnosis.error_map import coarse
from optest.diagnosis.errors import Errors
from optest.diagnosis.extent import counted_extent
from optest.diagnosis.patterns import Pattern, Tensor, find_patterns
from optest.diagnosis.regions import find_region, guides_for

GRADIENT = "the gradient"


def explain_values(failure: Failure, mismatch: Mismatch, dtype: DType) -> tuple[Failure, Cause | None]:
    """For a mismatch that comes with no kernel to call: a repeated call, or a gradient that the test gave."""
    failure, tensor = described(failure, mismatch, GRADIENT, dtype, {}, {})
    if failure.kind != "contract":
        return failure, first_pattern(tensor)
    errors = tensor.errors
    # The strided call lies between the two that are compared, unless the op refuses it.
    for calls in (2, 3) if errors.varied and not failure.cause else ():
        if errors.explained(errors.actual / calls - errors.expected):
            text = f"each call adds to the last one's result: call {calls} returns {calls} times the first"
            return failure, Cause(text)
    return failure, None


def described(
    failure: Failure, mismatch: Mismatch, label: str, dtype: DType, inputs: Arrays, outs: Arrays
) -> tuple[Failure, Tensor]:
    actual, expected, limit, wrong = (
        np.atleast_1d(array) for array in (mismatch.actual, mismatch.expected, mismatch.limit, mismatch.wrong)
    )
    errors = Errors(actual, expected, limit, wrong, wrong | (np.isfinite(expected) & np.isfinite(actual)))
    if failure.extent:  # a bias, which the check saw in the larger elements together, not in any one
        errors = replace(errors, allowed=2 * limit + np.abs(expected) * precision_of(dtype).eps, judged=wrong)
    region = attempt(find_region, failure.tensor or label, errors, guides_for(wrong.shape, inputs))
    failure = replace(
        failure,
        extent=failure.extent or counted_extent(replace(errors, judged=np.ones_like(wrong)), region),
        error_map=np.errstate(all="ignore")(
            lambda: coarse(np.asarray(np.abs(mismatch.actual - mismatch.expected)))
        ),
    )
    return failure, Tensor(label, dtype, errors, region, inputs, outs)


def first_pattern(tensor: Tensor, lasts: Callable[[Pattern], bool] = bool) -> Cause | None:
    pattern = attempt(lambda: next(filter(lasts, find_patterns(tensor)), None))
    return Cause(pattern.text) if pattern else None
