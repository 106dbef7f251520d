"""Allowances that rest on what a kernel's error is like, and not only on its size.

Rounding errors are drawn afresh at nearby points. Those of a wrong formula change smoothly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core.dtypes import doubled
from optest.core.kernel import Arrays
from optest.core.precision import TF32, Precision
from optest.numerics.judge import Judge, Term
from optest.numerics.sizes import finite, rms
from optest.numerics.streams import Stream

# Nearby points are this many eps away, or at most this share: even a flat function is rounded afresh.
NEARBY, FURTHEST = 8, 0.012
# An error is redrawn if its second difference is this many standard deviations, and this share of it.
CLEAR, OF_ERROR = 4, 1 / 64
# It is noise if this share of the elements that are off are redrawn. A wrong threshold moves only a few.
REDRAWN = 1 / 3
# The most that a float32 kernel may lose in tables of its own (empirical).
OWN_CONSTANTS = 1e-3


@dataclass(frozen=True)
class KernelErrors:
    subject: Evaluation
    wide_run: Callable[[], Evaluation]
    stream: Stream

    def are_noise(self, judges: Mapping[str, Judge], precision: Precision) -> bool:
        """Whether the error of any of these tensors is like rounding in ``precision``. It takes two calls."""
        return bool(self._noisy(judges, precision))

    def mixed(self, judges: Mapping[str, Judge], precision: Precision) -> Iterator[Term]:
        """A float32 result of 16-bit arguments may have 16-bit rounding that its reference has not."""
        failing = {name: j for name, j in judges.items() if j.precision < precision and j.finding()}
        if failing:
            yield Term(
                "mixed precision", "precision", dict.fromkeys(self._noisy(failing, precision), precision)
            )

    def own_constants(self, judges: Mapping[str, Judge]) -> Iterator[Term]:
        """Tables that a kernel makes in float32, such as RoPE's angles, show in no sample of its wide run."""
        ours, wide = self.subject.outs, self.wide_run().outs
        # Forward's error shows how much they move the gradient. Its own must be no noise, and no factor.
        if not self.subject.is_gradient:
            findings = {name: found for name, judge in judges.items() if (found := judge.finding())}
            if any(abs(found.scale) > judges[name].free_scale for name, found in findings.items()):
                return
            if self.are_noise({name: judges[name] for name in findings}, TF32):
                return
        shares = [
            np.abs(finite(doubled(ours[name]) - wide[name])).max(initial=0) / size
            for name in self.subject.point.douts or judges
            if (size := rms(np.abs(doubled(wide[name])).reshape(-1)))
        ]
        share = min(2 * max(shares, default=0.0), OWN_CONSTANTS)
        amounts = {name: share * (j.size + rms(j.size.reshape(-1))) for name, j in judges.items()}
        yield Term("own constants", "slack", amounts)

    def _noisy(self, judges: Mapping[str, Judge], precision: Precision) -> list[str]:
        level, salt, wide = min(NEARBY * precision.eps, FURTHEST), self.stream.salt(), self.wide_run()
        points = [self.subject.jittered(sign * level, salt) for sign in (1, -1)]

        def second_difference(run: Evaluation) -> Arrays | None:
            up, down = (run.at(point.like(run.point)) for point in points)
            return up and down and {name: up[name] + down[name] - 2 * run.doubled[name] for name in judges}

        ours = second_difference(self.subject)
        theirs = dict.fromkeys(judges, np.zeros(())) if wide is self.subject else second_difference(wide)
        noisy = []
        for name, judge in judges.items() if ours and theirs else ():
            assert ours and theirs
            error, clear = np.abs(judge.error), CLEAR * judge.smooth_spread
            redrawn = np.asarray(np.abs(ours[name] - theirs[name]) > np.maximum(clear, OF_ERROR * error))
            if (redrawn[error > clear] if (error > clear).any() else redrawn).mean() >= REDRAWN:
                noisy.append(name)
        return noisy
