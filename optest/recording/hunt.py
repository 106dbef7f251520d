"""The hunt for flaky tests: the same suite under one seed after another."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from optest.recording.exits import FAILURE, NO_TESTS, SUCCESS
from optest.recording.ledger import Ledger
from optest.report.table import History, Report

# Seconds between redrawings of the bar, on a terminal and in a log.
REFRESH, LOG_REFRESH = 0.1, 10.0


def hunt(
    seeds: range,
    run: Callable[[Ledger, Report], None],
    replay: Callable[[int], str],
    *,
    failfast: bool,
    quiet: bool,
) -> tuple[Report, int]:
    """The report and the exit code.

    ``run`` fills one seed's ledger, given the report so far. It gives each seed a process of its own, which
    so starts as its replay would: with no op that an earlier seed registered, and no state of Hypothesis.
    ``replay`` gives the command for all the tests under a seed.
    """
    report, codes = Report(), list[int]()
    histories: dict[str, History] = {}
    tests: set[str] = set()
    reached: set[tuple[str, int]] = set()
    bars: list[Callable[[], object]] = []
    with ExitStack() as stack:

        def advance(count: int) -> None:
            if not bars:  # only a worker knows how many tests there are
                bars.append(stack.enter_context(_progress(count, len(seeds), quiet)))
            bars[0]()

        for seed in seeds:
            run(ledger := Ledger(seed, advance), report)
            report.absorb(ledger.report)
            tests |= {name for name, _ in ledger.listed or ()}
            for history in _histories(ledger, replay):
                histories[history.test] = _joined(histories.get(history.test), history)
                reached.add((history.test, seed))
            codes.append(ledger.exit_code)
            if ledger.signal or codes[-1] == NO_TESTS or (failfast and codes[-1] == FAILURE):
                break
    finished = report.seeds[:-1] if report.stopped else report.seeds
    # An import or the whole run has no outcome when it goes well.
    for name in histories.keys() - tests:
        right = tuple(seed for seed in finished if seed not in histories[name].wrong)
        histories[name] = replace(histories[name], right=right)
    for name in histories.keys() & tests:
        missed = tuple(seed for seed in finished if (name, seed) not in reached)
        histories[name] = replace(histories[name], missed=missed)
    if report.stopped:
        report.stopped += f", under seed {report.seeds[-1]}"
    report.tests, report.histories = len(tests), list(histories.values())
    report.unreached = [name for name in dict.fromkeys(report.unreached) if name not in histories]
    worst = next((code for code in (FAILURE, SUCCESS) if code in codes), NO_TESTS)
    return report, codes[-1] if report.stopped else worst


def _histories(ledger: Ledger, replay: Callable[[int], str]) -> Iterator[History]:
    """One seed's. A test that the run did not get through has none."""
    right = {outcome.test for outcome in ledger.outcomes if outcome.kind in ("passed", "expectedFailures")}
    skipped = {outcome.test for outcome in ledger.outcomes if outcome.kind == "skipped"}
    unclaimed, seed = {id(problem): problem for problem in ledger.wrong.values()}, (ledger.seed,)
    for name, test in {key[0]: test for key, test in (ledger.listed or {}).items()}.items():
        if problem := ledger.problem_of(test):
            unclaimed.pop(id(problem), None)
            yield History(name, (), seed, problem.message, test.replay)
        elif name in right or name in skipped or not (ledger.signal or test.key in ledger.waiting):
            yield History(name, seed * (name in right), (), "", test.replay)
    for problem in unclaimed.values():
        yield History(problem.test, (), seed, problem.message, replay(ledger.seed))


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
    tqdm.monitor_interval = 0  # no thread, as each seed forks
    refresh = REFRESH if stream.isatty() else LOG_REFRESH
    with tqdm(
        total=tests * seeds, desc=f"{seeds} seeds", unit="test", file=stream, mininterval=refresh
    ) as bar:
        yield bar.update
