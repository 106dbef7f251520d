"""The formula check of one kernel: runs the numerics, and says what they found in the op's terms."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.checks.accounting import NO_FINITE_OUTPUT
from optest.checks.evidence import WrongFormula
from optest.checks.flat import Flat
from optest.checks.tied_gradients import tie_failure
from optest.checks.unresolved import unresolved
from optest.core.kernel import grad_name
from optest.core.options import GradOptions
from optest.core.progress import counted
from optest.core.result import Failed, Failure, Result, Tally, extended
from optest.numerics.allowed_error import least_resolutions
from optest.numerics.coverage import Coverage, Refuted, accept
from optest.numerics.derivative import check_derivative
from optest.numerics.elements import visit
from optest.numerics.linearization import Linearization
from optest.numerics.ties import check_ties
from optest.numerics.witness import Finding


def check_formula(flat: Flat, at: Linearization, options: GradOptions, source: str, result: Result) -> Result:
    """``source`` says whose differences ``at`` takes."""
    names = [name for name, part in zip(flat.x.names, flat.x.parts, strict=True) if part.stop > part.start]
    try:
        at, covered = check_derivative(at, options.delta)
        if options.exhaustive:
            every = visit(at, counted(flat.x.size))
            found = accept(at, every, counted=True)
            covered = replace(covered, kinks=found.kinks, unverified=found.unverified)
    except Refuted as refuted:
        failure = _failure(flat, refuted, names[refuted.k], source)
        if refuted.at.point is not at.point:
            note = "The test's point is on a kink, so this is measured just beside it."
            failure = replace(failure, notes=(note, *failure.notes))
        raise Failed(failure) from None
    if options.ties == "strict" and (tie := check_ties(at)):
        raise Failed(tie_failure(_element_failure(flat, at, tie, source)))
    weaknesses = [f"{names[k]}: {doubt}" for k, doubt in covered.doubts]
    tallies = [_tally(flat, at, covered, k, name) for k, name in enumerate(names)]
    result = replace(result, kinks=covered.kinks.size, unverified=covered.unverified.size)
    return extended(
        result,
        compared=[source],
        weaknesses=[*weaknesses, unresolved(at, covered, names, tallies)],
        tallies=tallies,
    )


def _tally(flat: Flat, at: Linearization, covered: Coverage, k: int, name: str) -> Tally:
    part, gap = at.function.inputs[k], None
    size, unknown = part.stop - part.start, covered.unverified
    unknown = unknown[(unknown >= part.start) & (unknown < part.stop)]
    verified = size - unknown.size if at.cotangent.any() else 0
    if verified and not (at.gradient is at.analytic and at.is_defined):
        compared = np.isfinite(at.analytic[part]) & ~np.isnan(at.point.x[part])
        verified = int(compared.sum() - compared[unknown - part.start].sum())
    if not at.cotangent.any():
        gap = NO_FINITE_OUTPUT
    elif unknown.size:
        raised = f" (it raised {flat.runner.last_error})" if flat.runner.last_error else ""
        count = f"{unknown.size:,} of {size:,} elements of {name}"
        gap = f"{count} could not be verified: forward is undefined or too rough around them{raised}"
    elif not verified:
        gap = f"no element of the gradient of {name} is finite, so nothing was compared"
    uniform, element = covered.resolution[k], covered.element_resolution.get(k, np.inf)
    is_shipped = all(flat.inputs[n].dtype == array.dtype for n, array in flat.runner.sample.inputs.items())
    least = least_resolutions(at, k, covered.rounded[k].level if k in covered.rounded else 0)
    figures = max(least[0], uniform), max(least[1], element if uniform else 0)
    return Tally(grad_name(name), size, verified, gap, *figures, is_zero=not uniform, is_shipped=is_shipped)


def _failure(flat: Flat, refuted: Refuted, name: str, source: str) -> Failure:
    at, witness = refuted.at, refuted.witness
    if isinstance(witness, Finding):
        return _element_failure(flat, at, witness, source)
    error = abs(witness.gap) / (witness.signal(at.function.inputs[refuted.k]) or abs(witness.gap))
    return Failure(
        "formula",
        f"the gradient of {name} is wrong",
        name,
        actual=witness.numeric - witness.gap,
        expected=witness.numeric,
        allowed=witness.limit,
        source="differences",
        extent="too diffuse for one element to show; the values are slopes along a whole direction",
        evidence=WrongFormula(flat, at, None, error),
    )


def _element_failure(flat: Flat, at: Linearization, finding: Finding, source: str) -> Failure:
    name, index, half = flat.x.locate(finding.element)
    notes = [f"The values are the {half} parts."] if half else []
    if finding.kink:
        low, high = finding.kink
        notes.append(f"This element is on a kink; the slopes nearby span {low:.6g} to {high:.6g}.")
    problem = "is wrong" if np.isfinite(finding.analytic) else "is not finite where forward's slope is"
    return Failure(
        "formula",
        f"the gradient of {name} {problem}",
        name,
        index,
        finding.analytic,
        finding.numeric,
        finding.allowed,
        source,
        at=flat.x.views(at.point.x)[name][index].item(),
        notes=tuple(notes),
        evidence=WrongFormula(flat, at, finding, finding.error),
    )
