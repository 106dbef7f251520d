"""Values that a test supplies. How they were computed is not known, so they get allowances of their own."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from optest.checks.evaluation import Evaluation, Point
from optest.checks.judgement import Judgement, WrongValues
from optest.core import dtypes
from optest.core.dtypes import Array, DType
from optest.core.kernel import Arrays, Sample
from optest.core.precision import precision_of
from optest.core.result import Failed, Result, extended
from optest.numerics.sizes import dot, finite, norm, rms
from optest.numerics.terms import Term

# A test's own 16-bit arithmetic is allowed up to this share, and without a warning up to this many eps.
MOST_EXPECTED_ERROR, QUIET_ROUNDINGS = 0.1, 8.0
# In eps: the most that rounded constants scale a result of such arithmetic (empirical).
BIAS = 2.5


def rounded_inputs(sample: Sample, expected: Array) -> Arrays:
    """The inputs that ``expected`` may be no better than, since they were rounded after it was computed."""
    if sample.without_exact(sample.inputs):
        return sample.originals
    # An op whose inputs are all exact, such as cast, has its data in them.
    real = {name: a for name, a in sample.inputs.items() if a.dtype in dtypes.FLOATS}
    values = finite(dtypes.doubled(expected).real)
    return {name: a for name, a in real.items() if (dtypes.doubled(values.astype(a.dtype)) != values).any()}


def input_cast(subject: Evaluation) -> list[Term]:
    """The test computed its values before its dtype rounded the inputs."""
    if not (declared := subject.runner.sample.originals):
        return []
    wide = subject.widened or subject
    moved = wide.at(Point(wide.point.inputs | declared).like(wide.point)) or {}
    changes = {name: finite(np.asarray(np.abs(moved[name] - wide.doubled[name]))) for name in moved}
    return [Term("input cast", "slack", changes)]


def despite_their_rounding(judgement: Judgement, failed: Failed, dtype: DType, result: Result) -> Result:
    """If forward matches its own wide run, what is left may be the test's 16-bit arithmetic."""
    subject, evidence = judgement.subject, failed.failure.evidence
    assert isinstance(evidence, WrongValues)
    if not (dtypes.is_floating(dtype) and precision_of(dtype).width == "half"):
        raise failed
    if wide := subject.widened:
        own = replace(judgement, truth=wide.doubled, basis="own", slack=(), measured_slack=list)
        if own.settle(own.precision, list(own.truth)).findings:
            raise failed
    advice = f"the expected values are in {dtype}; compute them in float32 or float64"
    note = f"Forward agrees with its wider run, and {advice} to rule out their rounding."
    name, eps = evidence.name, max(judgement.precision, precision_of(dtype)).eps
    judge, inputs = evidence.settled.judges[name], subject.point.inputs.values()
    size, error = judge.size.reshape(-1), finite(np.asarray(judge.actual - judge.truth)).reshape(-1)
    summands = max(max(array.size for array in inputs) / max(size.size, 1), 1)
    amount = min(eps * (2 + summands**0.5 / 2), MOST_EXPECTED_ERROR) * (judge.size + rms(size))
    length = norm(size) or 1
    bias = dot(finite(judge.truth).reshape(-1), error) / length**2
    chance = norm(amount.reshape(-1) * size) / length**2 / 2
    # Rounding errors have both signs, until a long sum stops growing.
    if abs(bias) <= BIAS * eps + chance or (bias > 0 and summands * eps > 2):
        with suppress(Failed):
            terms = (*judgement.slack, Term("16-bit expected values", "slack", {name: amount}))
            result = replace(judgement, slack=terms).check(result)
            if norm(np.abs(finite(judge.error)).reshape(-1)) <= QUIET_ROUNDINGS * eps * length:
                return result
            weakness = (
                f"{name} is off by {norm(np.abs(error)) / length:.1%}, and passes only because {advice}"
            )
            return extended(result, weaknesses=[weakness])
    raise Failed(replace(failed.failure, notes=(*failed.failure.notes, note)))
