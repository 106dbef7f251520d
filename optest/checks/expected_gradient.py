"""Backward against gradients that the test supplies."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest import dtypes
from optest.checks.flat import Flat, coarsest
from optest.checks.options import GradOptions
from optest.checks.precision import Precision
from optest.dtypes import Array
from optest.kernel import Arrays
from optest.numerics.function import EPS32
from optest.numerics.packing import Packing
from optest.numerics.sampling import all_finite
from optest.results import Failure


def user_cotangent(flat: Flat, options: GradOptions) -> Array | None:
    if options.cotangents is None:
        return None
    return flat.y.rounded(_packed(flat.y, options.cotangents, "user_defined_grad_outputs"))


def mean_cotangent(flat: Flat) -> Array:
    """The cotangent of the mean of the outputs' means."""
    names, outs = flat.y.names, flat.origin.outs
    return flat.y.pack({name: np.array(1 / (len(names) * max(outs[name].size, 1))) for name in names})


def check_expected(precision: Precision, options: GradOptions) -> Failure | None:
    narrow = precision.narrow
    assert options.expected is not None
    expected = _packed(narrow.x, options.expected, "user_defined_grads")
    w, scale = user_cotangent(narrow, options), 1.0
    if w is None:
        # Scaled up by a power of two so that 16 bits can hold it.
        w = mean_cotangent(narrow)
        scale = 2.0 ** np.floor(-np.log2(w.max()) - 1)
        if precision.eps <= EPS32:
            # A backward that clips is not linear, so keep the test's own cotangent unless it is 1.
            scale = 0.5 if w.max() == 1 else 1.0
        w *= scale
    actual = narrow.origin.pullback(w)
    if scale > 1 and not all_finite(actual):
        w, scale = w / scale, 1.0
        actual = narrow.origin.pullback(w)
    # The test may have computed its gradients in a narrow dtype, and lost the smallest of them.
    floating = [a.dtype for a in options.expected.values() if dtypes.is_floating(a.dtype)]
    lost = max(map(dtypes.underflow, floating), default=0.0) * scale
    eps = coarsest(options.expected)
    tolerance = precision.tolerance
    tolerance = replace(
        tolerance,
        absolute=tolerance.absolute * scale + lost,
        relative=tolerance.relative + (4 * eps if eps > precision.eps else 0),
    )
    judge = replace(precision, tolerance=tolerance, source="user_defined_grads", kinks_excuse=False)
    failure = judge.compare(w, actual, expected * scale, base=precision.wide.origin.pullback(w))
    if failure is None:
        return None
    assert failure.actual is not None and failure.expected is not None and failure.allowed is not None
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
        allowed=failure.allowed / scale,
        notes=tuple(notes),
        evidence=replace(failure.evidence, context=None),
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
