"""Second order: the gradient check, applied to the backward."""

from __future__ import annotations

from dataclasses import replace

from optest.checks.gradient import check_gradient
from optest.checks.options import GradOptions
from optest.checks.runner import Runner, copies
from optest.kernel import Kernel, Subject, grad_name
from optest.numerics.packing import Packing
from optest.numerics.sampling import Draws
from optest.results import Result


def check_second_order(subject: Subject, kernel: Kernel, options: GradOptions, first: Result) -> Result:
    """``first`` is the kernel's passed first-order check."""
    assert kernel.second_order
    runner = Runner(kernel, subject)
    try:
        outputs = Packing(runner.forward(copies(subject.inputs)), first.outputs)
    finally:
        runner.finish()
    drawn = outputs.unpack(Draws(subject.seed + 1).signed(outputs.size))
    cotangents = {grad_name(name): value for name, value in drawn.items()}
    second = check_gradient(
        replace(subject, inputs={**subject.inputs, **cotangents}),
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
    return replace(
        second,
        check="double gradient",
        implementation=kernel.name,
        calls=first.calls + runner.calls + second.calls,
        weaknesses=() if second.failure else tuple(dict.fromkeys(first.weaknesses + second.weaknesses)),
    )
