"""Second order: the gradient check, applied to the backward."""

from __future__ import annotations

from dataclasses import replace

from optest.checks.gradient import check_gradient
from optest.core.kernel import Kernel, Sample, grad_name
from optest.core.options import GradOptions
from optest.core.result import Result, extended
from optest.core.runner import Runner
from optest.numerics.packing import Packing
from optest.numerics.streams import Stream


def check_second_order(sample: Sample, kernel: Kernel, options: GradOptions, first: Result) -> Result:
    """``first`` is the kernel's passed first-order check."""
    assert kernel.second_order
    with Runner(kernel, sample) as runner:
        outputs = Packing(runner.outputs(sample.inputs), first.outputs)
    drawn = outputs.unpack(Stream(sample.seed).of("second order").signed(outputs.size))
    cotangents = {grad_name(name): value for name, value in drawn.items()}
    second = check_gradient(
        replace(sample, inputs={**sample.inputs, **cotangents}),
        kernel.second_order(options.checked, first.outputs),
        replace(
            options,
            checked=(*options.checked, *cotangents),
            outputs=tuple(map(grad_name, options.checked)),
            ties="any",
            cotangents=None,
            expected=None,
        ),
    )
    second = replace(second, check="double gradient", calls=first.calls + runner.calls + second.calls)
    if second.failure:
        return second
    return extended(second, weaknesses=first.weaknesses, allowances=first.allowances)
