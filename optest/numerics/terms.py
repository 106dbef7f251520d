"""The terms that widen the limits of several tensors' judges, taken one at a time while a tensor fails."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optest.core.allowances import Allowance, Allowances
from optest.core.dtypes import Array
from optest.numerics.judge import Finding, Judge, TermKind
from optest.numerics.sizes import fills, finite, rms, typical

# A term is named in the result if it takes this share off the worst statistic.
HELPED = 0.1


class Term(NamedTuple):
    """More that rounding may explain, by tensor. ``name`` is None for what is always part of the method."""

    name: Allowance | None
    kind: TermKind
    amounts: Mapping[str, Any]


def settle(judges: Mapping[str, Judge], terms: Iterator[Term], allowances: Allowances) -> dict[str, Finding]:
    """Take ``terms``, which cost kernel calls, only while a tensor fails. Gives the findings that stay."""
    findings = {name: found for name, judge in judges.items() if (found := judge.finding())}
    while findings and (term := next(terms, None)):
        if not apply(judges, term, allowances):
            continue
        for name in findings.keys() & term.amounts.keys():
            before, now = findings[name], judges[name].finding()
            helped = now is None or now.kind != before.kind or now.excess < (1 - HELPED) * before.excess
            if helped and term.name:
                allowances.use(term.name)
            if now:
                findings[name] = now
            else:
                del findings[name]
    return findings


def apply(judges: Mapping[str, Judge], term: Term, allowances: Allowances) -> bool:
    """Add ``term`` to the judges, unless it is withheld."""
    if term.name and not allowances.offers(term.name):
        return False
    for name in judges.keys() & term.amounts.keys():
        judges[name].add(term.kind, term.amounts[name], term.name)
    return True


def mixed_limit(truth: Array, share: float, absolute: float = 0, *, of_scale: float | None = None) -> Array:
    """``share`` of each element, the same or ``of_scale`` of the tensor's scale, and ``absolute``."""
    size = np.abs(finite(truth))
    # A few huge elements must not excuse the rest, but errors on the scale of 1 are everywhere.
    others = size[~fills(size)]
    scale = min(rms(others), max(2 * typical(others), 1.0))
    limit: Array = share * size + ((share if of_scale is None else of_scale) * scale + absolute)
    return limit


def mixed_slack(
    name: Allowance | None, truth: Mapping[str, Array], share: float, absolute: float = 0
) -> Term:
    """Each tensor may be off by its ``mixed_limit``."""
    return Term(name, "slack", {n: mixed_limit(values, share, absolute) for n, values in truth.items()})
