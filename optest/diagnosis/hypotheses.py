"""A gradient that disagrees with differences: its survey, and the hypotheses in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.evidence import WrongFormula
from optest.checks.flat import FlatPoint
from optest.core.result import Failure
from optest.diagnosis import cotangent, dropped, mixups, scaling, special_values
from optest.diagnosis.cause import Cause, attempt, explained
from optest.diagnosis.error_map import error_map
from optest.diagnosis.experiment import REORDERING, Experiment
from optest.diagnosis.repair import Trial, passes
from optest.diagnosis.solver import solver_advice
from optest.diagnosis.survey import Survey, take_survey
from optest.numerics.linearization import LARGE
from optest.numerics.sizes import finite, norm
from optest.numerics.streams import Stream

# The budget for one wrong element of a large input. With the check's own 170 calls or so, it is below 250.
ONE_ELEMENT_CALLS = 72
# With more than this share of the elements on kinks, too few are left to show a pattern.
MOSTLY_SMOOTH = 0.5


def other_forward(survey: Survey) -> Cause | None:
    """For a backward that was judged by the differences of another kernel of the op."""
    experiment = survey.experiment
    if experiment.at.function is experiment.flat.function:
        return None
    own, theirs = finite(experiment.flat.y.pack(experiment.point.outs)), finite(experiment.point.y)
    same = norm(own - theirs) <= REORDERING * experiment.flat.precision.eps * norm(theirs)
    if same or not passes(experiment, Trial()):
        return None
    return Cause("forward differs from what it is compared with; backward is right for this forward")


# Where several hold, the first says the most: a dropped output also leaves zeros, and so on.
HYPOTHESES = (
    other_forward,
    special_values.at_own_zero,
    scaling.all_zero,
    scaling.truly_zero,
    scaling.whole_factor,
    special_values.at_infinity,
    cotangent.not_linear,
    dropped.dropped_output,
    dropped.overwritten,
    scaling.local_zero,
    scaling.local_excess,
    mixups.conjugated,
    scaling.local_factor,
    mixups.exchanged,
    mixups.misplaced,
    mixups.wrong_argument,
    mixups.negated_input,
    dropped.dropped_part,
    cotangent.first_slice,
    dropped.shared_term,
    mixups.offset_input,
    special_values.at_zero,
    cotangent.rounded,
)
ON_KINKS = (special_values.at_zero, special_values.at_infinity, special_values.on_kinks_only)


def explain_formula(failure: Failure, evidence: WrongFormula) -> Failure:
    # First, as the search for a cause may use up the calls.
    advice = attempt(solver_advice, evidence)
    found = attempt(_explain, failure, evidence) or failure
    # A solver that stops early is blamed only where no cause was shown.
    return replace(found, notes=(*found.notes, advice)) if advice and not found.cause else found


def _explain(failure: Failure, evidence: WrongFormula) -> Failure:
    flat, finding = evidence.flat, evidence.finding
    experiment = _experiment(failure, evidence)
    element = int(np.ravel_multi_index(failure.index or (0,), experiment.x.shape)) if finding else None
    survey = take_survey(experiment, element)
    failure = replace(failure, error_map=partial(error_map, survey))
    if not survey.errors.count:
        return failure
    failure = replace(failure, extent=survey.extent)
    if survey.errors.count == 1 and survey.region and experiment.x.size >= LARGE:
        flat.runner.budget.limit = ONE_ELEMENT_CALLS
    # On a kink many values are right, so a pattern shows only in the elements that are off the kinks.
    smooth = bool((survey.errors.wrong & survey.errors.judged).any())
    if smooth and survey.measurement.kink.mean() <= MOSTLY_SMOOTH:
        cause = _first_cause(HYPOTHESES, survey)
        if cause or not survey.measurement.kink.any():
            return explained(failure, cause)
        # A repair of fixed elements fails if others lie on the edge of the fault, as on a clamp's bound.
        nearby = _beside_kinks(failure, survey)
        return nearby if nearby.cause else failure
    if not smooth and (cause := _first_cause(ON_KINKS, survey)):
        kinks = int(survey.measurement.kink.sum())
        if kinks and survey.errors.finite:
            counted = f" ({kinks:,} of {experiment.x.size:,} elements are on one)" * (survey.sample is None)
            failure = replace(failure, extent=f"only on kinks{counted}")
        return explained(failure, cause)
    return _beside_kinks(failure, survey)


def _first_cause(hypotheses: Iterable[Callable[[Survey], Cause | None]], survey: Survey) -> Cause | None:
    return next(filter(None, (attempt(hypothesis, survey) for hypothesis in hypotheses)), None)


def _beside_kinks(failure: Failure, survey: Survey) -> Failure:
    moved = attempt(survey.experiment.moved, special_values.beside(survey.experiment))
    nearby = attempt(take_survey, moved, None) if moved else None
    if not nearby or not nearby.errors.count:
        return failure
    extent = f"just beside the test's point, {nearby.extent}"
    failure = replace(failure, extent=extent, error_map=partial(error_map, nearby))
    return explained(failure, _first_cause(HYPOTHESES, nearby))


def _experiment(failure: Failure, evidence: WrongFormula) -> Experiment:
    flat, at, finding = evidence.flat, evidence.at, evidence.finding
    assert failure.tensor and isinstance(at.point, FlatPoint)
    # The witness's cotangent may cover only the outputs that its element reaches.
    given = at.cotangent if finding is None or finding.cotangent is None else finding.cotangent
    stream = Stream(flat.runner.sample.seed).of("diagnosis")
    return Experiment(flat, at, at.point, failure.tensor, np.where(given != 0, given, at.cotangent), stream)
