"""The absolute error over a gradient, for a picture."""

from __future__ import annotations

from contextlib import suppress
from itertools import product

import numpy as np

from optest.core.dtypes import Array
from optest.core.fatal import Aborted
from optest.diagnosis.cause import attempt
from optest.diagnosis.enclosing import SubsetTest
from optest.diagnosis.survey import Survey

# More cells than a picture has room for are merged.
MOST_CELLS = 2**16
# Blocks that are tested, at two calls each, where the elements were not all measured.
MOST_BLOCKS = 64
# Setting up the tests takes a stencil and a backward, with some to spare.
SETUP_CALLS = 8


def error_map(survey: Survey) -> Array:
    """Each element's error, or each block's: its largest where that is known, or else an estimate."""
    errors, experiment = survey.errors, survey.experiment
    known = np.where(errors.judged | errors.wrong, np.abs(errors.actual - errors.expected), 0)
    if survey.sample is None:
        return coarse(known.reshape(experiment.arguments.inputs[experiment.name].shape))
    edges = _edges(known.shape, MOST_BLOCKS)
    blocks = _maxima(np.where(errors.wrong, known, 0), edges)
    with experiment.flat.runner.resumed(2 * MOST_BLOCKS + SETUP_CALLS), suppress(Aborted):
        attempt(_test_blocks, survey, edges, blocks)
    return blocks


def coarse(error: Array) -> Array:
    return error if error.size <= MOST_CELLS else _maxima(error, _edges(error.shape, MOST_CELLS))


def _test_blocks(survey: Survey, edges: list[Array], blocks: Array) -> None:
    test = SubsetTest(survey.measurement)
    for cell in product(*map(range, blocks.shape)):
        mask = np.zeros(survey.experiment.x.shape, bool)
        mask[tuple(slice(e[i], e[i + 1]) for e, i in zip(edges, cell, strict=True))] = True
        if survey.region:
            mask &= survey.region.mask
        if mask.any():
            gap, limit = test.gap(mask)
            if gap > limit:  # errors add up at random along the step
                blocks[cell] = np.maximum(blocks[cell], gap / np.linalg.norm(test.step[mask]))


def _edges(shape: tuple[int, ...], most: int) -> list[Array]:
    counts = list(shape)
    while np.prod(counts, dtype=float) > most:
        axis = int(np.argmax(counts))
        counts[axis] = (counts[axis] + 1) // 2
    return [np.arange(count + 1) * length // count for count, length in zip(counts, shape, strict=True)]


def _maxima(error: Array, edges: list[Array]) -> Array:
    for axis, cuts in enumerate(edges):
        error = np.maximum.reduceat(error, cuts[:-1], axis)
    return error
