"""Backward against gradients that the test supplies."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.checks.flat import Flat
from optest.checks.judgement import WrongValues
from optest.checks.precision import PrecisionCheck
from optest.core import dtypes
from optest.core.dtypes import Array
from optest.core.kernel import Arrays
from optest.core.options import GradOptions
from optest.core.precision import narrowest, precision_of
from optest.core.result import Failed, Failure, Result
from optest.numerics.packing import Packing
from optest.numerics.sizes import all_finite
from optest.numerics.terms import mixed_slack


def user_cotangent(flat: Flat, options: GradOptions) -> Array | None:
    if options.cotangents is None:
        return None
    cotangent = flat.y.rounded(_packed(flat.y, options.cotangents, "user_defined_grad_outputs"))
    if not all_finite(cotangent):
        raise ValueError("user_defined_grad_outputs must be finite in the outputs' dtypes")
    return cotangent


def zero_cotangents(flat: Flat, options: GradOptions) -> list[str]:
    """A weakness if the user's cotangent is zero, for which every backward gives the same."""
    cotangent = user_cotangent(flat, options)
    is_void = cotangent is not None and not flat.origin.defined_part(cotangent).any()
    return ["user_defined_grad_outputs is zero throughout, so nothing was compared for it"] * is_void


def mean_cotangent(flat: Flat) -> Array:
    """The cotangent of the mean of the outputs' means."""
    names, outs = flat.y.names, flat.origin.outs
    return flat.y.pack({name: np.array(1 / (len(names) * max(outs[name].size, 1))) for name in names})


def check_expected(check: PrecisionCheck, options: GradOptions, result: Result) -> Result:
    narrow, given = check.narrow, options.expected
    assert given is not None
    expected = _packed(narrow.x, given, "user_defined_grads")
    cotangent, scale = user_cotangent(narrow, options), 1.0
    if cotangent is None:
        cotangent = mean_cotangent(narrow)
        if narrow.working_precision.width == "half":
            # Scaled up by a power of two, so that 16 bits can hold it.
            scale = 2.0 ** np.floor(-np.log2(cotangent.max()) - 1)
        elif cotangent.max() == 1:
            # A backward that ignores a cotangent of 1 would pass.
            # Any other is not scaled, since a backward that clips is not linear.
            scale = 0.5
        cotangent *= scale
    actual = narrow.origin.vjp(cotangent)
    if scale > 1 and not all_finite(actual):
        cotangent, scale = cotangent / scale, 1.0
        actual = narrow.origin.vjp(cotangent)
    # The test may have computed its gradients in a narrow dtype, and lost the smallest of them.
    floating = [precision_of(a.dtype) for a in given.values() if dtypes.is_floating(a.dtype)]
    lost = max((precision.underflow for precision in floating), default=0)
    share, truth = narrowest(given).gradient_error, expected * scale
    slack = mixed_slack("given values", narrow.x.views(truth), share, lost * scale)
    tolerance = replace(check.tolerance, absolute=check.tolerance.absolute * scale)
    theirs = replace(check, tolerance=tolerance, basis="given", source="user_defined_grads")
    try:
        judged = theirs.compare(cotangent, actual, truth, result, [slack])
        return replace(judged, errors={**judged.errors, **result.errors})
    except Failed as failed:
        raise Failed(_in_users_terms(failed.failure, scale, options)) from None


def _in_users_terms(failure: Failure, scale: float, options: GradOptions) -> Failure:
    assert failure.actual is not None and failure.expected is not None
    assert isinstance(failure.evidence, WrongValues)
    notes = ["Backward agrees with differences, so suspect the test's gradients."] if options.numeric else []
    if options.cotangents is None:
        notes.append(
            "Without user_defined_grad_outputs they must be those of the outputs' mean, with its 1/N."
        )
    return replace(
        failure,
        summary=f"the gradient of {failure.tensor} differs from user_defined_grads",
        actual=failure.actual / scale,
        expected=failure.expected / scale,
        allowed=failure.allowed and failure.allowed / scale,
        notes=tuple(notes),
        evidence=failure.evidence.mismatch,
    )


def _packed(packing: Packing, given: Arrays, what: str) -> Array:
    if len(given) != len(packing.names):
        raise ValueError(
            f"{what} must hold one array for each of {', '.join(packing.names)}, not {len(given)}"
        )
    arrays = dict(zip(packing.names, given.values(), strict=True))
    for name, shape, dtype in zip(packing.names, packing.shapes, packing.dtypes, strict=True):
        if arrays[name].dtype.kind == "c" != dtype.kind:
            raise TypeError(f"{what} for {name} is complex, but {name} has dtype {dtype}")
        # Paddle's tests often give a 0-d value as one element.
        if arrays[name].shape != shape and not (shape == () and arrays[name].shape == (1,)):
            raise ValueError(
                f"{what} for {name} has shape {arrays[name].shape}, but {name} has shape {shape}"
            )
        arrays[name] = arrays[name].reshape(shape)
    return packing.pack(arrays)
