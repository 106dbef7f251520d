"""Where the tests run: attaches what their checks found to pytest's reports, which xdist passes on."""

from __future__ import annotations

import base64
import pickle
import sys
import unittest
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from optest.report import journal

if TYPE_CHECKING:
    from optest.recording.events import Event
    from optest.recording.observer import Observer
    from optest.report.table import Problem

# The attribute of a report. It holds text, since other plugins write reports as JSON.
_ATTRIBUTE = "optest_findings"


@dataclass(frozen=True)
class Findings:
    """Of one phase of a test, or of one subtest."""

    events: tuple[Event, ...] = ()
    problem: Problem | None = None


def findings_of(report: Any) -> Findings:
    text = getattr(report, _ATTRIBUTE, None)
    found: Findings = pickle.loads(base64.b64decode(text)) if text else Findings()
    return found


def has_findings(report: Any) -> bool:
    return hasattr(report, _ATTRIBUTE)


class Recorder:
    def __init__(self, *, has_page: bool, is_hunt: bool) -> None:
        self.has_page, self.is_hunt = has_page, is_hunt
        self.events: list[Event] = []

    @cached_property
    def observer(self) -> Observer:
        from optest.recording.observer import Observer
        from optest.report.table import MOST_HEAT_MAPS

        return Observer(self.events.append, MOST_HEAT_MAPS if self.has_page else 0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        with journal.listening(lambda entry: self.observer.note(entry)):
            yield

    # The outermost, so that it sees what unittest's outcome and xfail have made of the report.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        made = yield
        can_check = "optest.report.signals" in sys.modules
        if made.excinfo or not (can_check or self.is_hunt):
            return
        report, problem = made.get_result(), None
        if call.when == "setup":
            self._begin(item)
        if report.failed and call.excinfo:
            problem = self.observer.problem(_case(item), item.nodeid, call.excinfo.value, "")
        elif report.skipped and isinstance(report.longrepr, tuple):  # an xfail has a traceback there
            self.observer.skipped(_case(item), report.longrepr[-1].removeprefix("Skipped: "))
        if self.events or problem:
            packed = pickle.dumps(Findings(tuple(self.events), problem))
            setattr(report, _ATTRIBUTE, base64.b64encode(packed).decode())
            self.events.clear()
        if call.when == "teardown":
            self.observer.leave()

    def _begin(self, item: pytest.Item) -> None:
        from optest.recording.events import Listed
        from optest.report.replay import command_for_item

        if cls := getattr(item, "cls", None):
            self.observer.meet(cls)
        if self.is_hunt:
            self.events.append(Listed((item.nodeid, 0), replay=command_for_item(item)))


def _case(item: pytest.Item) -> unittest.TestCase | None:
    instance = getattr(item, "instance", None)
    return instance if isinstance(instance, unittest.TestCase) else None
