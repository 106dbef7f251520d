"""What a run of many tests found, and its table of op by dtype by implementation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from optest.core.dtypes import KNOWN
from optest.core.op import OWN_KERNEL
from optest.report.html_heat_map import HeatMap

FAILED, WEAK, PASSED, EXPECTED, NOT_RUN = "failed", "weak", "passed", "expected failure", "not run"
# A cell shows the first of these that any of its checks has.
STATUSES = (FAILED, WEAK, PASSED, EXPECTED, NOT_RUN)
# In the place of an implementation, for a test that raised or was skipped outside a check's verdict.
OUTSIDE_CHECKS = "(test)"
# Each takes a fraction of a second to draw and about 20 kB of the page.
MOST_HEAT_MAPS = 100
ALWAYS_RIGHT, SKIPPED = "always right", "always skipped"
ALWAYS_WRONG, FLAKY = "always wrong", "wrong for some seeds"


@dataclass(frozen=True)
class Check:
    op: str
    dtype: str
    implementation: str
    status: str
    reason: str = ""  # why it did not run
    expected: bool = False  # it failed in a test that wanted it to

    @property
    def shown(self) -> str:
        return EXPECTED if self.expected else self.status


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

    @property
    def kind(self) -> str:
        if self.wrong:
            return FLAKY if self.right else ALWAYS_WRONG
        return ALWAYS_RIGHT if self.right else SKIPPED


@dataclass
class Report:
    tests: int = 0
    seeds: list[int] = field(default_factory=list)
    checks: Counter[Check] = field(default_factory=Counter)
    problems: dict[str, Problem] = field(default_factory=dict)  # by test: the first, under many seeds
    weaknesses: dict[str, None] = field(default_factory=dict)  # an ordered set
    no_gradient: dict[str, str] = field(default_factory=dict)  # each class's reason
    histories: list[History] = field(default_factory=list)

    @property
    def has_room_for_maps(self) -> bool:
        return sum(len(problem.maps) for problem in self.problems.values()) < MOST_HEAT_MAPS

    def absorb(self, later: Report) -> None:
        """Add the same tests' run under a further seed, but for its histories."""
        self.seeds += later.seeds
        self.checks += later.checks
        for test, problem in later.problems.items():
            self.problems.setdefault(test, problem)
        self.weaknesses |= later.weaknesses
        self.no_gradient |= later.no_gradient

    def dtypes(self) -> list[str]:
        seen, known = {check.dtype for check in self.checks}, [dtype.name for dtype in KNOWN]
        return [name for name in known if name in seen] + sorted(seen.difference(known))

    def rows(self) -> dict[tuple[str, str], dict[str, Counter[str]]]:
        """For each op and implementation, and then each dtype, how many checks had each status."""
        rows: dict[tuple[str, str], dict[str, Counter[str]]] = {}
        order = sorted(self.checks, key=lambda c: (c.op, c.implementation != OWN_KERNEL, c.implementation))
        for check in order:
            cell = rows.setdefault((check.op, check.implementation), {}).setdefault(check.dtype, Counter())
            cell[check.shown] += self.checks[check]
        return rows

    def totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for check, count in self.checks.items():
            totals[check.shown] += count
        return totals

    def not_run(self) -> list[tuple[str, str]]:
        """What did not run, and why."""
        return sorted(
            (f"{check.op} [{check.dtype}, {check.implementation}]", check.reason)
            for check in self.checks
            if check.status == NOT_RUN
        )

    def sorted_histories(self) -> dict[str, list[History]]:
        """By kind, the most interesting last."""
        order = ALWAYS_RIGHT, SKIPPED, ALWAYS_WRONG, FLAKY
        kinds = {kind: [h for h in self.histories if h.kind == kind] for kind in order}
        return {kind: found for kind, found in kinds.items() if found or (self.histories and kind != SKIPPED)}


def worst(cell: Counter[str]) -> str:
    return next(status for status in STATUSES if cell[status])


def cell_text(cell: Counter[str]) -> str:
    """The worst status, and for a bad one how many of the cell's checks had it."""
    status, total = worst(cell), sum(cell.values())
    return f"{status} {cell[status]}/{total}" if status in (FAILED, WEAK) and total > 1 else status


def counts_text(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])


def seeds_text(seeds: Sequence[int]) -> str:
    """A run of consecutive seeds."""
    return f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]} to {seeds[-1]}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
