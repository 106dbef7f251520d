"""A kernel's outputs or gradients against the truth: the one comparison behind every check of values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from optest.checks.error_model import INACCURATE, ErrorModel
from optest.checks.evaluation import Evaluation
from optest.checks.evidence import Mismatch
from optest.checks.kernel_errors import KernelErrors
from optest.checks.randomness import OTHER_NUMBERS, draw_differently
from optest.core import dtypes
from optest.core.allowances import Allowances
from optest.core.kernel import Arrays
from optest.core.precision import FP32, TF32, Precision, float8_only, narrowest
from optest.core.result import WEAK_RESOLUTION, Evidence, Failed, Result, TensorError, extended
from optest.numerics.judge import Finding, Judge, Term, apply, settle
from optest.numerics.sizes import finite, rms
from optest.numerics.streams import Stream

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

    def check(self, result: Result) -> Result:
        """Adds the tensors' figures and weaknesses to ``result``, or raises ``Failed``."""
        settled = self.settle(self.precision, list(self.truth))
        judges, weaknesses = dict(settled.judges), list[str | None]()
        if self._is_the_references_noise(settled):
            what = " and ".join(map(self._what, settled.findings))
            size = max(judges[name].relative(judges[name].error) for name in settled.findings)
            weaknesses.append(f"the reference is itself off by {size:.1g} in {what}, too much to judge by")
        elif settled.findings:
            if not (coarse := self._coarser(settled)):
                return self._fail(settled, result)
            judges |= coarse[0].judges
            weaknesses.append(coarse[1])
        errors = {name: self._figures(judge) for name, judge in judges.items()}
        weaknesses += [self._weakness(n, judges[n], errors[n], settled.model) for n in judges]
        labelled = {self.subject.label(name): figures for name, figures in errors.items()}
        result = replace(result, errors={**result.errors, **labelled})
        return extended(result, weaknesses=weaknesses, allowances=self.allowances.used)

    @cached_property
    def precision(self) -> Precision:
        """The kernel's, unless the reference's values are coarser."""
        own = self.subject.precision
        if self.basis == "reference" and (theirs := self.wide_run().accuracy) > max(own, self._stored):
            return theirs
        return own

    def settle(self, precision: Precision, names: Sequence[str]) -> Settled:
        """Judge some of the tensors as computed in ``precision``."""
        is_reference = self.basis == "reference"
        runs_narrow = is_reference and self.wide_run().runner.kernel.autograd
        judges: dict[str, Judge] = {}
        # Given gradients choose a side of each kink, and backward must choose the same.
        jumps = not (self.basis == "given" and self.subject.is_gradient)
        model = ErrorModel(self.subject, self.wide_run, precision, judges, self.stream, runs_narrow, jumps)
        judges |= {name: self._judge(name, precision) for name in names}
        # In mixed precision, the reference's runs show how much a float32 tensor owes to the narrower ones.
        is_mixed = bool(model.first_runs) and not self.subject.runner.kernel.precision
        for name in names if is_mixed and precision is self.precision else ():
            if (stored := judges[name].stored) and stored < precision:
                judges[name] = self._judge(name, max(stored, FP32))
        # The figures that a pass reports rest on at least one measurement of a reference.
        measured = model.first_runs or ([model.conditioning()] if is_reference else [])
        for term in (*(term for term in self.slack if term.name is None), *model.first_runs):
            apply(judges, term, self.allowances)
        for term in model.first_runs[:1]:  # a code is right if the reference in the dtype gives it too
            codes = {
                name: np.abs(finite(np.asarray(e))) for name, e in term.amounts.items() if judges[name].codes
            }
            apply(judges, Term(None, "slack", codes), self.allowances)
        named = [term for term in self.slack if term.name]
        free = chain(named, model.free_terms(), () if model.first_runs else measured)
        by_kernel = KernelErrors(self.subject, self.wide_run, self.stream)
        last = by_kernel.own_constants(judges) if self.basis == "own" and precision is FP32 else ()
        terms = chain(
            free, _later(self.measured_slack), by_kernel.mixed(judges, precision), model.terms(), last
        )
        findings = settle(judges, terms, self.allowances)
        for term in free:  # the rest, which a larger error would have been given
            apply(judges, term, self.allowances)
        return Settled(judges, findings, model)

    def explained_by(self, precision: Precision, failed: Settled) -> Settled | None:
        """The failed tensors judged in a coarser ``precision``, if their errors are like that one's."""
        judgement = replace(self, allowances=Allowances())
        coarse = judgement.settle(precision, list(failed.findings))
        judges = [judge for judge in coarse.judges.values() if not judge.codes]
        if coarse.findings or precision.dtype in dtypes.FLOAT8S or not judges:
            return None if coarse.findings else coarse
        if any(judge.relative(judge.error) > MOST_COARSE * precision.eps for judge in judges):
            return None
        apply(coarse.judges, coarse.model.conditioning(), judgement.allowances)
        if all(rms(np.abs(j.error / j.smooth_spread).reshape(-1)) < LEAST_COARSE for j in judges):
            return None
        failing = {name: failed.judges[name] for name in failed.findings}
        return (
            coarse
            if KernelErrors(self.subject, self.wide_run, self.stream).are_noise(failing, precision)
            else None
        )

    def _is_the_references_noise(self, settled: Settled) -> bool:
        """A reference that runs in the dtype has shown its noise already."""
        failing = {name: settled.judges[name] for name in settled.findings}
        if not failing or self.basis != "reference" or settled.model.first_runs or self.precision > FP32:
            return False
        return KernelErrors(self.subject, self.wide_run, self.stream).are_the_references(failing)

    def _coarser(self, failed: Settled) -> tuple[Settled, str | None] | None:
        """Unless told, a float32 kernel may be using TF32, and one on float8 may be computing in it.

        Gives the tensors judged so, and a weakness if that is only a guess.
        """
        subject, kernel = self.subject, self.subject.runner.kernel
        if kernel.precision or not self.allowances.offers("coarser arithmetic"):
            return None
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
        self.allowances.use("coarser arithmetic")
        return coarse, None if is_sure else only_as_accurate(precision)

    @property
    def _stored(self) -> Precision:
        return narrowest(self.subject.values)

    def _judge(self, name: str, precision: Precision) -> Judge:
        subject, fine = self.subject, min(precision, FP32)
        share = 0 if self.strict else fine.gradient_error if subject.is_gradient else fine.output_error
        actual, truth = subject.doubled[name], self.truth[name]
        if "c" in (actual.dtype.kind, truth.dtype.kind):
            actual, truth = actual.astype(dtypes.COMPLEX128), truth.astype(dtypes.COMPLEX128)
        judge = Judge(
            actual, truth, subject.values[name].dtype, precision, LEAST_DEVIATION * share, self.allowances
        )
        if self.basis == "peer" or (self.basis == "reference" and not self.wide_run().accuracy < precision):
            judge.variance_factor = 2
        if self.basis == "peer":
            judge.unrounded = self.wide_run().doubled[name]
        return judge

    def _figures(self, judge: Judge) -> TensorError:
        return TensorError(
            judge.relative(judge.actual - judge.truth), judge.expected_error(), judge.resolution()
        )

    def _what(self, name: str) -> str:
        return f"the gradient of {name}" if self.subject.is_gradient else name

    def _weakness(self, name: str, judge: Judge, figures: TensorError, model: ErrorModel) -> str | None:
        what, peak = self._what(name), float(judge.size.max(initial=0))
        has_reference = self.basis in ("reference", "differences")
        # The rounding residue of a result that is truly zero is rightly no better than zeros.
        is_residue = not self.strict and peak < RESIDUE and not figures.resolution < WEAK_RESOLUTION
        if not peak or is_residue or (self.subject.is_gradient and not has_reference):
            return None
        hidden = f"an error of {figures.resolution:.0%}" if figures.resolution < 1 else "any error"
        if (
            model.first_runs
            and not judge.codes
            and model.inaccurate({name: model.first_runs[0].amounts[name]})
        ):
            if draw_differently(self.subject, self.wide_run()):
                apart = judge.relative(judge.actual - judge.truth - model.first_runs[0].amounts[name])
                if apart > INACCURATE[self.precision.width]:
                    raise ValueError(OTHER_NUMBERS)
                return (
                    f"the reference draws other random numbers in float64, so {hidden} in {what} could pass"
                )
            return (
                f"in {self.precision.name} the reference is itself off by {figures.reference:.0%} in {what}, "
                f"too much to judge by: {hidden} could pass"
            )
        if self.precision is not self.subject.precision:
            return f"the reference gives {what} in {self.precision.name}, so it was compared only that finely"
        if figures.resolution >= 1 and not self.subject.is_gradient:
            return f"zeros would have passed for {name}, whose largest value is {peak:.2g}"
        if has_reference and figures.resolution > WEAK_RESOLUTION:
            return f"{hidden} in {what} would pass: at these inputs, {judge.precision.name} cannot resolve it"
        return None

    def _fail(self, settled: Settled, result: Result) -> Result:
        if self.basis in ("own", "reference") and draw_differently(self.subject, self.wide_run()):
            if self.basis == "reference":
                raise ValueError(OTHER_NUMBERS)
            if not self.subject.is_gradient:
                weakness = (
                    "forward draws other random numbers in a wider dtype, so it was not compared with that"
                )
                return extended(result, weaknesses=[weakness])
        name, finding = next(iter(settled.findings.items()))
        judge, is_local = settled.judges[name], finding.kind == "element"
        mismatch = Mismatch.of(name, judge, finding)
        failure = mismatch.failure(
            "precision" if self.subject.is_gradient else "output",
            f"{self._what(name)} {self._problem(name, judge, finding)}",
            self.source,
            WrongValues(self, settled, name, mismatch),
        )
        others = ", ".join(map(self._what, list(settled.findings)[1:]))
        notes = (f"Also wrong: {others}.",) if others else ()
        figures = None if judge.codes else self._figures(judge)
        raise Failed(
            replace(
                failure,
                allowed=failure.allowed if is_local else None,
                errors=figures,
                precision=self.precision.name,
                notes=notes,
            )
        )

    def _problem(self, name: str, judge: Judge, finding: Finding) -> str:
        size = f"{100 * abs(finding.scale):.2g}% too {'large' if finding.scale > 0 else 'small'}"
        if finding.kind in ("scale", "truncation"):
            return f"is {size} overall"
        if finding.axis is not None:
            axes = range(judge.size.ndim)
            index = ", ".join(str(finding.position) if axis == finding.axis else ":" for axis in axes)
            return f"is {size if finding.kind == 'slice' else 'wrong'} in {name}[{index}]"
        if finding.kind == "noise":
            return "has more error throughout than rounding explains"
        return f"is too far from the {self.source}" if self.subject.is_gradient else "is wrong"


def _later(terms: Callable[[], list[Term]]) -> Iterator[Term]:
    yield from terms()


def only_as_accurate(precision: Precision) -> str:
    advice = f'if that is meant, pass precision="{precision.name}"'
    return f"it is only as accurate as {coarser_name(precision)}; {advice}"


def coarser_name(precision: Precision) -> str:
    return (
        "TF32 products or the hardware's fast functions"
        if precision is TF32
        else f"{precision.name} arithmetic"
    )
