"""A failure from two packed results that differ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from optest.dtypes import Array
from optest.numerics.rounding import Allowance
from optest.results import Failure


@dataclass(frozen=True)
class Mismatch:
    """Evidence for diagnosis: one tensor's values on both sides, and which of them are wrong."""

    actual: Array
    expected: Array
    limit: Array
    wrong: Array
    context: Any = None


def mismatch(
    kind: str,
    summary: str,
    allowance: Allowance,
    actual: Array,
    entries: Array,
    source: str,
    context: Any = None,
) -> Failure:
    """``summary`` may name the tensor as ``{name}``."""
    packing, entry, limit = allowance.packing, allowance.worst(actual, entries), allowance.limit
    name, index, _ = packing.locate(entry)
    flags = np.zeros(actual.size)
    flags[entries] = 1
    got, due, limits, wrong = (packing.views(v)[name] for v in (actual, allowance.truth, limit, flags))
    return Failure(
        kind,
        summary.replace("{name}", name),
        name,
        index,
        got[index].item(),
        due[index].item(),
        float(limit[entry]),
        source,
        error_map=lambda: np.abs(got - due),
        evidence=Mismatch(got, due, np.abs(limits), wrong != 0, context),
    )
