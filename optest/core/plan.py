"""What a door asks for: everything that ``optest.run.run`` needs to make one check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from optest.core.kernel import Kernel, Sample
from optest.core.options import CompareOptions, GradOptions, OutputOptions
from optest.core.result import CheckName, Result


@dataclass(frozen=True)
class Origin:
    """The test that a check belongs to."""

    test: str
    replay: Callable[[str], str]  # the command that runs it again: all of it, or one case of its sweep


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
    # Adds to the first kernel's pass what further plans find. It is handed a function that checks one.
    follow_up: Callable[[Result, Callable[[Plan], Result]], Result] | None = None
