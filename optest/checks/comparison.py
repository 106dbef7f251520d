"""Two implementations' gradients against each other."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.accounting import NO_FINITE_OUTPUT
from optest.checks.cuts import within
from optest.checks.flat import Flat, floating_outputs
from optest.checks.precision import PrecisionCheck
from optest.checks.running import run_check
from optest.checks.zero_gradient import without_zero_gradients
from optest.core.errors import ContractError
from optest.core.kernel import Kernel, Sample
from optest.core.options import GradOptions
from optest.core.result import Failed, Failure, Result, extended
from optest.core.runner import Runner
from optest.numerics.linearization import Tolerance
from optest.numerics.streams import Stream


def compare_gradients(sample: Sample, first: Kernel, second: Kernel, options: GradOptions) -> Result:
    """Each kernel's budget goes on from its earlier pairs."""
    spent, body = first.budget.spent + second.budget.spent, partial(_compare, first, options)
    blank = Result("comparison", sample.op, sample.dtype.name, second.name)
    result = within(
        second.budget, blank, partial(run_check, "comparison", sample, second, body, options.checked)
    )
    result = replace(result, calls=first.budget.spent + second.budget.spent - spent)
    # Neither is known to be the wrong one.
    compared = (first.name,) * bool(result.inputs)
    return replace(result, implementation=f"{first.name} vs {second.name}", compared=compared)


def _compare(other: Kernel, options: GradOptions, runner: Runner, result: Result) -> Result:
    sample, stream = runner.sample, Stream(runner.sample.seed)
    runner.ahead(result, "the gradients")
    other_runner = Runner(other, sample, beside=runner)
    other_outs = other_runner.outputs(sample.inputs)
    wanted = floating_outputs(other_outs, options.outputs, other_runner)
    outs = runner.outputs(sample.inputs)
    outputs = tuple(name for name in wanted if name in outs)
    first = Flat(other_runner, sample.inputs, other_outs, options.checked, outputs)
    second = Flat(runner, sample.inputs, outs, options.checked, outputs)
    result = replace(result, outputs=outputs)
    if (shapes := second.y.shapes) != first.y.shapes:
        raise ContractError(f"the outputs have shapes {shapes}, but {first.y.shapes} in {other.name}")
    if not (first.x.size and first.y.size):
        empty = "the arrays are empty, so nothing was compared"
        return replace(result, weaknesses=(empty,))
    # Rounding is measured on the first kernel's widest run.
    wider = other_runner.wider(
        lambda x: Flat(other_runner, x, other_runner.outputs(x), first.x.names, outputs), first.x.names
    )
    wide, tolerance = next(wider, (None, first))[1], Tolerance(first.precision)
    check = PrecisionCheck(
        second, wide, tolerance, stream.of("precision"), "peer", f"backward of {other.name}", first
    )
    cotangent = first.origin.defined_part(check.defined_part(second.drawn_cotangent(stream.of("cotangent"))))
    ours, theirs = second.origin.vjp(cotangent), first.origin.vjp(cotangent)
    result, weaknesses = check.check(cotangent, ours, theirs, result), []
    for i in np.flatnonzero(np.isfinite(ours) & ~np.isfinite(theirs)):
        name, index, _ = first.x.locate(int(i))
        summary = f"the gradient of {name} is finite, but not in {other.name}"
        raise Failed(Failure("precision", summary, name, index, ours[i], theirs[i], source=check.source))
    if unverified := int(np.count_nonzero(~np.isfinite(theirs) & (ours != theirs))):
        weaknesses.append(f"{unverified:,} elements are not finite in either gradient, and were not compared")
    if not cotangent.any():
        weaknesses.append(NO_FINITE_OUTPUT)
    result = without_zero_gradients(
        result, first, theirs, cotangent, stream.of("zero gradient"), is_defined=True
    )
    result = replace(result, unverified=unverified)
    return extended(result, weaknesses=weaknesses, allowances=tolerance.allowances.used)
