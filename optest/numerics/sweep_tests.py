"""The dot-product tests that the slopes along one direction serve: random ones, and more under noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import FP32
from optest.numerics.blocks import Blocks, by_blocks
from optest.numerics.dot_test import LARGE_GAIN, SLOPE_ROUNDINGS, SMALL_GAIN, Differences, DotTest
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite, typical
from optest.numerics.stencil import CENTRAL, PAIR, Stencil
from optest.numerics.step_sweep import AGREEMENT, Noise, Slopes, Sweep, best_slopes

# An output has a slope if that is this many error estimates from 0.
SLOPED = 4
# Under noise, outputs are tested in groups of this size or more, so that one element can stand out.
GROUP, MOST_GROUPS = 2**10, 24
# Under a cotangent with the slopes' own signs, this share of the noise is taken to add up (empirical).
COHERENT = 0.25
# Choosing each output's step by its residual biases its slope, by less than this share of the error estimate.
# That adds up under the ordinary cotangent, whose gradient's signs the direction follows.
SELECTION_BIAS = 1 / 8
# A chosen cotangent is this large, and its elements at most this many times that: both suit float16.
SIZE, MOST_WEIGHT = 0.7, 4
# It leaves out the outputs whose error estimate is this many times the usual one (empirical).
OUTLYING_ERROR = 64


@dataclass(frozen=True)
class SweepTests:
    """A sweep's slopes, without its table. A test costs one call of backward.

    Under noise, a test is also read in blocks if it is told the one input ``k`` that has moved.
    """

    at: Linearization
    direction: Array
    steps: tuple[float, ...]
    stencil: Stencil
    slopes: Slopes
    level: float  # of forward's noise; 0 if it is exact

    @classmethod
    def of(cls, at: Linearization, sweep: Sweep, noise: Noise) -> SweepTests:
        slopes, level = best_slopes(sweep, noise), noise.level * noise.is_rounded
        return cls(at, sweep.direction, sweep.steps, sweep.stencil, slopes, level)

    @property
    def is_noisy(self) -> bool:
        return self.level > 0

    @property
    def sloped(self) -> Array:
        sloped: Array = np.abs(self.slopes.value) > SLOPED * self.slopes.error
        return sloped

    @property
    def is_flat(self) -> bool:
        return not self.sloped.any()

    @cached_property
    def best_step(self) -> float:
        """That of most outputs."""
        rows = self.slopes.row[self.slopes.changed]
        return self.steps[int(np.median(rows)) if rows.size else 0]

    @property
    def group_count(self) -> int:
        return min(self.slopes.error.size // GROUP, MOST_GROUPS)

    @cached_property
    def differences(self) -> Differences:
        at, slopes = self.at, self.slopes
        if self.is_noisy:
            # An output that starts near 0 is rounded where it is moved to, and backward rounds too.
            error = (self.level + SLOPE_ROUNDINGS * FP32.eps) * np.abs(slopes.value)
            error += slopes.error
        else:
            steepest = min(typical(self.direction), float(np.abs(slopes.value).max()))
            error = slopes.error + SLOPE_ROUNDINGS * at.function.precision.eps * steepest
        error[slopes.kinked] = np.inf
        return Differences(at, self.direction, slopes.value, error)

    def ordinary(self, k: int | None = None) -> Iterator[DotTest]:
        """With the signs of the ordinary cotangent and against them, so that every output meets both."""
        at, differences = self.at, self.differences
        test = differences.weighted_test(at.cotangent, -SMALL_GAIN, SELECTION_BIAS * self.is_noisy)
        yield replace(test, aligned=False)  # that bias is all that is taken to add up
        if np.isfinite(differences.error).all():
            test = differences.compare(at.cotangent, at.gradient, 1.0)
        else:
            test = differences.test(at.cotangent, 1.0)
        yield self._blocks(test, k, 1.0).worst or test

    def random(self, k: int | None = None, outputs: Array | bool = True) -> tuple[DotTest, Blocks]:
        """Of some ``outputs``."""
        test = self.differences.weighted_test(self._signed(self.slopes.error.size) * outputs, LARGE_GAIN)
        blocks = self._blocks(test, k)
        return blocks.worst or replace(test, block_limit=blocks.limit), blocks

    def aligned(self, k: int | None = None) -> Iterator[DotTest]:
        """With the slopes' own signs an error of scale adds up, while most of the noise still cancels."""
        at, slopes, differences = self.at, self.slopes, self.differences
        signed = np.minimum(typical(differences.error) / differences.error, MOST_WEIGHT)
        signed *= at.stream.of("input tests").positive(signed.size)
        np.copysign(signed, slopes.value, out=signed)
        signed *= np.abs(slopes.value) > AGREEMENT * differences.error
        test = differences.test(signed, COHERENT)
        del signed
        yield self._blocks(test, k, COHERENT).worst or test
        if not slopes.changed.all():
            yield differences.test(at.cotangent * ~slopes.changed, COHERENT)

    def groups(self) -> Iterator[DotTest]:
        """For a Jacobian that has no blocks: an element that reaches few outputs stands out among them."""
        count, groups = self.slopes.error.size, self.group_count
        for i in range(groups) if groups > 1 else ():
            start, stop, factors = i * count // groups, (i + 1) * count // groups, np.zeros(count)
            factors[start:stop] = self._signed(stop - start)
            yield self.differences.weighted_test(factors, SMALL_GAIN)

    def patterns(self) -> Iterator[DotTest]:
        """With the cotangents under which a forgotten term adds up: the slopes' signs, and the outputs."""
        y, error = finite(self.at.point.y), self.differences.error
        for pattern in (
            np.sign(self.slopes.value),
            np.clip(y / (typical(y) or 1.0), -MOST_WEIGHT, MOST_WEIGHT),
        ):
            yield self.differences.test(
                np.where(error < OUTLYING_ERROR * typical(error), SIZE * pattern, 0), 1.0
            )

    def most_to_blame(self, test: DotTest, cleared: Sequence[int] = ()) -> int:
        """Bisect a failed test, over the outputs of the one step at which it fails most clearly."""
        slopes, rows = self.slopes, np.unique(self.slopes.row[test.cotangent != 0])
        differences = Differences(test.at, test.direction, slopes.value, slopes.error)

        def at_one_step(row: int) -> tuple[DotTest, float]:
            cotangent = np.where(slopes.row == row, test.cotangent, 0)
            gradient = finite(test.at.point.vjp(cotangent)) if rows.size > 1 else test.gradient
            return differences.compare(cotangent, gradient), self.steps[row]

        parts = map(at_one_step, rows)
        focus, step = max(parts, key=lambda pair: pair[0].error_ratio, default=(test, self.steps[0]))
        # Two points gather the least noise, but without noise their curvature would hide a small gap.
        stencil = PAIR if self.stencil is CENTRAL and self.is_noisy else self.stencil
        moved = test.direction != 0
        moved[list(cleared)] = False
        return focus.bisect(np.flatnonzero(moved), step, stencil)

    def _blocks(self, test: DotTest, k: int | None, coherent: float = 0) -> Blocks:
        return by_blocks(self.differences, test, k, coherent) if k is not None and self.is_noisy else Blocks()

    def _signed(self, count: int) -> Array:
        return self.at.stream.of("input tests").signed(count)
