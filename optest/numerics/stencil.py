"""Finite differences along one direction, with an error estimate for each output element.

A quartic is fitted through five points. Its linear coefficient is the change over one step. The error
estimate is the residual of a least-squares parabola through the same points: small where forward is smooth,
large on a kink or under noise.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.function import Function, Point
from optest.numerics.sizes import BLOCK, blocks

# Curvature shows in the cubic residual, and noise in both alike; by chance this ratio comes up in 1 of 25.
CUBIC_DOMINANCE = 16
# A parabola's coefficients.
PARABOLA = 3
# Moving a point has no temporaries, so it takes longer blocks.
MOVE_BLOCK = 4 * BLOCK


@dataclass(frozen=True)
class Stencil:
    """Where forward is called, as multiples of the step."""

    nodes: tuple[float, ...]

    @cached_property
    def rows(self) -> Array:
        """Weights on the outputs' changes: the slope, then the cubic and quartic residuals."""
        powers = np.vander((0.0, *self.nodes), increasing=True)
        slope = np.linalg.inv(powers)[1]
        residuals = np.linalg.qr(powers)[0].T[PARABOLA:]
        # Scaled so that under pure noise the residuals are as large as the slope's error.
        return np.vstack([slope, residuals * np.linalg.norm(slope)])[:, 1:]

    def mirrored(self) -> Stencil:
        return Stencil(tuple(-node for node in self.nodes))


# The nodes are unevenly spaced: on an even grid a rounded output often looks exactly straight.
CENTRAL = Stencil((-1.0, 0.5328, 0.9271, -0.4615))
# Without its last node: a cubic, whose one residual serves where it is negligible.
SHORT, LAST = Stencil(CENTRAL.nodes[:-1]), Stencil(CENTRAL.nodes[-1:])
ONE_SIDED = Stencil((0.1618, 0.4615, 0.8143, 1.0))
# The plain central difference, which has no error estimate.
PAIR = Stencil((-1.0, 1.0))


def changes(function: Function, point: Point, step: Array, stencil: Stencil, factor: float = 1.0) -> Array:
    """How each output changes at each node. Taken before any sum, so untouched outputs give exactly 0."""
    table = np.empty((len(stencil.nodes), point.y.size))
    moved = np.empty_like(step)
    for row, node in zip(table, stencil.nodes, strict=True):
        for block in blocks(step.size, MOVE_BLOCK):
            np.add(
                np.multiply(step[block], factor * node, out=moved[block]), point.x[block], out=moved[block]
            )
        y = function.value(moved)
        if y is None:
            table.fill(np.nan)
            break
        np.subtract(y, point.y, out=row)
        del y
    return table


def plain_change(function: Function, point: Point, step: Array, stencil: Stencil = PAIR) -> Array:
    """Each output's change over one step, with no error estimate."""
    change: Array = stencil.rows[0] @ changes(function, point, step, stencil)
    return change


def is_curved(table: Array, stencil: Stencil) -> bool:
    """Whether most error estimates come from curvature, and not from noise or kinks."""
    _, cubic, quartic = np.abs(stencil.rows @ table)
    return bool(np.mean(cubic > CUBIC_DOMINANCE * quartic) > 0.5)


def fit(table: Array, stencil: Stencil) -> tuple[Array, Array]:
    """Each output's change over one step, and its error estimate, which is not finite if undefined."""
    change, error, *quartic = stencil.rows @ table
    np.abs(error, out=error)
    for residual in quartic:
        error += np.abs(residual, out=residual)
    return change, error
