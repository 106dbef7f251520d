"""What the process that runs the tests tells the one that reports on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from optest.report.details import Detail
from optest.report.table import Check, Problem

# A test's id, and how many tests before it have the same.
Key: TypeAlias = tuple[str, int]
# The names of unittest's lists of results.
Kind: TypeAlias = Literal[
    "errors", "failures", "skipped", "expectedFailures", "unexpectedSuccesses", "passed"
]


@dataclass(frozen=True)
class Listed:
    """A test of the suite. As an event, it replaces what was known of that test."""

    key: Key
    replay: str
    scopes: tuple[str, ...] = ()  # its module and its class, as unittest names their fixtures


@dataclass(frozen=True)
class Loaded:
    tests: tuple[Listed, ...]
    uncollected: dict[str, str]


@dataclass(frozen=True)
class Step:
    """What the worker does from now on, and so what a crash is blamed on."""

    name: str
    title: str  # as unittest heads a failure
    test: Key | None = None
    source: str | None = None  # a file or a name that is being loaded


@dataclass(frozen=True)
class Left:
    """The last step that began has ended."""


@dataclass(frozen=True)
class Declared:
    """The test's place in the table, should it not come to a verdict."""

    check: Check


@dataclass(frozen=True)
class NoGradient:
    test_class: str
    reason: str


@dataclass(frozen=True)
class Checked:
    check: Check
    weakness: str = ""
    detail: Detail | None = None


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    test: str
    title: str
    problem: Problem | None = None


@dataclass(frozen=True)
class Timed:
    title: str
    seconds: float


@dataclass(frozen=True)
class Heard:
    """The worker has had a Ctrl-C."""


@dataclass(frozen=True)
class Ended:
    """The worker's last word. It has a ``message`` if an exception or Ctrl-C cut it short."""

    message: str = ""
    traceback: str = ""
    interrupted: bool = False


Event: TypeAlias = (
    Loaded | Listed | Step | Left | Declared | NoGradient | Checked | Outcome | Timed | Heard | Ended
)
