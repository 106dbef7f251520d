"""What each kind of failure hands to diagnosis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.checks.flat import Flat
from optest.core.dtypes import Array
from optest.core.result import Evidence, Failure, FailureKind
from optest.numerics import witness
from optest.numerics.judge import Finding, Judge
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import peak_index

# Where no element is beyond its own limit, those beyond this many standard deviations are shown as wrong.
STANDS_OUT = 4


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
    def of(cls, name: str, judge: Judge, finding: Finding) -> Mismatch:
        """Where no single element fails, those that stand out count as wrong."""
        most_z = judge.most_z if finding.kind == "element" else 1
        z = np.asarray(np.abs(judge.error) / judge.spread / most_z)
        if finding.axis is not None:
            np.moveaxis(z, finding.axis, 0)[np.arange(z.shape[finding.axis]) != finding.position] = 0
        index = peak_index(z)
        limit = judge.limit if finding.kind == "element" else judge.slack + STANDS_OUT * judge.spread
        limit = np.asarray(0 * judge.size + judge.slack if judge.codes else limit)
        wrong = np.asarray((z > 0) & ~(np.abs(judge.actual - judge.truth) <= limit))
        wrong[index] = True
        return cls(name, index, judge.actual, judge.truth, limit, wrong)

    def failure(
        self, kind: FailureKind, summary: str, source: str, evidence: Evidence | None = None
    ) -> Failure:
        got, due, allowed = (array[self.index].item() for array in (self.actual, self.expected, self.limit))
        return Failure(
            kind, summary, self.name, self.index, got, due, allowed, source, evidence=evidence or self
        )


@dataclass(frozen=True)
class WrongSpecialValue(Evidence):
    """An output that differs from an expected infinity, NaN or huge integer."""

    mismatch: Mismatch
    run: Evaluation


@dataclass(frozen=True)
class WrongFormula(Evidence):
    """A gradient that differs from forward's differences."""

    flat: Flat
    at: Linearization
    finding: witness.Finding | None  # None where only a whole direction shows the error
    error: float  # relative


@dataclass(frozen=True)
class WrongShape(Evidence):
    """A gradient of the wrong shape or dtype."""

    flat: Flat
    name: str
    returned: Array
