"""Paddle keeps a float attr as float32, so a float64 result is off by about 1e-8."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from optest.backends.adapter import Named, Tensors
from optest.core.budget import Budget
from optest.core.dtypes import is_floating
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Correction, Kernel, Sample
from optest.core.precision import FP32, FP64, narrowest
from optest.core.runner import Runner

# In float32's eps, what arithmetic on such an attr adds, as in 1 - epsilon or 1 / p.
ARITHMETIC = 4
# An attr is moved by this share, which shows in a float32 sum with a larger term too.
STEP = 2.0**-18


class _Step(NamedTuple):
    following: float  # a float32 nearby
    share: float  # how far the attr lies from its rounding, in such steps
    moved: list[str]  # the outputs that depend on it


def without_attr_rounding(
    sample: Sample,
    values: Mapping[str, Any],
    function_with: Callable[[dict[str, float]], Named],
    kernel_of: Callable[[Named], Kernel],
    budget: Budget,
) -> Correction | None:
    """The function with the rounding of its attrs undone, if it is seen to round any.

    ``values`` are its arguments by parameter, and ``function_with`` changes some. An attr ``a`` rounds
    to ``r``, and ``n`` is a float32 nearby. With f(a) == f(r), the result that is meant is
    f(r) + (f(n) - f(r)) * (a - r) / (n - r), to second order.
    """
    if narrowest(sample.without_exact(sample.inputs)) is not FP64:
        return None

    def outputs(**changes: float) -> Arrays:
        with Runner(kernel_of(function_with(changes)).metered(budget), sample) as runner:
            return runner.outputs(sample.inputs)

    def differ(a: Arrays, b: Arrays) -> list[str]:
        return [name for name in a if is_floating(a[name].dtype) and a[name].tobytes() != b[name].tobytes()]

    unchanged = cache(outputs)
    steps: dict[str, _Step] = {}
    for name, value in values.items():
        if not (isinstance(value, float) and FP32.underflow < abs(value) < FP32.largest / 2):
            continue
        rounded = float(np.float32(value))
        following = float(np.float32(rounded * (1 + STEP)))
        with tolerated():
            is_rounded = rounded != value and not differ(unchanged(), outputs(**{name: rounded}))
            if is_rounded and (moved := differ(unchanged(), outputs(**{name: following}))):
                steps[name] = _Step(following, (value - rounded) / (following - rounded), moved)
    if not steps:
        return None

    def function(tensors: Tensors) -> Tensors:
        base = function_with({})(tensors)
        outs = dict(base)
        for name, (following, share, moved) in steps.items():
            other = function_with({name: following})(tensors)
            outs |= {n: outs[n] + (other[n] - base[n]) * share for n in moved}
        return outs

    attrs = " and ".join(f"{name}={values[name]:g}" for name in steps)
    weakness = f"it keeps {attrs} as float32, so its float64 results are only that accurate"
    return Correction(kernel_of(function), "float32 attr", weakness, ARITHMETIC * FP32.eps)
