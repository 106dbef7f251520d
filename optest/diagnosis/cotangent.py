"""Backward that does not take dout as it is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from optest.core.dtypes import Array
from optest.core.kernel import Arrays
from optest.diagnosis.cause import Cause
from optest.diagnosis.experiment import Arguments, Experiment
from optest.diagnosis.rearranging import long_axes
from optest.diagnosis.repair import Trial, passes, repairs
from optest.diagnosis.survey import Survey
from optest.numerics.sizes import finite, norm

# A trial's own output; no slot is named so.
TOTAL = "@total"
# Scales dout far below any threshold that a kernel would clip it at; a power of two is exact.
SMALL = 2.0**-12
# The mean of this many calls has an eighth of their random error; half of that gain is asked.
REPEATS, LEAST_GAIN = 64, 4.0


def not_linear(survey: Survey) -> Cause | None:
    """A gradient is linear in dout. One that is not ignores it, or changes it first."""
    experiment, names = survey.experiment, survey.experiment.flat.y.names
    if experiment.linear:
        return None
    if _as_if(experiment, np.ones_like) and _right_for_sum(experiment):
        text = "backward ignores dout: its result never changes with dout, and is right only for a dout of 1"
        return Cause(text, "Multiply by dout; the op is not always the loss.")

    def by_sign(a: Arguments) -> Array:
        sides = ({name: np.maximum(sign * a.douts[name], 0) for name in names} for sign in (1, -1))
        positive, negative = (experiment.backward(a.with_douts(douts)) for douts in sides)
        return np.asarray(positive - negative)

    def shrunk(a: Arguments) -> Array:
        peak = max(float(np.abs(a.douts[name]).max(initial=0)) for name in names)
        scale: float = SMALL / 2.0 ** float(np.ceil(np.log2(peak or 1)))
        return experiment.backward(a.with_douts({name: a.douts[name] * scale for name in names})) / scale

    for change, what in (
        (np.abs, "drops the sign of dout: it gives the gradient for |dout|"),
        (partial(np.maximum, 0), "treats the negative elements of dout as 0"),
    ):
        if _as_if(experiment, change) and repairs(survey, by_sign):
            return Cause(f"backward {what}, and it is right when dout is positive")
    text = "backward is right for a small dout, but not for a large one"
    return Cause(text, "Look for a clip.") if repairs(survey, shrunk) else None


def first_slice(survey: Survey) -> Cause | None:
    """One slice of dout in place of the others, as a forgotten offset or stride leaves it."""
    experiment, outputs = survey.experiment, survey.experiment.flat.y
    if len(outputs.names) > 1:
        return None
    (name,), (shape,) = outputs.names, outputs.shapes

    def repeated(axis: int, cotangent: Array) -> Array:
        return outputs.pack({name: np.broadcast_to(outputs.views(cotangent)[name].take([0], axis), shape)})

    def total(axis: int, outs: Arrays) -> Arrays:
        return {TOTAL: outs[name].sum(axis, keepdims=True)}

    def spread(a: Arguments) -> Array:
        return experiment.backward(a.with_douts({name: np.broadcast_to(a.douts[TOTAL], shape)}))

    for axis in long_axes(shape):
        summed = Trial(spread, partial(total, axis))
        if _as_if(experiment, partial(repeated, axis)) and passes(experiment, summed):
            return Cause(
                f"backward uses only the first slice of dout along axis {axis}, "
                "and is right when all slices are the same"
            )
    return None


def rounded(survey: Survey) -> Cause | None:
    """Rounding falls differently for each multiple of dout. A wrong formula is always off alike."""
    experiment, errors = survey.experiment, survey.errors
    if not errors.varied or not errors.finite:
        return None
    scales = 2 ** np.linspace(-0.5, 0.5, REPEATS)
    results = (experiment.vjp(scale * experiment.cotangent) / scale for scale in scales)
    if experiment.same(experiment.analytic, first := next(results)):
        return None
    wrong, mean = errors.wrong & errors.judged, sum(results, first) / REPEATS
    left = norm(np.abs(mean - errors.expected)[wrong]) / norm(np.abs(errors.actual - errors.expected)[wrong])
    if not left * LEAST_GAIN <= 1:
        return None
    return Cause(
        f"backward rounds to a lower precision inside: errors are about {errors.relative:.0e} relative, "
        f"and averaging over {REPEATS} multiples of dout removes {np.floor(100 - 100 * left):.0f}% of them",
        "Look for a cast to a narrower dtype.",
    )


def _as_if(experiment: Experiment, change: Callable[[Array], Array]) -> bool:
    """Whether backward gives the same for a cotangent so changed, for this one and fresh ones."""
    if not experiment.same(experiment.analytic, experiment.vjp(change(experiment.cotangent))):
        return False
    fresh = experiment.fresh()
    return all(experiment.same(experiment.vjp(v), experiment.vjp(change(v))) for v in (fresh, -fresh))


def _right_for_sum(experiment: Experiment) -> bool:
    """Whether backward is right for a dout of 1."""
    names = experiment.flat.y.names

    def total(outs: Arrays) -> Arrays:
        return {TOTAL: np.asarray(sum(finite(outs[name].real).sum() for name in names))}

    def uniform(a: Arguments) -> Array:
        ones = {name: np.ones_like(a.douts[name]) for name in names}
        return np.asarray(experiment.backward(a.with_douts(ones)) * a.douts[TOTAL])

    return passes(experiment, Trial(uniform, observe=total))
