"""Paddle keeps a float attr as float32, so a float64 result is off by about 1e-8."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optest.backends.adapter import Named, Tensors
from optest.core.dtypes import is_floating
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Correction, Kernel, Sample
from optest.core.precision import FP64, precision_of
from optest.core.runner import Runner


def without_attr_rounding(
    sample: Sample,
    values: Mapping[str, Any],
    function_with: Callable[[dict[str, float]], Named],
    kernel_of: Callable[[Named], Kernel],
) -> Correction | None:
    """The function with the rounding of its attrs undone, if it is seen to round any.

    ``values`` are its arguments by parameter, and ``function_with`` changes some. An attr ``a`` lies between
    the float32 ``r`` that it rounds to and the next one ``n``. With f(a) == f(r), the result that is meant is
    f(r) + (f(n) - f(r)) * (a - r) / (n - r), to second order.
    """

    def outputs(**changes: float) -> Arrays:
        with Runner(kernel_of(function_with(changes)), sample) as runner:
            return runner.outputs(sample.inputs)

    def differ(a: Arrays, b: Arrays) -> list[str]:
        return [name for name in a if a[name].tobytes() != b[name].tobytes()]

    steps: dict[str, tuple[float, float, list[str]]] = {}
    for name, value in values.items():
        if not isinstance(value, float) or not np.finfo(np.float32).tiny < abs(value) < 2.0**127:
            continue
        rounded = float(np.float32(value))
        following = float(np.nextafter(np.float32(rounded), np.float32(np.sign(value - rounded) * 2.0**127)))
        with tolerated():
            if rounded != value and not differ(base := outputs(), outputs(**{name: rounded})):
                moved = [n for n in differ(base, outputs(**{name: following})) if _is_double(base, n)]
                steps |= (
                    {name: (following, (value - rounded) / (following - rounded), moved)} if moved else {}
                )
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
    weakness = f"it keeps {attrs} as float32, which moves its float64 results; it is right apart from that"
    return Correction(kernel_of(function), "float32 attr", weakness)


def _is_double(outs: Arrays, name: str) -> bool:
    return is_floating(outs[name].dtype) and precision_of(outs[name].dtype) is FP64
