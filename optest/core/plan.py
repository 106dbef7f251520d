"""What a door asks for: everything that ``optest.run.run`` needs to make one check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from optest.core.budget import Budget
from optest.core.kernel import Kernel, Sample
from optest.core.options import CompareOptions, GradOptions, OutputOptions
from optest.core.result import CheckName, Result


@dataclass(frozen=True)
class Origin:
    """The test that a check belongs to."""

    test: str
    replay: Callable[[str], str]  # the command that runs it again: all of it, or one case of its sweep


class FollowUp(Protocol):
    """Adds to the first kernel's pass what further plans find."""

    def left(self) -> list[str]:
        """What it would check, in words."""

    def __call__(self, result: Result, budget: Budget, check: Callable[[Plan], Result]) -> Result: ...


@dataclass(frozen=True)
class Plan:
    check: CheckName
    sample: Sample
    kernels: tuple[Kernel, ...]  # those to check
    options: OutputOptions | GradOptions | CompareOptions
    origin: Origin
    # What they may be compared with. ``run`` chooses among these.
    reference: Kernel | None = None  # the test's
    own: Kernel | None = None  # the op's registered kernel, whether it is among ``kernels`` or not
    forward_rule: Callable[[], Kernel | None] | None = None
    rule_alone: bool = False  # whether the test asked for nothing but the composite rule
    may_be_masked: bool = True  # false where very low values are known to be data, and no mask's fill
    not_run: tuple[tuple[str, str], ...] = ()  # each implementation's name, and the reason
    weaknesses: tuple[str, ...] = ()  # of the declaration itself
    is_builtin: bool = False  # the op is, and so its own kernel needs no check
    max_calls: int | None = None  # the user's, for each kernel
    spent: int = 0  # the calls that it took to make the plan
    follow_up: FollowUp | None = None
