"""The kernel calls that a diagnosis may spend, and hypotheses that may come to nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import numpy as np

from optest.checks.runner import Runner
from optest.seeding import GeneratorStates

P = ParamSpec("P")
T = TypeVar("T")

# As many calls as this many array elements pay for: about a second's worth, within these bounds.
WORK, FEWEST_CALLS, MOST_CALLS = 2**24, 400, 3000
# From this many elements on, single calls are worth saving.
LARGE = 2**16


class Exhausted(BaseException):
    """No calls are left. Not an ``Exception``, which the checks would take for the kernel's own."""


@dataclass(frozen=True)
class Cause:
    text: str  # exactly what a test has shown
    hint: str | None = None  # what to do about it


@dataclass
class Budget:
    limit: int = FEWEST_CALLS
    spent: int = 0

    def fit(self, elements: int) -> None:
        """Set the limit for a kernel whose calls each touch this many elements."""
        self.limit = min(max(WORK // max(elements, 1), FEWEST_CALLS), MOST_CALLS)

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def metered(self, function: Callable[P, T]) -> Callable[P, T]:
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if self.left <= 0:
                raise Exhausted
            self.spent += 1
            return function(*args, **kwargs)

        return call

    @contextmanager
    def charged(self, runner: Runner) -> Iterator[None]:
        """Count the calls that the checks' own code makes through ``runner``."""
        before = runner.calls
        try:
            yield
        finally:
            self.spent += runner.calls - before


def attempt(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """A kernel may refuse the odd arguments of an experiment, which then shows nothing."""
    try:
        return function(*args, **kwargs)
    except (Exception, Exhausted):
        return None


@contextmanager
def experimenting() -> Iterator[None]:
    before = GeneratorStates()
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        before.restore()
