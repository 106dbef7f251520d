"""What the page shows of one check beyond its status."""

from __future__ import annotations

from dataclasses import dataclass

from optest.core.result import Result, Status, TensorError


@dataclass(frozen=True)
class Detail:
    """It holds no array and no kernel, so it can be kept and sent to another process."""

    op: str
    dtype: str
    implementation: str
    status: Status
    errors: tuple[tuple[str, TensorError], ...]


def detail_of(result: Result) -> Detail | None:
    errors = tuple(result.errors.items())
    return Detail(result.op, result.dtype, result.implementation, result.status, errors) if errors else None
