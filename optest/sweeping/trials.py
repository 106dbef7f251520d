"""Runs one case of a sweep through the ordinary checks, and says whether it counts."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from textwrap import shorten
from typing import Literal, TypeAlias

from optest.checks.unwritten import unwritten
from optest.core.errors import ModeMissing, NoTruth, OtherOutputs, OtherShape
from optest.core.fatal import describe, is_fatal
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.plan import Plan
from optest.core.precision import TF32
from optest.core.result import Failure, Result, extended, joined
from optest.core.runner import raised_by
from optest.numerics.streams import Stream
from optest.numerics.structure import another_draw
from optest.report.text import checksum
from optest.run import checked
from optest.sweeping.case import Case
from optest.sweeping.conditioning import weigh
from optest.sweeping.domain import Domain, between_guards, defined_outputs
from optest.sweeping.ranks import keeps_its_meaning, reranked
from optest.sweeping.resampling import redrawn
from optest.sweeping.subject import Draft, NotMade, Settings, Subject
from optest.sweeping.variations import BY_NAME, varied
from optest.sweeping.ways import checked_inputs, in_way

__unittest = True

# Only the first two are evidence. A case that is "the same" as another is not even reported.
Status: TypeAlias = Literal[
    "passed",
    "failed",
    "refused",
    "the same",
    "not made",
    "too large",
    "outside",
    "other meaning",
    "ill-conditioned",
    "overflow",
    "unconfirmed",
    "no broadcast",
    "nothing compared",
]

# A marginal failure counts if this many other draws of the data fail too.
CONFIRMATIONS = 3
# A fault is put down to its sizes if this many other draws of the data fail too.
REDRAWS = 4
# Outputs may have this many times the elements that the inputs may.
LARGER_OUTPUTS = 4
LONGEST_DETAIL = 140


@dataclass(frozen=True)
class Outcome:
    status: Status
    result: Result | None = None
    detail: str = ""  # such as an exception's text
    checksum: str = ""  # of the inputs
    was_confined: bool = False  # some of the hard values left the domain


class _Skipped(Exception):
    def __init__(self, status: Status, detail: str = "") -> None:
        self.outcome = Outcome(
            status,
            detail=shorten(detail, LONGEST_DETAIL, placeholder=" ..."),
            was_confined=status == "outside",
        )


@dataclass
class Trials:
    subject: Subject
    settings: Settings
    usual: Case  # the larger call that a small one follows
    first: Result | None = None  # the ordinary case's
    _seen: dict[tuple[object, ...], Case] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The value cases share one draft, and each of the others is needed once or twice.
        self.draft = lru_cache(3)(self._draft)
        self._defined = lru_cache(3)(self._defined_at)

    def ordinary(self) -> Outcome:
        """As the test wrote it, so that any exception is the test's to see, and any failure counts."""
        case = self.subject.space.ordinary
        draft = self.draft(case)
        with draft.scope():
            self.first = self._checked(case, draft.plans(), draft.sample, is_ordinary=True)
            self._domain  # noqa: B018
        return Outcome(
            "failed" if self.first.failure else "passed", self.first, checksum=checksum(draft.sample.inputs)
        )

    def run(self, case: Case) -> Outcome:
        if case == self.subject.space.ordinary:
            return self.ordinary()
        if case.way == "after a larger call":
            self.run(self._larger(case))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the user's code, about data that the user did not choose
            try:
                draft = self.draft(case.plain)
                with draft.scope():
                    return self._run(case, draft)
            except NotMade as error:
                return Outcome("not made", detail=str(error))
            except _Skipped as skipped:
                return skipped.outcome

    def _run(self, case: Case, draft: Draft) -> Outcome:
        sample, was_confined = self._data(case, draft)
        outcome = partial(Outcome, checksum=checksum(sample.inputs), was_confined=was_confined)
        result = self._attempt(case, draft, sample)
        if not result.failure:
            is_judged = case.is_empty or any(t.verified or t.is_zero or not t.size for t in result.tallies)
            return outcome("passed" if is_judged else "nothing compared", result)
        weight = weigh(result.failure, is_extreme=bool(case.values) and BY_NAME[case.values].is_extreme)
        if weight == "marginal" and (case.values or not self._is_confirmed(case, draft, sample)):
            return outcome("ill-conditioned" if case.values else "unconfirmed", result)
        if weight in ("ill-conditioned", "overflow"):
            return outcome(weight, result)
        # A kernel that was written for one shape of this argument need not broadcast as its reference does.
        if case.rank == "a full shape" and self.run(replace(case, rank="a column shape")).status != "passed":
            return outcome("no broadcast", result)
        return outcome("failed", result)

    def _data(self, case: Case, draft: Draft) -> tuple[Sample, bool]:
        """The definition sees it first: a raw kernel may crash on shapes that do not fit together."""
        sample, domain = draft.sample, self._domain
        try:
            usual = self._defined(case.plain)
            if not domain.holds(usual):
                raise _Skipped("outside")
            if case.rank:
                sample = replace(
                    sample, inputs=sample.inputs | reranked(sample, case.rank, case.inputs), originals={}
                )
                outs = defined_outputs(self._definition(draft), sample, domain.checked, is_new=True)
                if not (domain.holds(outs) and keeps_its_meaning(case.rank, usual, outs)):
                    raise _Skipped("other meaning")
            if not case.values:
                return sample, False
            wanted = varied(BY_NAME[case.values], sample, case.inputs, draft.numbers)
            if (changes := domain.inside(self._definition(draft), sample, usual, wanted)) is None:
                raise _Skipped("outside")
        except Exception as error:
            if isinstance(error, _Skipped) or is_fatal(error) or not raised_by(error).kernel:
                raise
            is_refusal = self.subject.is_own_definition and not (case.values or case.rank)
            raise _Skipped("refused" if is_refusal else "outside", describe(error)) from None
        inputs = sample.inputs | changes
        key = replace(case, values="", inputs=()), checksum(inputs)
        if key[1] == checksum(sample.inputs) or self._seen.setdefault(key, case) != case:
            raise _Skipped("outside" if changes is not wanted else "the same")
        return replace(sample, inputs=inputs, originals={}), changes is not wanted

    def _attempt(self, case: Case, draft: Draft, sample: Sample) -> Result:
        """The case's result, where the kernel takes it."""
        try:
            plans = draft.plans()
        except Exception as error:
            if is_fatal(error):
                raise
            raise _Skipped("refused", describe(error)) from None
        try:
            return self._checked(case, plans, sample)
        except NoTruth as error:
            raise _Skipped("outside", str(error)) from None
        except (OtherShape, OtherOutputs) as error:
            if case.is_empty:  # a sum of no blocks may be a bare 0, which is one way to refuse
                raise _Skipped("refused", str(error)) from None
            return self._failed(Failure("contract", str(error)))
        except ModeMissing as error:
            if self.settings.modes and case.plain == self.usual and not case.variation:
                raise
            raise _Skipped("refused", describe(error.__cause__ or error)) from None
        except Exception as error:
            raiser = raised_by(error)
            if is_fatal(error) or not raiser.kernel:
                raise
            if raiser.kernel != plans[0].kernels[0].name:
                raise _Skipped("outside", describe(error)) from None
            if self.settings.is_edges and raiser.direction == "backward":
                return self._failed(_raised(error))
            raise _Skipped("refused", describe(error)) from None

    def _checked(
        self, case: Case, plans: Sequence[Plan], sample: Sample, *, is_ordinary: bool = False
    ) -> Result:
        plans = [plan if is_ordinary else self._at(case, plan, sample) for plan in in_way(case.way, plans)]
        if not plans:
            raise _Skipped("the same")
        result = checked(plans[0])[1][0]
        for plan in plans[1:]:
            if not result.failure:
                found = checked(plan)[1][0]
                both = found if found.failure else extended(joined(result, found), outputs=found.outputs)
                result = replace(both, calls=result.calls + found.calls)
        kernel, names = plans[-1].kernels[0], self.first or result
        if (
            case.values
            or case.way
            or self.settings.is_edges
            or self.settings.skips("memory")
            or kernel.breaches
        ):
            return result
        # What such memory held may have failed the check already, or passed it, by chance.
        gradients = names.inputs or (checked_inputs(plans) if names.failure else ())
        failure = unwritten(plans[-1].sample, kernel, gradients, names.outputs)
        return replace(result, failure=failure) if failure else result

    def _at(self, case: Case, plan: Plan, sample: Sample) -> Plan:
        """``plan`` on other data. It follows up nothing, and expects none of the test's own values."""
        assert self.first
        # The hard values do not show that an error is TF32's noise, so that is settled on the test's own.
        is_coarse = "coarser arithmetic" in self.first.allowances and TF32.name in " ".join(
            self.first.weaknesses
        )

        def fitted(kernel: Kernel) -> Kernel:
            layouts = {n: each for n, each in kernel.layouts.items() if each.shape == sample.inputs[n].shape}
            return replace(kernel, layouts=layouts, breaches=[])

        kernel = fitted(plan.kernels[0])
        # Strides do not depend on values, and a sum in another order would only add noise.
        kernel = replace(kernel, contiguous=kernel.contiguous or bool(case.values))
        return replace(
            plan,
            sample=replace(plan.sample, inputs=sample.inputs, originals={}, seed=sample.seed),
            kernels=(replace(kernel, precision=TF32) if is_coarse else kernel,),
            own=plan.own and fitted(plan.own),
            reference=plan.reference and fitted(plan.reference),
            options=replace(plan.options, expected=None)
            if hasattr(plan.options, "expected")
            else plan.options,  # type: ignore[arg-type]
            follow_up=None,
        )

    def _is_confirmed(self, case: Case, draft: Draft, sample: Sample) -> bool:
        stream = Stream(sample.seed).of("confirmation")
        for _ in range(CONFIRMATIONS):
            moved = sample.without_exact(sample.inputs)
            inputs = sample.inputs | {
                name: another_draw(array, stream.salt()) for name, array in moved.items()
            }
            failure = None
            # Where other values leave the domain, only the cotangent is drawn afresh.
            for other in (inputs, sample.inputs):
                with suppress(_Skipped):
                    failure = self._attempt(
                        case, draft, replace(sample, inputs=other, seed=stream.salt())
                    ).failure
                    break
            if not failure:
                return False
        return True

    def passes_on_other_data(self, case: Case) -> bool:
        """Whether a case that fails does so for some values only."""
        with warnings.catch_warnings(), suppress(NotMade, _Skipped):
            warnings.simplefilter("ignore")
            pool, draft = self.draft(self.subject.space.ordinary).sample, self.draft(case.plain)
            for seed in range(REDRAWS if pool.inputs.keys() == draft.sample.inputs.keys() else 0):
                with draft.scope():
                    if not self._attempt(case, draft, redrawn(draft.sample, pool, seed)).failure:
                        return True
        return False

    def _larger(self, case: Case) -> Case:
        if case.sizes != self.usual.sizes:
            return replace(case.plain, sizes=self.usual.sizes)
        allowed = self.subject.space.allowed
        return case.plain.sized({n: max(allowed[n]) if n in allowed else 2 * size for n, size in case.sizes})

    def _draft(self, case: Case) -> Draft:
        return self.subject.draft(dict(case.sizes), self.subject.space.attr_values(case))

    def _definition(self, draft: Draft) -> Kernel:
        return between_guards(draft.definition) if self.subject.is_own_definition else draft.definition

    def _defined_at(self, case: Case) -> Arrays:
        draft, space = self.draft(case), self.subject.space
        outs = defined_outputs(self._definition(draft), draft.sample, self._domain.checked, is_new=True)
        is_listed = all(size == space.sizes[name] or name in space.allowed for name, size in case.sizes)
        if (
            not is_listed
            and sum(out.size for out in outs.values()) > LARGER_OUTPUTS * self.settings.max_elements
        ):
            raise _Skipped("too large")
        return outs

    @cached_property
    def _domain(self) -> Domain:
        draft = self.draft(self.subject.space.ordinary)
        plans = draft.plans()
        return Domain.of(self._definition(draft), plans[0].kernels[0], draft.sample, checked_inputs(plans))

    def _failed(self, failure: Failure) -> Result:
        assert self.first
        return replace(self.first, failure=failure, weaknesses=(), calls=0)


def _raised(error: Exception) -> Failure:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind, _, text = describe(error).partition(": ")
    notes = "".join(traceback.format_exception_only(error)).splitlines()[1:]
    place = f"at {Path(frame.filename).name}:{frame.lineno}, in {frame.name}"
    summary = f"backward raises {kind} where the float64 forward is finite: {text}"
    return Failure("contract", summary, notes=(*notes, place))
