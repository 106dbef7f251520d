"""Precision: backward in the test's dtype against a wider backward whose formula is verified."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from optest import dtypes
from optest.checks.flat import Flat
from optest.checks.mismatch import mismatch
from optest.dtypes import Array
from optest.numerics.bracket import Bracket
from optest.numerics.function import EPS32, EPS64
from optest.numerics.rounding import Allowance, rms, settle
from optest.numerics.sampling import Draws, all_finite, finite, norm
from optest.numerics.site import input_scale, natural_gradient, unsaturated
from optest.numerics.tolerance import FLOAT64_ERROR, Tolerance
from optest.results import Failure

# Allowances, in eps of the element plus its gradient's scale. Right kernels need up to 18 and 3.6.
FLOAT32_FACTOR, HALF_FACTOR = 48.0, 5.0
# A 16-bit gradient that is too large or small all over, by this many eps, is not rounded but wrong.
BIAS = 2.5
KINK_POINTS = 12
# The most that a float32 gradient may lose along with its own forward.
SHARED_ERROR = 1e-3


@dataclass
class Precision:
    """Compares ``narrow``'s gradients with ``wide``'s. They may be two kernels."""

    narrow: Flat
    wide: Flat
    tolerance: Tolerance
    draws: Draws
    source: str
    kinks_excuse: bool = True
    weakness: str | None = None

    @property
    def eps(self) -> float:
        return self.narrow.loosest_eps

    @property
    def resolution(self) -> float:
        return 2 * BIAS * self.eps if self.eps > EPS32 else 2 * self._share

    @property
    def _share(self) -> float:
        # Two float64 kernels may differ as a formula may.
        return max(self.eps * (HALF_FACTOR if self.eps > EPS32 else FLOAT32_FACTOR), FLOAT64_ERROR)

    def check(self, w: Array, actual: Array, truth: Array) -> Failure | None:
        """``actual`` and ``truth`` are the two backwards' gradients for ``w``."""
        return self._lost_outputs() or self.compare(w, actual, truth) or self.one_signed()

    def _lost_outputs(self) -> Failure | None:
        """An output that is not finite gets no cotangent, so it must have a reason not to be."""
        ours, theirs = self.narrow.origin.y, self.wide.origin.y
        if all_finite(ours):
            return None
        allowance = Allowance(theirs, self.narrow.y, self._share, self._share)
        entries = np.intersect1d(allowance.beyond(ours), np.flatnonzero(~np.isfinite(ours)))
        if not entries.size:
            return None
        summary = "forward's {name} is not finite, though its dtype can hold the result"
        return mismatch("output", summary, allowance, ours, entries, f"{self.wide.x.dtypes[0]} forward")

    def one_signed(self) -> Failure | None:
        """Sums only grow under a one-signed cotangent, which is where 16 bits give out."""
        w = self.narrow.y.rounded(0.4 + 0.2 * self.draws.positive(self.narrow.y.size))
        w = self.narrow.origin.defined_part(self.wide.origin.defined_part(w))
        truth = self.wide.origin.pullback(w)
        room = min(dtypes.largest(dtype) for dtype in self.narrow.x.dtypes) / 1.5
        peak = float(np.abs(finite(truth)).max())
        if room < peak < room * 2**8:
            factor = 2.0 ** -np.ceil(np.log2(peak / room))
            w, truth = w * factor, truth * factor
        return self.compare(w, self.narrow.origin.pullback(w), truth)

    def compare(self, w: Array, actual: Array, truth: Array, base: Array | None = None) -> Failure | None:
        """``base`` is the wide backward's gradient for ``w``, where ``truth`` is something else."""
        if not all_finite(self.narrow.origin.y):  # zero times an infinite output is NaN, and nobody's fault
            actual = np.where(np.isfinite(actual), actual, truth)
        loosened = self._share + self.tolerance.relative
        allowance = Allowance(truth, self.narrow.x, loosened, loosened, self.tolerance.absolute)
        stages = self._stages(allowance, w, actual, truth if base is None else base)
        entries = settle(allowance, actual, stages)
        if entries.size and not self._hidden_by_giants(allowance, actual, entries):
            summary = "the gradient of {name} is too far from the " + self.source
            return mismatch("precision", summary, allowance, actual, entries, self.source, (self, w))
        while self.eps > EPS32 and (biased := self._biased(allowance, actual)):
            if stage := next(stages, None):
                stage()
                continue
            part, bias = biased
            summary = (
                f"the gradient of {{name}} is {abs(bias):.1%} too {'large' if bias > 0 else 'small'} overall"
            )
            allowance.plain[:] = allowance.size * BIAS * self.eps + np.finfo(float).tiny
            allowance.measured[:] = 0
            entries = part.start + np.flatnonzero(allowance.size[part] >= rms(truth[part]) / 2)
            failure = mismatch("precision", summary, allowance, actual, entries, self.source, (self, w))
            return replace(failure, extent="spread over all elements")
        return None

    def _stages(
        self, allowance: Allowance, w: Array, actual: Array, base: Array
    ) -> Iterator[Callable[[], None]]:
        point, eps = self.wide.origin, self.eps
        natural = [natural_gradient(point, w, part) for part in self.narrow.x.parts]

        def saturation() -> None:
            # 1 - p is lost once p rounds to 1, and no jitter shows it: the cancellation stays exact.
            sizes = unsaturated(self.wide.function, point, w)
            for part, usual in zip(self.narrow.x.parts, natural, strict=True):
                steepest = max(usual, float(sizes[part].max(initial=0)))
                # As in exp(x - logsumexp(x)), p may have the rounding of the largest input.
                roundings = np.clip(np.abs(finite(point.x[part])).max(initial=0), 4, FLOAT32_FACTOR)
                allowance.plain[part] += roundings * min(eps, EPS32) * min(steepest, float(np.abs(w).max()))

        def own_constants() -> None:
            # Tables that a kernel makes in its dtype, such as RoPE's angles, move forward as much.
            lost = np.abs(finite(self.narrow.origin.y - point.y))
            shares = [lost[p].max() / size for p in self.narrow.y.parts if (size := rms(point.y[p]))]
            share = min(2 * max(shares, default=0.0), SHARED_ERROR)
            for part, whole in zip(self.narrow.x.parts, allowance.rms, strict=True):
                allowance.plain[part] += share * (allowance.size[part] + whole)

        def all_arguments() -> None:
            shaken = lambda level, salt: point.shaken(w, level, salt)
            allowance.measure(shaken, base, eps, self.wide.eps, natural, self.draws)

        def saved_arguments() -> None:
            moved = point.with_rounded_outputs(
                w, self.narrow.origin.outs, max(eps, 4 * EPS64), self.draws.salt()
            )
            allowance.drifts.append(finite(moved - base))
            change = np.abs(moved - base)
            # Where the dtype cannot hold ``out``, no gradient can be asked for.
            allowance.widen(np.where(np.isfinite(change), change, np.inf) * self._share / eps / 2)

        yield saturation
        yield from (all_arguments, saved_arguments) * 3
        if EPS64 < eps <= EPS32 and self.narrow.runner is self.wide.runner:
            yield own_constants
        if self.kinks_excuse:
            yield lambda: self._kinks(allowance, w, actual, 2.0**-8)
            # An intermediate such as x + 1 rounds a small element on the scale of the large ones.
            yield lambda: self._kinks(allowance, w, actual, 1.0)

    def _kinks(self, allowance: Allowance, w: Array, actual: Array, least: float) -> None:
        """Rounding may put the narrow run on another side of a kink, or give a tie to another element.

        Each element moves by a few roundings of itself, or of ``least`` times its input's scale.
        """
        x = self.wide.origin.x
        distance = max(2 * self.eps, 2.0**-40) * (1 if self.eps > EPS32 else 4)
        size = np.abs(finite(x))
        for part in self.wide.function.inputs:
            size[part] = np.maximum(size[part], least * input_scale(x[part]))
        size *= distance

        def gradient_at(offset: Array) -> Array:
            point = self.wide.at(x + offset)
            return np.full_like(x, np.nan) if point is None else point.pullback(w)

        bracket = Bracket(x, actual, allowance.limit)
        bracket.add(allowance.truth)
        offset = size * self.draws.signed(x.size)
        for sign in (1, -1):
            bracket.add(gradient_at(sign * offset))
        bracket.clear_twins()
        bracket.widen(gradient_at, size, self.draws, KINK_POINTS)
        # Only a jump counts: what changes smoothly has been allowed for.
        jump = bracket.width > 8 * distance * (allowance.sensitivity + allowance.size)
        jump |= bracket.width > 0.75 * np.maximum(np.abs(bracket.low), np.abs(bracket.high))
        allowance.widen(np.where(jump, 1.5 * bracket.width, 0))

    def _hidden_by_giants(self, allowance: Allowance, actual: Array, entries: Array) -> bool:
        """Errors within the rounding of the largest elements pass, with a warning if they are common."""
        error = np.abs(actual - allowance.truth)
        for name, part, whole in zip(self.narrow.x.names, self.narrow.x.parts, allowance.rms, strict=True):
            own = entries[(entries >= part.start) & (entries < part.stop)]
            if not (error[own] <= allowance.limit[own] + self._share * whole).all():
                return False
            if own.size > (part.stop - part.start) / 10:
                self.weakness = (
                    f"{own.size:,} elements of {name}'s gradient are far from the {self.source}, "
                    "but within the rounding of its few huge elements"
                )
        return True

    def _biased(self, allowance: Allowance, actual: Array) -> tuple[slice, float] | None:
        limit = allowance.limit
        for part, dtype in zip(self.narrow.x.parts, self.narrow.x.dtypes, strict=True):
            usable = np.isfinite(actual[part]) & np.isfinite(limit[part])
            truth = np.where(usable, finite(allowance.truth[part]), 0)
            if not (length := norm(truth)):
                continue
            unit = truth / length
            bias = float(np.dot(np.where(usable, finite(actual[part] - truth), 0), unit)) / length
            # Errors that are independent mostly cancel; one in a value that all elements share does not.
            shared = max((abs(float(np.dot(drift[part], unit))) for drift in allowance.drifts), default=0.0)
            lost = dtypes.underflow(dtype) * float(np.abs(unit).sum())
            chance = norm(np.where(usable, limit[part], 0) * unit) + 2 * shared + lost
            if abs(bias) > BIAS * self.eps + self.tolerance.relative + chance / length:
                return part, bias
        return None
