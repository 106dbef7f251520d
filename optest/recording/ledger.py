"""One run of the selection, put together from its workers' events."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from optest.recording import events
from optest.recording.events import Key, Listed, Outcome, Step
from optest.recording.exits import FAILURE, NO_TESTS, SUCCESS
from optest.report.table import Check, Problem, Report

# In the place of a test's name, for a crash outside any test, fixture or import.
WHOLE_RUN = "(the whole run)"
_FIXTURE = re.compile(r"(setUp|tearDown)(?:Class|Module) \((.*)\)")


class Ledger:
    def __init__(self, seed: int, after_test: Callable[[int], object] = lambda tests: None) -> None:
        """``after_test`` is handed the number of tests in the suite."""
        self.seed, self.report, self.after_test = seed, Report(seeds=[seed]), after_test
        self.listed: dict[Key, Listed] | None = None
        self.waiting: dict[Key, Listed] = {}
        self.outcomes: list[Outcome] = []
        self.durations: list[tuple[str, float]] = []
        self.wrong: dict[str, Problem] = {}  # the first problem of each test or fixture that failed
        self.broken: set[str] = set()  # what crashed while it was loaded
        self.ended: events.Ended | None = None  # the last word of the latest worker
        self.signal = 0  # the one that stopped the run
        self._steps: list[Step] = []
        self._checks: list[Check] = []
        self._declared: Check | None = None

    def take(self, event: events.Event) -> None:
        match event:
            case events.Loaded():
                self._steps.clear()
                if self.listed is None:
                    self.listed = {test.key: test for test in event.tests}
                    self.waiting, self.report.uncollected = dict(self.listed), event.uncollected
            case Listed():
                self.listed = self.listed or {}
                self.listed[event.key] = event
            case Step():
                self._settle(None)
                self._steps.append(event)
                if event.test:
                    self.waiting.pop(event.test, None)
                    self.report.tests += 1
            case events.Left():
                self._leave()
            case events.Declared():
                self._declared = event.check
            case events.NoGradient():
                self.report.no_gradient[event.test_class] = event.reason
            case events.Checked():
                self._checks.append(event.check)
                self.report.weaknesses |= dict.fromkeys(filter(None, [event.weakness]))
                if event.detail:
                    self.report.details.setdefault(self._step().name, []).append(event.detail)
            case Outcome():
                self._add(event)
            case events.Timed():
                self.durations.append((event.title, event.seconds))
            case events.Ended():
                self.ended = event

    def blame(self, message: str, traceback: str) -> None:
        """The worker has ended in the midst of a step, which has therefore failed."""
        step = self._step()
        self._add(Outcome("errors", step.name, step.title, Problem(step.name, message, traceback)))
        self.broken |= {step.source} if step.source else set()
        self._checks += [self._declared] if self._declared else []
        self.close()

    def interrupt(self, signal: int, cause: str, traceback: str) -> None:
        """The step is neither right nor wrong, but unittest's summary must not say OK."""
        step = self._step()
        self.signal, self.report.stopped = signal, f"{cause} in {step.name}" if self._steps else cause
        problem = Problem(step.name, cause, traceback)
        self.outcomes.append(Outcome("errors", step.name, step.title, problem))
        self._checks += [replace(self._declared, status="not run", reason=cause)] if self._declared else []
        self.close()

    def close(self) -> None:
        while self._steps:
            self._leave()
        self._settle(None)

    def problem_of(self, test: Listed) -> Problem | None:
        """A test's own problem, or that of its class's or module's fixture."""
        if test.key[0] in self.wrong:
            return self.wrong[test.key[0]]
        fixtures = ((_FIXTURE.fullmatch(name), problem) for name, problem in self.wrong.items())
        return next((problem for match, problem in fixtures if match and match[2] in test.scopes), None)

    @property
    def exit_code(self) -> int:
        if self.signal:
            return 128 + self.signal  # as a shell reports it
        if self.wrong:
            return FAILURE
        return SUCCESS if self.report.tests or self.outcomes else NO_TESTS

    def _step(self) -> Step:
        return self._steps[-1] if self._steps else Step(WHOLE_RUN, WHOLE_RUN)

    def _add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if outcome.problem:
            self.report.add_problem(outcome.problem)
            self.wrong.setdefault(outcome.test, outcome.problem)
        if (fixture := _FIXTURE.fullmatch(outcome.test)) and fixture[1] == "setUp":
            barred = [key for key, test in self.waiting.items() if fixture[2] in test.scopes]
            for key in barred:
                del self.waiting[key]
            self.report.unreached += [name for name, _ in barred if outcome.problem]

    def _leave(self) -> None:
        step = self._steps.pop() if self._steps else None
        self._settle(step.name if step else None)
        if step and step.test:
            self.after_test(len(self.listed or ()))

    def _settle(self, name: str | None) -> None:
        for check in self._checks:
            expected = check.status == "failed" and name not in self.wrong
            self.report.checks[replace(check, expected=expected)] += 1
        self._checks, self._declared = [], None
