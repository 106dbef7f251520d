"""Runs a sweep's cases, the cheap ones first, and keeps to its budget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from optest.core.progress import counted
from optest.sweeping.case import Case, Way
from optest.sweeping.outcome import Outcome
from optest.sweeping.schedule import Schedule, alone, reduced, roles_of
from optest.sweeping.subject import Settings, Subject
from optest.sweeping.trials import Trials
from optest.sweeping.ways import MODE_OF, checked_inputs, in_way

__unittest = True


class Exploration:
    def __init__(self, subject: Subject, settings: Settings) -> None:
        self.subject, self.space, self.settings = subject, subject.space, settings
        self.trials = Trials(subject, settings)
        self.outcomes: dict[Case, Outcome] = {}
        self._over_budget: dict[Case, None] = {}
        self._notes: list[str] = []  # of whole kinds of cases that were left out
        self._spent = 0

    def run(self, case: Case) -> Outcome:
        """Whatever the settings say."""
        outcome = self.trials.run(case)
        self._spent += outcome.result is not None or outcome.status in ("refused", "raised")
        if outcome.result and (failure := outcome.result.failure):  # its evidence holds on to all its arrays
            outcome = replace(
                outcome, result=replace(outcome.result, failure=replace(failure, evidence=None))
            )
        self.outcomes[case] = outcome
        return outcome

    def explore(self) -> None:
        """After the ordinary case."""
        if not self.settings.skips("sizes") and self._passes(cheaper := reduced(self.space)):
            self.trials.usual = cheaper
        # A mode that the test names is checked, however small the budget.
        for way, mode in MODE_OF.items():
            if mode in (self.settings.modes or ()) and not self.settings.skips(way):
                self.run(replace(self.trials.usual, way=way))
        schedule = Schedule(self.space, self.settings, self.trials.usual, self._passes)
        first = schedule.each_attr(schedule.usual), schedule.probes()
        for stage in (*first, self._main(schedule), self._crossed(schedule)):
            cases = [case for case in dict.fromkeys(stage) if case not in self.outcomes]
            cases.sort(key=lambda case: self._elements(case).bit_length())
            for i in counted(len(cases), "cases"):
                outcome = self._try(cases[i])
                # Another input may be all that took the case out of the domain.
                for each in alone(cases[i]) if outcome and outcome.was_confined and cases[i].values else ():
                    self._try(each)

    def left_out(self) -> Iterator[str]:
        """What has no outcome."""
        if kinds := Counter(map(self._kind, self._over_budget)):
            counts = ", ".join(f"{kind} {count}" for kind, count in kinds.items())
            yield f"at least {kinds.total()} cases beyond max_cases={self.settings.max_cases} ({counts})"
        if self.settings.named:
            yield f"what skip names ({', '.join(self.settings.named)})"
        yield from self._notes

    def _main(self, schedule: Schedule) -> Iterator[Case]:
        yield from schedule.sizes()
        yield from schedule.attrs()
        if self.outcomes[schedule.usual].status != "passed":
            # Each would fail for the same reason, so they are made at the largest sizes that pass.
            if not (passed := [case for case in self._passed() if case == case.plain and not case.is_empty]):
                self._notes.append("other ranks, values, modes and orders of calls, as no plain case passes")
                return
            self.trials.usual = max(passed, key=self._elements)
            schedule = replace(schedule, usual=self.trials.usual)
        yield from self._values(schedule, schedule.usual)
        if not self.settings.is_edges:
            yield from schedule.ranks(self.trials.data.draft(schedule.usual).sample)
            for way in self._ways():
                yield from schedule.ways(way)

    def _crossed(self, schedule: Schedule) -> Iterator[Case]:
        """Two kinds of variation at once, where each passes by itself."""
        usual, passed = self.trials.usual, self._passed()
        if replace(usual, way="forward mode") in passed:
            yield from (replace(c, way="forward mode") for c in passed if c.values and c.plain == usual)
        yield from schedule.attrs_by_sizes()
        for base in filter(passed.__contains__, schedule.each_attr(usual)):
            yield from self._values(schedule, base)

    def _values(self, schedule: Schedule, base: Case) -> Iterable[Case]:
        draft = self.trials.data.ordinary
        checked = self.trials.first.inputs or checked_inputs(draft.plans())
        return schedule.values(base, roles_of(draft.sample, checked, self.subject.varied))

    def _ways(self) -> Iterator[Way]:
        """Those that apply. A mode that the test does not name is left out if the kernel lacks it."""
        plans, named = self.trials.data.ordinary.plans(), self.settings.modes
        for way, mode in MODE_OF.items():
            if (named is None or mode in named) and in_way(way, plans):
                outcome = self._try(case := replace(self.trials.usual, way=way))
                if outcome and outcome.status == "refused":
                    self._notes.append(f"{way}, which the kernel lacks ({self.outcomes.pop(case).detail})")
                else:
                    yield way
        if self.trials.first.inputs or self.trials.first.failure:
            yield from ("two backwards", "interleaved calls") if in_way("interleaved calls", plans) else ()
        yield "after a larger call"

    def _passed(self) -> list[Case]:
        return [case for case, outcome in self.outcomes.items() if outcome.status == "passed"]

    def _passes(self, case: Case) -> bool:
        outcome = self._try(case)
        return outcome is not None and outcome.status == "passed"

    def _try(self, case: Case) -> Outcome | None:
        """Its outcome, unless the settings leave it out."""
        usual = self.trials.usual
        kinds = {
            "sizes": case.sizes != usual.sizes,
            "empty": case.is_empty,
            "attrs": case.attrs != usual.attrs,
        }
        if case in self.outcomes or self.settings.skips(
            case.rank, case.values, case.way, *filter(kinds.get, kinds)
        ):
            return self.outcomes.get(case)
        # The first guess at which inputs share a leading axis has the most of them. Others would broadcast.
        if case.rank == "a leading axis" and any(
            other.rank == case.rank and (outcome.result or outcome.status == "refused")
            for other, outcome in self.outcomes.items()
        ):
            return None
        if self.space.is_enlarged(case, usual) and self._elements(case) > self.settings.max_elements:
            self.outcomes[case] = Outcome("too large")
        elif self._spent >= self.settings.max_cases:
            self._over_budget[case] = None
        else:
            self.run(case)
        return self.outcomes.get(case)

    def _elements(self, case: Case) -> int:
        return round(self.space.elements(dict(case.sizes)))

    def _kind(self, case: Case) -> str:
        if case.way or case.variation:
            return case.way or ("values" if case.values else "rank")
        return "sizes" if case.attrs == self.space.ordinary.attrs else "attrs"
