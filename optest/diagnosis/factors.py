"""The factor between two arrays, and what it may stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from math import log, sqrt

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.errors import Errors, number

# Differences give a ratio to about this share at best.
LEAST_DOUBT = 2e-8
# A factor is named only if it is known to this share of its distance from 1 and from 0.
NAMING = 0.01
# Errors that all elements share can move a ratio by this many error estimates, so fewer digits are shown.
SAFETY = 4.0
# A median of more values than this gets no better, for the same reason.
MOST_AVERAGED = 64
# The median deviations that cover a ratio's scatter: four standard deviations.
DEVIATIONS = 6
# A factor that has a name is shown to this share of its distance from 1 and from 0.
NAMED_DIGITS = 1e-4


@dataclass(frozen=True)
class Factor:
    value: float
    doubt: float  # the error estimate of the value
    name: str | None = None  # empty for a common factor that needs none, such as 2

    @property
    def uncertainty(self) -> float:
        return self.doubt / min(abs(self.value - 1), abs(self.value))

    @property
    def reach(self) -> float:
        """How far a name or a short number may be from the value."""
        return self.doubt * float(np.clip(NAMING / self.uncertainty, 1, SAFETY))

    def __str__(self) -> str:
        return f"{number(self.value, min(self.reach, abs(self.value - 1) / 2)):.12g}"

    def times(self, truth: str) -> str:
        """Reads after "is"."""
        if self.value == -1:
            return f"-1 times {truth}: the sign is wrong"
        return f"{self} times {truth}" + (f" (which equals {self.name})" if self.name else "")


def fit_factor(errors: Errors, arrays: Mapping[str, Array], precision: float) -> Factor | None:
    """The usual ratio of the wrong elements. ``precision`` is how good one element's ratio is."""
    usable = errors.wrong & errors.judged & (np.abs(errors.expected) > errors.allowed)
    if not errors.finite or not usable.any():
        return None
    ratios = (errors.actual[usable] / errors.expected[usable]).real
    clarity = np.abs(errors.expected[usable]) / np.maximum(errors.allowed[usable], np.finfo(float).tiny)
    ratios = ratios[clarity >= min(np.median(clarity), clarity.max())]  # the median can overflow
    value = float(np.median(ratios))
    if value in (0, 1) or not np.isfinite(value):
        return None
    scatter = float(np.median(np.abs(ratios - value)))
    # A median improves with the sample, until errors that all elements share take over.
    doubt = max(DEVIATIONS * scatter, precision * abs(value)) / min(ratios.size, MOST_AVERAGED) ** 0.5
    return named_factor(value, max(doubt, LEAST_DOUBT * abs(value)), errors, arrays)


def named_factor(value: float, doubt: float, errors: Errors, arrays: Mapping[str, Array]) -> Factor:
    """The common factor within ``doubt`` of ``value``, or else the shortest number there."""
    factor = Factor(value, doubt)
    for named, name in _common_factors(errors, arrays) if factor.uncertainty < NAMING else ():
        if abs(named - value) <= factor.reach:
            return Factor(named, min(factor.doubt, NAMED_DIGITS * min(abs(named), abs(named - 1))), name)
    short = number(value, factor.doubt)
    return Factor(value if short in (0, 1) else short, factor.doubt)


def _sizes(arrays: Mapping[str, Array]) -> dict[int, str]:
    sizes: dict[int, str] = {}
    for name, array in arrays.items():
        sizes.setdefault(array.size, f"the size of {name}")
        for axis, length in enumerate(array.shape):
            sizes.setdefault(length, f"the length of axis {axis} of {name}")
    for (name, array), (other, part) in permutations(arrays.items(), 2):
        if part.size and array.size % part.size == 0:
            sizes.setdefault(array.size // part.size, f"the size of {name} over that of {other}")
    return {n: f"for N = {n:,}, {what}" for n, what in sizes.items() if n > 2}


def _common_factors(errors: Errors, arrays: Mapping[str, Array]) -> Iterator[tuple[float, str]]:
    """The factors that usual mistakes cause, each with its name."""
    yield from ((value, "") for value in (-1.0, 2.0, 0.5))
    yield from ((log(2), "ln 2"), (1 / log(2), "1/ln 2"))  # exp2 for exp
    # A mean that counts what is masked, or one that does not. Only an op that reduces can hold a mean.
    if errors.judged.all() and any(array.size < errors.wrong.size for array in arrays.values()):
        live = errors.expected != 0
        for unit, flags in (("rows", live.any(-1)), ("elements", live))[live.ndim < 2 :]:
            kept, total = int(flags.sum()), flags.size
            if 0 < kept < total:
                why = f"{kept:,} of {total:,} {unit} get a gradient"
                yield kept / total, f"{kept}/{total}; {why}"
                yield total / kept, f"{total}/{kept}; {why}"
    forms: dict[str, Callable[[int], float]] = {
        "1/N": lambda n: 1 / n,
        "N": float,
        "N/(N-1)": lambda n: n / (n - 1),
        "(N-1)/N": lambda n: (n - 1) / n,
        "sqrt(N)": sqrt,
        "1/sqrt(N)": lambda n: 1 / sqrt(n),
    }
    for form, formula in forms.items():
        yield from ((formula(n), f"{form} {what}") for n, what in _sizes(arrays).items())
