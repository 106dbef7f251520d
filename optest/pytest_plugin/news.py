"""What pytest says of a run, in order. The process of a further seed relays it through a file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import pytest

from optest.recording.exits import CTRL_C
from optest.recording.log import Log

# With the tests' ids, one test's id, a report, the reason for stopping early, and nothing.
Topic: TypeAlias = Literal["collected", "started", "report", "stopped", "ended"]
News: TypeAlias = tuple[Topic, Any]


class Listener:
    def __init__(self, take: Callable[[Topic, Any], None]) -> None:
        self.take = take

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.take("collected", [item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self.take("collected", ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.take("report", report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.take("started", nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.take("report", report)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """pytest stops itself with subclasses of KeyboardInterrupt, as after an error in collection."""
        if excinfo.type is KeyboardInterrupt:
            self.take("stopped", CTRL_C)
        else:
            self.take("stopped", f"stopped by pytest ({excinfo.value})")


class Relay:
    """Writes the news. The debugger, the cache and the run's files belong to the first seed's process."""

    def __init__(self, config: pytest.Config) -> None:
        options = config.option
        self.config, self.log = config, Log[str](options.optest_relay)
        options.usepdb = options.trace = False
        options.xmlpath = options.report_log = None
        options.log_file, options.basetemp = os.devnull, f"{options.optest_relay}.tmp"

    def take(self, topic: Topic, value: Any) -> None:
        if topic == "report":
            value = self.config.hook.pytest_report_to_serializable(config=self.config, report=value)
            value.pop("node", None)  # xdist's handle of a worker
        # As JSON, since a test may attach any object to its report.
        self.log.write(json.dumps([topic, value], default=repr, skipkeys=True))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """After a crash, the file names the tests that this seed's earlier processes began."""
        begun = {value for topic, value in relayed(self.config, self.log) if topic == "started"}
        items[:] = [item for item in items if item.nodeid not in begun]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if cache := getattr(self.config, "cache", None):  # or --last-failed would choose anew for each seed
            cache.set = lambda key, value: None
        self.take("ended", None)


def relayed(config: pytest.Config, log: Log[str]) -> Iterator[News]:
    for topic, value in map(json.loads, log.news()):
        if topic == "report":
            value = config.hook.pytest_report_from_serializable(config=config, data=value)
        yield topic, value
