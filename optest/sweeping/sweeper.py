"""One kernel's sweep: the cases in order of cost and within the budget, and then the search for its faults."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from optest.core.progress import counted
from optest.core.result import Failure, Occasion, Result, extended, prefixed
from optest.diagnosis import diagnose
from optest.sweeping.case import Case, Way
from optest.sweeping.schedule import Schedule, alone, floating_inputs, reduced
from optest.sweeping.shrinking import Fault, Search
from optest.sweeping.subject import Settings, Subject, identity
from optest.sweeping.summary import Summary
from optest.sweeping.trials import Outcome, Trials
from optest.sweeping.variations import BY_NAME
from optest.sweeping.ways import MODE_OF, checked_inputs, in_way

__unittest = True


def sweep_kernel(subject: Subject, settings: Settings) -> Result:
    """A failure has been diagnosed already."""
    return _Sweep(subject, settings, Trials(subject, settings, subject.space.ordinary)).result()


@dataclass
class _Sweep:
    subject: Subject
    settings: Settings
    trials: Trials
    outcomes: dict[Case, Outcome] = field(default_factory=dict)
    over_budget: dict[Case, None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # of whole kinds of cases that were left out
    spent: int = 0

    def result(self) -> Result:
        space, ordinary = self.subject.space, self.subject.space.ordinary
        first = self._run(ordinary).result
        assert first
        name = identity(space, self.trials.draft(ordinary).sample, first.implementation)
        token = os.environ.get("OPTEST_CASE", "").strip()
        if token and (case := ordinary.replayed(token, name)):
            return self._replayed(case, first, name)
        if not (first.failure and self.settings.is_edges):
            self._explore(first.op)
        result = Summary(self.subject, self.settings, dict(self.outcomes)).result(first)
        result = extended(result, left_out=[*self._unreached(), *self.notes])
        search = Search(space, self.outcomes, self._run, self.trials.passes_on_other_data)
        failures = [self._failure(fault, name) for fault in search.faults()]
        if more := len(search.unexplained()):
            note = f"{more} more {'cases fail' if more > 1 else 'case fails'} in other ways."
            failures[0] = replace(failures[0], notes=(*failures[0].notes, note))
        return _failed(result, failures)

    def _replayed(self, case: Case, first: Result, name: str) -> Result:
        sample = self.trials.draft(self.subject.space.ordinary).sample
        has_attrs = all(0 <= place < len(self.subject.space.attrs[attr]) for attr, place in case.attrs)
        if not (has_attrs and case.values in ("", *BY_NAME) and set(case.inputs) <= set(sample.inputs)):
            raise ValueError(f"OPTEST_CASE names no case of this sweep: {case.token(name)!r}")
        self.trials.usual, outcome = reduced(self.subject.space), self._run(case)
        result = Summary(self.subject, self.settings, self.outcomes).result(replace(first, failure=None))
        if outcome.status == "failed":
            return _failed(result, [self._failure(Fault(case, ""), name)])
        only = f"OPTEST_CASE chose one case ({self.subject.space.words(case)}), so the others were not run"
        return extended(result, weaknesses=[only])

    def _explore(self, op: str) -> None:
        space, settings = self.subject.space, self.settings
        if not settings.skips("sizes") and self._passes(cheaper := reduced(space)):
            self.trials.usual = cheaper
        schedule = Schedule(space, settings, self.trials.usual, self._passes)
        for stage in (schedule.probes, lambda: self._main(schedule), lambda: self._crossed(schedule)):
            cases = [case for case in dict.fromkeys(stage()) if case not in self.outcomes]
            cases.sort(key=lambda case: max(self._elements(case), 1).bit_length())
            for i in counted(f"sweeping {op}", len(cases), "cases"):
                outcome = self._try(cases[i])
                # Another input may be all that took the case out of the domain.
                for each in alone(cases[i]) if outcome and outcome.was_confined and cases[i].values else ():
                    self._try(each)

    def _main(self, schedule: Schedule) -> Iterator[Case]:
        usual = schedule.usual
        yield from schedule.sizes()
        yield from schedule.attrs()
        if self.outcomes[usual].status != "passed":
            # Each would fail for the same reason, so they are made at the nearest sizes that pass.
            passed = [
                c
                for c, o in self.outcomes.items()
                if o.status == "passed" and not c.is_empty and c == c.plain
            ]
            if not passed:
                self.notes.append(
                    "other ranks, values, modes and orders of calls, since no plain case passes"
                )
                return
            usual = self.trials.usual = max(passed, key=self._elements)
            schedule = replace(schedule, usual=usual)
        if not self.settings.is_edges:
            yield from schedule.ranks(self.trials.draft(usual).sample)
        yield from self._values(schedule, usual)
        for way in self._ways(usual):
            yield from schedule.ways(way)

    def _crossed(self, schedule: Schedule) -> Iterator[Case]:
        """Two kinds of variation at once. Hard values that failed or did not count are not tried again."""
        usual, passed = self.trials.usual, [case for case, o in self.outcomes.items() if o.status == "passed"]
        if replace(usual, way="forward mode") in passed:
            yield from (
                replace(case, way="forward mode") for case in passed if case.values and case.plain == usual
            )
        yield from schedule.attrs_by_sizes()
        for base in schedule.each_attr(usual):
            yield from self._values(schedule, base) if base in passed else ()

    def _values(self, schedule: Schedule, base: Case) -> Iterable[Case]:
        assert self.trials.first
        draft = self.trials.draft(self.subject.space.ordinary)
        checked = self.trials.first.inputs or checked_inputs(draft.plans())
        return schedule.values(base, *floating_inputs(draft.sample, checked, self.subject.varied))

    def _ways(self, usual: Case) -> Iterator[Way]:
        """Those that apply. A mode that the test does not name is left out if the kernel lacks it."""
        assert self.trials.first
        plans, named = self.trials.draft(self.subject.space.ordinary).plans(), self.settings.modes
        ways: list[Way] = [way for way, mode in MODE_OF.items() if named is None or mode in named]
        ways += ["two backwards", "interleaved calls"] if self.trials.first.inputs else []
        for way in () if self.settings.is_edges else (*ways, "after a larger call"):
            if not in_way(way, plans):
                continue
            if (
                way in MODE_OF
                and (outcome := self._try(case := replace(usual, way=way)))
                and outcome.status == "refused"
            ):
                self.notes.append(f"{way}, which the kernel lacks ({self.outcomes.pop(case).detail})")
                continue
            yield way

    def _passes(self, case: Case) -> bool:
        outcome = self._try(case)
        return outcome is not None and outcome.status == "passed"

    def _try(self, case: Case) -> Outcome | None:
        """Its outcome, unless the settings leave it out."""
        space, settings, usual = self.subject.space, self.settings, self.trials.usual
        if case in self.outcomes:
            return self.outcomes[case]
        kinds = {
            "sizes": case.sizes != usual.sizes,
            "empty": case.is_empty,
            "attrs": case.attrs != usual.attrs,
        }
        if settings.skips(case.rank, case.values, case.way, *filter(kinds.get, kinds)):
            return None
        is_listed = all(name in space.allowed or size <= dict(usual.sizes)[name] for name, size in case.sizes)
        if self._elements(case) > settings.max_elements and not is_listed:
            self.outcomes[case] = Outcome("too large")
        elif self.spent >= settings.max_cases:
            self.over_budget[case] = None
        else:
            self._run(case)
        return self.outcomes.get(case)

    def _run(self, case: Case) -> Outcome:
        outcome = self.trials.run(case)
        self.spent += outcome.result is not None or outcome.status == "refused"
        # A failure's evidence holds on to all its arrays.
        if outcome.result and (failure := outcome.result.failure):
            kept = replace(outcome.result, failure=replace(failure, evidence=None))
            self.outcomes[case] = replace(outcome, result=kept)
        else:
            self.outcomes[case] = outcome
        return self.outcomes[case]

    def _elements(self, case: Case) -> int:
        return round(self.subject.space.elements(dict(case.sizes)))

    def _unreached(self) -> Iterator[str]:
        if self.over_budget:
            ordinary = self.subject.space.ordinary
            kinds = Counter(
                case.way
                or (
                    "values"
                    if case.values
                    else "rank"
                    if case.rank
                    else "sizes"
                    if case.attrs == ordinary.attrs
                    else "attrs"
                )
                for case in self.over_budget
            )
            counts = ", ".join(f"{kind} {count}" for kind, count in kinds.items())
            yield f"at least {len(self.over_budget)} cases beyond max_cases={self.settings.max_cases} ({counts})"
        if self.settings.named:
            yield f"what skip names ({', '.join(self.settings.named)})"

    def _failure(self, fault: Fault, name: str) -> Failure:
        """The case is run again for its evidence. A fault that depends on earlier calls may not show then."""
        case, space = fault.smallest, self.subject.space
        outcome = self.trials.run(case)
        outcome = outcome if outcome.status == "failed" else self.outcomes[case]
        assert outcome.result
        with self.trials.draft(case.plain).scope():
            failure = diagnose(outcome.result).failure
        assert failure
        if case.rank:
            failure = replace(
                failure, notes=(*failure.notes, 'If it is meant for one rank only, pass skip=["rank"].')
            )
        order = "at second order, " * (outcome.result.check == "double gradient")
        # The failure of a mode names it.
        words = space.words(replace(case, way="") if case.way in MODE_OF else case) or "the test's own inputs"
        occasion = Occasion(fault.pattern, outcome.checksum, case.token(name))
        return replace(prefixed(failure, f"with {words}, {order}"), occasion=occasion, evidence=None)


def _failed(result: Result, failures: list[Failure]) -> Result:
    return replace(result, failure=failures[0], faults=tuple(failures), weaknesses=()) if failures else result
