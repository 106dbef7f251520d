"""Is backward the derivative of forward? Quick probes first, then as much care as they call for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from optest.dtypes import Array
from optest.numerics.backward_noise import backward_eps, backward_noise
from optest.numerics.bracket import Bracket
from optest.numerics.elements import visit
from optest.numerics.function import EPS32, EPS64
from optest.numerics.hidden import hidden_noise
from optest.numerics.ladder import COARSE, NOISY
from optest.numerics.probe import Probe
from optest.numerics.sampling import all_finite, finite, typical
from optest.numerics.screen import BESIDE, Screen, screen, screen_beside
from optest.numerics.search import bisect, gap_over
from optest.numerics.site import Site
from optest.numerics.survey import Survey, survey
from optest.numerics.witness import Finding, examine

# Nearby points that the bracket may visit: enough for overlapping 3x3 windows that are all tied.
BRACKET_POINTS = 16
# Elements examined one by one: as many as this many array elements pay for, within these bounds.
EXAMINED_WORK, FEWEST_EXAMINED, MOST_EXAMINED = 2**18, 4, 48
# A direction alone convicts only at this many times the gap that could be excused.
THIN_MARGIN = 2.5
# If probes would miss an error of this size in one element, this many stretches get a visit.
BLIND, SPOTS = 0.01, 24


@dataclass
class Verdict:
    site: Site  # where the witness was found
    resolution: list[float]  # for each input; 0 where the gradient is verified to be zero
    wrong: Finding | None = None
    thin: tuple[int, Probe] | None = None  # an input whose error no single element shows
    kinks: set[int] = field(default_factory=set)
    bulk_kinks: int = 0
    unverified: int = 0
    doubts: list[tuple[int, str]] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.wrong is not None or self.thin is not None

    def note(self, site: Site, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.status == "wrong":
                self.site, self.wrong = site, finding
                return
            if finding.status == "kink":
                self.kinks.add(finding.element)

    def note_beside(self, own: Site, beside: Site, findings: Iterable[Finding]) -> None:
        """Only a fault counts there, and it is shown at the test's own point if it can be."""
        for finding in (f for f in findings if f.status == "wrong"):
            again = examine(own, finding.element, finding.w)
            self.site, self.wrong = (own, again) if again.status == "wrong" else (beside, finding)
            return


def check_formula(site: Site, first_step: float | None = None) -> Verdict:
    verdict = Verdict(site, [np.inf] * len(site.function.inputs))
    if not all_finite(site.claimed):
        _examine_some(site, np.flatnonzero(~np.isfinite(site.claimed) & ~np.isnan(site.point.x)), verdict)
    if not verdict.failed:
        _check_finite_part(site, first_step, verdict)
        if verdict.wrong and (level := hidden_noise(site, verdict.site, verdict.wrong)):
            site.assume_noise(level)
            verdict = Verdict(site, [np.inf] * len(site.function.inputs))
            _check_finite_part(site, first_step, verdict)
    if not site.defined and not verdict.failed:
        # An infinite output that an infinite input accounts for, such as a mask's, hides nothing.
        lost = np.isnan(site.point.y) if np.isinf(site.point.x).any() else ~np.isfinite(site.point.y)
        verdict.unverified += _only_through(site, lost, undefined=True).size
    return verdict


def _check_finite_part(site: Site, first_step: float | None, verdict: Verdict) -> None:
    inputs = list(range(len(site.function.inputs)))
    screens = []
    if max(site.function.backward_eps, site.function.eps, site.least_noise) <= EPS64:
        screens.append(quick := screen(site, first_step))
        if quick.clean:
            verdict.resolution = quick.resolution
            return
        if quick.suspect is None and quick.sharp.all():
            verdict.resolution, inputs = quick.resolution, quick.blunt()
        else:
            beside, offset = screen_beside(site)
            screens.append(beside)
            if _only_kinks(quick, beside, offset, verdict) or any(
                _convict(s, screens, verdict) for s in screens
            ):
                return
    surveys = {}
    for k in inputs:
        _mind_staircase(site, k, screens, verdict)
        surveys[k] = survey(site, k)
        verdict.note(site, surveys[k].findings)
        if not verdict.failed:
            _spot_check(site, k, surveys[k].resolution, verdict)
        if verdict.failed:
            return
    _settle(site, surveys, verdict)


def _spot_check(site: Site, k: int, resolution: float, verdict: Verdict) -> None:
    """Where noise hides one element from the probes: visit both ends, and the steepest of each stretch."""
    part = site.function.inputs[k]
    elements = np.arange(part.start, part.stop)
    if site.noise(k).level > NOISY and resolution * elements.size**0.5 > BLIND:
        stretches = np.array_split(elements, min(SPOTS, elements.size))
        steepest = [int(some[np.abs(site.gradient[some]).argmax()]) for some in stretches]
        spots = dict.fromkeys([part.stop - 1, part.start, *steepest])
        verdict.note(site, islice(visit(site, spots), FEWEST_EXAMINED))


def _mind_staircase(site: Site, k: int, screens: list[Screen], verdict: Verdict) -> None:
    """Coarse rounding and a real staircase look alike, and round(x, 3) has a zero gradient.

    So where backward fits the flat treads that small steps see, the jumps are not taken for noise.
    """
    is_zero = not site.gradient[site.function.inputs[k]].any()
    if any(found.fits or is_zero for found in screens) and site.noise(k).level > COARSE:
        site.take_staircase_literally()
        if site.tolerance.eps > EPS32:
            verdict.doubts.append((k, "forward is a fine staircase, which may be 16-bit rounding"))


def _only_kinks(quick: Screen, beside: Screen, offset: Array, verdict: Verdict) -> bool:
    """If all is well on both sides of the point, what upset the probes there were its kinks."""
    site, probe = quick.site, quick.suspect
    if probe is None:
        beside.sharp |= quick.sharp & beside.sharp.any()
        beside.resolution = list(map(min, beside.resolution, quick.resolution))
    if not beside.clean:
        return False
    # Elements next to 0 have hardly moved, so the points beside do not vouch for them.
    if probe and (cramped := np.flatnonzero(np.abs(offset) < np.abs(probe.direction) / 64)).size:
        gap = gap_over(site, probe, cramped, 1.0)
        if _convict(replace(quick, suspect=replace(probe, gap=gap)), [beside], verdict, cramped):
            return True
    verdict.resolution = beside.resolution
    _check_kinks(site, offset, BESIDE, verdict)
    return True


def _convict(found: Screen, screens: list[Screen], verdict: Verdict, among: Array | None = None) -> bool:
    """Follow a sharp probe that disagreed straight to a witness."""
    site, probe = found.suspect_site, found.suspect
    if site and probe and probe.suspicion > 4:
        inputs = range(len(site.function.inputs))
        if (
            site.is_large
            and not found.mostly_sharp
            and any(found.site.noise(k).level > NOISY for k in inputs)
        ):
            return False  # the probe took rounded outputs for exact ones
        element = bisect(site, probe, np.flatnonzero(probe.direction) if among is None else among, 1.0)
        _mind_staircase(site, site.input_of(element), screens, verdict)
        finding = examine(site, element, probe.w)
        if site is found.site:
            verdict.note(site, [finding])
        else:
            verdict.note_beside(found.site, site, [finding])
    return verdict.failed


def _settle(site: Site, surveys: dict[int, Survey], verdict: Verdict) -> None:
    """Take what the surveys left open to a nearby point, and account for the rest."""
    unsettled = [
        k for k, s in surveys.items() if s.kinks or s.unexplained or not (s.flat or s.resolved.all())
    ]
    level = max(site.noise(k).level for k in surveys)
    # Far enough that the steps which the noise allows stay on one side of the kinks.
    distance = min(2 * level ** (1 / 3), 2.0**-3) if level > NOISY else 2.0**-13
    offset = site.jitter(distance)
    besides = [found for sign in (1, -1) if unsettled and (found := site.moved(sign * offset))]
    for k, here in surveys.items():
        nearby = []
        for beside in besides if k in unsettled else ():
            nearby.append(survey(beside, k))
            verdict.note_beside(site, beside, nearby[-1].findings)
            if verdict.failed:
                return
            # The odd rough output among very many is chance, and needs no second side.
            if (
                not here.unexplained
                and here.resolved.mean() > 0.999
                and (here.resolved | nearby[0].resolved).all()
            ):
                break
        _account(site, k, [here, *nearby], verdict)
        if verdict.failed:
            return
    if any(surveys[k].kinks for k in unsettled):
        # Backward is not differenced, so it needs only to be clear of the rounding.
        near = min(distance, max(2.0**-13, 64 * level))
        _check_kinks(site, offset * (near / distance), near, verdict)


def _account(site: Site, k: int, surveys: list[Survey], verdict: Verdict) -> None:
    part, here = site.function.inputs[k], surveys[0]
    gaps = [
        s.unexplained for s in surveys if s.unexplained and not any(f.status == "kink" for f in s.findings)
    ]
    if len(gaps) == len(surveys) > 1 and min(gap.suspicion for gap in gaps) > THIN_MARGIN:
        verdict.thin = k, gaps[0]
        return
    if len(gaps) == len(surveys):
        verdict.doubts.append((k, "backward and differences disagree slightly, but no element confirms it"))
    # Under noise no one element may show the error, and a direction alone needs its margin.
    margin = THIN_MARGIN if site.noise(k).level > NOISY else 1.0
    verdict.resolution[k] = min(verdict.resolution[k], *(margin * s.resolution for s in surveys))
    if all(s.flat for s in surveys) and _is_zero(site, k):
        verdict.resolution[k] = 0.0
    elif site.noise(k).level > max(COARSE, 8 * site.function.eps) and site.tolerance.eps <= EPS32:
        verdict.doubts.append(
            (k, f"forward is only good to {site.noise(k).level:.0e}, as if it rounded to 16 bits")
        )
    dark = ~np.logical_or.reduce([s.resolved for s in surveys])
    if dark.any() and not here.flat | (verdict.resolution[k] == 0):
        blind = _only_through(site, dark)
        _examine_some(site, blind[(blind >= part.start) & (blind < part.stop)], verdict)
    elif dark.all() and verdict.resolution[k] == np.inf:
        before = verdict.unverified
        _examine_some(site, np.arange(part.start, part.stop), verdict)
        if verdict.unverified == before:
            verdict.resolution[k] = site.tolerance.formula


def _is_zero(site: Site, k: int) -> bool:
    """Whether backward claims nothing but its own rounding for this input."""
    part = site.function.inputs[k]
    size = typical(site.gradient[part])
    return not size or size < 8 * typical(
        backward_noise(site, site.w, site.gradient, backward_eps(site, k))[part]
    )


def _only_through(site: Site, outputs: Array, undefined: bool = False) -> Array:
    """The finite elements whose gradient, by backward's own account, comes from ``outputs`` alone."""
    through = site.point.pullback(site.function.representable(np.where(outputs, 0.75, 0.0)))
    rest = site.claimed if undefined else site.point.pullback(np.where(outputs, 0, site.w))
    return np.flatnonzero((through != 0) & (rest == 0) & np.isfinite(site.point.x))


def _check_kinks(site: Site, offset: Array, distance: float, verdict: Verdict) -> None:
    """Judge the gradient on kinks by the gradient beside them, which has been verified."""
    # One sign, so that the ranges of the outputs which share an element add up.
    w = np.abs(site.w)
    claimed = site.point.pullback(w)
    scale = np.abs(finite(claimed))
    for part in site.function.inputs:
        scale[part] += typical(claimed[part])
    # What curvature and backward's rounding can change over the distance.
    slack = scale * min(16 * distance + 8 * site.function.backward_eps + site.tolerance.relative, 0.25)
    bracket = Bracket(site.point.x, claimed, slack + site.tolerance.absolute)

    def gradient_at(shift: Array) -> Array:
        point = site.function.at(site.point.x + shift)
        return np.full_like(claimed, np.nan) if point is None else point.pullback(w)

    for sign in (1, -1):
        bracket.add(beside := gradient_at(sign * offset))
    if bracket.outside.size:
        bracket.clear_swapped(beside, 4 * distance * max(site.scales))
        bracket.clear_twins()
        bracket.widen(gradient_at, np.abs(site.jitter(distance)) * 1.5, site.draws, BRACKET_POINTS)
    on_kink = bracket.width > 2 * bracket.slack
    on_kink[list(verdict.kinks)] = False
    verdict.bulk_kinks = int(on_kink.sum())
    outside = bracket.outside
    excess = bracket.excess(outside) / (bracket.width[outside] + bracket.slack[outside])
    worst_first = np.argsort(-excess, kind="stable")
    # Just outside the range of a kink is where a mix of several kinks' sides lies.
    plausible = (on_kink[outside] & (excess < 1))[worst_first]
    _examine_some(site, outside[worst_first], verdict, w, plausible)
    verdict.bulk_kinks -= int(on_kink[list(verdict.kinks)].sum())


def _examine_some(
    site: Site, elements: Array, verdict: Verdict, hint: Array | None = None, plausible: Array | None = None
) -> None:
    """Examine ``elements`` within a budget. The rest are unverified, unless they are ``plausible``."""
    work = site.point.x.size + site.point.y.size
    budget = min(max(EXAMINED_WORK // work, FEWEST_EXAMINED), MOST_EXAMINED)
    # The first half in order; the second spread over the rest, which may hold another kind of case.
    order = np.arange(elements.size)
    chosen = np.r_[order[: budget // 2], site.draws.choose(order[budget // 2 :], budget // 2)]
    for element in elements[chosen]:
        finding = examine(site, int(element), hint)
        verdict.note(site, [finding])
        if verdict.failed:
            return
        verdict.unverified += finding.status == "unknown"
    left = np.ones(elements.size, bool) if plausible is None else ~plausible
    left[chosen] = False
    verdict.unverified += int(left.sum())
