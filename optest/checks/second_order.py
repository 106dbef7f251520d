"""Second order: the gradient check, applied to the backward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optest.checks.gradient import check_gradient
from optest.core.kernel import Arrays, Kernel, Sample, grad_name
from optest.core.options import GradOptions
from optest.core.result import Result, extended
from optest.core.runner import Runner
from optest.numerics.packing import Packing
from optest.numerics.streams import Stream


def check_second_order(sample: Sample, kernel: Kernel, options: GradOptions, first: Result) -> Result:
    """``first`` is the kernel's passed first-order check."""
    with Runner(kernel, sample) as runner:
        extended_sample, cotangents = with_cotangents(sample, runner.outputs(sample.inputs), first.outputs)
    second = check_gradient(
        extended_sample,
        kernel.differentiated(options.checked, first.outputs),
        replace(
            options,
            checked=(*options.checked, *cotangents),
            outputs=tuple(map(grad_name, options.checked)),
            ties="any",
            modes=("reverse",),
            may_vanish=True,
            cotangents=None,
            expected=None,
        ),
    )
    second = replace(second, check="double gradient")
    if second.failure:
        return second
    second = second.no_finer_than(first)
    return extended(second, weaknesses=first.weaknesses, refusals=first.refusals, allowances=first.allowances)


def with_cotangents(sample: Sample, outs: Arrays, outputs: Sequence[str]) -> tuple[Sample, tuple[str, ...]]:
    """The inputs of the backward as a kernel of its own, and the names of the cotangents among them."""
    packing = Packing(outs, outputs)
    drawn = packing.unpack(Stream(sample.seed).of("second order").signed(packing.size))
    cotangents = {grad_name(name): value for name, value in drawn.items()}
    return replace(sample, inputs={**sample.inputs, **cotangents}), tuple(cotangents)


def backward_of(kernel: Kernel, checked: Sequence[str], outputs: Sequence[str]) -> Kernel:
    """As ``Kernel.second_order``, for a NumPy backward. It has no gradient, but can be differenced."""

    def forward(given: Arrays) -> Arrays:
        assert kernel.backward
        inputs = {name: array for name, array in given.items() if name not in map(grad_name, outputs)}
        outs = kernel.forward(inputs)
        douts = {name: given.get(grad_name(name), np.zeros_like(out)) for name, out in outs.items()}
        found = kernel.backward(douts, outs, inputs)
        return {grad_name(n): np.zeros_like(inputs[n]) if (g := found.get(n)) is None else g for n in checked}

    return Kernel(kernel.name, forward, None)
