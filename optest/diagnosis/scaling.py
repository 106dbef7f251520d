"""Gradients that are right but for a factor, or zero where they should not be, or the reverse."""

from __future__ import annotations

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.cause import Cause
from optest.diagnosis.errors import REDUCTION, varied
from optest.diagnosis.experiment import Experiment
from optest.diagnosis.factors import SAFETY, Factor, fit_factor
from optest.diagnosis.lanes import Lanes
from optest.diagnosis.measuring import SIGNIFICANT, Measurement, Step
from optest.diagnosis.regions import affected, place_words, possibly_wrong
from optest.diagnosis.repair import Repair, Trial, fits, passes, repairs
from optest.diagnosis.survey import Survey
from optest.numerics.allowed_error import allowed_error
from optest.numerics.linearization import LARGE
from optest.numerics.sizes import finite, typical

# How far the input moves to see whether a factor is constant. The second is for narrow domains.
ELSEWHERE = (2.0**-4, 2.0**-9)
# An element beyond this many times the input's scale moves no further than one of that size.
OUTLYING = 4


def all_zero(survey: Survey) -> Cause | None:
    experiment = survey.experiment
    if experiment.analytic.any() or experiment.vjp(experiment.fresh()).any():
        return None
    return Cause(
        f"a factor of 0: backward returns all zeros for {experiment.name} at these inputs, whatever dout is"
    )


def truly_zero(survey: Survey) -> Cause | None:
    experiment = survey.experiment
    if not survey.errors.finite or not repairs(survey, lambda a: np.zeros_like(a.inputs[experiment.name])):
        return None
    text = f"the true gradient is zero throughout: the outputs do not change with {experiment.name} here"
    if any(
        d.shape == experiment.x.shape and experiment.same(experiment.analytic, d)
        for d in experiment.arguments.douts.values()
    ):
        text += ", but backward passes dout through"
    return Cause(text)


def whole_factor(survey: Survey) -> Cause | None:
    return None if survey.partial else _factor(survey)


def local_factor(survey: Survey) -> Cause | None:
    return _factor(survey) if survey.partial else None


def local_zero(survey: Survey) -> Cause | None:
    experiment, errors = survey.experiment, survey.errors
    mask = possibly_wrong(errors, survey.region) & (errors.actual == 0)
    if not survey.partial or errors.actual[errors.wrong].any():
        return None
    if experiment.vjp(experiment.fresh())[mask].any():
        return None
    shaped = mask.reshape(experiment.arguments.inputs[experiment.name].shape)
    if not passes(experiment, Trial(confine=lambda step: np.where(shaped, 0, step))):
        return None
    where = _where(survey, errors.actual != 0)
    return Cause(f"a factor of 0: backward leaves the gradient zero {where}, and is right elsewhere")


def local_excess(survey: Survey) -> Cause | None:
    experiment, errors = survey.experiment, survey.errors
    mask = possibly_wrong(errors, survey.region) & (np.abs(errors.expected) <= errors.allowed)
    masked: Repair = lambda a: np.where(mask, 0, experiment.backward(a))
    if not (survey.partial and errors.finite and repairs(survey, masked)):
        return None
    where = _where(survey, errors.judged & (np.abs(errors.expected) > errors.allowed))
    return Cause(
        f"the true gradient is zero {where}, but backward gives one; it is right elsewhere",
        "Mask the gradient as forward masks these elements.",
    )


def _factor(survey: Survey) -> Cause | None:
    """Everywhere, or only in the elements that are wrong."""
    experiment, errors, inputs = survey.experiment, survey.errors, survey.experiment.arguments.inputs
    arrays = {experiment.name: inputs[experiment.name], **inputs, **experiment.point.outs}
    shares = survey.measurement.error[errors.wrong.ravel()] / np.abs(errors.expected[errors.wrong])
    found = fit_factor(errors, arrays, max(experiment.accuracy, 2 * typical(shares)))
    if found is None:
        return None
    mask, what = affected("the gradient", errors, survey.region, survey.partial)

    def divided(gradient: Array) -> Array:
        return gradient * np.where(mask, 1 / found.value, 1)

    if not fits(survey, divided(experiment.analytic) - errors.expected):
        return None
    # Any wrong value is some multiple of the right one: it takes many inputs, or another, to show a factor.
    constant, repaired = _stays(survey, found), Trial(lambda a: divided(experiment.backward(a)))
    if not (constant or varied(experiment.x[errors.wrong])) or not passes(experiment, repaired):
        return None
    text = f"{what} is {found.times('the true one')}"
    if constant is False:
        return Cause(f"{text}, but the factor changes with {experiment.name}")
    return Cause(f"a constant factor: {text}" if constant else text)


def _stays(survey: Survey, factor: Factor) -> bool | None:
    """Whether a wrong element has the same factor at another input. None if that cannot be told."""
    experiment, errors = survey.experiment, survey.errors
    element = int(
        np.where(errors.wrong & errors.judged, finite(np.abs(errors.expected) / errors.allowed), 0).argmax()
    )
    lane, steps = Lanes.of_one(experiment, element), survey.measurement.steps
    for distance in ELSEWHERE:
        offset, drifts = _offset(experiment, distance), []
        # Either way will do: the other may leave the range of values that is wrong.
        for sign in (1, -1):
            found = _measured(
                experiment.moved(sign * offset), lane, steps[: 1 if experiment.x.size >= LARGE else None]
            )
            if not found:
                continue
            truth, error, analytic = found
            doubt = SIGNIFICANT * abs(factor.value) * error
            doubt += SAFETY * factor.doubt * abs(truth)
            if doubt < abs((factor.value - 1) * truth) / REDUCTION:
                doubt += 2 * allowed_error(experiment.at, experiment.k, abs(analytic))
                drifts.append(abs(analytic - factor.value * truth) / doubt)
                if drifts[-1] <= 1:
                    return True
        if drifts:
            return False if min(drifts) > REDUCTION else None
    return None


def _offset(experiment: Experiment, distance: float) -> Array:
    x, scale = experiment.x, experiment.scale
    size = np.minimum(np.where(x == 0, scale, np.abs(finite(x))), OUTLYING * scale)
    return experiment.packed(distance * size * experiment.signs())


def _measured(
    moved: Experiment | None, lane: Lanes, steps: list[Step]
) -> tuple[complex, float, complex] | None:
    """The one element's true gradient, that one's error estimate, and backward's."""
    if moved is None:
        return None
    element, measurement = int(lane.elements[0, 0]), Measurement(moved, lane, steps)
    measurement.start(element)
    return measurement.truth[element], measurement.error[element], moved.analytic.reshape(-1)[element]


def _where(survey: Survey, exceptions: Array) -> str:
    return place_words(survey.region, survey.errors.count, exceptions)
