"""Signs that a kernel's wider run is not the shipped kernel at a higher precision."""

from __future__ import annotations

import numpy as np

from optest.checks.evidence import WrongFormula
from optest.checks.flat import Flat
from optest.checks.randomness import RANDOM
from optest.core.dtypes import BFLOAT16, FLOAT16, Array
from optest.core.precision import precision_of
from optest.core.result import Failure
from optest.numerics.sizes import finite, norm

# A widened forward that is further than this from the narrow one is computing something else.
OTHER_FUNCTION = 0.25
# In eps: no rounding sets two forwards this far apart, or two backwards the second.
FORWARD_APART, BACKWARD_APART = 16, 4
# Noise changes this share of the outputs, and the second share of it is neither a shift nor a factor.
MOST_OUTPUTS, UNSYSTEMATIC = 0.9, 0.6
# So many distinct values do not all fit into 16 bits by chance, and do not look like noise by chance.
ENOUGH = 8
# They are looked for among the first so many, which saves a sort of all.
COUNTED = 2**10
# The shipped backward is free of a fault if it is this many times nearer to the differences.
NEARER = 4


def is_far_off(narrow: Flat, wide: Flat) -> bool:
    ours, theirs = finite(narrow.origin.y), finite(wide.origin.y)
    return not norm(ours - theirs) <= OTHER_FUNCTION * min(norm(ours), norm(theirs))


def differs_by_noise(narrow: Flat, wide: Flat) -> bool:
    """As by a generator with a seed of its own: nearly everywhere, and not by a factor and a shift."""
    ours, theirs, eps = finite(narrow.origin.y), finite(wide.origin.y), narrow.working_precision.eps
    gap, size = ours - theirs, min(norm(ours), norm(theirs))
    if gap.size < ENOUGH or not max(RANDOM, FORWARD_APART * eps) * size < norm(gap) < np.inf or not size:
        return False
    patterns = np.column_stack([np.ones(gap.size), theirs / norm(theirs)])
    left = gap - patterns @ np.linalg.lstsq(patterns, gap, rcond=None)[0]
    is_everywhere = np.mean(np.abs(gap) > eps * np.abs(theirs)) > MOST_OUTPUTS
    return bool(is_everywhere and norm(left) > UNSYSTEMATIC * norm(gap))


def is_stored_coarsely(ours: Array, theirs: Array, narrow: Flat) -> bool:
    """Whether the wider run's values have fewer bits, as after "float32, or else bfloat16"."""
    ours, theirs = finite(ours), finite(theirs)
    for dtype in (d for d in (FLOAT16, BFLOAT16) if precision_of(d) > narrow.working_precision):
        if np.array_equal(theirs.astype(dtype), theirs) and not np.array_equal(ours.astype(dtype), ours):
            return bool(np.unique(theirs[theirs != ours][:COUNTED]).size >= min(ENOUGH, ours.size))
    return False


def is_only_wrong_when_wide(failure: Failure, narrow: Flat, wide: Flat) -> bool:
    """Whether the shipped backward is free of the fault that differences found in the wider one."""
    evidence = failure.evidence
    if not (isinstance(evidence, WrongFormula) and evidence.flat is wide and (finding := evidence.finding)):
        return False
    assert finding.cotangent is not None
    if evidence.at.point.x is not wide.origin.x:
        return False
    element, cotangent = finding.element, narrow.y.rounded(finding.cotangent)
    part = evidence.at.function.inputs[evidence.at.input_of(element)]
    ours, theirs = narrow.origin.vjp(cotangent), wide.origin.vjp(cotangent)
    if not np.isfinite(finding.analytic):
        return bool(np.isfinite(ours[element]))
    error, gap = finding.analytic - finding.numeric, theirs - ours
    roundings = BACKWARD_APART * narrow.working_precision.eps
    is_apart = norm(finite(gap[part])) > roundings * norm(finite(ours[part]))
    is_apart |= abs(error) > FORWARD_APART * roundings * finding.size
    return bool(is_apart and NEARER * abs(error - gap[element]) < abs(error))
