"""A check's errors as bars on one logarithmic scale."""

from __future__ import annotations

from collections.abc import Iterable
from math import ceil, floor, inf, isnan, log10
from typing import NamedTuple

from optest.report.details import ErrorRow

# From here on, a ratio is written with an exponent.
LARGE_RATIO = 1e4


class Scale(NamedTuple):
    """The powers of ten at its ends."""

    low: int
    high: int

    def percent(self, value: float) -> float:
        """How far a bar reaches. Zero has none, and what is not finite fills the scale."""
        if not value < inf:
            return 100
        return round(100 * (log10(value) - self.low) / (self.high - self.low), 1) if value > 0 else 0


def scale_of(rows: Iterable[ErrorRow]) -> Scale:
    """It starts a decade early, so that the smallest error has a bar, unlike an error of zero."""
    powers = [log10(value) for row in rows for value in row.figures if 0 < value < inf] or [0]
    return Scale(floor(min(powers)) - 1, ceil(max(powers)))


def figure_text(value: float) -> str:
    if isnan(value):
        return "NaN"
    return "\N{INFINITY}" if value == inf else f"{value:.1e}" if value else "0"


def ratio_text(row: ErrorRow) -> str:
    """The kernel's error over the reference's. Empty where that has no meaning."""
    kernel, reference, _ = row.figures
    if not (0 < reference < inf and (ratio := kernel / reference) < inf):
        return ""
    digits = ".0e" if ratio >= LARGE_RATIO else ",.0f" if ratio >= 10 else ".1f"
    return f"{ratio:{digits}}\N{MULTIPLICATION SIGN}"
