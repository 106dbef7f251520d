"""A layer whose backward reads what its latest forward has left, as hand-written NumPy layers do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from optest.checks.adjustment import Adjustment
from optest.checks.flat import Flat, floating_outputs
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, Backward, Kernel, copies
from optest.core.runner import Runner
from optest.numerics.sizes import finite, norm
from optest.numerics.streams import Stream

# The other point's values are between 1/2 and 3/4 times the test's.
SHRINK = 0.5
# What forward leaves must move the gradient this many times more than a sum in another order does.
CLEAR = 16


def cached_forward(runner: Runner, checked: Sequence[str]) -> Adjustment | None:
    if runner.kernel.autograd or not (runner.kernel.backward and checked):
        return None
    inputs, stream = runner.sample.inputs, Stream(runner.sample.seed).of("cached forward")
    outs = runner.outputs(inputs)
    flat = Flat(runner, inputs, outs, tuple(checked), floating_outputs(outs, None, runner))
    x, cotangent = flat.origin.x, flat.origin.defined_part(flat.drawn_cotangent(stream))

    def after_forward_at(point: Array) -> Array | None:
        return None if flat.at(point) is None else finite(flat.origin.vjp(cotangent))

    first = finite(flat.origin.vjp(cotangent))
    scaled = x * SHRINK * (1 + stream.positive(x.size) / 2)
    # A cached mask needs other signs to show. An input of one sign keeps it, or a solver might never end.
    shuffled = np.concatenate([np.roll(scaled[part], 1) for part in flat.x.parts])
    others = [after_forward_at(point) for point in (scaled, np.copysign(scaled, shuffled))]
    again = after_forward_at(x)
    changes = [norm(other - first) for other in others if other is not None]
    if again is None or not max(changes, default=0) > CLEAR * norm(again - first):
        return None
    return Adjustment("cached forward", lambda forward: forward, _after_forward)


def _after_forward(kernel: Kernel) -> Backward:
    backward = kernel.backward
    assert backward

    def run(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        kernel.forward(copies(inputs))
        return backward(douts, outs, inputs)

    return backward if kernel.autograd else run
