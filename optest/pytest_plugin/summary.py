"""At the end of pytest's run: the further seeds, the table and the page."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from optest.pytest_plugin.news import News, Topic
from optest.pytest_plugin.recorder import has_findings
from optest.pytest_plugin.start import Start
from optest.recording.exits import CTRL_C, UsageError

if TYPE_CHECKING:
    from optest.report.table import Report

# With these options pytest only lists things, as for an editor, and runs no test.
_LISTINGS = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")


class Summary:
    def __init__(self, config: pytest.Config, start: Start) -> None:
        self.config, self.start = config, start
        self.news: list[News] = []
        self.lines: list[str] = []
        self.title, self.page = "optest", None
        self.is_asked = config.option.optest_html is not None or bool(config.option.optest_seeds)
        if self.is_asked:
            from optest.core.seeding import base_seed
            from optest.recording.page_file import PageFile

            try:
                base_seed()
                if config.option.optest_html is not None:
                    self.page = PageFile(Path(config.option.optest_html), "--optest-html")
            except (UsageError, ValueError) as error:
                raise pytest.UsageError(str(error)) from None

    def take(self, topic: Topic, value: Any) -> None:
        self.news.append((topic, value))

    # Before the JUnit file is written, which is to have the failures of further seeds.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        codes = pytest.ExitCode
        is_listing = any(self.config.getoption(name, False) for name in _LISTINGS)
        if is_listing or session.exitstatus in (codes.USAGE_ERROR, codes.INTERNAL_ERROR):
            return
        if not (self.is_asked or any(has_findings(value) for topic, value in self.news if topic == "report")):
            return
        from optest.core.seeding import base_seed
        from optest.report.html_page import page
        from optest.report.table import OUTSIDE_CHECKS, seeds_text
        from optest.report.table_text import report_text

        try:
            seed = base_seed()
        except ValueError:  # each check has failed with this error
            return
        report = self._report(seed)
        if not self.is_asked and all(check.implementation == OUTSIDE_CHECKS for check in report.checks):
            return
        self.title = f"optest: {seeds_text(report.seeds)}"
        self.lines += filter(None, [report_text(report, brief=self.config.getoption("verbose", 0) < 1)])
        is_lost = self.page and not self.page.write(page(report), self.lines.append)
        if report.stopped.startswith(CTRL_C):
            session.exitstatus = codes.INTERRUPTED
        elif session.exitstatus == codes.OK and (session.testsfailed or is_lost):
            session.exitstatus = codes.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.lines:
            terminalreporter.write_sep("=", self.title)
            terminalreporter.write_line("\n\n".join(self.lines))

    def _report(self, seed: int) -> Report:
        from optest.pytest_plugin.reader import Reader
        from optest.pytest_plugin.seeds import under_seeds
        from optest.recording.ledger import Ledger

        if (self.config.option.optest_seeds or 1) > 1:
            if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
                terminal.write_line("")
                terminal.flush()
            return under_seeds(self.config, seed, self.news, self.start)
        reader = Reader(Ledger(seed))
        reader.read(self.news)
        reader.close()
        return reader.ledger.report
