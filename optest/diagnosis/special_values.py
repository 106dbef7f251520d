"""Backward that is right everywhere but at a zero, an infinity or a kink."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.diagnosis.cause import Cause
from optest.diagnosis.experiment import Experiment
from optest.diagnosis.repair import Trial, check, passes
from optest.diagnosis.survey import Survey
from optest.numerics.sizes import finite, typical

# How far off a special value is "just beside" it: clear of the steps that float64 and noisy kernels need.
BESIDE, NOISY_BESIDE = 2.0**-11, 2.0**-4
# The share of that by which zeros are moved: no round number, which might land on another special value.
NUDGE = 0.7311
# An infinity is replaced by a value this far beyond the others: exp of minus that is below rounding.
FAR = 40.0
MASK = "Mask those elements with np.where: 0 times infinity is NaN."
ON_A_KINK = "On a kink, return the slope of either side, or a value between them."


def at_infinity(survey: Survey) -> Cause | None:
    experiment = survey.experiment
    for name, array in _floating(experiment):
        far = np.sign(array.real) * (np.abs(finite(array)).max() + FAR)
        if np.isinf(array).any() and _is_due_to(experiment, name, np.isinf(array), far):
            shown = f"it is right once the infinities of {name} are made finite"
            hint = None if survey.errors.finite else MASK
            return Cause(f"backward {_gives(survey)} at an infinite input: {shown}", hint)
    return None


def at_own_zero(survey: Survey) -> Cause | None:
    """Where the wrong elements themselves point to a zero."""
    errors = survey.errors
    return at_zero(survey) if not errors.finite or not survey.experiment.x[errors.wrong].any() else None


def at_zero(survey: Survey) -> Cause | None:
    experiment = survey.experiment
    for name, array in _floating(experiment):
        # All by the same amount, so that a fault at ties stays.
        nudge = NUDGE * _distance(experiment) * (typical(np.abs(array).reshape(-1)) or 1)
        if array.all() or not _is_due_to(experiment, name, array == 0, nudge):
            continue
        # Zero may be just the end of a wrong range.
        below = experiment.arguments.with_input(name, np.where(array == 0, -nudge, array))
        if not ((array.real < 0).any() and check(experiment, Trial(inputs=below.inputs)).failure):
            return _zero_cause(survey, name)
    return None


def on_kinks_only(survey: Survey) -> Cause | None:
    """For a witness on a kink."""
    experiment = survey.experiment
    if not survey.measurement.kink[survey.errors.wrong.reshape(-1)].any():
        return None  # whatever is special about the test's point, it is no kink
    offset = beside(experiment)
    sides = (experiment.flat.arrays(experiment.point.x + sign * offset) for sign in (1, -1))
    text = "backward is wrong only on kinks or ties: it is right at points just beside the test's"
    return Cause(text, ON_A_KINK) if all(passes(experiment, Trial(inputs=side)) for side in sides) else None


def beside(experiment: Experiment) -> Array:
    """A packed offset that leaves the kinks."""
    return experiment.at.jitter(_distance(experiment), experiment.at.stream.of("diagnosis"))


def _floating(experiment: Experiment) -> Iterator[tuple[str, Array]]:
    """The inputs that may be changed, this one first. Whole numbers that are not under test may be labels."""
    inputs, exact = experiment.arguments.inputs, experiment.flat.runner.sample.exact
    for name in sorted(inputs, key=lambda name: name != experiment.name):
        if dtypes.is_floating(inputs[name].dtype) and inputs[name].size:
            array = doubled(inputs[name])
            labels = name in exact or (np.isfinite(array).all() and (array == np.rint(array)).all())
            if name in experiment.flat.x.names or not labels:
                yield name, array


def _gives(survey: Survey) -> str:
    errors = survey.errors
    if np.isnan(errors.actual[errors.wrong]).all():
        return "gives NaN"
    return "is wrong" if errors.finite else "is not finite"


def _zero_cause(survey: Survey, name: str) -> Cause:
    experiment, shown = survey.experiment, f"it is right once the zeros of {name} are moved slightly"
    if not survey.errors.finite:
        hint = "Look for a division by zero or 0 * inf, and give that case its own value."
        return Cause(f"backward {_gives(survey)} at zero: {shown}", hint)
    if survey.measurement.kink[survey.witness or 0]:
        return Cause(f"backward is wrong only on the kink where {name} is 0: {shown}", ON_A_KINK)
    product = not survey.pointwise and any(not out.all() for out in experiment.point.outs.values())
    hint = f"If that is a zero in a product, multiply the other factors instead of dividing by {name}."
    return Cause(f"backward is wrong only at exact zeros: {shown}", hint if product else None)


def _distance(experiment: Experiment) -> float:
    return NOISY_BESIDE if experiment.noise.is_rounded else BESIDE


def _is_due_to(experiment: Experiment, name: str, special: Array, instead: Array | float) -> bool:
    """Whether the fault goes with an input's ``special`` values, and stays if only its others are moved."""
    arguments = experiment.arguments
    array = doubled(arguments.inputs[name])
    if not passes(
        experiment, Trial(inputs=arguments.with_input(name, np.where(special, instead, array)).inputs)
    ):
        return False
    moved = array * (1 + _distance(experiment) * experiment.stream.signed(array.size).reshape(array.shape))
    control = Trial(inputs=arguments.with_input(name, np.where(special, array, moved)).inputs)
    return bool(special.all()) or not passes(experiment, control)
