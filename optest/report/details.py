"""What the page shows of one check beyond its status."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from optest.core.kernel import grad_name
from optest.core.result import CaseStatus, CheckName, Failure, GridRow, Result, Status, TensorError
from optest.report.text import title_of


class ErrorRow(NamedTuple):
    tensor: str  # such as "out" or "x@GRAD"
    figures: TensorError
    is_wrong: bool = False
    case: str = ""  # where the figures are from, such as a sweep's ordinary case


@dataclass(frozen=True)
class Detail:
    """It holds no array and no kernel, so it can be kept and sent to another process."""

    check: CheckName
    title: str  # as a failure's message begins
    status: Status
    errors: tuple[ErrorRow, ...] = ()
    summary: str = ""  # the first line of its failure's
    grid: tuple[GridRow, ...] = ()
    left_out: tuple[str, ...] = ()  # a line for each reason, also for cases that were never made

    @property
    def counts(self) -> Counter[CaseStatus]:
        return Counter(cell.status for row in self.grid for cell in row.cells)

    def is_reported_in(self, text: str) -> bool:
        """Whether the check failed, and ``text`` has its message."""
        return self.status == "failed" and f"{self.title}: " in text and self.summary in text


def detail_of(result: Result) -> Detail | None:
    """None for a check with neither figures nor cases."""
    case = "ordinary case" if result.grid else ""
    errors = [ErrorRow(tensor, figures, case=case) for tensor, figures in result.errors.items()]
    # A failure ends its check, so its tensor is not among those.
    if failure := result.failure:
        case = "smallest failing case" if case else "at second order" * (result.check == "double gradient")
        errors += [ErrorRow(_label(failure), failure.errors, True, case)] if failure.errors else []
        errors += [ErrorRow(*row, case) for row in failure.beside]
    if not (errors or result.grid):
        return None
    summary = "".join(failure.summary.splitlines()[:1]) if failure else ""
    title = title_of(result)
    return Detail(result.check, title, result.status, tuple(errors), summary, result.grid, result.left_out)


def _label(failure: Failure) -> str:
    """The tensor's name as ``Result.errors`` would have it."""
    name = failure.tensor or ""
    return name if failure.kind == "output" else grad_name(name)
