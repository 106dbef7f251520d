"""The formula check of one kernel: runs the numerics, and says what they found in the op's terms."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, log10

import numpy as np

from optest.checks.evidence import WrongFormula
from optest.checks.flat import Flat
from optest.core.options import GradOptions
from optest.core.progress import counted
from optest.core.result import WEAK_RESOLUTION, Failed, Failure, Result, extended
from optest.numerics.coverage import Coverage, Refuted, accept
from optest.numerics.derivative import check_derivative
from optest.numerics.elements import visit
from optest.numerics.linearization import Linearization
from optest.numerics.ties import check_ties
from optest.numerics.witness import Finding

# Below this, an error may be an iterative solver's stopping rule. The advice leaves this factor of room.
SOLVER_ERROR, SOLVER_ROOM = 1e-4, 4


def check_formula(flat: Flat, at: Linearization, options: GradOptions, source: str, result: Result) -> Result:
    """``source`` says whose differences ``at`` takes."""
    names = [name for name, part in zip(flat.x.names, flat.x.parts, strict=True) if part.stop > part.start]
    try:
        at, covered = check_derivative(at, options.delta)
        if options.exhaustive:
            every = visit(at, counted(f"checking {flat.runner.sample.op}", flat.x.size))
            covered = Coverage(covered.resolution, doubts=covered.doubts) | accept(at, every, counted=True)
    except Refuted as refuted:
        failure = _failure(flat, refuted, names[refuted.k], source)
        if refuted.at.point is not at.point:
            note = "The test's point is on a kink, so this is measured just beside it."
            failure = replace(failure, notes=(note, *failure.notes))
        raise Failed(failure) from None
    if options.ties == "strict" and (tie := check_ties(at)):
        failure = _element_failure(flat, at, tie, source)
        summary = f"the gradients of tied elements of {failure.tensor} do not add up to their common slope"
        note = "Both values are sums over the tied elements. Share a tie, or give it to one element."
        raise Failed(replace(failure, summary=summary, notes=(note,), evidence=None))
    weaknesses = [f"{names[k]}: {doubt}" for k, doubt in covered.doubts]
    resolutions = [covered.resolution[k] for k in at.inputs]
    for name, resolution in zip(names, resolutions, strict=True):
        if resolution > WEAK_RESOLUTION:
            hidden = f"an error of {resolution:.0%}" if resolution < 1 else "any error"
            weaknesses.append(f"{hidden} in the gradient of {name} would pass: differences cannot resolve it")
    if covered.unverified:
        weaknesses.append(
            f"{covered.unverified:,} of {flat.x.size:,} elements could not be verified: "
            "forward is undefined or too rough around them"
        )
    resolution = max(2 * at.tolerance.precision.formula_error + at.tolerance.relative, *resolutions)
    result = replace(result, resolution=resolution, kinks=covered.kinks.size, unverified=covered.unverified)
    return extended(result, compared=[source], weaknesses=weaknesses)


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
        notes=_solver_note(error),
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
        notes=(*notes, *_solver_note(finding.error)),
        evidence=WrongFormula(flat, at, finding, finding.error),
    )


def _solver_note(error: float) -> tuple[str, ...]:
    if not 0 < error < SOLVER_ERROR:
        return ()
    enough = 10.0 ** ceil(log10(SOLVER_ROOM * error))
    advice = f"and needs max_relative_error={enough:.0e}"
    return (f"An iterative solver is only as right as its stopping rule, {advice}.",)
