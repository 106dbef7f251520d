"""The formula check of one kernel: runs the numerics, and says what they found in the op's terms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil, log10

import numpy as np

from optest.checks.flat import Flat
from optest.checks.options import GradOptions
from optest.numerics.elements import visit
from optest.numerics.formula import Verdict, check_formula
from optest.numerics.site import Site
from optest.numerics.ties import check_ties
from optest.numerics.witness import Finding
from optest.progress import counted
from optest.results import Failure

# A check that would let an error of this size pass has not shown much.
BLUNT = 0.25
# Below this, an error may be an iterative solver's stopping rule.
SOLVER_ERROR = 1e-4


@dataclass(frozen=True)
class Witness:
    """Evidence for diagnosis: the element that convicted the kernel, and the means to probe further."""

    flat: Flat
    site: Site
    finding: Finding | None  # None where only a whole direction shows the error


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None = None
    resolution: float | None = None
    kinks: int = 0
    unverified: int = 0
    weaknesses: tuple[str, ...] = ()
    error: float = 0.0  # the failure's relative size


def formula_outcome(flat: Flat, site: Site, options: GradOptions, source: str) -> Outcome:
    verdict = check_formula(site, options.delta)
    if options.exhaustive and not verdict.failed:
        findings = []
        for finding in visit(site, counted(f"checking {flat.runner.subject.op}", flat.x.size)):
            findings.append(finding)
            if finding.status == "wrong":
                break
        verdict = Verdict(site, verdict.resolution, doubts=verdict.doubts)
        verdict.note(site, findings)
        verdict.unverified = sum(finding.status == "unknown" for finding in findings)
    names = [name for name, part in zip(flat.x.names, flat.x.parts, strict=True) if part.stop > part.start]
    if verdict.wrong:
        return Outcome(
            _element_failure(flat, verdict.site, verdict.wrong, site, source), error=verdict.wrong.error
        )
    if verdict.thin:
        return _thin_failure(flat, site, verdict, names)
    if options.ties == "strict" and (tie := check_ties(site)):
        failure = _element_failure(flat, site, tie, site, source)
        summary = f"the gradients of tied elements of {failure.tensor} do not add up to their common slope"
        note = "Both values are sums over the tied elements. Share a tie, or give it to one element."
        return Outcome(replace(failure, summary=summary, notes=(note,), evidence=None), error=tie.error)
    weaknesses = [f"{names[k]}: {doubt}" for k, doubt in verdict.doubts]
    for name, resolution in zip(names, verdict.resolution, strict=True):
        if resolution > BLUNT:
            hidden = f"an error of {resolution:.0%}" if resolution < 1 else "any error"
            weaknesses.append(f"{hidden} in the gradient of {name} would pass: differences cannot resolve it")
    if verdict.unverified:
        weaknesses.append(
            f"{verdict.unverified:,} of {flat.x.size:,} elements could not be verified: "
            "forward is undefined or too rough around them"
        )
    least = 2 * site.tolerance.formula + site.tolerance.relative
    resolution = max(least, *verdict.resolution)
    return Outcome(
        None, resolution, len(verdict.kinks) + verdict.bulk_kinks, verdict.unverified, tuple(weaknesses)
    )


def _element_failure(flat: Flat, site: Site, finding: Finding, own: Site, source: str) -> Failure:
    name, index, half = flat.x.locate(finding.element)
    notes = [f"The values are the {half} parts."] if half else []
    if site is not own:
        notes.append("The test's point is on a kink, so this is measured just beside it.")
    if finding.kink:
        notes.append(
            "This element is on a kink; the slopes nearby span {:.6g} to {:.6g}.".format(*finding.kink)
        )
    notes += _solver_note(finding.error)
    problem = "is wrong" if np.isfinite(finding.claimed) else "is not finite where forward's slope is"
    return Failure(
        "formula",
        f"the gradient of {name} {problem}",
        name,
        index,
        finding.claimed,
        finding.measured,
        finding.allowed,
        source,
        at=flat.x.views(site.point.x)[name][index].item(),
        notes=tuple(notes),
        evidence=Witness(flat, site, finding),
    )


def _thin_failure(flat: Flat, site: Site, verdict: Verdict, names: list[str]) -> Outcome:
    assert verdict.thin
    k, probe = verdict.thin
    error = abs(probe.gap) / (probe.signal(site.function.inputs[k]) or abs(probe.gap))
    failure = Failure(
        "formula",
        f"the gradient of {names[k]} is wrong",
        names[k],
        actual=probe.measured - probe.gap,
        expected=probe.measured,
        allowed=probe.limit,
        source="differences",
        extent="spread too thinly for one element to show; the values are slopes along a whole direction",
        notes=tuple(_solver_note(error)),
        evidence=Witness(flat, site, None),
    )
    return Outcome(failure, error=error)


def _solver_note(error: float) -> list[str]:
    if not 0 < error < SOLVER_ERROR:
        return []
    enough = 10.0 ** ceil(log10(4 * error))
    advice = f"and needs max_relative_error={enough:.0e}"
    return [f"An iterative solver is only as right as its stopping rule, {advice}."]
