"""The two outcomes of a derivative check: what it covered, or the counterexample that refutes backward."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.dot_test import DotTest
from optest.numerics.linearization import Linearization
from optest.numerics.witness import Finding, examine

# Elements examined one by one: as many as this many array elements pay for, within these bounds.
EXAMINED_WORK, FEWEST_EXAMINED, MOST_EXAMINED = 2**18, 4, 48


class Refuted(Exception):
    """The gradient of input ``k`` is wrong at ``at``: in one element, or along a whole direction."""

    def __init__(self, at: Linearization, k: int, witness: Finding | DotTest) -> None:
        self.at, self.k, self.witness = at, k, witness


class Rounded(NamedTuple):
    level: float  # forward's relative noise
    scattered: float  # the resolution of an error with random signs, relative to the gradient's rms


@dataclass(frozen=True)
class Coverage:
    """Parts of a check are joined with ``|``."""

    resolution: Mapping[int, float] = field(default_factory=dict)  # by input; 0 for a verified zero gradient
    kinks: Array = field(default_factory=lambda: np.empty(0, np.intp))  # distinct elements
    unverified: Array = field(default_factory=lambda: np.empty(0, np.intp))  # likewise
    doubts: tuple[tuple[int, str], ...] = ()  # each with its input
    element_resolution: Mapping[int, float] = field(default_factory=dict)  # of an error in one element
    rounded: Mapping[int, Rounded] = field(default_factory=dict)  # the inputs in which forward is not exact

    def __or__(self, other: Coverage) -> Coverage:
        return Coverage(
            _finest(self.resolution, other.resolution),
            _union(self.kinks, other.kinks),
            _union(self.unverified, other.unverified),
            self.doubts + other.doubts,
            _finest(self.element_resolution, other.element_resolution),
            {**self.rounded, **other.rounded},
        )


def _finest(a: Mapping[int, float], b: Mapping[int, float]) -> dict[int, float]:
    return {k: min(a.get(k, np.inf), b.get(k, np.inf)) for k in {*a, *b}}


def _union(a: Array, b: Array) -> Array:
    few, many = sorted((a, b), key=len)
    return np.r_[many, few[~np.isin(few, many)]] if few.size else many


def accept(at: Linearization, findings: Iterable[Finding], *, counted: bool = False) -> Coverage:
    """Raises at the first wrong element. If ``counted``, those that stay unknown are unverified."""
    kinks, unknown = set(), set()
    for finding in findings:
        if finding.status == "wrong":
            raise Refuted(at, at.input_of(finding.element), finding)
        kinks.update([finding.element] * (finding.status == "kink"))
        unknown.update([finding.element] * (counted and finding.status == "unknown"))
    return Coverage(kinks=np.array(sorted(kinks), np.intp), unverified=np.array(sorted(unknown), np.intp))


def accept_beside(at: Linearization, beside: Linearization, findings: Iterable[Finding]) -> None:
    """Only a fault counts beside the test's point, and it is shown at that point if it can be."""
    for finding in findings:
        if finding.status == "wrong":
            accept(at, [examine(at, finding.element, finding.cotangent)])
            accept(beside, [finding])


def examine_some(
    at: Linearization, elements: Array, hint: Array | None = None, plausible: Array | None = None
) -> Coverage:
    """Examine ``elements`` within a budget. The rest are unverified, unless they are ``plausible``."""
    half = min(max(EXAMINED_WORK // (at.point.x.size + at.point.y.size), FEWEST_EXAMINED), MOST_EXAMINED) // 2
    # The first half in order; the second spread over the rest, which may hold another kind of case.
    order = np.arange(elements.size)
    chosen = np.r_[order[:half], at.stream.of("witness").choose(order[half:], half)]
    found = accept(at, (examine(at, int(element), hint) for element in elements[chosen]), counted=True)
    left = np.ones(elements.size, bool)
    left[chosen] = False
    if plausible is not None and (left & plausible).any() and at.allows("mixed sides"):
        left &= ~plausible
    return found | Coverage(unverified=elements[left])
