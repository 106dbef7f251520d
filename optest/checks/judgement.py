"""A kernel's outputs or gradients against the truth: the one comparison behind every check of values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from optest.checks.accounting import NO_FINITE_OUTPUT, ONLY_AS_ACCURATE
from optest.checks.cuts import weighing
from optest.checks.error_model import ErrorModel
from optest.checks.evaluation import Evaluation
from optest.checks.evidence import Mismatch
from optest.checks.kernel_errors import KernelErrors
from optest.checks.randomness import OTHER_NUMBERS, draw_differently
from optest.core import dtypes
from optest.core.allowances import Allowances
from optest.core.errors import NoTruth
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, copies
from optest.core.precision import FP32, TF32, Precision, float8_only, narrowest, precision_of
from optest.core.result import WEAK_RESOLUTION, Evidence, Failed, Result, Tally, TensorError, extended
from optest.numerics.judge import Finding, Judge
from optest.numerics.sizes import tensor_rms
from optest.numerics.streams import Stream
from optest.numerics.terms import Term, apply, settle

# Where the truth is from: the kernel's own wider run, a reference's, another kernel in the same dtype,
# values that the test gives, or differences of a reference's forward.
Basis = Literal["own", "reference", "peer", "given", "differences"]

# In float32 and float64, approximations and sums in another order are always allowed: a standard deviation
# of this part of the precision's share.
LEAST_DEVIATION = 1 / 4
# What float64 leaves of thousands of terms of order 1 that cancel.
RESIDUE = 1e-12
# An error comes from coarser arithmetic only if it has at least this share of what that explains,
# and at most this many eps.
LEAST_COARSE, MOST_COARSE = 0.05, 64


class Settled(NamedTuple):
    judges: dict[str, Judge]
    findings: dict[str, Finding]
    model: ErrorModel
    allowances: Allowances  # those that helped


@dataclass(frozen=True)
class WrongValues(Evidence):
    judgement: Judgement
    settled: Settled
    name: str
    mismatch: Mismatch


@dataclass(frozen=True)
class Judgement:
    """``subject``'s values against ``truth``, which has the same names."""

    subject: Evaluation
    truth: Arrays
    wide_run: Callable[[], Evaluation]  # on which rounding is measured
    basis: Basis
    source: str  # what ``truth`` is, for messages
    stream: Stream
    allowances: Allowances
    slack: Sequence[Term] = ()  # the caller's own terms
    measured_slack: Callable[[], list[Term]] = list  # those that cost calls
    strict: bool = False  # the user's tolerance replaces the least deviation
    needs_resolution: bool = False  # then that is worth some calls of the wide run

    def check(self, result: Result) -> Result:
        """Adds the tensors' figures and weaknesses to ``result``, or raises ``Failed``."""
        settled = self.settle(self.precision, list(self.truth))
        judges, used, weakness = dict(settled.judges), settled.allowances.used, None
        if self._is_the_references_noise(settled):
            size = max(judges[name].relative(judges[name].error) for name in settled.findings)
            what = " and ".join(map(self.subject.words, settled.findings))
            weakness = f"the reference is itself off by {size:.1g} in {what}, too much to judge by"
        elif settled.findings:
            with weighing(f"{self.subject.words(next(iter(settled.findings)))} is too far off"):
                if not (found := self._coarser(settled)):
                    return self._fail(settled, result)
            coarse, weakness = found
            judges, used = judges | coarse.judges, ("coarser arithmetic", *coarse.allowances.used)
        for name in used:
            self.allowances.use(name)
        sizes = {name: _sizes(judge) for name, judge in judges.items()}
        for term in self._estimated_terms(settled.model, result.kinks) if self.needs_resolution else ():
            apply(settled.judges, term, Allowances())
        errors = {name: TensorError(*sizes[name], judge.resolution()) for name, judge in judges.items()}
        weaknesses = [weakness, *(self._weakness(n, judges[n], errors[n], settled.model) for n in judges)]
        if self.basis == "own" and "crossed kink" in used and not result.kinks:
            # What was taken for a jump was a sharp bend, and has excused the whole tensor.
            blind = (n for n, judge in judges.items() if judge.peak and errors[n].resolution >= 1)
            where = f"in {self.precision.name}, it changes too much within a rounding of the inputs"
            weaknesses += [f"any error in {self.subject.words(name)} could pass: {where}" for name in blind]
        labelled = {self.subject.label(name): figures for name, figures in errors.items()}
        result = replace(result, errors={**result.errors, **labelled})
        tallies = [self._tally(name, judges[name], errors[name]) for name in judges]
        return extended(result, weaknesses=weaknesses, allowances=self.allowances.used, tallies=tallies)

    @cached_property
    def precision(self) -> Precision:
        """The kernel's, unless the reference's values are coarser."""
        own = self.subject.precision
        if self.basis == "reference" and (theirs := self.wide_run().accuracy) > max(
            own, narrowest(self.subject.values)
        ):
            return theirs
        return own

    def settle(self, precision: Precision, names: Sequence[str]) -> Settled:
        """Judge some of the tensors as computed in ``precision``."""
        allowances, is_reference = Allowances(), self.basis == "reference"
        judges = {name: self._judge(name, precision, allowances) for name in names}
        model = ErrorModel(self.subject, self.wide_run, precision, judges, self.stream, is_reference)
        # In mixed precision, the reference's runs show how much a float32 tensor owes to the narrower ones.
        if model.runs and precision is self.precision and not self.subject.runner.kernel.precision:
            wider = [name for name, judge in judges.items() if judge.stored and judge.stored < precision]
            judges.update({name: self._judge(name, FP32, allowances) for name in wider})
        for term in chain(
            (t for t in self.slack if not t.name), model.runs.first_terms() if model.runs else ()
        ):
            apply(judges, term, allowances)
        is_clear = model.runs and model.runs.is_decisive()
        if model.runs and not is_clear:
            apply(judges, model.runs.second_term(), allowances)
        # The figures of a pass count these terms, needed or not: a larger error would have been given them.
        usual = chain((term for term in self.slack if term.name), self._usual_terms(model))
        what = "a gradient" if self.subject.is_gradient else "an output"
        with weighing(f"{what} is off by more than the first estimate of its rounding"):
            terms = chain(usual, self._further_terms(model))
            findings = {} if is_clear else settle(judges, terms, allowances)
        for term in usual:
            apply(judges, term, allowances)
        return Settled(judges, findings, model, allowances)

    def _usual_terms(self, model: ErrorModel) -> Iterator[Term]:
        yield from model.free_terms()
        if model.is_reference and not model.runs:
            yield model.wide.conditioning()

    def _further_terms(self, model: ErrorModel) -> Iterator[Term]:
        yield from self.measured_slack()
        yield from self._kernel_errors.mixed(model.judges, model.precision)
        yield from model.measured_terms()
        # Given gradients choose a side of each kink, and backward must choose the same.
        if not (self.basis == "given" and self.subject.is_gradient):
            yield from model.jump_terms()
        if self.basis == "own" and model.precision is FP32:
            yield from self._kernel_errors.own_constants(model.judges)

    def _estimated_terms(self, model: ErrorModel, kinks: int) -> Iterator[Term]:
        """A larger error would have been given the further terms, so a resolution must count them."""
        yield from model.estimated_terms(kinks)
        if self.basis == "own" and model.precision is FP32:
            yield self._kernel_errors.forward_loss(model.judges)

    def explained_by(self, precision: Precision, failed: Settled) -> Settled | None:
        """The failed tensors judged in a coarser ``precision``, if their errors are like that one's."""
        coarse = self.settle(precision, list(failed.findings))
        judges = [judge for judge in coarse.judges.values() if not judge.codes]
        if coarse.findings or precision.dtype in dtypes.FLOAT8S or not judges:
            return None if coarse.findings else coarse
        if any(judge.relative(judge.error) > MOST_COARSE * precision.eps for judge in judges):
            return None
        apply(coarse.judges, coarse.model.wide.conditioning(), coarse.allowances)
        if all(tensor_rms(j.error / j.smooth_spread) < LEAST_COARSE for j in judges):
            return None
        failing = {name: failed.judges[name] for name in failed.findings}
        return coarse if self._kernel_errors.are_noise(failing, precision) else None

    def _is_the_references_noise(self, settled: Settled) -> bool:
        """A reference that runs in the dtype has shown its noise already."""
        failing = {name: settled.judges[name] for name in settled.findings}
        if not failing or self.basis != "reference" or settled.model.runs or self.precision > FP32:
            return False
        return self._kernel_errors.are_the_references(failing)

    def _coarser(self, failed: Settled) -> tuple[Settled, str | None] | None:
        """Unless told, a float32 kernel may use autocast or TF32, and one on float8 may compute in it.

        Gives the tensors judged so, and a weakness if that is only a guess.
        """
        subject, kernel = self.subject, self.subject.runner.kernel
        if kernel.precision or not self.allowances.offers("coarser arithmetic"):
            return None
        if self.precision is FP32 and (narrowed := self._autocast()):
            settled = self.settle(narrowed, list(failed.findings))
            return None if settled.findings else (settled, only_as_accurate(narrowed))
        precision, is_sure = None, False
        if self.precision is FP32 and (self.basis != "own" or kernel.has_tensor_cores):
            precision = TF32
        elif precision := float8_only(subject.point.inputs, subject.values):
            # Its wider run tells narrow arithmetic from a wrong formula.
            wide = subject.widened
            if wide and any(failed.judges[n].against(wide.doubled[n]).finding() for n in failed.findings):
                return None
            is_sure = wide is not None
        if not (precision and (coarse := self.explained_by(precision, failed))):
            return None
        return coarse, None if is_sure else only_as_accurate(precision)

    def _autocast(self) -> Precision | None:
        runner, inputs = self.subject.runner, self.subject.point.inputs
        with tolerated():
            dtype = runner.kernel.autocast and runner.call(
                "forward", "", runner.kernel.autocast, copies(inputs)
            )
            return precision_of(dtype) if dtype is not None else None
        return None

    @property
    def _kernel_errors(self) -> KernelErrors:
        return KernelErrors(self.subject, self.wide_run, self.stream)

    def _judge(self, name: str, precision: Precision, allowances: Allowances) -> Judge:
        subject, fine = self.subject, min(precision, FP32)
        share = 0 if self.strict else fine.gradient_error if subject.is_gradient else fine.output_error
        actual, truth = subject.doubled[name], self.truth[name]
        if "c" in (actual.dtype.kind, truth.dtype.kind):
            actual, truth = actual.astype(dtypes.COMPLEX128), truth.astype(dtypes.COMPLEX128)
        judge = Judge(
            actual, truth, subject.values[name].dtype, precision, LEAST_DEVIATION * share, allowances
        )
        if self.basis == "peer" or (self.basis == "reference" and not self.wide_run().accuracy < precision):
            judge.variance_factor = 2
        if self.basis == "peer":
            judge.unrounded = self.wide_run().doubled[name]
        return judge

    def _tally(self, name: str, judge: Judge, figures: TensorError) -> Tally:
        subject, gap = self.subject, None
        finite_ours, what = np.isfinite(subject.doubled[name]), subject.words(name)
        size, verified = finite_ours.size, int(np.count_nonzero(finite_ours & np.isfinite(self.truth[name])))
        if subject.is_gradient and not any(np.isfinite(subject.outs[n]).any() for n in subject.point.douts):
            verified, gap = 0, NO_FINITE_OUTPUT
        elif size and not verified:
            gap = f"no element of {what} is finite on both sides, so nothing was compared for it"
        elif self.basis == "given" and subject.is_gradient and verified < np.count_nonzero(finite_ours):
            count = f"{size - verified:,} of {size:,} elements"
            gap = f"{count} of {self.source} for {name} are not finite, and were not compared"
        # Differences cover only a sample of a large input.
        is_whole = self.basis != "differences" or verified == size
        return Tally(
            subject.label(name),
            size,
            verified,
            gap if subject.is_gradient or self.basis != "own" else None,
            figures.resolution,
            judge.element_resolution() if is_whole else np.inf,
            is_zero=self._is_zero(judge, figures),
            is_independent=self.basis != "own",
        )

    def _is_zero(self, judge: Judge, figures: TensorError) -> bool:
        """The rounding residue of a result that is truly zero is rightly no better than zeros."""
        is_residue = not self.strict and judge.peak < RESIDUE and not figures.resolution < WEAK_RESOLUTION
        return not judge.peak or is_residue

    def _weakness(self, name: str, judge: Judge, figures: TensorError, model: ErrorModel) -> str | None:
        subject, runs = self.subject, model.runs
        has_reference = self.basis in ("reference", "differences")
        if self._is_zero(judge, figures) or (subject.is_gradient and not has_reference):
            return None
        what = subject.words(name)
        hidden = f"an error of {figures.resolution:.0%}" if figures.resolution < 1 else "any error"
        if runs and runs.own_error and name in runs.inaccurate(runs.own_error):
            if not draw_differently(subject, self.wide_run()):
                off = f"the reference is itself off by {figures.reference:.0%} in {what}"
                return f"in {self.precision.name} {off}, too much to judge by: {hidden} could pass"
            if name in runs.inaccurate({name: judge.actual - judge.truth - runs.own_error[name]}):
                raise NoTruth(OTHER_NUMBERS)
            return f"the reference draws other random numbers in float64, so {hidden} in {what} could pass"
        if self.precision is not subject.precision:
            return f"the reference gives {what} in {self.precision.name}, so it was compared only that finely"
        if figures.resolution >= 1 and not subject.is_gradient:
            return f"zeros would have passed for {name}, whose largest value is {judge.peak:.2g}"
        if has_reference and figures.resolution > WEAK_RESOLUTION:
            return f"{hidden} in {what} could pass: at these inputs, {judge.precision.name} cannot resolve it"
        return None

    def _fail(self, settled: Settled, result: Result) -> Result:
        """Raises, unless there was nothing to compare."""
        subject = self.subject
        if self.basis in ("own", "reference") and draw_differently(subject, self.wide_run()):
            if self.basis == "reference":
                raise NoTruth(OTHER_NUMBERS)
            if not subject.is_gradient:
                weakness = "forward draws other random numbers in a wider dtype, so it was not compared"
                return extended(result, weaknesses=[weakness])
        (name, finding), *others = settled.findings.items()
        judge, mismatch = settled.judges[name], Mismatch.of(name, settled.judges[name], finding)
        wrong = f"is too far from the {self.source}" if subject.is_gradient else "is wrong"
        summary = f"{subject.words(name)} {_problem(name, judge, finding) or wrong}"
        evidence = WrongValues(self, settled, name, mismatch)
        failure = mismatch.failure(
            "precision" if subject.is_gradient else "output", summary, self.source, evidence
        )
        also = ", ".join(subject.words(other) for other, _ in others)
        failure = replace(
            failure, notes=(f"Also wrong: {also}.",) * bool(also), precision=self.precision.name
        )
        allowed = failure.allowed if finding.kind == "element" else None
        errors = None if judge.codes else TensorError(*_sizes(judge), judge.resolution())
        beside = tuple(
            (subject.label(other), TensorError(*_sizes(each), each.resolution()), other in settled.findings)
            for other, each in settled.judges.items()
            if other != name and not each.codes
        )
        raise Failed(replace(failure, allowed=allowed, errors=errors, beside=beside))


def _sizes(judge: Judge) -> tuple[float, float]:
    """The kernel's relative error, and that which is to be expected."""
    return judge.relative(judge.actual - judge.truth), judge.expected_error()


def _problem(name: str, judge: Judge, finding: Finding) -> str | None:
    """What is wrong, where no single element is."""
    size = f"{100 * abs(finding.scale):.2g}% too {'large' if finding.scale > 0 else 'small'}"
    index = ", ".join(
        str(finding.position) if axis == finding.axis else ":" for axis in range(judge.size.ndim)
    )
    return {
        "scale": f"is {size} overall",
        "truncation": f"is {size} overall",
        "slice": f"is {size} in {name}[{index}]",
        "noisy slice": f"is wrong in {name}[{index}]",
        "noise": "has more error throughout than rounding explains",
    }.get(finding.kind)


def only_as_accurate(precision: Precision) -> str:
    advice = f'if that is meant, pass precision="{precision.name}"'
    return f"it is {ONLY_AS_ACCURATE} {coarser_name(precision)}; {advice}"


def coarser_name(precision: Precision) -> str:
    return (
        "TF32 products or the hardware's fast functions"
        if precision is TF32
        else f"{precision.name} arithmetic"
    )
