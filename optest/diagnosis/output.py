"""An output that differs from its expected values."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.checks.evidence import WrongOutput
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.core.result import Failure
from optest.diagnosis.cause import Cause, attempt, explained
from optest.diagnosis.errors import Errors
from optest.diagnosis.low_precision import TwoPrecisions, explain_low_precision, free_inputs
from optest.diagnosis.regions import guides_for
from optest.diagnosis.values import described
from optest.numerics.streams import Stream


def explain_output(failure: Failure, evidence: WrongOutput) -> Failure:
    name, inputs, outs = evidence.mismatch.name, evidence.runner.sample.inputs, evidence.outs
    failure, tensor = described(failure, evidence.mismatch, name, outs[name].dtype, inputs, outs)
    both = _right_when_wide(evidence, tensor.errors)
    if both is None:
        return explained(failure, tensor.cause() or attempt(_special_input, tensor.errors, inputs))
    if (found := explain_low_precision(failure, both)).cause:
        return found
    note = f"In {both.wide_dtype} forward gives the expected values: look at what differs in {both.dtype}."
    return explained(replace(failure, notes=(*failure.notes, note)), tensor.cause())


def _right_when_wide(evidence: WrongOutput, errors: Errors) -> TwoPrecisions | None:
    if evidence.wide is None:
        return None
    runner, name, (precision, outs) = evidence.runner, evidence.mismatch.name, evidence.wide
    if not (np.abs(doubled(outs[name]) - errors.expected) <= errors.allowed)[errors.judged].all():
        return None

    def run(inputs: Arrays) -> Array:
        return np.atleast_1d(doubled(runner.outputs(inputs)[name]))

    sample, wide = runner.sample, lambda inputs: run(runner.widened(inputs, precision))
    stream = Stream(sample.seed).of("diagnosis")
    free = free_inputs(sample)
    return TwoPrecisions(sample.dtype, precision.dtype, sample.inputs, free, run, wide, errors, stream)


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
