"""The limit on one kernel's calls in a check, and the warning when it cuts the check short."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, ParamSpec, TypeVar

from optest.core import progress
from optest.core.result import Result

P = ParamSpec("P")
T = TypeVar("T")

# Far more than a check of a noisy kernel and its diagnosis take together.
MAX_CALLS = 10_000
# For work on each element: about a minute of a kernel that takes 300 microseconds.
MAX_ELEMENTWISE_CALLS = 200_000

UNSETTLED = "a mismatch was seen and could not be settled"


class OutOfCalls(BaseException):
    """The budget is spent. Not an ``Exception``, which a check would take for the kernel's own.

    It ends the whole check, so that no step takes half a result for a verdict. The steps fill it in.
    """

    so_far: Result | None = None  # what was verified
    left: tuple[str, ...] = ()  # what was not, in words
    mismatch: str | None = None  # the failure that was being weighed


@dataclass
class Budget:
    limit: int = sys.maxsize
    setting: Literal["max_calls", "OPTEST_MAX_CALLS"] | None = None  # what gave the limit
    spent: int = 0
    unchecked: list[str] = field(default_factory=list)  # what the limit has left, in words
    mismatch: str | None = None  # the failure that was being weighed when it ran out

    @classmethod
    def of(cls, max_calls: int | None, spent: int = 0) -> Budget:
        if max_calls is not None:
            return cls(int(max_calls), "max_calls", spent)
        limit = _environment_limit()
        # Zero only forbids work on each element, as no check could start with it.
        return cls(limit, "OPTEST_MAX_CALLS", spent) if limit else cls(MAX_CALLS, None, spent)

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def charge(self) -> None:
        """Before a call."""
        if self.spent >= self.limit:
            raise OutOfCalls
        self.spent += 1

    def charging(self, function: Callable[P, T]) -> Callable[P, T]:
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            self.charge()
            progress.count_call()
            return function(*args, **kwargs)

        return call

    def admit(self, what: str, calls: int, seconds_a_call: float) -> None:
        """Work on each element is refused at once if it cannot fit. Only a limit that was set cuts it."""
        limit = self.limit if self.setting else 0 if _environment_limit() == 0 else MAX_ELEMENTWISE_CALLS
        if calls > limit:
            # With room for the rest of the check, and for elements that need more steps.
            enough = f"{self.setting or 'OPTEST_MAX_CALLS'}={2 * calls + MAX_CALLS}"
            raise ValueError(
                f"{what} would take about {calls:,} kernel calls "
                f"({progress.duration(calls * seconds_a_call)}), over the limit of {limit:,}. "
                "The default gradient check covers every element in dozens of calls; "
                f"use that, or smaller inputs, or raise the limit with {enough}."
            )
        if not self.setting:
            self.limit = sys.maxsize

    @property
    def advice(self) -> str:
        """How each warning ends."""
        if self.setting:
            return f"raise {self.setting} to check all"
        return "raise it with max_calls= or OPTEST_MAX_CALLS"

    @property
    def warning(self) -> str | None:
        if not (steps := list(dict.fromkeys(self.unchecked))):
            return None
        limit = (
            f"{self.setting}={self.limit}" if self.setting else f"the default limit of {self.limit:,} calls"
        )
        left = " and ".join(filter(None, [", ".join(steps[:-1]), steps[-1]]))
        seen = f"{UNSETTLED} ({self.mismatch}): " if self.mismatch else ""
        return f"{seen}{limit} left {left} unchecked; {self.advice}"


def _environment_limit() -> int | None:
    if not (text := os.environ.get("OPTEST_MAX_CALLS", "").strip()):
        return None
    try:
        limit = float(text)
    except ValueError:
        limit = -1
    if not limit >= 0:
        raise ValueError(f"OPTEST_MAX_CALLS must be a number of calls, not {text!r}")
    return int(min(limit, sys.maxsize))
