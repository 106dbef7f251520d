"""Whether two kernels disagree only because they draw other random numbers."""

from __future__ import annotations

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, copies
from optest.core.seeding import seeded
from optest.numerics.packing import Packing
from optest.numerics.sizes import finite, norm

# Outputs that move by this share under another seed are random: no order of a sum does that.
RANDOM = 1e-3
# A kernel that draws the reference's numbers is nearer to it than this share of its distance to another draw.
SAME_NUMBERS = 0.7
# A kernel that moves by less than this share of what the reference does only rounds at random.
AS_RANDOM = 0.1

OTHER_NUMBERS = (
    "the kernel and its reference both draw random numbers, and not the same ones, so they cannot be "
    "compared. Make the mask or the noise an input of both, or check the gradient without a reference"
)


def draw_differently(ours: Evaluation, theirs: Evaluation) -> bool:
    names = [n for n, out in ours.outs.items() if n in theirs.outs and out.shape == theirs.outs[n].shape]
    packing = Packing(theirs.outs, names)
    truth, other = finite(packing.pack(theirs.outs)), _reseeded(theirs, packing)
    if other is None or not (change := norm(other - truth)) > RANDOM * norm(truth):
        return False
    actual = finite(packing.pack(ours.outs))
    if norm(actual - truth) < SAME_NUMBERS * norm(actual - other):
        return False
    again = _reseeded(ours, packing)
    return again is not None and norm(again - actual) > AS_RANDOM * change


def _reseeded(run: Evaluation, packing: Packing) -> Array | None:
    runner = run.runner

    def forward(inputs: Arrays) -> Arrays:
        with seeded(runner.sample.seed ^ 1):
            return (runner.kernel.reseeded or runner.kernel.forward)(inputs)

    try:
        outs = runner.call("forward", "", forward, copies(run.point.inputs))
        return finite(packing.pack({name: np.asarray(outs[name]) for name in packing.names}))
    except Exception:  # which shows nothing either way
        return None
