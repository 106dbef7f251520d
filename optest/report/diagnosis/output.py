"""An output that differs from its expected values."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.checks.mismatch import Mismatch
from optest.checks.runner import Runner, copies
from optest.dtypes import Array, DType
from optest.kernel import Arrays
from optest.numerics.sampling import Draws
from optest.report.diagnosis.bench import widened
from optest.report.diagnosis.budget import Budget, Cause, attempt
from optest.report.diagnosis.errors import Errors
from optest.report.diagnosis.narrow import Twins, explain_narrow, free_inputs
from optest.report.diagnosis.regions import guides_for
from optest.report.diagnosis.values import described, first_pattern
from optest.results import Failure


def explain_output(failure: Failure, mismatch: Mismatch, budget: Budget) -> tuple[Failure, Cause | None]:
    runner: Runner = mismatch.context.runner
    name, inputs, outs = failure.tensor, runner.subject.inputs, mismatch.context.outs
    assert name
    failure, tensor = described(failure, mismatch, name, outs[name].dtype, inputs, outs)
    budget.fit(sum(array.size for array in (*inputs.values(), *outs.values())))
    twins = _right_when_wide(runner, name, tensor.errors, budget)
    if twins is None:
        return failure, first_pattern(tensor) or attempt(_special_input, tensor.errors, inputs)
    failure, cause = explain_narrow(failure, twins)
    if cause is None:
        note = (
            f"In {twins.wide_dtype} forward gives the expected values: look at what differs in {twins.dtype}."
        )
        failure = replace(failure, notes=(*failure.notes, note))
    return failure, cause or first_pattern(tensor)


def _right_when_wide(runner: Runner, name: str, errors: Errors, budget: Budget) -> Twins | None:
    subject = runner.subject

    def run(inputs: Arrays) -> Array:
        return np.atleast_1d(widened(budget.metered(runner.forward)(copies(inputs))[name]))

    def twins(precision: DType) -> Twins:
        wide = lambda inputs: run(runner.widened(inputs, precision))
        free, draws = free_inputs(subject), Draws(subject.seed + 1)
        return Twins(subject.dtype, precision, subject.inputs, free, run, wide, errors, draws)

    for precision, inputs in runner.wider_inputs():
        if (out := attempt(run, inputs)) is not None:
            right = (np.abs(out - errors.expected) <= errors.allowed)[errors.judged].all()
            return twins(precision) if right else None
    return None


def _special_input(errors: Errors, inputs: Arrays) -> Cause | None:
    """NaN at exactly the zeros or the infinities of an input."""
    undefined = np.isnan(errors.actual) & ~np.isnan(errors.expected)
    if not errors.right.any() or not np.array_equal(undefined, errors.wrong):
        return None
    for name, values in guides_for(errors.wrong.shape, inputs).items():
        for what, mask in (("0", values == 0), ("infinite", np.isinf(values))):
            if np.array_equal(mask, undefined):
                return Cause(f"forward gives NaN wherever {name} is {what}, and is right elsewhere")
    return None
