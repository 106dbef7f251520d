"""Allowances that rest on what a kernel's error is like, and not only on its size.

Rounding errors are drawn afresh at nearby points. Those of a wrong formula change smoothly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core.dtypes import doubled
from optest.core.kernel import Arrays
from optest.core.precision import TF32, Precision
from optest.numerics.judge import Judge
from optest.numerics.sizes import finite, tensor_rms
from optest.numerics.streams import Stream
from optest.numerics.terms import Term

# Nearby points are this many eps away, or at most this share: even a flat function is rounded afresh.
NEARBY, FURTHEST = 8, 0.012
# Without a wider run they are this many eps away, and a smooth function bends by this many times the square.
NEAREST, CURVATURE = 1.5, 16
# An error is redrawn if its second difference is this many standard deviations, and this share of it.
CLEAR, OF_ERROR = 4, 1 / 64
# It is noise if this share of the elements that are off are redrawn. A wrong threshold moves only a few.
REDRAWN = 1 / 3
# A reference that is rougher than this share is taken to round on purpose, which nobody does in float64.
MOST_NOISE = {"single": 1e-3, "double": 0.1}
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
        findings = {name: found for name, judge in judges.items() if (found := judge.finding())}
        is_forward, kernel = not self.subject.is_gradient, self.subject.runner.kernel
        if is_forward and any(abs(found.scale) > judges[n].free_scale for n, found in findings.items()):
            return
        # A table is the same at every point, while TF32 is noise.
        may_be_noise = is_forward or kernel.has_tensor_cores or kernel.precision
        if may_be_noise and self.are_noise({name: judges[name] for name in findings}, TF32):
            return
        yield self.forward_loss(judges)

    def forward_loss(self, judges: Mapping[str, Judge]) -> Term:
        """Forward's error shows how much such tables move the gradient."""
        ours, wide = self.subject.outs, self.wide_run().outs
        shares = [
            np.abs(finite(doubled(ours[name]) - wide[name])).max(initial=0) / size
            for name in self.subject.point.douts or judges
            if (size := tensor_rms(doubled(wide[name])))
        ]
        share = min(2 * max(shares, default=0.0), OWN_CONSTANTS)
        amounts = {name: share * (j.size + tensor_rms(j.size)) for name, j in judges.items()}
        return Term("own constants", "slack", amounts)

    def are_the_references(self, judges: Mapping[str, Judge]) -> bool:
        """Whether the errors are the wide run's noise: at nearby points it is rough, and the kernel not."""
        size = max(judge.relative(judge.error) for judge in judges.values())
        most = MOST_NOISE[self.subject.precision.width]
        ours, theirs = self._second_differences(judges, NEARBY * size) if 0 < size < most else (None, None)
        if not (ours and theirs):
            return False
        sizes = ([tensor_rms(a) for a in (ours[n], theirs[n], j.error)] for n, j in judges.items())
        return all(rough > error and CLEAR * smooth < rough for smooth, rough, error in sizes)

    def _second_differences(self, names: Iterable[str], level: float) -> tuple[Arrays | None, Arrays | None]:
        """The kernel's, and the wide run's."""
        salt, wide = self.stream.salt(), self.wide_run()
        points = [self.subject.jittered(sign * level, salt) for sign in (1, -1)]

        def of(run: Evaluation) -> Arrays | None:
            up, down = (run.at(point.like(run.point)) for point in points)
            return up and down and {name: up[name] + down[name] - 2 * run.doubled[name] for name in names}

        return of(self.subject), dict.fromkeys(names, np.zeros(())) if wide is self.subject else of(wide)

    def _noisy(self, judges: Mapping[str, Judge], precision: Precision) -> list[str]:
        # With no wider run to take it out, the function's own curvature must stay far below the noise.
        is_alone = self.wide_run() is self.subject
        level = min((NEAREST if is_alone else NEARBY) * precision.eps, FURTHEST)
        ours, theirs = self._second_differences(judges, level)
        noisy = []
        for name, judge in judges.items() if ours and theirs else ():
            assert ours and theirs
            error, clear = np.abs(judge.error), CLEAR * judge.smooth_spread
            bend = is_alone * CURVATURE * level**2 * (judge.size + tensor_rms(judge.size))
            redrawn = np.asarray(
                np.abs(ours[name] - theirs[name]) > np.maximum(clear, OF_ERROR * error) + bend
            )
            if (redrawn[error > clear] if (error > clear).any() else redrawn).mean() >= REDRAWN:
                noisy.append(name)
        return noisy
