"""The gradient of a reference that has none, by central differences of single elements in float64."""

from __future__ import annotations

import numpy as np

from optest.checks.flat import Flat
from optest.core.dtypes import Array
from optest.numerics.linearization import input_scale
from optest.numerics.sizes import finite, typical
from optest.numerics.step_sweep import STEP
from optest.numerics.streams import Stream

# As many elements are differenced as this many array elements pay for: a second's worth, within these bounds.
WORK, FEWEST, MOST = 2**26, 32, 2**13
# The step is a share of the element, which counts as at least this share of its input's scale.
LEAST_SIZE = 2.0**-6
# Where the two one-sided slopes differ by more than this share, there is a kink, a pole or noise.
SMOOTH = 2.0**-11
SLOPE_ERROR = SMOOTH**2  # the most that is then left of a relative error
# If more than this share of the elements are like that, the others are not to be trusted either.
MOST_ROUGH = 0.25
# Tiny elements may go into exp(x), where their steps are lost in rounding: below this share of an output.
TINY, ABSORBED = 2.0**-16, 2.0**-32


def differenced_gradient(reference: Flat, cotangent: Array, stream: Stream) -> Array | None:
    """NaN where it is not known: beyond the sample that a large input gets, or where it is not smooth."""
    x, y = reference.origin.x, finite(reference.origin.y)
    count = int(np.clip(WORK // reference.size, FEWEST, MOST))
    gradient, bend, sampled = np.full(x.size, np.nan), np.full(x.size, np.inf), 0
    for part in (part for part in reference.x.parts if part.stop > part.start):
        least, elements = LEAST_SIZE * input_scale(x[part]), np.arange(part.start, part.stop)
        chosen = elements if x.size <= count else stream.choose(elements, count // len(reference.x.parts) + 1)
        for element in chosen:
            step, changes = STEP * max(abs(float(x[element])), least), list[float]()
            for sign in (1, -1):
                moved = x.copy()
                moved[element] += sign * step
                if (value := reference.value(moved)) is not None:
                    changes.append(float(np.where(cotangent != 0, value - y, 0) @ cotangent))
            if len(changes) == 2:
                gradient[element] = (changes[0] - changes[1]) / (2 * step)
                bend[element] = abs(sum(changes)) / step
        usual = typical(finite(gradient[chosen]))
        gradient[chosen[~(bend[chosen] <= SMOOTH * (np.abs(gradient[chosen]) + usual))]] = np.nan
        if least < TINY and usual * least * STEP < ABSORBED * typical(y * cotangent):
            gradient[chosen] = np.nan
        sampled += chosen.size
    return gradient if np.isfinite(gradient).sum() >= (1 - MOST_ROUGH) * sampled else None
