"""The hunt for flaky tests: the same suite under one seed after another."""

from __future__ import annotations

import io
import os
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field

from optest.cli.exits import FAILURE, INTERRUPTED, NO_TESTS, SUCCESS
from optest.cli.loading import Selection, each_test
from optest.cli.recording import record
from optest.report.table import History, Report

# Seconds between redrawings of the bar, on a terminal and in a log.
REFRESH, LOG_REFRESH = 0.1, 10.0


@dataclass
class _Tally:
    replays: Callable[[int], str]
    right: list[int] = field(default_factory=list)
    wrong: list[int] = field(default_factory=list)
    message: str = ""

    def history(self, name: str, first_seed: int) -> History:
        seed = (self.wrong or self.right or [first_seed])[0]
        return History(name, tuple(self.right), tuple(self.wrong), self.message, self.replays(seed))


def hunt(
    selection: Selection, seeds: range, report: Report, *, wants_maps: bool, failfast: bool, quiet: bool
) -> int:
    """Fill ``report``, and give the exit code. After Ctrl-C the report holds the seeds that were finished."""
    tallies: dict[str, _Tally] = {}
    codes = []
    try:
        first = selection.load()
        with _progress(first.countTestCases(), len(seeds), quiet) as advance:
            for seed in seeds:
                # The tests' own output, and their warnings, would come once for each seed.
                with _seed(seed), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    suite = first if seed == seeds[0] else selection.load()
                    for test in each_test(suite):
                        tallies.setdefault(test.id(), _Tally(_replays(selection, test)))
                    result = record(suite, report, wants_maps=wants_maps, silent=True, after_test=advance)
                if result.shouldStop:
                    raise KeyboardInterrupt
                for name, tally in tallies.items():
                    if problem := result.problem_of(name):
                        tally.wrong.append(seed)
                        tally.message = tally.message or problem.message
                    elif name in result.right:
                        tally.right.append(seed)
                report.seeds.append(seed)
                codes.append(result.exit_code)
                if codes[-1] == NO_TESTS or (failfast and codes[-1] == FAILURE):
                    break
    except KeyboardInterrupt:
        codes.append(INTERRUPTED)
    report.tests = len(tallies)
    if report.seeds:
        report.histories = [tally.history(name, seeds[0]) for name, tally in tallies.items()]
    return next((code for code in (INTERRUPTED, FAILURE, SUCCESS) if code in codes), NO_TESTS)


def _replays(selection: Selection, test: unittest.TestCase) -> Callable[[int], str]:
    # Not the test itself, which would keep its arrays alive to the end.
    cls, method = type(test), test._testMethodName
    return lambda seed: selection.replay(cls, method, seed)


@contextmanager
def _seed(seed: int) -> Iterator[None]:
    before = os.environ.get("OPTEST_SEED")
    os.environ["OPTEST_SEED"] = str(seed)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("OPTEST_SEED", None)
        else:
            os.environ["OPTEST_SEED"] = before


@contextmanager
def _progress(tests: int, seeds: int, quiet: bool) -> Iterator[Callable[[], object]]:
    """Gives the function to call after each test."""
    stream, done = sys.stderr, 0

    def line() -> None:
        nonlocal done
        done += 1
        if not quiet and tests and done % tests == 0:
            print(f"{done // tests} of {seeds} seeds", file=stream, flush=True)

    try:
        from tqdm import tqdm
    except ImportError:
        tqdm = None
    if tqdm is None or quiet or not tests:
        yield line
        return
    refresh = REFRESH if stream.isatty() else LOG_REFRESH
    with tqdm(
        total=tests * seeds, desc=f"{seeds} seeds", unit="test", file=stream, mininterval=refresh
    ) as bar:
        yield bar.update
