"""The verdict on one input element: backward against a column of the Jacobian from finite differences.

An element is wrong only if the gap exceeds every allowance, and it lies outside the range of forward's
secants nearby.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import DOUBLE_NOISE
from optest.numerics.allowed_error import CONFIRMED, formula_terms, rounding_terms
from optest.numerics.backward_noise import backward_noise
from optest.numerics.column import Column, measure_column
from optest.numerics.linearization import Linearization
from optest.numerics.secants import secant_ranges
from optest.numerics.sizes import finite, typical
from optest.numerics.streams import COTANGENT

# Masks that are far enough for exp to give zero, and within float16's range.
MASKS = (-1e4, -6e4)
# A gradient has a limit if it changes by less than this share between the two.
SETTLED = 0.01
# The sizes of a cotangent at which backward's own rounding is still ordinary.
ORDINARY = (0.25, 64)
# In one output, this many times the usual noise may be kinks that are too close to tell apart (empirical).
UNUSUAL_NOISE = 16


@dataclass(frozen=True)
class Finding:
    status: Literal["agrees", "wrong", "kink", "unknown"]
    element: int
    analytic: float = 0.0
    numeric: float = 0.0
    allowed: float = 0.0
    size: float = 0.0  # what a relative error is relative to
    kink: tuple[float, float] | None = None  # the slopes seen nearby
    cotangent: Array | None = field(default=None, repr=False)

    @property
    def error(self) -> float:
        return abs(self.analytic - self.numeric) / self.size if self.size else np.inf


def examine(at: Linearization, element: int, hint: Array | None = None) -> Finding:
    """``hint`` is a cotangent under which the gradient looked wrong."""
    column = measure_column(at, element)
    if column.is_singular and at.allows("singularity"):
        return Finding("kink", element)
    if not column.is_defined:
        return Finding("unknown", element)
    if not np.isfinite(at.analytic[element]):
        if column.overflows and at.allows("overflow"):
            return Finding("unknown", element)
        if column.is_one_sided and at.allows("domain edge"):
            return Finding("unknown", element)
        # Zero times an infinite or NaN output is NaN, through no fault of the kernel.
        if not (at.is_defined or _has_limit(at, element)) and at.allows("undefined output"):
            return Finding("unknown", element)
        return _judge(column, at.cotangent, at.analytic)
    findings = []
    for cotangent in _cotangents(column, hint):
        gradient = at.analytic if cotangent is at.cotangent else at.point.vjp(cotangent)
        if np.isfinite(gradient[element]):
            finding = _judge(column, cotangent, gradient)
            if finding.status == "wrong":
                if not (_agrees_at_finer_steps(column, finding, gradient) and at.allows("close kinks")):
                    return finding
                finding = replace(finding, status="kink")
            findings.append(finding)
    return next((finding for finding in findings if finding.status == "kink"), findings[0])


def _judge(column: Column, cotangent: Array, gradient: Array) -> Finding:
    at, k, analytic = column.at, column.at.input_of(column.element), float(gradient[column.element])
    allowances, smooth = at.tolerance.allowances, not column.slopes.kinked.any()
    numeric, error, size = map(float, column.slopes.project(cotangent[column.outputs]))
    reached = column.outputs if column.outputs.size else slice(None)
    weight, output = (np.abs(values[reached]).max() for values in (cotangent, cotangent * finite(at.point.y)))
    terms = formula_terms(at, k, size, weight, output)
    terms["unchanged output"] = column.unseen(cotangent)
    plain = at.tolerance.precision.formula_error * size + CONFIRMED * error
    finding = Finding("wrong", column.element, analytic, numeric, plain, size, cotangent=cotangent)
    excess = abs(analytic - numeric) - plain
    if not np.isfinite(analytic):
        return replace(finding, allowed=finding.allowed + allowances.total(terms))
    if smooth and allowances.cover(excess, terms):
        return replace(finding, status="agrees")

    terms |= rounding_terms(at, k, size, weight)
    scatter = backward_noise(at, k, cotangent, finite(gradient))
    terms["backward scatter"] = float(scatter[column.element])
    finding = replace(finding, allowed=finding.allowed + allowances.total(terms))
    rounding = finding.allowed - CONFIRMED * error
    if smooth and allowances.cover(excess, terms):
        return replace(finding, status="agrees")

    for seen in secant_ranges(column, cotangent):
        outside = max(seen.low - analytic, analytic - seen.high) - rounding
        inside = seen.kinked and allowances.offers("secant range")
        if inside and allowances.cover(outside, {"meeting kinks": seen.beyond}) and at.allows("secant range"):
            return replace(finding, status="kink")
    if not seen.kinked:
        return replace(finding, status="agrees") if allowances.cover(excess, terms) else finding
    if column.is_one_sided and at.allows("domain edge"):  # the slopes of the missing side are not known
        return replace(finding, status="unknown")
    low, high = seen.low - seen.beyond, seen.high + seen.beyond
    return replace(finding, numeric=min(max(analytic, low), high), allowed=rounding, kink=(low, high))


def _cotangents(column: Column, hint: Array | None) -> Iterator[Array]:
    """The ordinary one, the hint's signs and rough sizes, and one that weighs each output by its error."""
    at, error = column.at, column.slopes.error
    yield at.cotangent
    if hint is not None and hint is not at.cotangent:
        yield at.function.representable(np.sign(hint) * np.clip(np.abs(hint), *ORDINARY))
    if error.size > 1:
        signs = at.stream.of("witness").signed(error.size) if hint is None else np.sign(hint[column.outputs])
        weighted = np.zeros_like(at.cotangent)
        weighted[column.outputs] = COTANGENT * signs * error.min() / error
        yield at.function.representable(weighted)


def _agrees_at_finer_steps(column: Column, finding: Finding, gradient: Array) -> bool:
    """Kinks that are very close together look like one wide kink, or like noise."""
    point, noise = column.at.point, column.noise.of(column.outputs)
    swing = abs(float(point.x[column.element])) * np.abs(column.slopes.value).max(initial=0)
    size = np.maximum(np.abs(point.y[column.outputs]), max(typical(point.y), swing))
    unusual = (noise.size > max(DOUBLE_NOISE, UNUSUAL_NOISE * noise.level) * size).any()
    if not ((finding.kink and not noise.is_rounded) or (finding.analytic and unusual)):
        return False
    assert finding.cotangent is not None
    finer = measure_column(column.at, column.element, finest=True)
    return finer.is_defined and _judge(finer, finding.cotangent, gradient).status in ("agrees", "kink")


def _has_limit(at: Linearization, element: int) -> bool:
    """Where minus infinity masks inputs: whether the gradient converges as a finite mask falls towards it."""
    x, y = at.point.x, at.point.y
    if not (np.isneginf(x).any() and (x < np.inf).all() and (y < np.inf).all()):
        return False
    cotangent = at.function.representable(at.stream.of("witness").positive(y.size))
    near, far = (at.function.vjp_at(np.where(np.isneginf(x), mask, x), cotangent)[element] for mask in MASKS)
    return bool(abs(near - far) <= SETTLED * abs(near))
