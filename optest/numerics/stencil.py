"""Finite differences along one direction, with an error bar for each output element."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import Function, Point
from optest.numerics.sampling import BLOCK


@dataclass(frozen=True)
class Stencil:
    """Where forward is called, as multiples of the step."""

    nodes: tuple[float, ...]

    @cached_property
    def rows(self) -> Array:
        """Weights on the outputs' changes: the slope, then what a parabola leaves unexplained."""
        powers = np.vander((0.0, *self.nodes), increasing=True)
        slope = np.linalg.inv(powers)[1]
        residuals = np.linalg.qr(powers)[0].T[3:]
        # Scaled so that under pure noise the residuals are as large as the slope's error.
        return np.vstack([slope, residuals * np.linalg.norm(slope)])[:, 1:]

    def mirrored(self) -> Stencil:
        return Stencil(tuple(-node for node in self.nodes))


# The nodes are unevenly spaced: on an even grid a rounded output often looks exactly straight.
CENTRAL = Stencil((-1.0, -0.4615, 0.5328, 0.9271))
ONE_SIDED = Stencil((0.1618, 0.4615, 0.8143, 1.0))
PAIR = Stencil((-1.0, 1.0))


def changes(function: Function, point: Point, step: Array, stencil: Stencil) -> Array:
    """How each output changes at each node. Taken before any sum, so untouched outputs give exactly 0."""
    table = np.empty((len(stencil.nodes), point.y.size))
    moved = np.empty_like(step)
    for row, node in zip(table, stencil.nodes, strict=True):
        for start in range(0, step.size, 4 * BLOCK):
            block = slice(start, start + 4 * BLOCK)
            np.add(np.multiply(step[block], node, out=moved[block]), point.x[block], out=moved[block])
        y = function.value(moved)
        if y is None:
            table.fill(np.nan)
            break
        np.subtract(y, point.y, out=row)
    return table


def is_curved(table: Array, stencil: Stencil) -> bool:
    """Whether the bars come from curvature, which is mostly cubic, and not from noise or kinks."""
    _, third, fourth = np.abs(stencil.rows @ table)
    return bool(np.mean(third > 16 * fourth) > 0.5)


def fit(table: Array, stencil: Stencil) -> tuple[Array, Array]:
    """Each output's change over one step, and its error bar: large at a kink, not finite if undefined."""
    change, third, fourth = stencil.rows @ table
    bar = np.abs(third, out=third)
    bar += np.abs(fourth, out=fourth)
    return change, bar
