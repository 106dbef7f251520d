"""Whether two kernels disagree only because they draw other random numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, copies
from optest.core.seeding import seeded
from optest.numerics.packing import Packing
from optest.numerics.sizes import finite, norm, rms

# Outputs that move by this share under another seed are random: no order of a sum does that.
RANDOM = 1e-3
# A kernel that draws the reference's numbers is nearer to it than this share of its distance to other draws.
SAME_NUMBERS = 0.7
# A kernel that moves by less than this share of what the reference does only rounds at random.
AS_RANDOM = 0.1
# Two draws of a few elements agree by chance, so a small call is repeated until so many were drawn.
DRAWN_ELEMENTS, MOST_DRAWS = 1024, 32
# Fewer elements than this do not show whether they are another draw.
FEWEST_DIFFERENT = 8

OTHER_NUMBERS = (
    "the kernel and its reference both draw random numbers, and not the same ones, so they cannot be "
    "compared. Make the mask or the noise an input of both, or check the gradient without a reference"
)


def draw_differently(ours: Evaluation, theirs: Evaluation) -> bool:
    names = [n for n, out in ours.outs.items() if n in theirs.outs and out.shape == theirs.outs[n].shape]
    packing = Packing(theirs.outs, names)
    truth, actual = finite(packing.pack(theirs.outs)), finite(packing.pack(ours.outs))
    others = [other for other in _draws(theirs, packing) if norm(other - truth) > RANDOM * norm(truth)]
    if not others:
        return False
    part: Array | slice = slice(None)
    if ours.runner.kernel is theirs.runner.kernel:
        # One generator may give two dtypes the same numbers but for the last block.
        differs = np.abs(actual - truth) > AS_RANDOM * rms(others[0] - truth)
        part = differs if differs.sum() >= FEWEST_DIFFERENT else part

    def apart(a: Array, b: Array) -> float:
        return norm((a - b)[part])

    if apart(actual, truth) < SAME_NUMBERS * min(apart(actual, other) for other in others):
        return False
    change = min(apart(other, truth) for other in others)
    return any(apart(again, actual) > AS_RANDOM * change > 0 for again in _draws(ours, packing))


def _draws(run: Evaluation, packing: Packing) -> Iterator[Array]:
    """Its outputs under other seeds."""
    runner, inputs = run.runner, run.point.inputs
    size = max(1, packing.size, *(array.size for array in inputs.values()))

    def forward(draw: int, inputs: Arrays) -> Arrays:
        with seeded(runner.sample.seed ^ draw):
            return (runner.kernel.reseeded(draw) if runner.kernel.reseeded else runner.kernel.forward)(inputs)

    for draw in range(1, 1 + min(MOST_DRAWS, math.ceil(DRAWN_ELEMENTS / size))):
        try:
            outs = runner.call("forward", "", partial(forward, draw), copies(inputs))
            packed = finite(packing.pack({name: np.asarray(outs[name]) for name in packing.names}))
        except Exception:  # which shows nothing either way
            return
        yield packed
