"""What a check found."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from optest.core.allowances import Allowance
from optest.core.dtypes import Array

CheckName: TypeAlias = Literal["output", "gradient", "double gradient", "comparison", "edges"]
FailureKind: TypeAlias = Literal["contract", "formula", "precision", "output"]
Status: TypeAlias = Literal["passed", "failed", "weak", "not run"]


class Evidence:
    """What diagnosis needs to go on from a failure. ``checks/evidence.py`` has the kinds."""


@dataclass(frozen=True)
class Failure:
    """Where and how a kernel is wrong."""

    kind: FailureKind
    summary: str
    tensor: str | None = None  # the input whose gradient is wrong, or the output
    index: tuple[int, ...] | None = None
    actual: complex | None = None
    expected: complex | None = None
    allowed: float | None = None
    source: str = "expected"  # where ``expected`` comes from
    at: complex | None = None  # the input's value at ``index``
    extent: str | None = None  # how many elements are wrong, and where
    cause: str | None = None  # only ever one that was tested
    notes: tuple[str, ...] = ()
    # The absolute error over the tensor, or over blocks of it. It may call the kernels.
    error_map: Callable[[], Array] | None = field(default=None, repr=False, compare=False)
    evidence: Evidence | None = field(default=None, repr=False, compare=False)


class Failed(Exception):
    """Ends a check at its first failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class Result:
    """What one check compared, and how small an error it would have caught.

    With several implementations, the result sums up ``implementations``, which has one result each.
    """

    check: CheckName
    op: str
    dtype: str
    implementation: str
    inputs: tuple[str, ...] = ()  # those whose gradient was checked
    outputs: tuple[str, ...] = ()
    compared: tuple[str, ...] = ()  # what the kernel was compared with
    dtypes: tuple[str, ...] = ()  # those that the kernel ran in
    resolution: float | None = None  # the smallest relative error that would have been caught
    kinks: int = 0  # elements with no single slope
    unverified: int = 0
    calls: int = 0
    weaknesses: tuple[str, ...] = ()
    not_run: str | None = None  # why the implementation did not run
    failure: Failure | None = None
    implementations: tuple[Result, ...] = field(default=(), repr=False)
    allowances: tuple[Allowance, ...] = ()  # those that the pass needed

    @property
    def status(self) -> Status:
        if self.failure:
            return "failed"
        return "not run" if self.not_run else "weak" if self.weaknesses else "passed"


def extended(result: Result, **items: Iterable[str | None]) -> Result:
    """``result`` with more items in some of its tuples. Repeats and ``None`` are left out."""
    changed: dict[str, Any] = {}
    for name, new in items.items():
        old = getattr(result, name)
        if (joined := tuple(dict.fromkeys((*old, *filter(None, new))))) != old:
            changed[name] = joined
    return replace(result, **changed) if changed else result
