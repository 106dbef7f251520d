"""Precision: backward in the test's dtype against a wider backward whose formula is verified."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from optest.checks.evidence import Mismatch, WrongPrecision
from optest.checks.flat import Flat
from optest.core.dtypes import Array
from optest.core.precision import FP32, FP64, Precision, precision_of
from optest.core.result import Failed, Failure
from optest.numerics.linearization import Tolerance, input_scale, natural_gradient, unsaturated_gradient
from optest.numerics.rounding import BIAS, JITTER_ROUNDINGS, Judge, Term
from optest.numerics.sizes import all_finite, finite, rms
from optest.numerics.streams import Stream
from optest.numerics.subgradients import Interval

# A one-signed cotangent lies between 0.5 and 0.6, so that a 16-bit sum stalls after a few hundred terms.
ONE_SIGNED, ONE_SIGNED_SPREAD = 0.4, 0.2
# It is scaled down, by at most this factor, until the true gradient is below this share of the largest value.
MOST_SCALING, HEADROOM = 2**8, 2 / 3
# Samples of each measured allowance: one may happen to leave an element where it was.
SAMPLES = 3
# A saturated probability has at least this many roundings (empirical).
FEWEST_ROUNDINGS = 4
# The most that a float32 gradient may lose along with its own forward (empirical).
SHARED_ERROR = 1e-3
# An element near 0 is taken to be rounded on this share of its input's scale (empirical).
NEAR_ZERO = 2.0**-8
# An interval is a jump if it is this many times what conditioning explains, or this share of the gradient.
# The narrow run may lie this many of its widths from the truth (all empirical).
OVER_SMOOTH, MOST_OF_IT, WIDTHS = 8, 0.75, 1.5
# If more than this share of the elements pass only by the rounding of the huge ones, the check is weak.
COMMON = 0.1


@dataclass(frozen=True)
class PrecisionCheck:
    """``narrow``'s gradients against ``wide``'s. The methods raise ``Failed``, or may give a weakness."""

    narrow: Flat
    wide: Flat
    tolerance: Tolerance
    stream: Stream
    source: str  # what ``wide`` is, for messages
    across_kinks: bool = True

    @property
    def precision(self) -> Precision:
        return self.narrow.working_precision

    @property
    def resolution(self) -> float:
        precision = self.precision
        return 2 * (BIAS * precision.eps if precision.width == "half" else precision.gradient_error)

    def defined_part(self, cotangent: Array) -> Array:
        return self.narrow.origin.defined_part(self.wide.origin.defined_part(cotangent))

    def check(self, cotangent: Array, actual: Array, truth: Array) -> str | None:
        """Compare the gradients for ``cotangent``, and then for a one-signed one."""
        weakness = self.compare(cotangent, actual, truth)
        drawn = ONE_SIGNED + ONE_SIGNED_SPREAD * self.stream.positive(self.narrow.y.size)
        cotangent = self.defined_part(self.narrow.y.rounded(drawn))
        truth = self.wide.origin.vjp(cotangent)
        room = HEADROOM * min(precision_of(dtype).largest for dtype in self.narrow.x.dtypes)
        if room < (peak := float(np.abs(finite(truth)).max())) < room * MOST_SCALING:
            factor = 2.0 ** -np.ceil(np.log2(peak / room))
            cotangent, truth = cotangent * factor, truth * factor
        return self.compare(cotangent, self.narrow.origin.vjp(cotangent), truth) or weakness

    def require_finite_outputs(self) -> None:
        """An output that is not finite gets no cotangent, so it must have a reason not to be."""
        ours, share = self.narrow.origin.y, self.precision.gradient_error
        if all_finite(ours):
            return
        judge = Judge(ours, self.wide.origin.y, self.narrow.y, self.precision, self.tolerance.allowances)
        judge.tolerate(share, share)
        if (entries := np.intersect1d(judge.wrong(), np.flatnonzero(~np.isfinite(ours)))).size:
            summary = "forward's {name} is not finite, though its dtype can hold the result"
            source = f"{self.wide.x.dtypes[0]} forward"
            raise Failed(Mismatch.of(judge, entries).failure("output", summary, source))

    def compare(self, cotangent: Array, actual: Array, truth: Array, base: Array | None = None) -> str | None:
        """``base`` is the wide backward's gradient, where ``truth`` is something else."""
        tolerance, precision = self.tolerance, self.precision
        # Zero times an infinite output is NaN, and nobody's fault.
        lost = not (all_finite(self.narrow.origin.y) or all_finite(actual[np.isfinite(truth)]))
        if lost and tolerance.allowances.use("undefined output"):
            actual = np.where(np.isfinite(actual), actual, truth)
        judge = Judge(actual, truth, self.narrow.x, precision, tolerance.allowances)
        share = precision.gradient_error + tolerance.relative
        judge.tolerate(share, share, tolerance.absolute)
        terms = self._terms(judge, cotangent, truth if base is None else base)
        entries = judge.settle(terms)
        if entries.size and not _within_huge_elements(judge, entries):
            summary = "the gradient of {name} is too far from the " + self.source
            raise Failed(self._failure(Mismatch.of(judge, entries), summary, cotangent))
        if precision.width == "half":
            self._require_no_bias(judge, terms, cotangent)
        for name, part in zip(judge.packing.names, judge.packing.parts, strict=True):
            count = np.count_nonzero((part.start <= entries) & (entries < part.stop))
            if count > COMMON * (part.stop - part.start):
                return (
                    f"{count:,} elements of {name}'s gradient are far from the {self.source}, "
                    "but within the rounding of its few huge elements"
                )
        return None

    def _require_no_bias(self, judge: Judge, terms: Iterator[Term], cotangent: Array) -> None:
        def biases() -> Array:
            limit = judge.limit
            return np.array([judge.bias(k, limit, self.tolerance.relative) for k in range(len(judge.rms))])

        for k in judge.settle(terms, lambda: np.flatnonzero(biases())):
            part, bias = judge.packing.parts[k], biases()[k]
            larger = part.start + np.flatnonzero(judge.size[part] >= judge.rms[k] / 2)
            mismatch = Mismatch.of(judge, larger, judge.size * BIAS * self.precision.eps + FP64.underflow)
            size = f"{abs(bias):.1%} too {'large' if bias > 0 else 'small'}"
            failure = self._failure(mismatch, f"the gradient of {{name}} is {size} overall", cotangent)
            raise Failed(replace(failure, extent="spread over all elements"))

    def _failure(self, mismatch: Mismatch, summary: str, cotangent: Array) -> Failure:
        evidence = WrongPrecision(mismatch, self.narrow, self.wide, cotangent)
        return mismatch.failure("precision", summary, self.source, evidence)

    def _terms(self, judge: Judge, cotangent: Array, base: Array) -> Iterator[Term]:
        point, precision = self.wide.origin, self.precision
        natural = [natural_gradient(point, cotangent, part) for part in self.narrow.x.parts]
        yield self._saturation(cotangent, natural)
        for _ in range(SAMPLES):
            run = partial(point.jittered_vjp, cotangent)
            yield judge.conditioning(run, base, self.wide.precision, natural, self.stream.salt())
            yield self._saved_output(judge, cotangent, base)
        if precision is FP32 and self.narrow.runner is self.wide.runner:
            yield self._own_constants(judge)
        if self.across_kinks:
            yield Term("crossed kink", self._jumps(judge, cotangent, NEAR_ZERO))
            # An intermediate such as x + 1 rounds a small element on the scale of the large ones.
            yield Term("crossed kink", self._jumps(judge, cotangent, 1.0))

    def _saturation(self, cotangent: Array, natural: list[float]) -> Term:
        """1 - p is lost once p rounds to 1, and no jitter shows it: the cancellation stays exact."""
        point, amount = self.wide.origin, np.empty(self.narrow.x.size)
        sizes, eps = unsaturated_gradient(self.wide.function, point, cotangent), min(self.precision, FP32).eps
        for part, usual in zip(self.narrow.x.parts, natural, strict=True):
            steepest = min(max(usual, float(sizes[part].max(initial=0))), float(np.abs(cotangent).max()))
            # As in exp(x - logsumexp(x)), p may have the rounding of the largest input.
            largest = np.abs(finite(point.x[part])).max(initial=0)
            amount[part] = np.clip(largest, FEWEST_ROUNDINGS, FP32.gradient_error / FP32.eps) * eps * steepest
        return Term("saturation", amount, measured=False)

    def _saved_output(self, judge: Judge, cotangent: Array, base: Array) -> Term:
        """How far the wide gradient moves when backward is handed ``out`` as the narrow dtype holds it."""
        eps, outs = self.precision.eps, self.narrow.origin.outs
        level = max(eps, JITTER_ROUNDINGS * FP64.eps)
        change = self.wide.origin.with_rounded_outputs(cotangent, outs, level, self.stream.salt()) - base
        judge.drifts.append(finite(change))
        # Where the dtype cannot hold ``out``, no gradient can be asked for.
        change = np.where(np.isfinite(change), np.abs(change), np.inf)
        return Term("saved output", change * self.precision.gradient_error / eps / 2)

    def _own_constants(self, judge: Judge) -> Term:
        """Tables that a kernel makes in its dtype, such as RoPE's angles, move forward as much."""
        y, amount = self.wide.origin.y, judge.size.copy()
        lost = np.abs(finite(self.narrow.origin.y - y))
        shares = [lost[part].max() / size for part in self.narrow.y.parts if (size := rms(y[part]))]
        for part, whole in zip(self.narrow.x.parts, judge.rms, strict=True):
            amount[part] += whole
        return Term("own constants", min(2 * max(shares, default=0.0), SHARED_ERROR) * amount, measured=False)

    def _jumps(self, judge: Judge, cotangent: Array, least: float) -> Array:
        """Rounding may put the narrow run on another side of a kink, or give a tie to another element.

        Each element moves by a few roundings of itself, or of ``least`` times its input's scale.
        """
        function, x, distance = self.wide.function, self.wide.origin.x, self.precision.kink_distance
        size = np.abs(finite(x))
        for part in function.inputs:
            size[part] = np.maximum(size[part], least * input_scale(x[part]))
        size *= distance
        interval = Interval(x, judge.actual, judge.limit, partial(function.vjp_at, cotangent=cotangent))
        interval.add(judge.truth)
        interval.sample(size * self.stream.signed(x.size), self.stream, self.tolerance.allowances)
        # Only a jump counts: what changes smoothly has been allowed for.
        width = interval.width
        jump = width > OVER_SMOOTH * distance * (judge.sensitivity + judge.size)
        jump |= width > MOST_OF_IT * np.maximum(np.abs(interval.low), np.abs(interval.high))
        return np.where(jump, WIDTHS * width, 0)


def _within_huge_elements(judge: Judge, entries: Array) -> bool:
    """Whether these errors are within the rounding of their arrays' rms, which a few huge elements set."""
    whole = np.repeat(judge.rms, [part.stop - part.start for part in judge.packing.parts])
    allowed = judge.limit + judge.precision.gradient_error * whole
    within = (np.abs(judge.actual - judge.truth) <= allowed)[entries].all()
    return bool(within) and judge.allowances.use("huge elements")
