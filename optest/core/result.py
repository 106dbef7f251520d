"""What a check found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Literal, NamedTuple, TypeAlias

from optest.core.allowances import Allowance
from optest.core.dtypes import Array

CheckName: TypeAlias = Literal[
    "output", "gradient", "double gradient", "comparison", "edges", "reference", "sweep"
]
FailureKind: TypeAlias = Literal["contract", "formula", "precision", "output"]
Status: TypeAlias = Literal["passed", "failed", "weak", "not run"]
CaseStatus: TypeAlias = Literal["passed", "failed", "refused", "left out"]

# A check that would let an error of this size pass has not shown much.
WEAK_RESOLUTION = 0.25


class Evidence:
    """What diagnosis needs to go on from a failure. ``checks/evidence.py`` has the kinds."""


class TensorError(NamedTuple):
    """One tensor's figures, each relative to the tensor's rms."""

    kernel: float  # the rms error
    reference: float  # the reference's own in the same dtype; an estimate if it cannot run in that
    resolution: float  # the smallest error of scale that would have been caught


class Tally(NamedTuple):
    """What one comparison verified of one tensor."""

    tensor: str  # such as "out" or "x@GRAD"
    size: int
    verified: int  # the elements that were compared with a finite value
    gap: str | None = None  # why it is fewer than it should be
    # The smallest relative error that would have failed: in all elements alike, and in any one.
    uniform: float = inf
    element: float = inf
    is_zero: bool = False  # the true values are, but for rounding
    is_shipped: bool = True  # the values were those of the test's dtype
    is_independent: bool = True  # the truth was not the kernel's own wider run


class Occasion(NamedTuple):
    """Of a sweep's failure."""

    pattern: str  # what the failing cases have in common; empty if there was only one case
    checksum: str  # of the smallest one's inputs
    case: str  # the value of OPTEST_CASE that replays it


class GridCell(NamedTuple):
    """One case of a sweep."""

    label: str  # what sets it apart in its row, such as "17"
    words: str  # the whole case
    status: CaseStatus
    reason: str = ""  # for any status but "passed"


class GridRow(NamedTuple):
    """The cases of a sweep that vary the same thing."""

    varied: str  # such as "width" or "values"
    setting: str  # what else holds for them, such as "causal=True"
    cells: tuple[GridCell, ...]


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
    errors: TensorError | None = None  # over the whole tensor
    precision: str | None = None  # that in which the reference's own error was measured
    extent: str | None = None  # how many elements are wrong, and where
    cause: str | None = None  # only ever one that was tested
    notes: tuple[str, ...] = ()
    # The absolute error over the tensor, or over blocks of it. It may call the kernels.
    error_map: Callable[[], Array] | None = field(default=None, repr=False, compare=False)
    evidence: Evidence | None = field(default=None, repr=False, compare=False)
    occasion: Occasion | None = None
    # The tensors that were judged along with this one: each one's label, figures, and whether it is wrong.
    beside: tuple[tuple[str, TensorError, bool], ...] = field(default=(), repr=False)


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
    resolution: float | None = None  # the smallest relative error that would fail, even in one element
    kinks: int = 0  # elements with no single slope
    unverified: int = 0
    calls: int = 0
    weaknesses: tuple[str, ...] = ()
    not_run: str | None = None  # why the implementation did not run
    failure: Failure | None = None
    implementations: tuple[Result, ...] = field(default=(), repr=False)
    allowances: tuple[Allowance, ...] = ()  # those that the pass needed
    # By tensor, such as "out" or "x@GRAD", for those that were compared with a reference or a wider run.
    errors: Mapping[str, TensorError] = field(default_factory=dict, repr=False, hash=False)
    uniform_resolution: float | None = None  # the same as ``resolution``, for an error in all elements alike
    refusals: tuple[str, ...] = ()  # the exceptions that ended runs in wider dtypes, or a sweep's cases
    tallies: tuple[Tally, ...] = field(default=(), repr=False)
    # Of a sweep: the cases that were judged, those that were not and why, and each distinct failure.
    cases: int = 0
    left_out: tuple[str, ...] = ()
    faults: tuple[Failure, ...] = field(default=(), repr=False)
    grid: tuple[GridRow, ...] = field(default=(), repr=False)  # each case of one implementation, in words

    @property
    def verified(self) -> dict[str, int]:
        """By tensor, how many elements were compared with an independent, finite value."""
        counted = (tally for tally in self.tallies if tally.is_independent)
        return {tally.tensor: tally.verified for tally in sorted(counted, key=lambda tally: tally.verified)}

    @property
    def status(self) -> Status:
        if self.failure:
            return "failed"
        return "not run" if self.not_run else "weak" if self.weaknesses else "passed"

    def no_finer_than(self, *others: Result) -> Result:
        """With the coarsest resolutions among this and ``others``."""
        coarsest: dict[str, Any] = {
            name: max(filter(None, (getattr(result, name) for result in (self, *others))), default=None)
            for name in ("resolution", "uniform_resolution")
        }
        return replace(self, **coarsest)

    def __str__(self) -> str:
        head = (
            f"{self.op} [{self.dtype}, {self.implementation}]: {self.status}"
            + f" in {self.cases} cases" * (self.cases > 1)
        )
        rows: list[tuple[str, ...]] = [("tensor", "error", "reference's", "would catch")] * bool(self.errors)
        rows += [(name, *(f"{x:.1e}" for x in row)) for name, row in self.errors.items()]
        width = max((len(row[0]) for row in rows), default=0)
        table = [f"{name:{width}}  {a:>7}  {b:>11}  {c:>11}" for name, a, b, c in rows]
        reasons = [
            *self.weaknesses,
            *filter(None, [self.not_run, self.failure.summary if self.failure else None]),
        ]
        caught = []
        if self.resolution is not None and self.uniform_resolution is not None:
            alike, alone = f"{self.uniform_resolution:.1e}", f"{self.resolution:.1e}"
            caught = [f"would catch a relative error of {alike} in all elements alike, or {alone} in one"]
        left_out = (f"left out: {text}" for text in self.left_out)
        return "\n  ".join([head, *table, *caught, *reasons, *self.refusals, *left_out])


def extended(result: Result, **items: Iterable[object]) -> Result:
    """``result`` with more items in some of its tuples. Repeats and ``None`` are left out."""
    changed: dict[str, Any] = {}
    for name, new in items.items():
        old = getattr(result, name)
        if (joined := tuple(dict.fromkeys((*old, *filter(None, new))))) != old:
            changed[name] = joined
    return replace(result, **changed) if changed else result


def noted(result: Result, caveats: Iterable[str | None]) -> Result:
    """``caveats`` weaken a pass, and are notes on a failure."""
    if not result.failure:
        return extended(result, weaknesses=caveats)
    said = (*result.failure.notes, *(f"Note that {caveat}." for caveat in caveats if caveat))
    return replace(result, failure=replace(result.failure, notes=said))


def joined(first: Result, other: Result) -> Result:
    """Two passes of one kernel as one. Where both have figures for a tensor, those of ``first`` stand."""
    errors = {**first.errors, **other.errors, **first.errors}
    kinks, unverified = first.kinks + other.kinks, first.unverified + other.unverified
    result = replace(first, errors=errors, kinks=kinks, unverified=unverified)
    lists = ("inputs", "compared", "dtypes", "weaknesses", "allowances", "refusals", "tallies")
    return extended(result.no_finer_than(other), **{name: getattr(other, name) for name in lists})


def prefixed(failure: Failure, occasion: str) -> Failure:
    return replace(failure, summary=occasion + failure.summary)
