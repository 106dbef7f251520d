"""pytest's news into the events of a ledger."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from optest.pytest_plugin.news import News, Topic
from optest.pytest_plugin.recorder import findings_of
from optest.recording.events import Kind, Left, Listed, Loaded, Outcome, Step
from optest.recording.ledger import Ledger
from optest.report.replay import command
from optest.report.table import Problem


class Reader:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # Under xdist the reports of several tests come mixed, and a ledger takes one test at a time.
        self.running: dict[str, list[Any]] = {}
        self.failed: list[list[Any]] = []  # all the reports of each test that failed
        self.stopped, self.has_ended = "", False

    def read(self, news: Iterable[News]) -> None:
        for topic, value in news:
            self.take(topic, value)

    def take(self, topic: Topic, value: Any) -> None:
        if topic == "collected":
            if self.ledger.listed is None:  # each xdist worker lists the same tests
                self.ledger.take(Loaded(tuple(map(self._listed, value)), {}))
        elif topic == "started":
            self.running.setdefault(value, [])
        elif topic == "stopped":
            self.stopped = value
        elif topic == "ended":
            self.has_ended = True
        else:
            self.running.setdefault(value.nodeid, []).append(value)
            if value.when not in ("setup", "call"):  # also a crash, or an error in collection
                self._enter(value.nodeid)
                self.ledger.take(Left())

    def close(self) -> None:
        for name in list(self.running):
            self._enter(name)
        if self.stopped:
            self.ledger.interrupt(signal.SIGINT, self.stopped, "")
        self.ledger.close()
        self.ledger.report.unreached += [name for name, _ in self.ledger.waiting]

    def _listed(self, name: str) -> Listed:
        """Once the test is set up, it gives a replay line that holds in any folder."""
        return Listed((name, 0), replay=command(["-m", "pytest", name], seed=self.ledger.seed))

    def _enter(self, name: str) -> None:
        reports, key = self.running.pop(name), (name, 0)
        self.ledger.take(Step(name, name, test=key if key in (self.ledger.listed or ()) else None))
        for report in reports:
            findings = findings_of(report)
            for event in findings.events:
                self.ledger.take(event)
            if kind := _kind(report):
                problem = _problem(report, findings.problem) if kind == "failures" else None
                self.ledger.take(Outcome(kind, name, name, problem))
        if any(report.failed for report in reports):
            self.failed.append(reports)


def _kind(report: Any) -> Kind | None:
    """Any other outcome is a failure, such as that of a test which a plugin then runs again."""
    if report.passed:
        return "passed" if report.when == "call" else None
    if report.skipped:
        return "expectedFailures" if hasattr(report, "wasxfail") else "skipped"
    return "failures"


def _problem(report: Any, found: Problem | None) -> Problem:
    """A worker has described it if optest was loaded there, and the worker survived."""
    trace, crash = report.longreprtext, getattr(report.longrepr, "reprcrash", None)
    found = found or (Problem("", crash.message, trace) if crash else Problem("", trace, ""))
    part = " (teardown)" * (report.when == "teardown")
    if hasattr(report, "context"):  # of a subtest
        part = report.head_line.removeprefix(report.location[2])
    return replace(found, test=report.nodeid + part, traceback="" if trace == found.message else trace)
