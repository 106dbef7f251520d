"""One dot-product test, read block by block.

Most kernels work on independent rows, heads or elements, so their Jacobian is block diagonal. The identity
``<v, J d> = <vjp(v), d>`` then holds for each block by itself, whose sum has only that block's noise.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, product
from math import prod
from typing import NamedTuple

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.dot_test import Differences, DotTest, error_estimates
from optest.numerics.function import Shape
from optest.numerics.sizes import LOW_QUARTILE, typical

# The ways to match an input's axes with the outputs' that are tried, finest first.
MOST_SPLITS = 12
# The worst of many blocks is further out than one test is, by about this factor.
WORST_OF_MANY = 1.5
# Where errors add up, it must also be this many times as far out as the blocks that agree well.
OVER_USUAL = 24
# If more than this share of the blocks disagree, the Jacobian has no such blocks.
MOST_DISAGREEING = 0.25
# So many blocks that disagree are tested again, each at one call of backward.
RETESTS = 2


class Split(NamedTuple):
    """Neighbouring axes of a flat array, as so many ``blocks`` that are ``stride`` elements apart."""

    blocks: int
    stride: int

    def view(self, values: Array) -> Array:
        return values.reshape(-1, self.blocks, self.stride)

    def dot(self, a: Array, b: Array) -> Array:
        sums: Array = np.einsum("ijk,ijk->j", self.view(a), self.view(b))
        return sums


class Blocks(NamedTuple):
    """What the blocks of a test have shown."""

    agreeing: int = 1  # the most blocks that all agree
    limit: float = np.inf  # the largest gap that one of those may have
    worst: DotTest | None = None  # a test of one block's outputs alone, which has failed


def by_blocks(differences: Differences, test: DotTest, k: int, coherent: float = 0) -> Blocks:
    """``test`` is one of ``differences``, in which only input ``k`` has moved. ``coherent`` is the test's."""
    function, found, retests = test.at.function, Blocks(), RETESTS
    part, cotangent = function.inputs[k], test.cotangent
    errors = np.abs(np.where(cotangent == 0, 0, cotangent * differences.error))
    unit = float(errors.max()) or 1.0  # so that no square overflows
    errors /= unit
    moved = [i for i, o in enumerate(function.outputs) if differences.change[o].any()]
    outputs, shapes = [function.outputs[i] for i in moved], [function.output_shapes[i] for i in moved]
    for ours, theirs in islice(_matches(function.input_shapes[k], shapes), MOST_SPLITS):
        pairs = list(zip(theirs, outputs, strict=True))
        gaps = sum(split.dot(cotangent[o], differences.change[o]) for split, o in pairs)
        gaps = np.abs(gaps - ours.dot(test.gradient[part], test.direction[part]))
        size = sum(o.stop - o.start for o in outputs) // ours.blocks
        limits = np.sqrt(sum(split.dot(errors[o], errors[o]) for split, o in pairs))
        limits *= WORST_OF_MANY * error_estimates(size)
        if coherent:
            limits += coherent * sum(split.view(errors[o]).sum((0, 2)) for split, o in pairs)
        limits *= unit
        # The outputs of a block may share one rounding, as of a bias. Then all blocks are off by more.
        limits *= max(OVER_USUAL * typical(gaps / limits, LOW_QUARTILE), 1) if coherent else 1
        share = np.mean(gaps > limits)
        if not share:
            found = max(found, Blocks(ours.blocks, float(limits.max())), key=lambda each: each.agreeing)
        elif share <= max(MOST_DISAGREEING, 1 / ours.blocks) and (retests := retests - 1) >= 0:
            # Backward is asked again, so that this test holds whether or not the blocks are independent.
            alone, block = np.zeros_like(cotangent), int(np.argmax(gaps - limits))
            for split, o in pairs:
                split.view(alone[o])[:, block] = split.view(cotangent[o])[:, block]
            if (worst := differences.test(alone, coherent)).error_ratio > 1:
                return Blocks(worst=worst)
    return found


def _matches(shape: Shape, outputs: list[Shape]) -> Iterator[tuple[Split, tuple[Split, ...]]]:
    for ours in _splits(shape) if outputs else ():
        alike = ([split for split in _splits(output) if split.blocks == ours.blocks] for output in outputs)
        yield from ((ours, theirs) for theirs in product(*alike))


def _splits(shape: Shape) -> list[Split]:
    ends = range(len(shape) + 1)
    splits = {Split(prod(shape[a:b]), prod(shape[b:])) for a in ends for b in ends[a:]}
    return sorted((split for split in splits if split.blocks > 1), reverse=True)
