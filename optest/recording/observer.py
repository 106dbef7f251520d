"""Turns what a test's checks found into events, and tells a check's failure from any other."""

from __future__ import annotations

import unittest
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from optest.compat.adapting import adapted
from optest.compat.helpers import no_gradient_reason
from optest.core.errors import text_of
from optest.core.fatal import tolerated
from optest.core.result import Status
from optest.recording.events import Checked, Declared, Event, NoGradient
from optest.report import journal
from optest.report.details import detail_of
from optest.report.html_heat_map import HeatMap, heat_map
from optest.report.table import MOST_HEAT_MAPS, OUTSIDE_CHECKS, Check, Problem


class Observer:
    """Follows one test at a time. ``test`` is None for one that is no ``TestCase``."""

    def __init__(self, write: Callable[[Event], None], maps: int) -> None:
        """``maps`` is how many heat maps to make in all."""
        self.write, self.maps_left = write, maps
        self._signals: list[Exception] = []
        # A test that shrinks its input fails many times, and reports the last.
        self._maps: deque[tuple[Exception, HeatMap]] = deque(maxlen=MOST_HEAT_MAPS)

    def meet(self, cls: type) -> None:
        if reason := no_gradient_reason(cls):
            self.write(NoGradient(f"{cls.__module__}.{cls.__name__}", str(reason)))

    def declare(self, test: unittest.TestCase) -> None:
        if check := _declared(test, "failed"):
            self.write(Declared(check))

    def note(self, entry: journal.Entry) -> None:
        # A result holds on to its arrays and kernels, so only its words are kept.
        result, signal = entry.result, entry.signal
        check = Check(result.op, result.dtype, result.implementation, result.status, result.not_run or "")
        self.write(Checked(check, str(signal) if check.status == "weak" else "", detail_of(result)))
        if signal is None:
            return
        self._signals.append(signal)
        # The map may call the kernels, so it is made while the test is still set up.
        error_map = result.failure.error_map if result.failure else None
        if error_map and self.maps_left > 0:
            with tolerated():
                self._maps += [(signal, drawn) for drawn in [heat_map(result, error_map())] if drawn]

    def skipped(self, test: unittest.TestCase | None, reason: str) -> None:
        if check := _declared(test, "not run", f"skipped: {reason}"):
            self.write(Checked(check))

    def problem(self, test: unittest.TestCase | None, name: str, error: BaseException, trace: str) -> Problem:
        """``name`` is that of the test, or of its part that raised ``error``."""
        reported = _reported(error, self._signals)
        maps = tuple(drawn for signal, drawn in self._maps if signal in reported)
        self.maps_left -= len(maps)
        if not reported and (check := _declared(test, "failed")):
            self.write(Checked(check))
        return Problem(name, _described(error, bool(reported)), trace, maps)

    def leave(self) -> None:
        """A signal's traceback holds the test's arrays."""
        self._signals.clear()
        self._maps.clear()


def message_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {text_of(error)}".removesuffix(": ")


def _described(error: BaseException, is_ours: bool) -> str:
    """With its notes, where Hypothesis gives its example, and with each error of a group."""
    notes = getattr(error, "__notes__", ())
    lines = [text_of(error) if is_ours else message_of(error), *(n for n in notes if isinstance(n, str))]
    return "\n".join([*lines, *(_described(member, is_ours) for member in _members(error))])


def _members(error: BaseException) -> list[BaseException]:
    """Of an exception group. On Python 3.10 that is a class of another package."""
    members = getattr(error, "exceptions", ())
    return [m for m in members if isinstance(m, BaseException)] if isinstance(members, tuple) else []


def _reported(error: BaseException, signals: list[Exception]) -> list[Exception]:
    """The checks' signals that a test ended with, or caught and passed on, as a cause or as text."""
    if members := _members(error):
        return [signal for member in members for signal in _reported(member, signals)]
    raised, text = [s for s in signals if s is error or s is error.__cause__], text_of(error)
    return raised or [signal for signal in signals if str(signal) in text]


def _declared(test: unittest.TestCase | None, status: Status, reason: str = "") -> Check | None:
    """A place in the table for a test that ends outside a check, if it says which op it is about."""
    op, dtype = None, "unknown"
    with suppress(Exception):  # declared wrongly, or not yet in full
        if test and (op := getattr(test, "op_type", None)) is not None:
            dtype = adapted(test, {}).call.sample.dtype.name
    return None if op is None else Check(str(getattr(op, "name", op)), dtype, OUTSIDE_CHECKS, status, reason)
