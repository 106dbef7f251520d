"""What a check found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from optest.dtypes import Array


@dataclass(frozen=True)
class Failure:
    """Where and how a kernel is wrong."""

    kind: str  # "contract", "formula", "precision" or "output"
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
    # What diagnosis needs to go on from here.
    evidence: Any = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Result:
    """What one check compared, and how sharply.

    With several implementations, the result sums up ``implementations``, which has one result each.
    """

    check: str  # "output", "gradient", "double gradient", "comparison" or "edges"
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

    @property
    def status(self) -> str:
        """One of "passed", "failed", "weak" and "not run"."""
        if self.failure:
            return "failed"
        return "not run" if self.not_run else "weak" if self.weaknesses else "passed"
