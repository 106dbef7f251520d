"""The hunt for flaky tests: the same suite under one seed after another."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from optest.cli.exits import FAILURE, INTERRUPTED, NO_TESTS, SUCCESS
from optest.cli.loading import Selection
from optest.cli.rounds import WHOLE_RUN, run_round
from optest.report.table import History, Report

# Seconds between redrawings of the bar, on a terminal and in a log.
REFRESH, LOG_REFRESH = 0.1, 10.0


def hunt(
    selection: Selection, seeds: range, report: Report, *, wants_maps: bool, failfast: bool, quiet: bool
) -> int:
    """Fill ``report``, and give the exit code. After Ctrl-C the report holds the seeds that were finished."""
    histories: dict[str, History] = {}
    codes: list[int] = []
    bars: list[Callable[[], object]] = []
    with ExitStack() as stack:

        def advance(tests: int) -> None:
            if not bars:  # only a round knows how many tests there are
                bars.append(stack.enter_context(_progress(tests, len(seeds), quiet)))
            bars[0]()

        try:
            for seed in seeds:
                found, code = run_round(selection, seed, wants_maps and report.has_room_for_maps, advance)
                report.absorb(found)
                for history in found.histories:
                    histories[history.test] = _joined(histories.get(history.test), history)
                codes.append(code)
                if code == NO_TESTS or (failfast and code == FAILURE):
                    break
        except KeyboardInterrupt:
            codes.append(INTERRUPTED)
    if crashes := histories.get(WHOLE_RUN):
        survived = tuple(seed for seed in report.seeds if seed not in crashes.wrong)
        histories[WHOLE_RUN] = replace(crashes, right=survived)
    report.tests, report.histories = len(histories) - bool(crashes), list(histories.values())
    return next((code for code in (INTERRUPTED, FAILURE, SUCCESS) if code in codes), NO_TESTS)


def _joined(earlier: History | None, later: History) -> History:
    """The message and the replay line are those of the first failure."""
    if earlier is None:
        return later
    shown = later if later.wrong and not earlier.wrong else earlier
    return replace(shown, right=earlier.right + later.right, wrong=earlier.wrong + later.wrong)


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
    tqdm.monitor_interval = 0  # no thread, as each round forks
    refresh = REFRESH if stream.isatty() else LOG_REFRESH
    with tqdm(
        total=tests * seeds, desc=f"{seeds} seeds", unit="test", file=stream, mininterval=refresh
    ) as bar:
        yield bar.update
