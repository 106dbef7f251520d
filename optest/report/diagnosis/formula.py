"""A gradient that disagrees with differences: its survey, and the hypotheses in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.formula import Witness
from optest.numerics.backward_noise import backward_eps
from optest.numerics.sampling import Draws, finite, norm
from optest.report.diagnosis import cotangent, dropped, mixups, scaling, special_values, terms
from optest.report.diagnosis.bench import REORDERING, Bench
from optest.report.diagnosis.budget import LARGE, Budget, Cause, attempt
from optest.report.diagnosis.error_map import error_map
from optest.report.diagnosis.oracle import Trial, passes
from optest.report.diagnosis.survey import Survey, take_survey
from optest.results import Failure

# One wrong element among a million takes the check about 170 calls, and may take 250 in all.
ONE_ELEMENT_CALLS = 72
# With more than this share of the elements on kinks, too few are left to show a pattern.
MOSTLY_SMOOTH = 0.5


def other_forward(survey: Survey) -> Cause | None:
    """For a backward that was judged by the differences of another form of the op."""
    bench = survey.bench
    if bench.site.function is bench.flat.function:
        return None
    own, theirs = finite(bench.flat.y.pack(bench.point.outs)), finite(bench.point.y)
    if norm(own - theirs) <= REORDERING * bench.flat.eps * norm(theirs) or not passes(bench, Trial()):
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
    cotangent.collapsed,
    mixups.misplaced,
    mixups.wrong_argument,
    mixups.negated_input,
    dropped.dropped_part,
    cotangent.first_slice,
    terms.missing_link,
    scaling.line_factors,
    terms.shared_term,
    mixups.offset_input,
    special_values.at_zero,
    cotangent.rounded,
)
ON_KINKS = (special_values.at_zero, special_values.at_infinity, special_values.on_kinks_only)


def explain_formula(failure: Failure, witness: Witness, budget: Budget) -> tuple[Failure, Cause | None]:
    flat, finding = witness.flat, witness.finding
    budget.fit(flat.x.size + flat.y.size)
    bench = _bench(failure, witness, budget)
    element = int(np.ravel_multi_index(failure.index or (0,), bench.x.shape)) if finding else None
    survey = take_survey(bench, element)
    failure = replace(failure, error_map=partial(error_map, survey))
    if not survey.errors.count:
        return failure, None
    failure = replace(failure, extent=survey.extent)
    if survey.errors.count == 1 and survey.region and bench.x.size >= LARGE:
        budget.limit = ONE_ELEMENT_CALLS
    # On a kink many values are right, so a pattern shows only in the elements that are off the kinks.
    smooth = bool((survey.errors.wrong & survey.errors.judged).any())
    if smooth and survey.measurement.kink.mean() <= MOSTLY_SMOOTH:
        cause = _first_cause(HYPOTHESES, survey)
        if cause or not survey.measurement.kink.any():
            return failure, cause
        # A repair of fixed elements fails if others lie on the edge of the fault, as on a clamp's bound.
        nearby, cause = _beside_kinks(failure, survey)
        return (nearby if cause else failure), cause
    if not smooth and (cause := _first_cause(ON_KINKS, survey)):
        kinks = int(survey.measurement.kink.sum())
        if kinks and survey.errors.finite:
            counted = f" ({kinks:,} of {bench.x.size:,} elements are on one)" * (survey.sample is None)
            failure = replace(failure, extent=f"only on kinks{counted}")
        return failure, cause
    return _beside_kinks(failure, survey)


def _first_cause(hypotheses: Iterable[Callable[[Survey], Cause | None]], survey: Survey) -> Cause | None:
    return next(filter(None, (attempt(hypothesis, survey) for hypothesis in hypotheses)), None)


def _beside_kinks(failure: Failure, survey: Survey) -> tuple[Failure, Cause | None]:
    moved = attempt(survey.bench.moved, special_values.beside(survey.bench))
    nearby = attempt(take_survey, moved, None) if moved else None
    if not nearby or not nearby.errors.count:
        return failure, None
    extent = f"just beside the test's point, {nearby.extent}"
    failure = replace(failure, extent=extent, error_map=partial(error_map, nearby))
    return failure, _first_cause(HYPOTHESES, nearby)


def _bench(failure: Failure, witness: Witness, budget: Budget) -> Bench:
    flat, site, finding = witness.flat, witness.site, witness.finding
    assert failure.tensor
    k = site.input_of(flat.x.parts[flat.x.names.index(failure.tensor)].start)
    with budget.charged(flat.runner):
        noise, eps = site.noise(k), backward_eps(site, k)
    # The witness's cotangent may cover only the outputs that its element reaches.
    w = site.w if finding is None or finding.w is None else np.where(finding.w != 0, finding.w, site.w)
    return Bench(flat, site, failure.tensor, w, noise, eps, budget, Draws(flat.runner.subject.seed + 1))
