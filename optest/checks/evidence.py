"""What each kind of failure hands to diagnosis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from optest.checks.flat import Flat
from optest.core.dtypes import Array
from optest.core.kernel import Arrays
from optest.core.precision import Precision
from optest.core.result import Evidence, Failure, FailureKind
from optest.core.runner import Runner
from optest.numerics.linearization import Linearization
from optest.numerics.rounding import Judge
from optest.numerics.witness import Finding


@dataclass(frozen=True)
class Mismatch(Evidence):
    """One tensor's values on both sides. By itself, it comes with no kernel that could be called again."""

    name: str
    index: tuple[int, ...]  # of the element that is furthest past its own limit
    actual: Array
    expected: Array
    limit: Array
    wrong: Array

    @classmethod
    def of(cls, judge: Judge, entries: Array, limit: Array | None = None) -> Mismatch:
        limit = judge.limit if limit is None else limit
        ratio = np.abs(judge.actual[entries] - judge.truth[entries]) / limit[entries]
        worst = int(entries[np.argmax(np.where(np.isnan(ratio), np.inf, ratio))])
        (name, index, _), flags = judge.packing.locate(worst), np.zeros(limit.size)
        flags[entries] = 1
        vectors = judge.actual, judge.truth, limit, flags
        got, due, limits, wrong = (judge.packing.views(vector)[name] for vector in vectors)
        return cls(name, index, got, due, np.abs(limits), wrong != 0)

    def failure(
        self, kind: FailureKind, summary: str, source: str, evidence: Evidence | None = None
    ) -> Failure:
        """``summary`` may name the tensor as ``{name}``."""
        got, due, allowed = (array[self.index].item() for array in (self.actual, self.expected, self.limit))
        summary, evidence = summary.replace("{name}", self.name), evidence or self
        return Failure(kind, summary, self.name, self.index, got, due, allowed, source, evidence=evidence)


@dataclass(frozen=True)
class WrongOutput(Evidence):
    mismatch: Mismatch
    runner: Runner
    outs: Arrays
    wide: tuple[Precision, Arrays] | None  # the outputs in the widest precision that runs, if it is wider


@dataclass(frozen=True)
class WrongPrecision(Evidence):
    """A gradient that differs from a wider backward's, or from another kernel's."""

    mismatch: Mismatch
    narrow: Flat
    wide: Flat
    cotangent: Array


@dataclass(frozen=True)
class WrongFormula(Evidence):
    """A gradient that differs from forward's differences."""

    flat: Flat
    at: Linearization
    finding: Finding | None  # None where only a whole direction shows the error
    error: float  # relative


@dataclass(frozen=True)
class WrongShape(Evidence):
    """A gradient of the wrong shape or dtype."""

    flat: Flat
    name: str
    returned: Array
