"""A unittest result that shows progress, and tells the supervisor what each test and check found."""

from __future__ import annotations

import sys
import traceback
import unittest
from contextlib import suppress
from typing import Any

from optest.cli.events import Checked, Declared, Key, Kind, Left, Log, NoGradient, Outcome, Step, Timed
from optest.cli.steps import begin
from optest.compat.adapting import adapted
from optest.compat.helpers import no_gradient_reason
from optest.core.errors import text_of
from optest.core.fatal import tolerated
from optest.core.result import Status
from optest.report import journal
from optest.report.details import detail_of
from optest.report.html_heat_map import HeatMap, heat_map
from optest.report.table import OUTSIDE_CHECKS, Check, Problem

__unittest = True


class Recorder(unittest.TextTestResult):
    log: Log
    keys: dict[int, list[Key]]  # by the ``id`` of each test object, which a suite may hold twice
    maps_left: int

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._undeclared: unittest.TestCase | None = None
        self._signals: list[Exception | None] = []
        self._maps: list[tuple[Exception | None, HeatMap]] = []

    def began(self) -> None:
        """By its first check a test has said which op it is about."""
        test, self._undeclared = self._undeclared, None
        if test and (check := _declared(test, "failed")):
            self.log.write(Declared(check))

    def note(self, entry: journal.Entry) -> None:
        # A result holds on to its arrays and kernels, so only its words are kept.
        result = entry.result
        check = Check(result.op, result.dtype, result.implementation, result.status, result.not_run or "")
        self.log.write(Checked(check, str(entry.signal) if check.status == "weak" else "", detail_of(result)))
        self._signals.append(entry.signal)
        # The map may call the kernels, so it is made while the test is still set up.
        error_map = result.failure.error_map if result.failure else None
        if error_map and self.maps_left > 0:
            with tolerated():
                self._maps += [(entry.signal, drawn) for drawn in [heat_map(result, error_map())] if drawn]

    def startTest(self, test: unittest.TestCase) -> None:
        keys = self.keys.get(id(test))
        key, reason = keys.pop(0) if keys else (test.id(), 0), no_gradient_reason(type(test))
        begin(self.log, Step(test.id(), self.getDescription(test), test=key))
        if reason:
            self.log.write(NoGradient(f"{type(test).__module__}.{type(test).__name__}", str(reason)))
        self._undeclared, self._signals, self._maps = test, [], []
        super().startTest(test)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        self._undeclared, self._signals, self._maps = None, [], []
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
        if check := _declared(test, "not run", f"skipped: {reason}"):
            self.log.write(Checked(check))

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
        ours = any(_reports(error, signal) for signal in self._signals)
        maps = tuple(drawn for signal, drawn in self._maps if _reports(error, signal))
        self.maps_left -= len(maps)
        message = text_of(error) if ours else message_of(error)
        self._outcome(kind, test, part, Problem(part.id(), message, trace, maps))
        if not ours and (check := _declared(test, "failed")):
            self.log.write(Checked(check))


def message_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {text_of(error)}".removesuffix(": ")


def traceback_of(error: BaseException) -> str:
    """The user's frames, and no more of the exception than its text."""
    frames = [
        pair for pair in traceback.walk_tb(error.__traceback__) if "__unittest" not in pair[0].f_globals
    ]
    lines = traceback.StackSummary.extract(iter(frames)).format()
    return "".join(["Traceback (most recent call last):\n"] * bool(lines) + [*lines, message_of(error), "\n"])


def _declared(test: unittest.TestCase, status: Status, reason: str = "") -> Check | None:
    """A place in the table for a test that ends outside a check, if it says which op it is about."""
    op, dtype = None, "unknown"
    with suppress(Exception):  # declared wrongly, or not yet in full
        op = getattr(test, "op_type", None)
        dtype = adapted(test, {}).call.sample.dtype.name
    return None if op is None else Check(str(getattr(op, "name", op)), dtype, OUTSIDE_CHECKS, status, reason)


def _reports(error: BaseException, signal: Exception | None) -> bool:
    """Whether a test ended with a check's signal, or caught it and passed it on, as a cause or as text."""
    if signal is None:
        return False
    return signal is error or signal is error.__cause__ or str(signal) in text_of(error)
