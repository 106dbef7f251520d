"""An output or a gradient that is further from the truth than rounding explains."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.checks.evaluation import Evaluation, Point
from optest.checks.evidence import Mismatch, WrongSpecialValue
from optest.checks.judgement import WrongValues
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.core.result import Failure
from optest.diagnosis import statistical
from optest.diagnosis.cause import Cause, attempt, explained
from optest.diagnosis.errors import REDUCTION, Errors
from optest.diagnosis.low_precision import TwoPrecisions, explain_low_precision, free_inputs
from optest.diagnosis.regions import guides_for
from optest.diagnosis.values import GRADIENT, Residual, Tensor, described
from optest.numerics.streams import COTANGENT, Stream

# What stands in for a zero or an infinity: inside nearly every domain, and exact in every dtype.
ORDINARY = 0.375


def explain_judged(failure: Failure, evidence: WrongValues) -> Failure:
    judgement, name = evidence.judgement, evidence.name
    subject, finding = judgement.subject, evidence.settled.findings[name]
    is_local, stream = finding.kind == "element", Stream(subject.runner.sample.seed).of("diagnosis")
    failure, tensor = _described(failure, evidence.mismatch, subject)
    if not is_local:
        part = "all elements" if finding.axis is None else "that slice"
        failure = replace(failure, extent=f"spread over {part}")
    own = _right_when_wide(evidence)
    truth = own or judgement.wide_run()
    both = _two_precisions(subject, truth, name, tensor.errors, stream)
    if not own and (wide := attempt(getattr, subject, "widened")):
        is_finite = np.isfinite(np.atleast_1d(wide.doubled[name])[tensor.errors.wrong]).all()
        both = replace(both, fails_when_wide=not is_finite)
    if own:
        if (found := explain_low_precision(failure, both)).cause:
            return found
        differs = f"Look at what backward does differently in {both.dtype} and in {both.wide_dtype}."
        agrees = (
            f"In {both.wide_dtype} forward gives the expected values: look at what differs in {both.dtype}."
        )
        failure = replace(failure, notes=(*failure.notes, differs if subject.is_gradient else agrees))

    def lasts(residual: Residual) -> bool:
        """Whether the pattern holds for a fresh cotangent too.

        A narrow sum that stops growing looks like a constant factor, but for one cotangent only.
        """
        if not subject.is_gradient or judgement.basis == "peer" or truth is subject:
            return True
        douts = {
            label: COTANGENT * stream.signed(both.arguments[label].size)
            for label in _labels(subject).values()
        }
        fresh = both.changed({n: dout.reshape(both.arguments[n].shape) for n, dout in douts.items()})
        actual, due, wrong = both.narrow(fresh), both.wide(fresh), tensor.errors.wrong
        left, error = (np.linalg.norm(v[wrong]) for v in (residual(actual, due), actual - due))
        return bool(error and left * (REDUCTION if is_local else 1) <= error)

    cause = (
        attempt(statistical.truncation, evidence, tensor)
        or (tensor.cause(lasts) if is_local else None)
        or attempt(_special_input, tensor.errors, subject, name)
        or attempt(statistical.factor, evidence, tensor, lasts)
        or attempt(statistical.slices, evidence, tensor)
        or attempt(statistical.dropped_tail, evidence)
    )
    if not (cause or own) and truth is not subject and (found := explain_low_precision(failure, both)).cause:
        return found
    return explained(failure, cause or attempt(statistical.coarser_arithmetic, evidence))


def explain_special_value(failure: Failure, evidence: WrongSpecialValue) -> Failure:
    return _described(failure, evidence.mismatch, evidence.run)[0]


def _described(failure: Failure, mismatch: Mismatch, run: Evaluation) -> tuple[Failure, Tensor]:
    name, inputs = mismatch.name, run.point.inputs
    if run.is_gradient:
        return described(failure, mismatch, GRADIENT, inputs[name].dtype, {name: inputs[name], **inputs}, {})
    return described(failure, mismatch, name, run.outs[name].dtype, inputs, run.outs)


def _right_when_wide(evidence: WrongValues) -> Evaluation | None:
    """The kernel's own wider run, if that gives the true values."""
    judgement = evidence.judgement
    if judgement.basis == "own":
        return judgement.wide_run()
    wide = attempt(getattr, judgement.subject, "widened")
    judge = evidence.settled.judges[evidence.name]
    is_right = isinstance(wide, Evaluation) and not judge.against(wide.doubled[evidence.name]).finding()
    return wide if is_right else None


def _labels(run: Evaluation) -> dict[str, str]:
    douts = run.point.douts
    return {out: "dout" if len(douts) == 1 else f"dout({out})" for out in douts}


def _two_precisions(
    narrow: Evaluation, wide: Evaluation, name: str, errors: Errors, stream: Stream
) -> TwoPrecisions:
    labels = _labels(narrow)

    def values(run: Evaluation, given: Arrays) -> Array:
        point = Point(
            {n: given[n] for n in narrow.point.inputs}, {out: given[n] for out, n in labels.items()}
        )
        found = run.at(point.like(wide.point) if run is not narrow else point)
        if found is None:
            raise ValueError("the kernel refuses these arguments")
        return np.atleast_1d(found[name])

    return TwoPrecisions(
        narrow.values[name].dtype if narrow.is_gradient else narrow.runner.sample.dtype,
        wide.accuracy.dtype if wide.runner is narrow.runner else None,
        narrow.point.inputs | {labels[out]: dout for out, dout in narrow.point.douts.items()},
        (*free_inputs(narrow.runner.sample), *labels.values()),
        lambda given: values(narrow, given),
        lambda given: values(wide, given),
        errors,
        stream,
    )


def _special_input(errors: Errors, run: Evaluation, tensor: str) -> Cause | None:
    """NaN at exactly the zeros or the infinities of an input, and not at another constant in their place."""
    undefined = np.isnan(errors.actual) & ~np.isnan(errors.expected)
    if not errors.right.any() or not np.array_equal(undefined, errors.wrong):
        return None
    direction = "backward" if run.is_gradient else "forward"
    for name, values in guides_for(errors.wrong.shape, run.point.inputs).items():
        for what, is_special in (("0", np.logical_not), ("infinite", np.isinf)):
            if not np.array_equal(is_special(values), undefined):
                continue
            given = run.point.inputs[name]
            ordinary = np.where(is_special(doubled(given)), ORDINARY, given).astype(given.dtype)
            found = run.at(replace(run.point, inputs=run.point.inputs | {name: ordinary}))
            if found and not np.isnan(found[tensor])[undefined].any():
                return Cause(f"{direction} gives NaN wherever {name} is {what}, and is right elsewhere")
    return None
