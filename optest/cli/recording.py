"""A unittest result that also notes what each test's checks found."""

from __future__ import annotations

import io
import re
import sys
import unittest
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from optest.cli.exits import FAILURE, NO_TESTS, SUCCESS
from optest.compat.adapting import adapted
from optest.compat.helpers import no_gradient_reason
from optest.core.result import Status
from optest.declare.declaration import Declaration
from optest.report import journal
from optest.report.html_heat_map import HeatMap, heat_map
from optest.report.table import OUTSIDE_CHECKS, Check, Problem, Report

__unittest = True


class Recorder(unittest.TextTestResult):
    """Adds to ``report``. Afterwards ``wrong`` has the first problem of each test or fixture that failed."""

    report: Report
    wants_maps: bool
    after_test: Callable[[], object]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.wrong: dict[str, Problem] = {}
        self.right: set[str] = set()
        self._checks: list[tuple[Check, Exception | None]] = []
        self._maps: list[tuple[Exception | None, HeatMap]] = []

    def note(self, entry: journal.Entry) -> None:
        # A result holds on to its arrays and kernels, so only its words are kept.
        result = entry.result
        check = Check(result.op, result.dtype, result.implementation, result.status, result.not_run or "")
        self._checks.append((check, entry.signal))
        # The map may call the kernels, so it is made while the test is still set up.
        error_map = result.failure.error_map if result.failure else None
        if error_map and self.wants_maps and self.report.has_room_for_maps:
            self._maps += [(entry.signal, drawn) for drawn in [heat_map(result, error_map())] if drawn]

    def startTest(self, test: unittest.TestCase) -> None:
        self._settle(None)  # checks made by setUpClass
        super().startTest(test)
        if reason := no_gradient_reason(type(test)):
            self.report.no_gradient[f"{type(test).__module__}.{type(test).__name__}"] = reason

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        self._settle(test)
        self.after_test()

    def stopTestRun(self) -> None:
        super().stopTestRun()
        self._settle(None)

    def addSuccess(self, test: unittest.TestCase) -> None:
        super().addSuccess(test)
        self.right.add(test.id())

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        super().addExpectedFailure(test, err)
        self.right.add(test.id())

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        super().addFailure(test, err)
        self._problem(test, test, err[1], self.failures[-1][1])

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        super().addError(test, err)
        self._problem(test, test, err[1], self.errors[-1][1])

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        super().addSubTest(test, subtest, err)
        if err is not None:
            listed = self.failures if issubclass(err[0], test.failureException) else self.errors
            self._problem(test, subtest, err[1], listed[-1][1])

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        super().addUnexpectedSuccess(test)
        self._problem(test, test, AssertionError("it is marked as an expected failure, but passed"), "")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        super().addSkip(test, reason)
        self._declared(test, "not run", f"skipped: {reason}")

    def problem_of(self, name: str) -> Problem | None:
        """A test's own problem, or that of its class's or module's fixture."""
        if name in self.wrong:
            return self.wrong[name]
        for other, problem in self.wrong.items():
            fixture = re.fullmatch(r"\w+ \((.*)\)", other)  # as in "setUpClass (module.Class)"
            if fixture and name.startswith(f"{fixture[1]}."):
                return problem
        return None

    @property
    def exit_code(self) -> int:
        if not self.wasSuccessful():
            return FAILURE
        return SUCCESS if self.testsRun or self.skipped else NO_TESTS

    def _problem(
        self, test: unittest.TestCase, part: unittest.TestCase, error: BaseException, traceback: str
    ) -> None:
        ours = any(_reports(error, signal) for _, signal in self._checks)
        maps = tuple(drawn for signal, drawn in self._maps if _reports(error, signal))
        message = str(error) if ours else f"{type(error).__name__}: {error}"
        problem = Problem(part.id(), message, traceback, maps)
        self.report.problems.setdefault(problem.test, problem)
        self.wrong.setdefault(test.id(), problem)
        if not ours:
            self._declared(test, "failed")
        if not isinstance(test, unittest.TestCase):  # a fixture, for which stopTest is not called
            self._settle(test)

    def _declared(self, test: unittest.TestCase, status: Status, reason: str = "") -> None:
        """Give a place in the table to a test that ended outside a check, if it says which op it is about."""
        op = getattr(test, "op_type", None)
        if op is None:
            return
        try:
            dtype = adapted(Declaration.of(test), test, {}).call.sample.dtype.name
        except Exception:  # declared wrongly, or not yet in full
            dtype = "unknown"
        check = Check(str(getattr(op, "name", op)), dtype, OUTSIDE_CHECKS, status, reason)
        self._checks.append((check, None))

    def _settle(self, test: unittest.TestCase | None) -> None:
        test_failed = test is not None and test.id() in self.wrong
        for check, signal in self._checks:
            self.report.checks[replace(check, expected=check.status == "failed" and not test_failed)] += 1
            if check.status == "weak":
                self.report.weaknesses[str(signal)] = None
        self._checks, self._maps = [], []


def _reports(error: BaseException, signal: Exception | None) -> bool:
    """Whether a test ended with a check's signal, or caught it and passed it on, as a cause or as text."""
    return signal is not None and (signal in (error, error.__cause__) or str(signal) in str(error))


def record(
    suite: unittest.TestSuite,
    report: Report,
    *,
    wants_maps: bool,
    silent: bool = False,
    after_test: Callable[[], object] = lambda: None,
    **options: Any,
) -> Recorder:
    """Run ``suite`` as unittest would. ``options`` are ``TextTestRunner``'s."""
    recorders: list[Recorder] = []

    def make(*arguments: Any, **keywords: Any) -> Recorder:
        recorder = Recorder(*arguments, **keywords)
        recorder.report, recorder.wants_maps, recorder.after_test = report, wants_maps, after_test
        recorders.append(recorder)
        return recorder

    stream = io.StringIO() if silent else sys.stderr
    warnings = None if sys.warnoptions else "default"
    runner = unittest.TextTestRunner(stream, resultclass=make, warnings=warnings, **options)
    with journal.listening(lambda entry: recorders[0].note(entry)):
        runner.run(suite)
    return recorders[0]
