"""A mask among the arguments with rows that it masks wholly, where no output can be left out for them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from optest.checks.adjustment import Adjustment
from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.core.result import Failure
from optest.core.runner import Runner
from optest.numerics.sizes import LEAST_FILL


def unmasked_rows(runner: Runner, checked: Sequence[str], failure: Failure) -> Adjustment | None:
    """A softmax is the same for a row of zeros as for a row of one fill, but loses nothing to rounding."""
    masks = {name: a for name, a in runner.sample.inputs.items() if a.dtype in dtypes.FLOATS and a.ndim > 1}
    rows = {name: found for name, array in masks.items() if (found := _wholly_masked(doubled(array))).any()}
    # A NaN from such a row is the kernel's own fault.
    if not rows or failure.actual is None or not np.isfinite(failure.actual):
        return None

    def cleared(arrays: Arrays) -> Arrays:
        found = {name: np.asarray(arrays[name]) for name in rows if name in arrays}
        return arrays | {name: np.where(rows[name], a.dtype.type(0), a) for name, a in found.items()}

    counts = " and ".join(f"{found.sum():,} of {found.size:,} rows of {name}" for name, found in rows.items())
    weakness = f"{counts} are wholly masked, which loses their inputs to rounding; they were checked as zeros"
    return Adjustment.on_inputs("unmasked rows", cleared, cleared, weakness)


def _wholly_masked(values: Array) -> Array:
    """The rows, along the last axis, if this is a mask: zeros and one finite fill."""
    fill = values.min(initial=0)
    is_mask = -np.inf < fill <= -LEAST_FILL and ((values == 0) | (values == fill)).all()
    rows: Array = is_mask & (values == fill).all(-1, keepdims=True)
    return rows
