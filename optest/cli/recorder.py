"""A unittest result that shows progress, and tells the supervisor what each test and check found."""

from __future__ import annotations

import sys
import traceback
import unittest
from typing import Any

from optest.cli.steps import begin
from optest.recording.events import Event, Key, Kind, Left, Outcome, Step, Timed
from optest.recording.log import Log
from optest.recording.observer import Observer, message_of
from optest.report.table import Problem

__unittest = True


class Recorder(unittest.TextTestResult):
    log: Log[Event]
    keys: dict[int, list[Key]]  # by the ``id`` of each test object, which a suite may hold twice
    observer: Observer
    _undeclared: unittest.TestCase | None = None

    def began(self) -> None:
        """By its first check a test has said which op it is about."""
        test, self._undeclared = self._undeclared, None
        if test:
            self.observer.declare(test)

    def startTest(self, test: unittest.TestCase) -> None:
        keys = self.keys.get(id(test))
        key = keys.pop(0) if keys else (test.id(), 0)
        begin(self.log, Step(test.id(), self.getDescription(test), test=key))
        self.observer.meet(type(test))
        self._undeclared = test
        super().startTest(test)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        self._undeclared = None
        self.observer.leave()
        # unittest stops a test also when Ctrl-C is on its way out of it.
        if sys.exc_info()[1] is None:
            self.log.write(Left())

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._outcome("passed", test, test)
        super().addSuccess(test)

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        if not issubclass(err[0], Exception):  # sys.exit is not the failure that was expected
            return self.addError(test, err)
        self._outcome("expectedFailures", test, test)
        super().addExpectedFailure(test, err)

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        super().addFailure(test, err)
        self._problem("failures", test, test, err[1], self.failures[-1][1])

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        super().addError(test, err)
        self._problem("errors", test, test, err[1], self.errors[-1][1])

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        super().addSubTest(test, subtest, err)
        if err is not None:
            kind: Kind = "failures" if issubclass(err[0], test.failureException) else "errors"
            self._problem(kind, test, subtest, err[1], getattr(self, kind)[-1][1])

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        super().addUnexpectedSuccess(test)
        error = AssertionError("it is marked as an expected failure, but passed")
        self._problem("unexpectedSuccesses", test, test, error, "")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        super().addSkip(test, reason)
        self._outcome("skipped", test, test)
        self.observer.skipped(test, reason)

    def addDuration(self, test: unittest.TestCase, elapsed: float) -> None:
        self.log.write(Timed(str(test), elapsed))

    def _exc_info_to_string(self, err: Any, test: unittest.TestCase) -> str:
        try:
            return super()._exc_info_to_string(err, test)  # type: ignore[misc,no-any-return]
        except (Exception, SystemExit):  # the exception, or with --locals a variable, cannot be printed
            return traceback_of(err[1])

    def _outcome(self, kind: Kind, test: Any, part: Any, problem: Problem | None = None) -> None:
        self.log.write(Outcome(kind, test.id(), self.getDescription(part), problem))

    def _problem(self, kind: Kind, test: Any, part: Any, error: BaseException, trace: str) -> None:
        self._outcome(kind, test, part, self.observer.problem(test, part.id(), error, trace))


def traceback_of(error: BaseException) -> str:
    """The user's frames, and no more of the exception than its text."""
    frames = [
        pair for pair in traceback.walk_tb(error.__traceback__) if "__unittest" not in pair[0].f_globals
    ]
    lines = traceback.StackSummary.extract(iter(frames)).format()
    return "".join(["Traceback (most recent call last):\n"] * bool(lines) + [*lines, message_of(error), "\n"])
