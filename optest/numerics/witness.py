"""The verdict on one input element. Every numeric failure rests on one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from optest.dtypes import Array
from optest.numerics.backward_noise import backward_eps, backward_noise
from optest.numerics.column import Column, measure_column
from optest.numerics.function import EPS32, EPS64
from optest.numerics.kinks import slopes_nearby
from optest.numerics.ladder import NOISY
from optest.numerics.sampling import finite, norm, typical
from optest.numerics.site import Site

# A gap of this many bars, seen at two sets of steps, is not chance.
BARS = 4.0
# Far enough that exp gives zero, and within float16's range.
MASKS = (-1e4, -6e4)


@dataclass(frozen=True)
class Finding:
    status: Literal["agrees", "wrong", "kink", "unknown"]
    element: int
    claimed: float = 0.0
    measured: float = 0.0
    allowed: float = 0.0
    size: float = 0.0  # what a relative error is relative to
    kink: tuple[float, float] | None = None  # the slopes seen nearby
    w: Array | None = field(default=None, repr=False)

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured) / self.size if self.size else np.inf


def examine(site: Site, element: int, hint: Array | None = None) -> Finding:
    """Compare backward with differences in one element. ``hint`` is a cotangent that looked wrong."""
    column = measure_column(site, element)
    if column.singular:
        return Finding("kink", element)
    if not column.defined:
        return Finding("unknown", element)
    if not np.isfinite(site.claimed[element]):
        # Zero times an infinite or NaN output is NaN, through no fault of the kernel.
        blame = not column.one_sided and (site.defined or _has_limit(site, element))
        return _judge(site, column, site.w, site.claimed) if blame else Finding("unknown", element)
    findings = []
    for w in _cotangents(site, column, hint):
        gradient = site.claimed if w is site.w else site.point.pullback(w)
        if np.isfinite(gradient[element]):
            findings.append(_judge(site, column, w, gradient))
            if findings[-1].status == "wrong" and _is_beside_kink(site, column, findings[-1], gradient):
                findings[-1] = replace(findings[-1], status="kink")
            if findings[-1].status == "wrong":
                return findings[-1]
    return next((finding for finding in findings if finding.status == "kink"), findings[0])


def _is_beside_kink(site: Site, column: Column, finding: Finding, gradient: Array) -> bool:
    """Whether finer steps find backward's slope. Kinks that are very close look like one, or like noise."""
    noise, y = column.noise.of(column.outputs), np.abs(site.point.y[column.outputs])
    swing = abs(float(site.point.x[column.element])) * np.abs(column.slope).max(initial=0)
    usual = max(NOISY, 16 * noise.level) * np.maximum(y, max(typical(site.point.y), swing))
    if not ((finding.kink and noise.level < NOISY) or (finding.claimed and (noise.size > usual).any())):
        return False
    assert finding.w is not None
    finer = measure_column(site, column.element, finest=True)
    return finer.defined and _judge(site, finer, finding.w, gradient).status in ("agrees", "kink")


def _has_limit(site: Site, element: int) -> bool:
    """Where minus infinity masks inputs: whether the gradient settles as a finite mask falls towards it."""
    x, y = site.point.x, site.point.y
    if not (np.isneginf(x).any() and (x < np.inf).all() and (y < np.inf).all()):
        return False
    w = site.function.representable(site.draws.positive(y.size))
    points = (site.function.at(np.where(np.isneginf(x), mask, x)) for mask in MASKS)
    near, far = (point.pullback(w)[element] if point else np.nan for point in points)
    return bool(abs(near - far) <= 0.01 * abs(near))


def roundings(eps: float) -> float:
    """The relative error that a backward working at ``eps`` may have."""
    return eps * (2**10 if eps <= EPS64 else 32 if eps <= EPS32 else 2)


def _cotangents(site: Site, column: Column, hint: Array | None) -> Iterator[Array]:
    yield site.w
    if hint is not None and hint is not site.w:
        # Its signs and rough sizes, without a range that backward's own rounding would suffer from.
        yield site.function.representable(np.sign(hint) * np.clip(np.abs(hint), 0.25, 64))
    if column.outputs.size > 1:
        w = np.zeros_like(site.w)
        factors = site.draws.signed(column.outputs.size) if hint is None else np.sign(hint[column.outputs])
        w[column.outputs] = 0.9 * factors * column.bar.min() / column.bar
        yield site.function.representable(w)


def _judge(site: Site, column: Column, w: Array, gradient: Array) -> Finding:
    element, claimed, weights = column.element, float(gradient[column.element]), w[column.outputs]
    measured = float(np.dot(weights, column.slope))
    slack, size = _slack(site, column, w)
    unseen = column.unseen(w)
    rounding = slack + unseen
    smooth = ~column.kinked
    finding = Finding(
        "wrong", element, claimed, measured, rounding + BARS * norm(weights * column.bar), size, w=w
    )
    if not np.isfinite(claimed):
        return finding
    if smooth.all() and abs(claimed - measured) <= finding.allowed:
        return replace(finding, status="agrees")

    eps = backward_eps(site, site.input_of(element))
    reach = float(np.abs(weights).max() if weights.size else np.abs(w).max())
    # 1 - exp(-y) loses eps of a slope of order 1, however small the result.
    rounding += roundings(eps) * (size + reach * steepest_slope(site, site.input_of(element)))
    rounding += float(backward_noise(site, w, finite(gradient), eps)[element])
    finding = replace(finding, allowed=rounding + BARS * norm(weights * column.bar))
    if smooth.all():
        if abs(claimed - measured) <= finding.allowed:
            return replace(finding, status="agrees")
        slope, bar = column.again()
        allowed = rounding + BARS * norm(finite(weights * bar))
        if np.isinf(bar).any() or abs(claimed - float(np.dot(weights, slope))) <= allowed:
            return replace(finding, status="unknown")

    low, high = measured, measured
    for low, high, kinked in slopes_nearby(site, column, w, BARS):
        if kinked and low - rounding <= claimed <= high + rounding:
            return replace(finding, status="kink")
    if kinked and column.one_sided:  # the slopes of the missing side are not known
        return replace(finding, status="unknown")
    if kinked:
        nearest = min(max(claimed, low), high)
        return replace(finding, measured=nearest, allowed=rounding, kink=(low, high))
    return replace(finding, status="agrees") if abs(claimed - measured) <= finding.allowed else finding


def usual_slope(site: Site, k: int) -> float:
    """The scale of an approximation's absolute error. Slopes near poles do not set it."""
    gradient = site.gradient[site.function.inputs[k]]
    usual = min(typical(gradient, 0.75), max(64 * typical(gradient, 0.1), 1.0))
    return usual if site.tolerance.eps <= EPS64 else max(usual, min(float(np.abs(gradient).max()), 1.0))


def steepest_slope(site: Site, k: int) -> float:
    """The scale, up to 1, on which backward's terms may cancel."""
    part = site.function.inputs[k]
    return float(min(max(np.abs(site.gradient[part]).max(), site.unsaturated[part].max()), 1.0))


def _slack(site: Site, column: Column, w: Array) -> tuple[float, float]:
    """The error that the formula may have in this element, and the size that it is relative to."""
    k, tolerance = site.input_of(column.element), site.tolerance
    touched = column.outputs if column.outputs.size else slice(None)
    terms = w[column.outputs] * column.slope
    size = max(abs(float(terms.sum())), norm(terms))
    usual = float(np.abs(w[touched]).max()) * usual_slope(site, k)
    # An approximation good to a share of the output has a slope that is good to about that share.
    output = float(np.abs(w[touched] * finite(site.point.y[touched])).max()) / min(site.scales[k], 1.0)
    slack = tolerance.formula * size + min(
        tolerance.formula * usual, tolerance.tail * size + tolerance.formula * output
    )
    return slack + tolerance.relative * max(size, usual) + tolerance.absolute, size
