"""The careful part of the formula check: one input at a time, with its noise measured."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from optest.dtypes import Array
from optest.numerics.backward_noise import backward_eps, backward_noise
from optest.numerics.ladder import NOISY, Rungs, Slopes, best_slopes
from optest.numerics.probe import Probe, compare, weighted
from optest.numerics.sampling import finite, norm, typical
from optest.numerics.screen import GAINS
from optest.numerics.search import bisect
from optest.numerics.site import Site
from optest.numerics.stencil import CENTRAL, PAIR
from optest.numerics.witness import Finding, examine, roundings, steepest_slope, usual_slope

# Searches for a witness in one input, at one point.
SEARCHES = 4
# Under noise, outputs are tested in groups of this size or more, so that one element can stand out.
GROUP, MOST_GROUPS = 2**10, 24


@dataclass
class Survey:
    """What probing one input at one point has shown."""

    resolved: Array  # the outputs that some ladder differenced well
    kinks: bool = False
    flat: bool = True  # whether no output has a slope
    resolution: float = np.inf
    findings: list[Finding] = field(default_factory=list)
    searched: float = 0.0  # the highest suspicion that was followed up
    unexplained: Probe | None = None  # a gap that no element took the blame for

    @property
    def wrong(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.status == "wrong"), None)


def survey(site: Site, k: int) -> Survey:
    part, noise = site.function.inputs[k], site.noise(k)
    # Among very many noisy outputs some bars are too narrow, so a slight gap is not worth a search.
    found = Survey(~np.isfinite(site.point.y), searched=0.4 * (noise.level > NOISY and site.is_large))
    defined = found.resolved.copy()
    for rungs in site.ladders(k):
        slopes = best_slopes(rungs, noise, site.tolerance.floor)
        resolved = slopes.resolved(site.function.outputs)
        found.kinks |= bool(slopes.kinked.any())
        found.flat &= not (np.abs(slopes.value) > 4 * slopes.bar).any()
        found.resolved |= resolved
        if rungs.direction[part].all():
            defined |= np.isfinite(slopes.bar)
        for probe in _probes(site, rungs, slopes, noise.level > NOISY):
            if probe.suspicion <= 1:
                found.resolution = min(found.resolution, probe.resolution(part))
            else:
                _pursue(site, k, rungs, slopes, probe, found)
                if found.wrong:
                    return found
    del rungs, slopes
    site.release_ladders(k)
    if noise.level > NOISY:
        _look_where_faults_gather(site, k, found)
    # No direction that moves every element stays in the domain: some lie on its edge.
    found.kinks |= not defined.all()
    return found


def _look_where_faults_gather(site: Site, k: int, found: Survey) -> None:
    """Under noise a random probe sees only an error that is everywhere."""
    function, point = site.function, site.point
    for rungs in site.pointed_ladders(k):
        slopes = best_slopes(rungs, site.noise(k), site.tolerance.floor)
        bar = np.where(slopes.kinked, np.inf, slopes.bar)
        y = finite(point.y)
        for w in (np.sign(slopes.value), np.clip(y / (typical(y) or 1.0), -4, 4)):
            w = function.representable(np.where(bar < 64 * typical(bar), 0.7 * w, 0))
            probe = compare(rungs.direction, slopes.value, bar, w, finite(point.pullback(w)), 1.0)
            if probe.suspicion > 1:
                _pursue(site, k, rungs, slopes, probe, found)
            if found.wrong:
                return


def _probes(site: Site, rungs: Rungs, slopes: Slopes, noisy: bool) -> Iterator[Probe]:
    function, point, count = site.function, site.point, slopes.bar.size
    # Backward may lose the last bits of a slope of order 1.
    steepest = min(typical(rungs.direction), float(np.abs(slopes.value).max()))
    bar = np.where(slopes.kinked, np.inf, slopes.bar + 16 * function.eps * steepest * (not noisy))

    def exactly(w: Array, coherent: float) -> Probe:
        w = function.representable(np.where(np.isfinite(bar), w, 0))
        return compare(rungs.direction, slopes.value, bar, w, finite(point.pullback(w)), coherent)

    for factors, gain in ((site.w, -GAINS[0]), (site.draws.signed(count), GAINS[1])):
        yield weighted(function, point, rungs.direction, slopes.value, bar, factors, gain)
    yield exactly(site.w, 1.0)
    if noisy:
        # With the slopes' own signs an error of scale adds up, while most of the noise still cancels.
        weights = np.minimum(typical(bar) / bar, 4) * site.draws.positive(count)
        yield exactly(np.copysign(weights, slopes.value) * (np.abs(slopes.value) > 3 * bar), 0.25)
        if not slopes.touched.all():
            yield exactly(site.w * ~slopes.touched, 0.25)
        groups = min(count // GROUP, MOST_GROUPS)
        for group in np.array_split(np.arange(count), groups) if groups > 1 else ():
            factors = np.zeros(count)
            factors[group] = site.draws.signed(group.size)
            yield weighted(function, point, rungs.direction, slopes.value, bar, factors, GAINS[0])


def _pursue(site: Site, k: int, rungs: Rungs, slopes: Slopes, probe: Probe, found: Survey) -> None:
    """Look for a witness, and go on past the elements that are cleared."""
    part = site.function.inputs[k]
    excused = _excusable_gap(site, k, slopes, probe)
    innocent = abs(probe.gap) <= excused
    # Two points gather the least noise, but without noise their curvature would hide a small gap.
    stencil = PAIR if rungs.stencil is CENTRAL and site.noise(k).level > NOISY else rungs.stencil
    # Even a gap that approximations could explain gets one search: it may all lie in one element.
    # Another is made only for a much clearer gap.
    searches = len(found.findings) + (probe.suspicion > 4 * found.searched) if innocent else SEARCHES
    found.searched = max(found.searched, probe.suspicion)
    while len(found.findings) < min(searches, SEARCHES):
        focus, step = _one_step(site, rungs, slopes, probe)
        suspects = np.setdiff1d(np.flatnonzero(probe.direction), [f.element for f in found.findings])
        if not suspects.size:
            break
        element = bisect(site, focus, suspects, step, stencil)
        found.findings.append(examine(site, element, probe.w))
        found.kinks |= found.findings[-1].status == "kink"
        if found.wrong or found.findings[-1].status == "kink":
            break
    if innocent:
        signal = probe.signal(part)
        found.resolution = min(
            found.resolution, max(probe.limit, abs(probe.gap)) / signal if signal else np.inf
        )
    elif found.unexplained is None or abs(probe.gap) / excused > found.unexplained.suspicion:
        found.unexplained = replace(probe, limit=excused)


def _one_step(site: Site, rungs: Rungs, slopes: Slopes, probe: Probe) -> tuple[Probe, float]:
    """The probe's most suspicious share among the outputs that use one step, and that step."""
    used = np.unique(slopes.rung[probe.w != 0])
    shares = []
    for rung in used:
        w = np.where(slopes.rung == rung, probe.w, 0)
        gradient = finite(site.point.pullback(w)) if used.size > 1 else probe.gradient
        shares.append((compare(probe.direction, slopes.value, slopes.bar, w, gradient), rungs.steps[rung]))
    return max(shares, key=lambda share: share[0].suspicion, default=(probe, rungs.steps[0]))


def _excusable_gap(site: Site, k: int, slopes: Slopes, probe: Probe) -> float:
    """The largest gap that errors which ``examine`` allows could add up to."""
    tolerance, eps = site.tolerance, backward_eps(site, k)
    size, step = np.abs(slopes.value), typical(probe.direction)
    usual = max(typical(slopes.value), usual_slope(site, k) * step)
    rounding = roundings(eps)
    output = np.abs(finite(site.point.y)) * step / min(site.scales[k], 1.0)
    tail = np.minimum(tolerance.formula * usual, tolerance.tail * size + tolerance.formula * output)
    tail += rounding * max(steepest_slope(site, k) * step, min(step, float(size.max())))
    tail += tolerance.relative * usual
    own = (tolerance.formula + tolerance.relative + rounding) * np.abs(probe.gradient) + tolerance.absolute
    own *= np.abs(probe.direction)
    noise = finite(backward_noise(site, probe.w, probe.gradient, eps)) * probe.direction
    if probe.aligned:
        return probe.limit + float(np.dot(np.abs(probe.w), tail) + own.sum()) + 3 * norm(noise)
    return probe.limit + 3 * (norm(probe.w * tail) + norm(own) + norm(noise))
