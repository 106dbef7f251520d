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
from optest.diagnosis.repair import Trial, first_repair, passes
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
    experiment, cotangent = survey.experiment, survey.experiment.cotangent
    if experiment.linear:
        return None
    if _as_if(experiment, np.ones_like) and _right_for_sum(experiment, scaled=False):
        text = "backward ignores dout: its result never changes with dout, and is right only for a dout of 1"
        return Cause(text, "Multiply by dout; the op is not always the loss.")

    zero = np.zeros_like(cotangent)
    if experiment.vjp(zero).any():
        text = "backward adds a term that does not depend on dout, and is right without it"
        hint = "Look for missing parentheses after dout, or a buffer that is not cleared."
        silent = experiment.point.douts(zero)
        repair = lambda a: experiment.backward(a) - experiment.backward(a.with_douts(silent))
        return first_repair(survey, [(Cause(text, hint), repair)])

    def by_sign(change: Callable[[Array], Array]) -> Callable[[Arguments], Array]:
        def side(a: Arguments, sign: int) -> Array:
            douts = {name: change(np.maximum(sign * a.douts[name], 0)) for name in experiment.flat.y.names}
            return experiment.backward(a.with_douts(douts))

        return lambda a: side(a, 1) - side(a, -1)

    def shrunk(a: Arguments) -> Array:
        peak = max(float(np.abs(a.douts[name]).max(initial=0)) for name in experiment.flat.y.names)
        scale: float = SMALL / 2.0 ** float(np.ceil(np.log2(peak or 1)))
        douts = {name: a.douts[name] * scale for name in experiment.flat.y.names}
        return experiment.backward(a.with_douts(douts)) / scale

    positive = "it is right when dout is positive"
    if _as_if(experiment, np.abs):
        text = f"backward drops the sign of dout: it gives the gradient for |dout|, and {positive}"
    elif _as_if(experiment, lambda v: np.maximum(v, 0)):
        text = f"backward treats the negative elements of dout as 0, and {positive}"
    else:
        text = f"backward is wrong only where dout has negative elements: {positive}"
    repairs = [
        (Cause(text), by_sign(np.positive)),
        (
            Cause("backward applies dout twice: it gives the gradient for the square of dout"),
            by_sign(np.sqrt),
        ),
        (Cause("backward is right for a small dout, but not for a large one", "Look for a clip."), shrunk),
    ]
    return first_repair(survey, repairs)


def collapsed(survey: Survey) -> Cause | None:
    """One number in place of all of dout."""
    experiment = survey.experiment
    picks: dict[str, Callable[[Array], Array]] = {
        "first element": lambda v: np.full_like(v, v[0]),
        "mean": lambda v: np.full_like(v, v.mean()),
    }
    for what, pick in picks.items() if experiment.cotangent.size > 1 else ():
        if _as_if(experiment, pick) and _right_for_sum(experiment, scaled=True):
            return Cause(f"backward uses only the {what} of dout, and is right when all of dout is the same")
    return None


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
        if _as_if(experiment, partial(repeated, axis)) and passes(
            experiment, Trial(spread, partial(total, axis))
        ):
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
    return all(
        experiment.same(experiment.vjp(cotangent), experiment.vjp(change(cotangent)))
        for cotangent in (fresh, -fresh)
    )


def _right_for_sum(experiment: Experiment, *, scaled: bool) -> bool:
    """Whether backward is right for a uniform dout: of any size if ``scaled``, or else of 1."""
    names = experiment.flat.y.names

    def total(outs: Arrays) -> Arrays:
        return {TOTAL: np.asarray(sum(finite(outs[name].real).sum() for name in names))}

    def uniform(a: Arguments) -> Array:
        size = a.douts[TOTAL]
        douts = {name: np.full_like(a.douts[name], size if scaled else 1) for name in names}
        return experiment.backward(a.with_douts(douts)) * (1 if scaled else size)

    return passes(experiment, Trial(uniform, observe=total))
