"""``--optest-seeds``: pytest runs the first seed as usual, and is started again for each further one."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from optest.pytest_plugin.news import News, relayed
from optest.pytest_plugin.reader import Reader
from optest.recording.exits import CTRL_C, Exit
from optest.recording.hunt import REFRESH, hunt
from optest.recording.ledger import WHOLE_RUN, Ledger
from optest.report.replay import command
from optest.report.table import Report

# Of the output of a process that ended badly.
LAST_LINES = 60


def under_seeds(
    config: pytest.Config, seed: int, first: Sequence[News], environment: Mapping[str, str]
) -> Report:
    """A test's first failure under a further seed is also handed to pytest, and so fails the run."""
    failures: dict[str, tuple[int, list[Any]]] = {}

    def run(ledger: Ledger, so_far: Report) -> None:
        reader = Reader(ledger)
        if ledger.seed == seed:
            reader.read(first)
        else:
            _run_again(config, environment, reader)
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
        for each in reports * (failed_at != seed):
            each.sections.append(("optest", f"This is the test's first failure, under seed {failed_at}."))
            if each.when == "collect":
                config.hook.pytest_collectreport(report=each)
            elif each.when != "call" or not each.passed:  # the first seed has counted the passes
                config.hook.pytest_runtest_logreport(report=each)
    return report


def _run_again(config: pytest.Config, environment: Mapping[str, str], reader: Reader) -> None:
    """When a test crashes its process, another takes up the rest."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "news").open("w+b") as news:
        ours = [f"--optest-further-seed={reader.ledger.seed}", f"--optest-relay={news.name}"]
        line = [sys.executable, "-m", "pytest", *ours, *map(str, config.invocation_params.args)]
        output = Path(folder, "output")
        while True:
            done = reader.ledger.report.tests
            with output.open("wb") as printed:
                process = subprocess.Popen(
                    line,
                    cwd=config.invocation_params.dir,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=printed,
                    stderr=printed,
                )
            try:
                _follow(process, partial(relayed, config, news), reader)
            except KeyboardInterrupt:
                reader.stopped = CTRL_C
                return
            # Only the user stops the hunt. What made pytest stop is a failure under this seed.
            reader.stopped = ""
            if not _is_explained(reader, process.returncode):
                lines = output.read_text(errors="replace").splitlines()[-LAST_LINES:]
                _blame(reader, "\n".join([str(Exit(process.returncode)), *lines]))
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
    """Whether what was reported accounts for the exit code."""
    after_failures = (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
    return reader.has_ended and (code in after_failures if reader.failed else code == pytest.ExitCode.OK)


def _blame(reader: Reader, text: str) -> None:
    for name in list(reader.running) or [WHOLE_RUN]:
        place = (name.partition("::")[0], None, name.partition("::")[2] or name)
        # xdist reports a crashed worker with the same word for its phase.
        reader.take("report", pytest.TestReport(name, place, {}, "failed", text, "???"))  # type: ignore[arg-type]
