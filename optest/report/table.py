"""What a run of many tests found, and its table of op by dtype by implementation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, get_args

from optest.core.dtypes import KNOWN
from optest.core.op import OWN_KERNEL
from optest.core.result import Status
from optest.report.details import Detail
from optest.report.html_heat_map import HeatMap

# A cell shows the first of these that any of its checks has.
Shown: TypeAlias = Literal["failed", "weak", "passed", "expected failure", "not run"]
STATUSES: tuple[Shown, ...] = get_args(Shown)
# How a test fares under many seeds, the most interesting last.
HistoryKind: TypeAlias = Literal[
    "always right", "always skipped", "not run under some seeds", "always wrong", "wrong for some seeds"
]
# In the place of an implementation, for a test that raised or was skipped outside a check's verdict.
OUTSIDE_CHECKS = "(test)"
# Each takes a fraction of a second to draw and about 20 kB of the page.
MOST_HEAT_MAPS = 100
UNCOLLECTED = "Not collected (run these with pytest)"


@dataclass(frozen=True)
class Check:
    op: str
    dtype: str
    implementation: str
    status: Status
    reason: str = ""  # why it did not run
    expected: bool = False  # it failed in a test that wanted it to

    @property
    def shown(self) -> Shown:
        return "expected failure" if self.expected else self.status


@dataclass(frozen=True)
class Problem:
    """A test's failure or error."""

    test: str
    message: str
    traceback: str
    maps: tuple[HeatMap, ...] = ()


@dataclass(frozen=True)
class History:
    """One test under many seeds."""

    test: str
    right: tuple[int, ...]
    wrong: tuple[int, ...]
    message: str  # of its first failure
    replay: str
    missed: tuple[int, ...] = ()  # the seeds whose run ended without it

    @property
    def kind(self) -> HistoryKind:
        if self.wrong:
            return "wrong for some seeds" if self.right else "always wrong"
        if self.missed:
            return "not run under some seeds"
        return "always right" if self.right else "always skipped"

    @property
    def is_flaky(self) -> bool:
        return self.kind == "wrong for some seeds"


@dataclass
class Report:
    tests: int = 0
    seeds: list[int] = field(default_factory=list)
    checks: Counter[Check] = field(default_factory=Counter)
    problems: dict[str, Problem] = field(default_factory=dict)  # by test: the first, under many seeds
    details: dict[str, list[Detail]] = field(default_factory=dict)  # by test, in the order of its checks
    weaknesses: dict[str, None] = field(default_factory=dict)  # an ordered set
    no_gradient: dict[str, str] = field(default_factory=dict)  # each class's reason
    histories: list[History] = field(default_factory=list)
    stopped: str = ""  # why and where the run was cut short
    unreached: list[str] = field(default_factory=list)  # the tests that never began
    uncollected: dict[str, str] = field(default_factory=dict)  # by file, what only pytest would run

    @property
    def room_for_maps(self) -> int:
        return MOST_HEAT_MAPS - sum(len(problem.maps) for problem in self.problems.values())

    def add_problem(self, problem: Problem) -> None:
        """Several workers together may have made more maps than the page takes."""
        maps = problem.maps and problem.maps[: self.room_for_maps]
        self.problems.setdefault(problem.test, replace(problem, maps=maps))

    def absorb(self, later: Report) -> None:
        """Add the same tests' run under a further seed, but for its histories."""
        self.seeds += later.seeds
        self.checks += later.checks
        for test, details in later.details.items():  # those of the seed whose problem is shown
            if test not in self.details or (test in later.problems and test not in self.problems):
                self.details[test] = details
        for problem in later.problems.values():
            self.add_problem(problem)
        self.weaknesses |= later.weaknesses
        self.no_gradient |= later.no_gradient
        self.stopped = later.stopped
        self.unreached += later.unreached
        self.uncollected |= later.uncollected

    def dtypes(self) -> list[str]:
        seen, known = {check.dtype for check in self.checks}, [dtype.name for dtype in KNOWN]
        return [name for name in known if name in seen] + sorted(seen.difference(known))

    def rows(self) -> dict[tuple[str, str], dict[str, Counter[Shown]]]:
        """For each op and implementation, and then each dtype, how many checks had each status."""
        rows: dict[tuple[str, str], dict[str, Counter[Shown]]] = {}
        order = sorted(self.checks, key=lambda c: (c.op, c.implementation != OWN_KERNEL, c.implementation))
        for check in order:
            cell = rows.setdefault((check.op, check.implementation), {}).setdefault(check.dtype, Counter())
            cell[check.shown] += self.checks[check]
        return rows

    def totals(self) -> Counter[Shown]:
        totals: Counter[Shown] = Counter()
        for check, count in self.checks.items():
            totals[check.shown] += count
        return totals

    def not_run(self) -> list[tuple[str, str]]:
        """What did not run, and why."""
        return sorted(
            (f"{check.op} [{check.dtype}, {check.implementation}]", check.reason)
            for check in self.checks
            if check.status == "not run"
        )

    def sorted_histories(self) -> dict[HistoryKind, list[History]]:
        kinds = {kind: [h for h in self.histories if h.kind == kind] for kind in get_args(HistoryKind)}
        for rare in ("always skipped", "not run under some seeds"):
            if not kinds[rare]:
                del kinds[rare]
        return kinds if self.histories else {}


def worst(cell: Counter[Shown]) -> Shown:
    return next(status for status in STATUSES if cell[status])


def cell_text(cell: Counter[Shown]) -> str:
    """The worst status, and for a bad one how many of the cell's checks had it."""
    status, total = worst(cell), sum(cell.values())
    return f"{status} {cell[status]}/{total}" if status in ("failed", "weak") and total > 1 else status


def counts_text(counts: Counter[Shown]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])


def seeds_text(seeds: Sequence[int]) -> str:
    """A run of consecutive seeds."""
    return f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]} to {seeds[-1]}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
