"""``--optest-seeds``: pytest runs the first seed as usual, and is started again for each further one."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from optest.pytest_plugin.news import News, relayed
from optest.pytest_plugin.reader import Reader
from optest.pytest_plugin.start import Start
from optest.recording.exits import CTRL_C, Exit
from optest.recording.hunt import REFRESH, hunt
from optest.recording.ledger import WHOLE_RUN, Ledger
from optest.recording.log import Log
from optest.report.replay import command
from optest.report.table import Report

# Of the output of a process that ended badly.
LAST_LINES = 60
_BOOT = """
import os, sys
sys.path[:], sys.argv[:] = sys.argv[1].split(os.pathsep), sys.argv[2:]
import pytest
sys.exit(pytest.main())
"""


def under_seeds(config: pytest.Config, seed: int, first: Sequence[News], start: Start) -> Report:
    """A test's first failure under a further seed is also handed to pytest, and so fails the run."""
    failures: dict[str, tuple[int, list[Any]]] = {}

    def run(ledger: Ledger, so_far: Report) -> None:
        reader = Reader(ledger)
        if ledger.seed == seed:
            reader.read(first)
        else:
            _run_again(config, start, reader)
        reader.close()
        for reports in reader.failed:
            failures.setdefault(reports[0].nodeid, (ledger.seed, reports))

    def replay(seed: int) -> str:
        arguments = [*map(str, config.invocation_params.args)]
        at = arguments.index("--") if "--" in arguments else len(arguments)
        chosen = [f"--optest-seed={seed}", "--optest-seeds=1"]
        return command(["-m", "pytest", *arguments[:at], *chosen, *arguments[at:]], seed=seed)

    seeds, quiet = range(seed, seed + config.option.optest_seeds), config.getoption("verbose", 0) < 0
    report, _ = hunt(seeds, run, replay, failfast=config.option.maxfail == 1, quiet=quiet)
    for failed_at, reports in failures.values():
        if failed_at != seed:
            _hand_over(config, reports, failed_at)
    return report


def _hand_over(config: pytest.Config, reports: Sequence[Any], seed: int) -> None:
    for report in reports:
        report.sections.append(("optest", f"This is the test's first failure, under seed {seed}."))
        if report.when == "collect":
            config.hook.pytest_collectreport(report=report)
        elif report.when != "call" or not report.passed:  # the first seed has counted the passes
            config.hook.pytest_runtest_logreport(report=report)


def _run_again(config: pytest.Config, start: Start, reader: Reader) -> None:
    """When a test crashes its process, another takes up the rest."""
    with tempfile.TemporaryDirectory(prefix="optest-", ignore_cleanup_errors=True) as folder:
        output, news = Path(folder, "output"), Log[str](str(Path(folder, "news")))
        Path(news.path).touch()
        ours = [f"--optest-further-seed={reader.ledger.seed}", f"--optest-relay={news.path}"]
        line = [sys.executable, "-c", _BOOT, os.pathsep.join(start.path), start.program, *ours]
        line += map(str, config.invocation_params.args)
        while True:
            done = reader.ledger.report.tests
            with output.open("wb") as printed:
                process = subprocess.Popen(
                    line,
                    cwd=config.invocation_params.dir,
                    env=start.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=printed,
                    stderr=printed,
                )
            try:
                _follow(process, partial(relayed, config, news), reader)
            except KeyboardInterrupt:
                reader.stopped = CTRL_C
                return
            if not _is_explained(reader, process.returncode):
                lines = output.read_text(errors="replace").splitlines()[-LAST_LINES:]
                _blame(reader, "\n".join([str(Exit(process.returncode)), *lines]))
            reader.stopped = ""  # only the user stops the hunt
            is_stuck = reader.ledger.report.tests == done
            if reader.has_ended or is_stuck or not reader.ledger.waiting or config.option.maxfail == 1:
                return


def _follow(process: subprocess.Popen[bytes], fresh: Callable[[], Iterable[News]], reader: Reader) -> None:
    with process:
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(REFRESH)
                reader.read(fresh())
        finally:
            process.kill()


def _is_explained(reader: Reader, code: int) -> bool:
    """Whether the run has ended in order: with its failures reported, or with none and not cut short."""
    if not reader.has_ended:
        return False
    if reader.failed:
        return code in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
    return code == pytest.ExitCode.OK and not reader.stopped


def _blame(reader: Reader, text: str) -> None:
    for name in list(reader.running) or [WHOLE_RUN]:
        place = (name.partition("::")[0], None, name.partition("::")[2] or name)
        # xdist reports a crashed worker with the same word for its phase.
        reader.take("report", pytest.TestReport(name, place, {}, "failed", text, "???"))  # type: ignore[arg-type]
