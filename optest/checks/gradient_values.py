"""A gradient's values: the formula in the widest precision that runs, then the test's own precision."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from optest.checks import wide_run_faults as faults
from optest.checks.accounting import accounted
from optest.checks.differenced import SLOPE_ERROR, differenced_gradient
from optest.checks.evaluation import Evaluation
from optest.checks.expected_gradient import check_expected, user_cotangent, zero_cotangents
from optest.checks.flat import Flat, FlatPoint
from optest.checks.formula import check_formula
from optest.checks.judgement import Basis
from optest.checks.output import Outputs
from optest.checks.precision import PrecisionCheck
from optest.checks.randomness import draw_differently
from optest.checks.reference import undefined, widest_run
from optest.checks.tied_gradients import TiedGradients
from optest.checks.unresolved import Coarse
from optest.checks.zero_gradient import without_zero_gradients
from optest.core.allowances import Allowance, Allowances
from optest.core.dtypes import Array, is_floating
from optest.core.errors import lacks_gradient
from optest.core.kernel import Arrays, Kernel
from optest.core.options import GradOptions, OutputOptions
from optest.core.precision import FP64
from optest.core.result import Failed, Failure, Result, extended
from optest.core.runner import Runner
from optest.numerics.linearization import Linearization, Tolerance, linearize
from optest.numerics.sizes import all_finite
from optest.numerics.streams import Stream
from optest.numerics.terms import mixed_slack

_ADVICE = "if it is not meant for that dtype, name its own with dtypes="
NOT_WIDENED = f"forward gives other values in a wider dtype, so the formula was checked without it; {_ADVICE}"
OTHER_DRAWS = "forward draws other random numbers in a wider dtype, so the formula was checked without it"


@dataclass(frozen=True)
class Reference:
    """Another kernel of the op, whose forward is differenced in place of the checked kernel's."""

    kernel: Kernel
    always: bool  # otherwise only if the checked kernel cannot run in float64
    trusted: bool = False  # its gradient is right by definition, even where it is no derivative
    run: Run | None = None  # its widest, if that has been made


@dataclass(frozen=True)
class Run:
    """A kernel at one precision."""

    flat: Flat
    drawn: Array  # a cotangent that the test's dtype can hold
    cotangent: Array  # the same, with zeros on this run's undefined outputs
    gradient: Array | None  # for that; None if the kernel has no backward

    def gradient_for(self, cotangent: Array) -> Array:
        if cotangent is self.cotangent and self.gradient is not None:
            return self.gradient
        return self.flat.origin.vjp(cotangent)


def reference_run(wide: Evaluation, narrow: Run) -> Run:
    """A trusted reference's gradient for ``narrow``'s cotangent, if it has one."""
    runner, names = wide.runner, narrow.flat.x.names
    flat = Flat(runner, wide.point.inputs, wide.outs, names, narrow.flat.y.names)
    cotangent = flat.origin.defined_part(narrow.cotangent)
    try:
        gradient = flat.origin.vjp(cotangent) if runner.kernel.backward else None
    except Exception as error:
        if not lacks_gradient(error):
            raise
        gradient = None
    return Run(flat, narrow.drawn, cotangent, None if runner.omitted.issuperset(names) else gradient)


@dataclass(frozen=True)
class Values:
    narrow: Run
    options: GradOptions
    reference: Reference | None
    tolerance: Tolerance
    stream: Stream

    def check(self, result: Result) -> Result:
        return self._among(self._runs(), result)

    def _among(self, runs: Iterator[Run], result: Result) -> Result:
        """The widest run decides, unless it is not the shipped kernel at a higher precision."""
        widest = next(runs)
        is_lost = np.isfinite(self.narrow.flat.origin.y).any() and not np.isfinite(widest.flat.origin.y).any()
        if is_lost and self.tolerance.allowances.use("other function"):
            return extended(self._among(runs, result), weaknesses=[NOT_WIDENED])
        try:
            return self._against(widest, result)
        except Failed as failed:
            if widest is self.narrow or not (other := self._despite(failed.failure, widest, runs, result)):
                raise
        return other

    def _despite(self, failure: Failure, widest: Run, runs: Iterator[Run], result: Result) -> Result | None:
        """The verdict without the widest run, if the failure may be that run's."""
        narrow, wide, offers = self.narrow.flat, widest.flat, self.tolerance.allowances.offers
        gradient = self.narrow.gradient_for(self.narrow.cotangent)

        def granted(allowance: Allowance, weakness: str, found: Result) -> Result:
            return extended(found, weaknesses=[weakness], allowances=[allowance])

        def draws_others(run: Run) -> bool:
            return run is not self.narrow and draw_differently(_forward_of(narrow), _forward_of(run.flat))

        if failure.kind != "formula" and offers("other numbers") and draws_others(widest):
            alike = next(run for run in runs if not draws_others(run))
            return granted("other numbers", OTHER_DRAWS, self._afresh()._against(alike, result))
        if faults.is_stored_coarsely(narrow.origin.y, wide.origin.y, narrow) and offers("other function"):
            return granted("other function", NOT_WIDENED, self._afresh()._among(runs, result))
        is_noise = faults.differs_by_noise(narrow, wide)
        if (is_noise or faults.is_far_off(narrow, wide)) and gradient.any() and offers("other function"):
            # Either run may be the wrong one, so only a plain pass counts, unless noise is all that failed.
            is_excused = is_noise and failure.kind != "formula"
            for run in runs if all_finite(narrow.origin.y[np.isfinite(wide.origin.y)]) else ():
                with suppress(Failed):
                    other = self._afresh()._against(run, result)
                    doubts = (w for w in accounted(other).weaknesses if w not in result.weaknesses)
                    if is_excused or all(isinstance(doubt, Coarse) for doubt in doubts):
                        return granted("other function", NOT_WIDENED, other)
            return None
        is_coarse = faults.is_stored_coarsely(gradient, widest.gradient_for(self.narrow.cotangent), narrow)
        if offers("other backward") and (is_coarse or faults.is_only_wrong_when_wide(failure, narrow, wide)):
            forward = replace(narrow.runner.kernel, name=f"{wide.x.dtypes[0]} forward", backward=None)
            alone = replace(self._afresh(), reference=self.reference or Reference(forward, always=True))
            weakness = (
                f"backward is wrong in {wide.x.dtypes[0]}, though not in {narrow.x.dtypes[0]}; {_ADVICE}"
            )
            return granted(
                "other backward", weakness, alone._against(self.narrow, alone._outputs(widest, result))
            )
        return None

    def _afresh(self) -> Values:
        return replace(self, tolerance=replace(self.tolerance, allowances=Allowances()))

    def _runs(self) -> Iterator[Run]:
        runner = self.narrow.flat.runner
        yield from (run for _, run in runner.wider(partial(self._run, runner), self.options.checked))
        yield self.narrow

    def _run(self, runner: Runner, inputs: Arrays) -> Run | None:
        narrow, drawn, outs = self.narrow.flat, self.narrow.drawn, runner.outputs(inputs)
        if not narrow.y.fits(outs):
            return None
        flat = Flat(runner, inputs, outs, narrow.x.names, narrow.y.names)
        cotangent = flat.origin.defined_part(drawn)
        return Run(flat, drawn, cotangent, flat.origin.vjp(cotangent) if runner.kernel.backward else None)

    def _reference_run(self, wide: Run) -> Run | None:
        narrow = self.narrow.flat
        if self.reference and self.reference.trusted:
            if self.reference.run:
                return self.reference.run
            theirs = widest_run(self.reference.kernel, narrow.runner, narrow.x.names)
            if narrow.y.fits(theirs.outs):
                return reference_run(theirs, self.narrow)
        elif self.reference and (self.reference.always or wide.flat.precision is not FP64):
            runner = Runner(self.reference.kernel, narrow.runner.sample, beside=narrow.runner)
            try:
                if runner.supports(FP64):
                    return self._run(runner, runner.widened(narrow.inputs, FP64, narrow.x.names))
            except Exception as error:
                runner.refused(FP64, error)
        return None

    def _against(self, wide: Run, result: Result) -> Result:
        options, other, narrow = self.options, self._reference_run(wide), self.narrow
        truth, result = self._verified_truth(wide, other, result)
        is_reference = truth is other
        source = f"{truth.flat.x.dtypes[0]} backward" + f" of {truth.flat.runner.kernel.name}" * is_reference
        basis: Basis = "reference" if is_reference else "own"
        stream = self.stream.of("precision")
        check = PrecisionCheck(narrow.flat, truth.flat, self.tolerance, stream, basis, source)
        if truth is not narrow:
            step = "the gradients" if is_reference else f"the precision in {narrow.flat.runner.sample.dtype}"
            narrow.flat.runner.ahead(result, step)
            result = self._precision(check, truth, self._outputs(truth, result))
        if not options.may_vanish:
            run, stream = other or wide, self.stream.of("zero gradient")
            result = without_zero_gradients(
                result, run.flat, truth.gradient, run.cotangent, stream, is_defined=is_reference
            )
        result = extended(
            result, weaknesses=[*_undefined_outputs(narrow.flat), *zero_cotangents(narrow.flat, options)]
        )
        if options.expected is not None:
            result = extended(check_expected(check, options, result), compared=["user_defined_grads"])
        return extended(result, allowances=self.tolerance.allowances.used)

    def _verified_truth(self, wide: Run, other: Run | None, result: Result) -> tuple[Run, Result]:
        """Checks the formula. Gives the run whose gradient is the truth: ``wide``, or the reference's."""
        options = self.options
        truth, differenced = wide, options.numeric
        if other and other.gradient is not None:
            can_difference = wide.flat.precision is FP64 and options.numeric
            # A reference's float64 backward, once verified, resolves more than any narrow difference.
            if self._is_trusted or not can_difference:
                try:
                    if options.numeric:  # which verifies the reference, and nothing of the kernel
                        result = replace(self._formula(other, None, result), tallies=result.tallies)
                    truth = other
                    differenced = can_difference or (options.numeric and options.ties == "strict")
                except Failed:  # as for a straight-through estimator
                    truth, differenced = (other, False) if self._is_trusted else (wide, True)
        if differenced and other and other.gradient is None and wide is self.narrow:
            result, differenced = self._by_differences(other, result)
        elif not differenced and truth is wide and not options.expected:
            unchecked = "the op is not numerically differentiable, so only user_defined_grads can check it"
            result = extended(result, weaknesses=[unchecked])
        return truth, self._formula(wide, other, result) if differenced else result

    @property
    def _is_trusted(self) -> bool:
        return self.reference is not None and self.reference.trusted

    def _by_differences(self, other: Run, result: Result) -> tuple[Result, bool]:
        """Judge a kernel that has no wider run by the slopes of its reference. Tells if elements are left."""
        narrow, options, stream = self.narrow, self.options, self.stream.of("differences")
        if other.flat.precision is not FP64:
            return result, True
        cotangent = other.flat.origin.defined_part(narrow.cotangent)
        if (truth := differenced_gradient(other.flat, cotangent, stream)) is None:
            return result, True
        source = _differences_of(other)
        # These slopes are too coarse for a verdict in float64, so there they only give the figures.
        is_double, slopes = narrow.flat.precision is FP64, narrow.flat.x.views(truth)
        slack = [mixed_slack(None, slopes, SLOPE_ERROR)] if is_double else []
        check = PrecisionCheck(narrow.flat, narrow.flat, self.tolerance, stream, "differences", source)
        result = check.compare(cotangent, narrow.gradient_for(cotangent), truth, result, slack)
        asks_more = is_double or options.exhaustive or options.cotangents is not None
        return extended(result, compared=[source]), asks_more or not all_finite(truth)

    def _precision(self, check: PrecisionCheck, truth: Run, result: Result) -> Result:
        cotangent, x = self.narrow.flat.origin.defined_part(truth.cotangent), self.narrow.flat.x
        actual, due = self.narrow.gradient_for(cotangent), truth.gradient_for(cotangent)
        if self._is_trusted and check.basis == "reference" and not all_finite(due):
            lost = undefined(x.views(actual), x.views(due), self.narrow.flat.inputs, of_gradients=True)
            result = extended(result, weaknesses=list(lost))
        result = check.check(cotangent, actual, due, result)
        if (
            check.basis == "reference"
            and self.options.ties == "strict"
            and "crossed kink" in result.allowances
        ):
            ours = Evaluation.of_gradient(self.narrow.flat, cotangent, actual)
            theirs = Evaluation.of_gradient(truth.flat, cotangent, due)
            TiedGradients(ours, theirs, self.stream.of("ties")).require_sums(check.source)
        return extended(result, compared=[check.source])

    def _outputs(self, truth: Run, result: Result) -> Result:
        """An output that is not finite gets no cotangent, so it must have a reason not to be."""
        if not self.options.with_outputs and all_finite(self.narrow.flat.origin.y):
            return result
        ours, theirs = (_forward_of(run.flat) for run in (self.narrow, truth))
        if not self.options.with_outputs:
            values = {
                n: np.where(np.isfinite(v), theirs.values[n].astype(v.dtype), v)
                for n, v in ours.values.items()
            }
            ours = replace(ours, values=values)
        # Where the wide run is not finite, the formula check has had its say.
        masked = {
            n: np.where(np.isfinite(v), v, ours.values[n].astype(v.dtype)) for n, v in theirs.values.items()
        }
        loosened = self.tolerance.relative, self.tolerance.absolute
        outputs = Outputs(ours, OutputOptions(equal_nan=True), self.stream.of("output"), loosened)
        try:
            judged = outputs.against(replace(theirs, values=masked), result)
        except Failed as failed:
            failure = failed.failure
            if failure.actual is not None and not np.isfinite(failure.actual):
                summary = f"forward's {failure.tensor} is not finite, though its dtype can hold the result"
                failure = replace(failure, summary=summary)
            raise Failed(failure) from None
        return judged if self.options.with_outputs else result

    def _formula(self, run: Run, other: Run | None, result: Result) -> Result:
        """``run``'s backward against differences of its own forward, or of ``other``'s."""
        flat, options = run.flat, self.options
        function, point, source = flat.function, flat.origin, f"differences in {flat.x.dtypes[0]}"
        if other:
            at = partial(_with_forward_of, flat, other.flat)
            function = replace(function, value=other.flat.value, at=at, precision=other.flat.precision)
            point = replace(point, y=other.flat.origin.y)
            source = _differences_of(other)

        def linearized(cotangent: Array) -> Linearization:
            gradient = run.gradient_for(cotangent)
            return linearize(function, point, cotangent, gradient, self.tolerance, self.stream)

        cotangent = point.defined_part(run.cotangent) if other else run.cotangent
        result = check_formula(flat, linearized(cotangent), options, source, result)
        # The user's cotangent may hold what no random one does, such as zeros.
        if (given := user_cotangent(flat, options)) is not None:
            options = replace(options, exhaustive=False, ties="any")
            check_formula(flat, linearized(point.defined_part(given)), options, source, result)
        return result


def _undefined_outputs(flat: Flat) -> Iterator[str]:
    """An output that is not finite gets no cotangent. One that is only partly so may be meant."""
    if all_finite(flat.origin.y) or not np.isfinite(flat.origin.y).any():
        return
    inherited = any(is_floating(a.dtype) and not np.isfinite(a).all() for a in flat.inputs.values())
    for name in flat.y.names:
        out = flat.origin.outs[name]
        if out.size and not np.isfinite(out).any():
            yield f"no element of {name} is finite, so its part of the gradient was not compared"
        elif not inherited and (lost := np.count_nonzero(np.isnan(out))):
            yield f"{lost:,} of {out.size:,} elements of {name} are NaN, so their gradient was not compared"


def _differences_of(other: Run) -> str:
    return f"differences of the {other.flat.runner.kernel.name.removeprefix('the ')}"


def _forward_of(flat: Flat) -> Evaluation:
    return Evaluation.of_outputs(flat.runner, flat.inputs, flat.origin.outs, flat.y.names)


def _with_forward_of(flat: Flat, other: Flat, x: Array) -> FlatPoint | None:
    own, y = flat.at(x), other.value(x.copy())
    return None if own is None or y is None else replace(own, y=y.copy())
