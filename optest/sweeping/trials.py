"""Runs one case of a sweep through the ordinary checks, and says whether it counts."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from optest.checks.cuts import EXCUSES
from optest.checks.judgement import only_as_accurate
from optest.checks.unwritten import unwritten
from optest.core.budget import Budget, OutOfCalls
from optest.core.errors import ModeMissing, NoTruth, OtherOutputs, OtherShape
from optest.core.fatal import describe, is_fatal
from optest.core.kernel import Kernel, Sample
from optest.core.options import CompareOptions, OutputOptions
from optest.core.plan import Plan
from optest.core.precision import TF32
from optest.core.result import Failure, Result, extended, joined
from optest.core.runner import raised_by
from optest.numerics.streams import Stream
from optest.numerics.structure import another_draw
from optest.report.text import checksum
from optest.run import checked
from optest.sweeping.case import Case
from optest.sweeping.conditioning import is_the_same, weigh
from optest.sweeping.data import CaseData
from optest.sweeping.outcome import Outcome, Skipped, Status
from optest.sweeping.resampling import redrawn
from optest.sweeping.subject import Draft, Settings, Subject
from optest.sweeping.variations import BY_NAME
from optest.sweeping.ways import checked_inputs, in_way

__unittest = True

# A marginal failure counts if this many other draws of the data fail in the same place.
CONFIRMATIONS = 3
# A fault is put down to its sizes if this many other draws of the data fail too.
REDRAWS = 4

_MASKS = frozenset({"absorbed outputs", "unmasked rows"})


class Trials:
    def __init__(self, subject: Subject, settings: Settings) -> None:
        self.space, self.settings = subject.space, settings
        self.data = CaseData(subject, settings.max_elements)
        self.usual = self.space.ordinary  # the sizes at which other things vary

    @property
    def first(self) -> Result:
        """The ordinary case's."""
        assert self._first.result
        return self._first.result

    @cached_property
    def _first(self) -> Outcome:
        return self._ordinary(None)

    def run(self, case: Case) -> Outcome:
        if case == self.space.ordinary:
            return self._ordinary(self.first) if "_first" in vars(self) else self._first
        if case.way == "after a larger call":
            self.run(self._larger(case))
        try:
            with self._drafted(case) as draft:
                budget = Budget.of(self.settings.max_calls)
                return _within(budget, self._run(case, draft, budget))
        except Skipped as skipped:
            return skipped.outcome
        except (TypeError, ValueError) as error:
            # What would be an error in a test, such as a call with no tensor, is no fault in a made-up case.
            if isinstance(error, ModeMissing) or is_fatal(error):
                raise
            return Skipped("outside", describe(error)).outcome

    def passes_on_other_data(self, case: Case) -> bool:
        """Whether a case that fails does so for some values only."""
        pool = self.data.ordinary.sample
        with suppress(Skipped), self._drafted(case) as draft:
            seeds = range(REDRAWS if pool.inputs.keys() == draft.sample.inputs.keys() else 0)
            for seed in seeds:
                budget = Budget.of(self.settings.max_calls)
                result = self._attempt(case, draft, redrawn(draft.sample, pool, seed), budget)
                if not (result.failure or budget.unchecked):
                    return True
        return False

    @contextmanager
    def _drafted(self, case: Case) -> Iterator[Draft]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the user's code, about data that the user did not choose
            with (draft := self.data.draft(case.plain)).scope():
                yield draft

    def _ordinary(self, first: Result | None) -> Outcome:
        """As the test wrote it, so that any exception is the test's to see, and any failure counts."""
        with (draft := self.data.ordinary).scope():
            plans = [replace(p, kernels=(replace(p.kernels[0], breaches=[]),)) for p in draft.plans()]
            budget = Budget.of(self.settings.max_calls, plans[0].spent)
            result = self._checked(self.space.ordinary, plans, first, budget)
        status: Status = "failed" if result.failure else "passed"
        return _within(budget, Outcome(status, result, checksum=checksum(draft.sample.inputs)))

    def _run(self, case: Case, draft: Draft, budget: Budget) -> Outcome:
        sample, was_confined = self.data.sample(case)
        result = self._attempt(case, draft, sample, budget)
        outcome = partial(Outcome, result=result, checksum=checksum(sample.inputs), was_confined=was_confined)
        if not result.failure:
            is_judged = case.is_empty or any(t.verified or t.is_zero or not t.size for t in result.tallies)
            return outcome("passed" if is_judged else "nothing compared")
        is_extreme = bool(case.values) and BY_NAME[case.values].is_extreme
        try:
            weight = weigh(result.failure, self.settings.ties, is_extreme=is_extreme)
            if weight == "marginal" and (
                case.values or not self._is_confirmed(case, draft, sample, result.failure, budget)
            ):
                return outcome("ill-conditioned" if case.values else "unconfirmed")
        except OutOfCalls:
            budget.unchecked, budget.mismatch = [EXCUSES], result.failure.summary
            return outcome("cut short", result=replace(result, failure=None))
        if weight in ("ill-conditioned", "overflow"):
            return outcome(weight)
        # A kernel that was written for one shape of this argument need not broadcast as its reference does.
        if case.rank == "a full shape" and self.run(replace(case, rank="a column shape")).status != "passed":
            return outcome("no broadcast")
        return outcome("failed", is_marginal=weight == "marginal")

    def _attempt(self, case: Case, draft: Draft, sample: Sample, budget: Budget) -> Result:
        """The case's result, where the kernel takes it."""
        try:
            plans = in_way(case.way, draft.plans())
        except Exception as error:
            if is_fatal(error):
                raise
            raise Skipped("refused", describe(error)) from None
        if not plans:
            raise Skipped("the same")
        try:
            return self._checked(case, [self._at(case, plan, sample) for plan in plans], self.first, budget)
        except NoTruth as error:
            raise Skipped("outside", str(error)) from None
        except (OtherShape, OtherOutputs) as error:
            if case.is_empty:  # a sum of no blocks may be a bare 0, which is one way to refuse
                raise Skipped("refused", str(error)) from None
            return self._failed(Failure("contract", str(error)))
        except ModeMissing as error:
            if self.settings.modes and case.plain == self.usual and not case.variation:
                raise
            raise Skipped("refused", describe(error.__cause__ or error)) from None
        except Exception as error:
            if is_fatal(error) or not (raiser := raised_by(error)).kernel:
                raise
            if raiser.kernel != plans[0].kernels[0].name:
                raise Skipped("outside", describe(error)) from None
            if self.settings.is_edges and raiser.direction == "backward":
                return self._failed(_raised(error))
            raise Skipped("refused", describe(error)) from None

    def _checked(self, case: Case, plans: Sequence[Plan], first: Result | None, budget: Budget) -> Result:
        result = checked(plans[0], budget)[1][0]
        for plan in plans[1:]:
            if not result.failure:
                found = checked(plan, budget)[1][0]
                result = found if found.failure else extended(joined(result, found), outputs=found.outputs)
        kernel, named = plans[-1].kernels[0], first or result
        is_plain = not (case.values or case.way or self.settings.is_edges)
        if not is_plain or self.settings.skips("memory") or kernel.breaches:
            return result
        # What such memory held may have failed the check already, or passed it, by chance.
        gradients = named.inputs or (checked_inputs(plans) if named.failure else ())
        try:
            failure = unwritten(plans[-1].sample, kernel.metered(budget), gradients, named.outputs)
        except OutOfCalls:
            budget.unchecked.append("reads of unwritten memory")
            return result
        return replace(result, failure=failure) if failure else result

    def _at(self, case: Case, plan: Plan, sample: Sample) -> Plan:
        """``plan`` on other data. It follows up nothing, and expects none of the test's own values."""

        def fitted(kernel: Kernel) -> Kernel:
            layouts = {n: each for n, each in kernel.layouts.items() if each.shape == sample.inputs[n].shape}
            return replace(kernel, layouts=layouts, breaches=[])

        kernel, options = fitted(plan.kernels[0]), plan.options
        if isinstance(options, OutputOptions):
            options = replace(options, expected=None)
        elif isinstance(options, CompareOptions):  # a gradient that the ordinary case has is due in all
            options = replace(options, optional=options.optional.difference(self.first.inputs))
        # Strides do not depend on values, and a sum in another order would only add noise.
        kernel = replace(kernel, contiguous=kernel.contiguous or bool(case.values))
        # Hard values do not show that an error is TF32's noise, so that is settled on the test's own.
        if only_as_accurate(TF32) in self.first.weaknesses:
            kernel = replace(kernel, precision=TF32)
        return replace(
            plan,
            sample=replace(plan.sample, inputs=sample.inputs, originals={}, seed=sample.seed),
            kernels=(kernel,),
            own=plan.own and fitted(plan.own),
            reference=plan.reference and fitted(plan.reference),
            options=options,
            may_be_masked=not case.values or not _MASKS.isdisjoint(self.first.allowances),
            follow_up=None,
        )

    def _is_confirmed(self, case: Case, draft: Draft, sample: Sample, first: Failure, budget: Budget) -> bool:
        stream = Stream(sample.seed).of("confirmation")

        def fails_again() -> bool:
            drawn = {
                n: another_draw(a, stream.salt()) for n, a in sample.without_exact(sample.inputs).items()
            }
            # Where other values leave the domain, only the cotangent is drawn afresh.
            for inputs in (sample.inputs | drawn, sample.inputs):
                with suppress(Skipped):
                    other = replace(sample, inputs=inputs, seed=stream.salt())
                    again = self._attempt(case, draft, other, budget).failure
                    if not again and budget.unchecked:
                        raise OutOfCalls
                    return again is not None and is_the_same(first, again)
            return False

        return all(fails_again() for _ in range(CONFIRMATIONS))

    def _larger(self, case: Case) -> Case:
        if case.sizes != self.usual.sizes:
            return replace(case.plain, sizes=self.usual.sizes)
        allowed = self.space.allowed
        return case.plain.sized({n: max(allowed[n]) if n in allowed else size + 1 for n, size in case.sizes})

    def _failed(self, failure: Failure) -> Result:
        return replace(self.first, failure=failure, weaknesses=(), calls=0)


def _within(budget: Budget, outcome: Outcome) -> Outcome:
    """``outcome`` with the calls of its whole case, and what their limit has left."""
    assert outcome.result
    result = replace(outcome.result, calls=budget.spent)
    if result.failure or not (cut := budget.warning):
        return replace(outcome, result=result)
    result = replace(result, weaknesses=tuple(t for t in result.weaknesses if not t.endswith(budget.advice)))
    is_void = budget.mismatch or not any(tally.verified or tally.is_zero for tally in result.tallies)
    return replace(outcome, status="cut short" if is_void else outcome.status, result=result, cut=cut)


def _raised(error: Exception) -> Failure:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind, _, text = describe(error).partition(": ")
    notes = "".join(traceback.format_exception_only(error)).splitlines()[1:]
    place = f"at {Path(frame.filename).name}:{frame.lineno}, in {frame.name}"
    summary = f"backward raises {kind} where the float64 forward is finite: {text}"
    return Failure("contract", summary, notes=(*notes, place))
