"""Whether a failure counts in a case that the sweep made up, or rounding alone may have decided it.

The test's author chose data that suits the op. A sweep does not, and it judges hundreds of tiny tensors.
So it measures what a rounding of the arguments does to the truth, and asks for an error clearly beyond that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np

from optest.checks.evaluation import Evaluation, Point
from optest.checks.evidence import Mismatch, WrongFormula
from optest.checks.judgement import WrongValues
from optest.checks.narrow_runs import INACCURATE
from optest.checks.tied_indices import same_picks
from optest.core.allowances import Allowances
from optest.core.dtypes import Array, doubled, is_floating
from optest.core.kernel import Arrays
from optest.core.options import Ties
from optest.core.precision import FP32, FP64, Precision, precision_of
from optest.core.result import Failure
from optest.numerics.jitter import FINE
from optest.numerics.sizes import finite, norm, tensor_rms
from optest.numerics.streams import Stream, by_value

# "clear" counts. "marginal" counts if other data fails too. The others do not, and "overflow" warns.
Weight: TypeAlias = Literal["clear", "marginal", "overflow", "ill-conditioned"]

# A clear error is this many times what rounded arguments do, beyond what the judge allows.
MARGIN = 8
# In float32 and float64 it is also this many times a right gradient's error, for another formula's sake.
OTHER_FORMULA = 16
# In eps of float32 at most: what is left of terms that cancel. A result below this has vanished.
CANCELLED = 64
# At extreme values, any element may be off by this many eps of the largest.
LARGE_TERMS = 2
# Within this factor of the dtype's largest value, an intermediate may overflow.
NEAR_LARGEST = 16
# A change is a jump if a move that is this many times shorter keeps the second share of it.
SHORTER, KEPT = 2**14, 1 / 16
# Random moves of the arguments that are measured, and the most calls for weighing one tensor.
DRAWS, MOST_CALLS = 4, 200

_WHOLE = ("scale", "truncation", "noise")  # the findings that are of no one place


def weigh(failure: Failure, ties: Ties, *, is_extreme: bool) -> Weight:
    """``is_extreme`` says that the values are large enough for a formula to overflow."""
    if not Allowances().offers("ill-conditioned case"):
        return "clear"
    weights: list[Weight] = []
    for wrong in _wrong_tensors(failure):
        with wrong.subject.runner.resumed(MOST_CALLS):
            weights.append("ill-conditioned" if wrong.breaks_a_tie(ties) else wrong.weight(is_extreme))
    if weights:
        return min(weights, key=get_args(Weight).index)
    is_noise = isinstance(failure.evidence, Mismatch | WrongFormula) and failure.allowed
    error = abs((failure.actual or 0) - (failure.expected or 0))
    return "marginal" if is_noise and error < MARGIN * (failure.allowed or 0) else "clear"


def is_the_same(first: Failure, again: Failure) -> bool:
    """Of two failures on different data. The unluckiest of many elements is another one each time."""
    ours, theirs = first.evidence, again.evidence
    if not (isinstance(ours, WrongValues) and isinstance(theirs, WrongValues)):
        return True
    if ours.name not in theirs.settled.findings:
        return False
    one, other = (each.settled.findings[ours.name] for each in (ours, theirs))
    if one.kind in _WHOLE and other.kind in _WHOLE:
        return True
    wrong = Mismatch.of(ours.name, theirs.settled.judges[ours.name], other).wrong
    return bool((ours.mismatch.wrong & wrong).any())


@dataclass(frozen=True)
class _WrongTensor:
    name: str
    subject: Evaluation
    wide: Evaluation
    is_reference: bool  # whether ``wide`` is another function's run
    precision: Precision
    truth: Array
    error: Array
    limit: Array  # what the check allowed each element
    own_error: Array | None = None  # the reference's, in the dtype

    def breaks_a_tie(self, ties: Ties) -> bool:
        """Whether it is indices of the same values. Strictly, a maximum's index is the reference's."""
        expected = self.wide.values.get(self.name)
        picks = (
            same_picks(self.subject, self.name, expected)
            if expected is not None and not self.subject.is_gradient
            else ()
        )
        return any(ties == "any" or picked.shape[axis] > 1 for _, axis, picked in picks)

    def weight(self, is_extreme: bool) -> Weight:
        if not np.isfinite(self.error).all():
            return self._not_finite(is_extreme)
        stream, precision = Stream(self.subject.runner.sample.seed).of("conditioning"), self.precision
        smooth, jumps = self._response(stream)
        size, terms, share = tensor_rms(self.truth), self._terms(), INACCURATE[precision.width]
        residue = CANCELLED * min(precision, FP32).eps * terms
        allowed = self.limit + MARGIN * (smooth + tensor_rms(smooth)) + residue + 2 * jumps
        if precision.width != "half":
            allowed = allowed + OTHER_FORMULA * precision.gradient_error * (np.abs(finite(self.truth)) + size)
        if is_extreme:
            allowed = allowed + self._of_large_terms(stream)
        noise = max(tensor_rms(smooth), 0 if self.own_error is None else tensor_rms(self.own_error))
        if size > residue and noise <= share * size:
            return "clear" if (self.error > allowed).any() else "marginal"
        # Rounding is as large as the result, and may outgrow its slope. Only a gross error shows.
        scale = size if is_extreme else max(size, terms)
        is_gross = noise <= share * scale and (self.error > allowed + share * max(size, terms)).any()
        return "clear" if is_gross else "ill-conditioned"

    def _of_large_terms(self, stream: Stream) -> float:
        """What is left where huge terms cancel."""
        largest = LARGE_TERMS * self.precision.eps * float(np.abs(finite(self.truth)).max(initial=0))
        if not self.subject.is_gradient:
            return largest
        # Backward may form the outputs again, or a softmax inside them, and multiply by the other inputs.
        wide, shares = self.wide, [0.0]
        forward = Evaluation.of_outputs(wide.runner, wide.point.inputs, wide.outs, wide.point.douts)
        for name, out in forward.doubled.items():
            of_output = replace(self, name=name, subject=forward, wide=forward, truth=out)
            shares.append(float(of_output._response(stream)[0].max(initial=0)) / (tensor_rms(out) or 1))
        return largest + max(shares) * self._terms(but=self.name)

    def _not_finite(self, is_extreme: bool) -> Weight:
        values, wide = self.subject.values, self.wide
        for name, truth in wide.doubled.items():
            is_stored = name in values and is_floating(values[name].dtype)
            peak = np.abs(finite(truth)).max(initial=0)
            if (
                is_stored
                and NEAR_LARGEST * peak > precision_of(values[name].dtype).largest
                and self.subject.is_gradient
            ):
                return "ill-conditioned"
        if is_extreme and self.is_reference:
            recast = wide.runner.kernel.recast
            written = (wide.on(recast(None, self.precision.dtype)) if recast else wide).at(self.subject.point)
            if written and not np.isfinite(written[self.name][np.isfinite(self.truth)]).all():
                return "overflow"
        return "clear"

    def _response(self, stream: Stream) -> tuple[Array, Array]:
        """What a rounding of every argument does: by the slope, and by crossing a jump of the outputs."""
        level = self.precision.argument_roundings * self.precision.eps / 2
        is_double = self.wide.accuracy is FP64
        step = max(level, FINE if is_double else 2 * self.wide.accuracy.eps)
        smooth, jumps = np.zeros((2, *self.truth.shape))
        for draw in range(DRAWS):
            keeps_ties = draw % 2 == 0
            factors = self._factors(stream, keeps_ties)
            up, down = (self._change(factors, side) for side in (step, -step))
            change = np.minimum(up, down)
            near = self._change(factors, step / SHORTER) if is_double else np.zeros(())
            change = change * (near <= KEPT * change)
            smooth = np.maximum(smooth, change * (level / step))
            # In float64, what changes on both sides of a move of a few roundings is the truth's own noise.
            if keeps_ties and self.precision is FP64:
                smooth = np.maximum(smooth, np.minimum(*(self._change(factors, s) for s in (level, -level))))
            if keeps_ties and step == level and not self.subject.is_gradient:
                jumps = np.maximum(jumps, np.maximum(up, down) - change)
        # A threshold that the op fixes, such as floor's, is crossed by any common factor, and is no rounding.
        alike = dict.fromkeys(self._moved(), np.ones(()))
        for sign in (1, -1) if jumps.any() else ():
            changes = [self._change(alike, sign * step * share) for share in stream.positive(DRAWS)]
            jumps = jumps * (np.min(changes, 0) < jumps / 2)
        return smooth, jumps

    def _moved(self) -> Arrays:
        """The floating arguments, by their names in the point."""
        point, exact = self.wide.point, self.subject.runner.sample.exact
        inputs = {n: a for n, a in point.inputs.items() if is_floating(a.dtype) and n not in exact}
        return inputs | {f"dout {name}": dout for name, dout in point.douts.items()}

    def _factors(self, stream: Stream, keeps_ties: bool) -> Arrays:
        salt = stream.salt()
        return {
            name: by_value(np.abs(doubled(a)), salt) if keeps_ties else stream.signed(a.size).reshape(a.shape)
            for name, a in self._moved().items()
        }

    def _change(self, factors: Arrays, step: float) -> Array:
        moved = {
            n: np.asarray(doubled(a) * (1 + step * factors[n])).astype(a.dtype)
            for n, a in self._moved().items()
        }
        point = self.wide.point
        inputs = {name: moved.get(name, array) for name, array in point.inputs.items()}
        found = self.wide.at(Point(inputs, {name: moved[f"dout {name}"] for name in point.douts}))
        base = self.wide.doubled[self.name]
        return np.abs(finite(np.asarray((found[self.name] if found else base) - base)))

    def _terms(self, but: str = "") -> float:
        """How large the terms of one element may be, however they cancel."""
        point = self.subject.point
        floating = (a for name, a in point.inputs.items() if is_floating(a.dtype) and name != but)
        largest = max((tensor_rms(doubled(array)) for array in floating), default=0.0)
        if not point.douts:
            return largest or 1.0
        largest = max(largest, 1.0)
        whole = norm(np.array([tensor_rms(doubled(dout)) * dout.size**0.5 for dout in point.douts.values()]))
        return float(largest * whole / max(self.truth.size, 1) ** 0.5)


def _wrong_tensors(failure: Failure) -> Iterator[_WrongTensor]:
    match failure.evidence:
        case WrongValues(judgement=judgement, settled=settled):
            with judgement.subject.runner.resumed(MOST_CALLS):
                wide, runs = judgement.wide_run(), settled.model.runs
            for name in settled.findings:
                judge = settled.judges[name]
                with np.errstate(all="ignore"):
                    error = np.where(judge.error != 0, np.abs(judge.actual - judge.truth), 0)
                    limit = np.asarray(judge.slack if judge.codes else judge.limit)
                own_error = runs.own_error[name] if runs and runs.own_error and not judge.codes else None
                given = name, judgement.subject, wide, judgement.basis == "reference", judge.precision
                yield _WrongTensor(*given, judge.truth, error, limit, own_error)
        case WrongFormula(flat=flat, at=at) if failure.index is not None and failure.tensor:
            # Differences give the truth for one element. The others are taken to be right.
            run = Evaluation.of_gradient(flat, at.cotangent, at.analytic)
            truth = run.doubled[failure.tensor].copy()
            error = np.zeros(truth.shape)
            error[failure.index] = abs((failure.actual or 0) - (failure.expected or 0))
            truth[failure.index] = failure.expected
            limit = np.asarray(failure.allowed or 0)
            yield _WrongTensor(failure.tensor, run, run, False, flat.precision, truth, error, limit)
