"""Stochastic arithmetic: how a result moves when its arguments are moved by about a rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array
from optest.core.precision import Precision
from optest.numerics.sizes import blocks
from optest.numerics.streams import by_value

# A float64 jitter: small enough that its second difference is pure rounding, large enough to redraw that.
FINE = 2.0**-30
# A narrower jitter, in eps: enough to change every argument.
JITTER_ROUNDINGS = 4
# The second move of a pair is this share of the first, since rounding errors cancel between mirrored moves.
UNEVEN = 0.77

# A result again, with its arguments moved by about ``level`` of themselves, as drawn by ``salt``.
Jittered: TypeAlias = Callable[[float, int], Array]


def finest_level(precision: Precision) -> float:
    """The smallest jitter that has every result in ``precision`` rounded afresh."""
    return max(JITTER_ROUNDINGS * precision.eps, FINE)


def jittered(array: Array, level: float, salt: int, scale: float = 1.0) -> Array:
    """Each value moved by about ``level`` of itself. Equal values stay equal, so ``x == max(x)`` holds."""
    wide = dtypes.doubled(array)
    values = wide.reshape(-1).view(np.float64)
    for block in (values[part] for part in blocks(values.size)):
        block *= scale + level * by_value(np.abs(block), salt)
    return wide.astype(array.dtype, copy=False)


def response(run: Jittered, base: Array, level: float, salt: int) -> tuple[Array, Array]:
    """A result's slope under a relative jitter of its arguments, and what is left: mostly rounding."""
    up, down = run(level, salt) - base, run(-UNEVEN * level, salt) - base
    return (up - down) / ((1 + UNEVEN) * level), UNEVEN * up + down


def smooth_change(up: Array, down: Array) -> Array:
    """Of the changes under a jitter and its mirror image, the smaller: a jump lies on one side only."""
    return np.where(np.abs(up) <= np.abs(down), up, -down)


def rounding_error(up: Array, down: Array) -> Array:
    """A sample of one run's rounding error, from the changes under ``FINE`` and ``-UNEVEN * FINE``."""
    # The second difference adds the errors of three runs, with these weights.
    error: Array = (UNEVEN * up + down) / float(np.linalg.norm([UNEVEN, 1, 1 + UNEVEN]))
    return error
