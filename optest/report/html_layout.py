"""What goes where on the page, and what is left off so that a large run's page stays usable."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optest.core.result import CaseStatus, GridCell, GridRow
from optest.report.details import Detail
from optest.report.html_heat_map import HeatMap
from optest.report.table import STATUSES, Problem, Report, Shown, worst

# With these limits, a page has a few megabytes besides its heat maps and messages.
MOST_FAILURES = 200  # in full. The others get a line each
MOST_LINES = 2000  # of any list
MOST_CHECKS = 300  # in each of the sections of sweeps and of errors
MOST_OF_A_TEST = 8  # of its checks in one place: two for each of four implementations
MOST_CELLS = 1000  # of one grid: a sweep of the default budget, with the shrinking of its faults
CELLS_OF_A_PAGE = 20_000
# A table with more rows would push the failures off the first screen.
MOST_OPEN_ROWS = 16
# A grid that is too large keeps its cells in this order.
CASE_STATUSES: tuple[CaseStatus, ...] = ("failed", "refused", "passed", "left out")


class Entry(NamedTuple):
    """One check on the page."""

    test: str
    detail: Detail
    status: Shown
    grid: Sequence[GridRow]  # as much of it as there is room for

    @property
    def cells_left_off(self) -> int:
        return self.detail.counts.total() - sum(len(row.cells) for row in self.grid)

    def reasons(self, status: CaseStatus) -> dict[str, list[str]]:
        """The cases with that status, by their reason."""
        cases = defaultdict(list)
        for cell in _cells(self.grid):
            if cell.status == status:
                cases[cell.reason].append(cell.words)
        return cases


class Group(NamedTuple):
    entries: Sequence[Entry]
    total: int  # with those that are left off

    @property
    def left_off(self) -> int:
        return self.total - len(self.entries)


class Card(NamedTuple):
    problem: Problem
    reported: Sequence[Entry]  # the checks that its message is about
    others: Group  # its test's other checks

    @property
    def maps(self) -> list[HeatMap]:
        """Each once, as Hypothesis runs its smallest example again. One element makes no picture."""
        distinct = {(heat.title, heat.cells.tobytes()): heat for heat in self.problem.maps}
        return [heat for heat in distinct.values() if heat.cells.size > 1]


@dataclass(frozen=True)
class Layout:
    cards: Sequence[Card]
    further_problems: Sequence[Problem]
    sweeps: Group
    errors: Group


def layout_of(report: Report) -> Layout:
    problems, room = list(report.problems.values()), _Room()
    tests = [_test_of(problem, report.details) for problem in problems]
    rest = {test: list(report.details.get(test, ())) for test in tests}
    # From the last, as a test's subtests fail in the order of their checks.
    reported = [_take_reported(p, rest[test]) for p, test in zip(problems[::-1], tests[::-1], strict=True)]
    first = list(zip(problems, tests, reported[::-1], strict=True))[:MOST_FAILURES]
    entries = [[room.entry(test, detail, "failed") for detail in details] for _, test, details in first]
    cards = []
    for (problem, test, _), own in zip(first, entries, strict=True):
        others = rest.pop(test, [])
        latest = [room.entry(test, detail, detail.status) for detail in others[-MOST_OF_A_TEST:]]
        cards.append(Card(problem, own, Group(latest, len(others))))
    failing = set(tests)
    passing = {test: details for test, details in report.details.items() if test not in failing}
    sweeps, errors = (
        _section({test: [d for d in ds if bool(d.grid) == is_sweep] for test, ds in passing.items()}, room)
        for is_sweep in (True, False)
    )
    return Layout(cards, problems[MOST_FAILURES:], sweeps, errors)


def worst_rows(report: Report) -> dict[tuple[str, str], dict[str, Counter[Shown]]]:
    """Of a long table, the rows that stay in view: those that failed, and then the weak ones."""
    rows = report.rows()
    ranks = {name: min(STATUSES.index(worst(cell)) for cell in row.values()) for name, row in rows.items()}
    bad = sorted((name for name in rows if ranks[name] < STATUSES.index("passed")), key=ranks.__getitem__)
    return {name: rows[name] for name in bad[:MOST_OPEN_ROWS]}


class _Room:
    """Hands out the page's cells to the grids that ask first."""

    def __init__(self) -> None:
        self.cells = CELLS_OF_A_PAGE

    def entry(self, test: str, detail: Detail, status: Shown) -> Entry:
        size = min(detail.counts.total(), MOST_CELLS)
        if size > self.cells:
            return Entry(test, detail, status, ())
        self.cells -= size
        return Entry(test, detail, status, _thinned(detail.grid))


def _test_of(problem: Problem, tests: Container[str]) -> str:
    """A subtest's name is its test's, a space and its parameters."""
    name = problem.test
    while name and name not in tests:
        name = name.rpartition(" ")[0]
    return name or problem.test


def _take_reported(problem: Problem, details: list[Detail]) -> list[Detail]:
    """For each kernel that the problem names, its last failure: Hypothesis ends with the smallest."""
    text = problem.message + problem.traceback
    last = {detail.title: i for i, detail in enumerate(details) if detail.is_reported_in(text)}
    return [details.pop(i) for i in sorted(last.values(), reverse=True)[:MOST_OF_A_TEST]][::-1]


def _section(tests: dict[str, list[Detail]], room: _Room) -> Group:
    """Of tests that did not fail: the weak checks first, and among equals ``compare``'s and ``sweep``'s."""
    checks = [(test, detail) for test, details in tests.items() for detail in details[-MOST_OF_A_TEST:]]
    checks.sort(key=lambda c: (STATUSES.index(_shown(c[1])), c[1].check not in ("reference", "sweep")))
    entries = [room.entry(test, detail, _shown(detail)) for test, detail in checks[:MOST_CHECKS]]
    return Group(entries, sum(map(len, tests.values())))


def _shown(detail: Detail) -> Shown:
    return "expected failure" if detail.status == "failed" else detail.status


def _thinned(grid: Sequence[GridRow]) -> list[GridRow]:
    kept = set(sorted(_cells(grid), key=lambda cell: CASE_STATUSES.index(cell.status))[:MOST_CELLS])
    rows = (row._replace(cells=tuple(filter(kept.__contains__, row.cells))) for row in grid)
    return [row for row in rows if row.cells]


def _cells(grid: Sequence[GridRow]) -> Iterator[GridCell]:
    return (cell for row in grid for cell in row.cells)
