"""Rounding may take a kernel across a jump: a gradient across a kink, or a code across a midpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.checks.tied_gradients import TiedGradients
from optest.core.dtypes import Array
from optest.core.kernel import Arrays
from optest.core.precision import FP64, Precision
from optest.numerics.jitter import JITTER_ROUNDINGS, finest_level, smooth_change
from optest.numerics.judge import ROUNDING, Judge
from optest.numerics.linearization import input_scale
from optest.numerics.packing import Packing
from optest.numerics.sizes import finite, typical
from optest.numerics.streams import Stream
from optest.numerics.subgradients import Interval
from optest.numerics.terms import Term

# Pairs of nearby points. A jump that the kernel crossed shows in most of them.
PAIRS = 8
# The slope is taken this many times nearer, where hardly any jump lies.
NEARER = 64
# What the slope leaves of a change is a jump if it is this many standard deviations, and this share of
# what the slope explains.
CLEAR, CURVED = 4, 0.25
# Of the jumps that these points cross, a right kernel crosses about this share.
CROSSED = 0.2
# Wrong codes are put down to chance up to these shares of those near a midpoint and of all, plus a few.
OF_NEAR, OF_ALL, FEW = 1 / 4, 0.02, 3
# A scale that is rounded once sends this share of those near a midpoint the same way.
ONE_WAY = 1 / 8
# More values than this share do not lie right on a jump by chance. In 16 bits a few always do.
ON_JUMP = 0.01
# An element near 0 is taken to be rounded on this share of its input's scale (empirical).
NEAR_ZERO = 2.0**-8
# An interval is a jump if it is this many standard deviations wide, or this share of the gradient; and
# this many times what the slope explains. The kernel may lie this many widths from the truth (all empirical).
OVER_NOISE, MOST_OF_IT, OVER_SLOPE, WIDTHS = 32, 0.75, 8, 1.5


@dataclass(frozen=True)
class Jumps:
    subject: Evaluation
    reference: Evaluation
    precision: Precision
    judges: Mapping[str, Judge]
    stream: Stream
    # For each tensor, the largest change that its slope has explained.
    _smooth: Arrays = field(default_factory=dict)

    def terms(self) -> Iterator[Term]:
        if self.subject.is_gradient:
            for _ in range(PAIRS if self.reference.accuracy < self.precision else 0):
                jumps = self._jumps()
                yield Term("crossed kink", "jump", {n: CROSSED**0.5 * sum(j) for n, j in jumps.items()})
            # An intermediate such as x + 1 rounds a small element on the scale of the large ones.
            yield from map(self.subgradients, (NEAR_ZERO, 1.0))
            # No sample finds every way to share the ties of windows that overlap.
            ties = TiedGradients(self.subject, self.reference, self.stream)
            yield Term("sum of a tie", "slack", ties.shared_otherwise())
        elif self.precision is not FP64:
            yield from self._outputs()

    def _outputs(self) -> Iterator[Term]:
        barred = self._wrong_rule()
        # For each wrong element, 1 if it is too large and -1 if it is too small.
        wrong = {
            n: np.sign(np.abs(j.actual) - j.size) * (np.abs(j.error) > j.limit)
            for n, j in self.judges.items()
        }
        reach = {name: np.zeros(judge.size.shape) for name, judge in self.judges.items() if judge.codes}
        for _ in range(PAIRS):
            jumps = {n: [np.where(barred[n], 0, side) for side in j] for n, j in self._jumps().items()}
            yield Term("crossed jump", "jump", {n: CROSSED**0.5 * sum(j) for n, j in jumps.items()})
            slack = {}
            for name, furthest in reach.items():
                np.maximum(furthest, np.abs(jumps[name]).max(0), out=furthest)
                near, few = np.count_nonzero(furthest), OF_ALL * furthest.size + FEW
                signs = wrong[name]
                if np.abs(signs).sum() <= OF_NEAR * near + few and abs(signs.sum()) <= ONE_WAY * near + few:
                    slack[name] = furthest
            yield Term("crossed jump", "slack", slack)

    def _wrong_rule(self) -> Arrays:
        """The elements right on a jump that show another rule for ties, and not rounding."""
        up, down = self._changes(finest_level(self.reference.accuracy), self.stream.salt())
        barred = {}
        for name, judge in self.judges.items():
            off = np.abs(judge.error) > judge.limit
            on_jump = off & (np.maximum(np.abs(up[name]), np.abs(down[name])) > judge.limit)
            by_chance = on_jump.sum() <= ON_JUMP * on_jump.size + FEW * (self.precision.width == "half")
            if by_chance and on_jump.any() and (widened := self.subject.widened):
                # Rounding is no excuse where the kernel's wider run is as wrong, and this is not a rarity.
                is_rare = on_jump.sum() <= ON_JUMP * on_jump.size
                by_chance = is_rare or not (np.abs(widened.doubled[name] - judge.truth) > judge.limit).any()
            barred[name] = on_jump & (not by_chance)
        return barred

    def _jumps(self) -> dict[str, list[Array]]:
        """For a random move and its mirror image, the part of each change that the slope does not explain."""
        distance, salt, wide = self.precision.kink_distance, self.stream.salt(), self.reference.accuracy
        near = max(distance / NEARER, JITTER_ROUNDINGS * wide.eps)
        (up, down), sides = self._changes(near, salt), self._changes(distance, salt)
        jumps = {}
        for name, judge in self.judges.items():
            smooth = 0 if judge.codes else smooth_change(up[name], down[name]) * (distance / near)
            left = sides[0][name] - smooth, sides[1][name] + smooth
            clear = CLEAR * self._noise(judge) if judge.codes or wide < self.precision else np.inf
            self._smooth[name] = np.maximum(self._smooth.get(name, 0), np.abs(smooth))
            clear = np.maximum(clear, CURVED * self._smooth[name])
            jumps[name] = [np.where(np.abs(side) > clear, side, 0) for side in left]
        return jumps

    def _noise(self, judge: Judge) -> Array:
        """What is no jump: the standard deviation, and at least a rounding, which covers curvature."""
        rounding = 0 if judge.codes else ROUNDING * self.precision.eps
        return np.asarray(
            np.maximum(judge.smooth_spread, rounding * (judge.size + typical(judge.size.reshape(-1))))
        )

    def _changes(self, level: float, salt: int) -> tuple[Arrays, Arrays]:
        up, down = (self.reference.change(self.judges, size, salt, apart=True) for size in (level, -level))
        return up, down

    def subgradients(self, least: float) -> Term:
        """Any side of a kink will do, and a tie may go to any of its elements.

        Each element moves by a few roundings of itself, or of ``least`` times its input's scale.
        """
        reference, judges = self.reference, self.judges
        packing = Packing(reference.point.inputs, judges)
        x = packing.pack(reference.point.inputs)

        def gradient_at(moved: Array) -> Array:
            inputs = reference.point.inputs | packing.unpack(moved)
            found = reference.at(replace(reference.point, inputs=inputs))
            return packing.pack(found) if found else np.full(x.size, np.nan)

        size, spread = np.abs(finite(x)), packing.pack_sizes({n: self._noise(j) for n, j in judges.items()})
        for part in packing.parts:
            size[part] = np.maximum(size[part], least * input_scale(x[part]) if x[part].size else 0)
        # The truth may come from elsewhere than the run that is sampled, so only the error carries over.
        base = packing.pack(reference.doubled)
        analytic = base + packing.pack({name: judge.actual - judge.truth for name, judge in judges.items()})
        interval = Interval(x, analytic, CLEAR * spread, gradient_at)
        interval.add(base)
        offset = size * self.precision.kink_distance * self.stream.signed(x.size)
        interval.sample(offset, self.stream, next(iter(judges.values())).allowances)
        # Only a jump counts: what changes smoothly has been allowed for.
        width, larger = interval.width, np.maximum(np.abs(interval.low), np.abs(interval.high))
        jump = (width > OVER_NOISE * spread) | (width > MOST_OF_IT * larger)
        jump &= width > OVER_SLOPE * packing.pack_sizes({name: self._smooth.get(name, 0) for name in judges})
        slack = packing.views(np.where(jump, WIDTHS * width, 0))
        return Term("crossed kink", "slack", {name: np.abs(amount) for name, amount in slack.items()})
