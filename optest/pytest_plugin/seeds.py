"""``--optest-seeds``: pytest runs the first seed as usual, and is started again for each further one."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
    arguments = [*map(str, config.invocation_params.args)]

    def run(ledger: Ledger, so_far: Report) -> None:
        reader = Reader(ledger)
        if ledger.seed == seed:
            for news in first:
                reader.take(*news)
        else:
            _run_again(config, arguments, environment, reader)
        reader.close()
        for reports in reader.failed:
            failures.setdefault(reports[0].nodeid, (ledger.seed, reports))

    def replay(seed: int) -> str:
        at = arguments.index("--") if "--" in arguments else len(arguments)
        chosen = [f"--optest-seed={seed}", "--optest-seeds=1"]
        return command(["-m", "pytest", *arguments[:at], *chosen, *arguments[at:]], seed=seed)

    seeds, options = range(seed, seed + config.option.optest_seeds), config.option
    report, _ = hunt(
        seeds, run, replay, failfast=options.maxfail == 1, quiet=getattr(options, "verbose", 0) < 0
    )
    for failed_at, reports in failures.values():
        for each in reports * (failed_at != seed):
            each.sections.append(("optest", f"This is the test's first failure, under seed {failed_at}."))
            if each.when == "collect":
                config.hook.pytest_collectreport(report=each)
            elif each.when != "call" or not each.passed:  # the first seed has counted the passes
                config.hook.pytest_runtest_logreport(report=each)
    return report


def _run_again(
    config: pytest.Config, arguments: Sequence[str], environment: Mapping[str, str], reader: Reader
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        relay, output = Path(folder, "news"), Path(folder, "output")
        ours = [f"--optest-further-seed={reader.ledger.seed}", f"--optest-relay={relay}"]
        with (
            relay.open("w+b") as news,
            output.open("wb") as printed,
            subprocess.Popen(
                [sys.executable, "-m", "pytest", *ours, *arguments],
                cwd=config.invocation_params.dir,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
            ) as process,
        ):
            try:
                while process.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(REFRESH)
                    for each in relayed(config, news):
                        reader.take(*each)
            except KeyboardInterrupt:
                reader.stopped = CTRL_C
                return
            finally:
                process.kill()
        # Only the user stops the hunt. What made pytest stop is a failure under this seed.
        reader.stopped = ""
        if not _is_explained(reader, process.returncode):
            lines = output.read_text(errors="replace").splitlines()[-LAST_LINES:]
            _blame(reader, "\n".join([str(Exit(process.returncode)), *lines]))


def _is_explained(reader: Reader, code: int) -> bool:
    """Whether what was reported accounts for the exit code."""
    codes = pytest.ExitCode
    return reader.has_ended and code in (
        (codes.TESTS_FAILED, codes.INTERRUPTED) if reader.failed else (codes.OK,)
    )


def _blame(reader: Reader, text: str) -> None:
    for name in list(reader.running) or [WHOLE_RUN]:
        place = (name.partition("::")[0], None, name.partition("::")[2] or name)
        # xdist reports a crashed worker with the same word for its phase.
        reader.take("report", pytest.TestReport(name, place, {}, "failed", text, "???"))  # type: ignore[arg-type]
