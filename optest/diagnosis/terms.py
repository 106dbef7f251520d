"""A formula that lacks the term which comes back through a mean, sum or norm."""

from __future__ import annotations

from functools import partial

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.diagnosis.cause import Cause
from optest.diagnosis.errors import ENOUGH
from optest.diagnosis.rearranging import long_axes
from optest.diagnosis.repair import Trial, fits, passes
from optest.diagnosis.survey import Survey
from optest.numerics.sizes import finite


def shared_term(survey: Survey) -> Cause | None:
    """What comes back through a statistic of a row is one number times a known pattern."""
    experiment, errors, own = survey.experiment, survey.errors, survey.experiment.arguments
    if not errors.finite or experiment.x.dtype.kind == "c":
        return None
    patterns = {"one value": np.ones(experiment.x.shape)}
    for name, array in {experiment.name: own.inputs[experiment.name], **own.outs}.items():
        if array.shape == experiment.x.shape and array.dtype in dtypes.FLOATS:
            patterns[f"a multiple of {name}"] = finite(doubled(array))
            if name in own.outs and (array <= 0).all():  # log-probabilities
                patterns[f"a multiple of exp({name})"] = np.exp(doubled(array))
    long = long_axes(experiment.x.shape)
    error = np.where(errors.judged, errors.actual - errors.expected, 0)
    for axes in [tuple(long)] * (len(long) > 1) + [(axis,) for axis in reversed(long)]:
        counts = errors.wrong.sum(axes, keepdims=True)
        if np.median(counts[counts > 0]) < ENOUGH:
            continue
        for words, pattern in patterns.items():
            if fits(survey, _without(pattern * errors.judged, axes, error)) and passes(
                experiment, Trial(confine=partial(_without, pattern, axes))
            ):
                where = f"along each line of axis {axes[0]}" if len(axes) < len(long) else "throughout"
                return Cause(
                    f"one term is missing or wrong: {where}, the error is {words}, and the rest is right",
                    "Check the term that comes back through a mean, sum or norm.",
                )
    return None


def _without(pattern: Array, axes: tuple[int, ...], values: Array) -> Array:
    share = finite((values * pattern).sum(axes, keepdims=True) / (pattern**2).sum(axes, keepdims=True))
    rest: Array = values - share * pattern
    return rest
