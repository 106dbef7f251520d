"""A point under test: its step sizes, its ordinary gradient and, measured on demand, its noise."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial, reduce

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import EPS32, EPS64, Function, Point
from optest.numerics.ladder import (
    COARSE,
    NOISY,
    SINGLE,
    Noise,
    Rungs,
    best_slopes,
    climb,
    input_rounding,
    measure_noise,
)
from optest.numerics.rounding import UNEVEN, response
from optest.numerics.sampling import Draws, all_finite, finite, norm, sample, typical
from optest.numerics.stencil import CENTRAL, ONE_SIDED, changes, fit
from optest.numerics.tolerance import Tolerance

# From below float32's last bit to where bfloat16 shows a slope; closer where noise needs large steps.
STEPS = tuple(2.0**power for power in (-26, -21, -16, -12, -9, -6, -3))
# Added where even the smallest of those is not small to the function.
FINER_STEPS = tuple(2.0**power for power in (-41, -36, -31))
# Rounding errors at this many points all but never happen to be equal.
FOLLOWED_POINTS = 6


def input_scale(x: Array) -> float:
    """The distance over which a function of ``x`` is expected to bend."""
    # Values over many decades meet in sums, where the larger ones set the rounding.
    size = max(typical(x), min(typical(x, 0.9) / 4, 1.0))
    ordered = np.sort(sample(x))
    if not size or not ordered[0] * ordered[-1] > 0:
        return size or 1.0
    # Values round an offset: balance rounding, which follows the size, against their spread.
    spread = typical(ordered - ordered[ordered.size // 2])
    return float(size ** (1 / 3) * spread ** (2 / 3)) if 0 < spread < size / 8 else size


def natural_gradient(point: Point, w: Array, part: slice) -> float:
    """How large the terms of an input's gradient may be, even where they cancel."""
    count = part.stop - part.start
    return norm(finite(w * point.y)) / min(input_scale(point.x[part]), 1) / count**0.5 if count else 0.0


class Site:
    def __init__(
        self, function: Function, point: Point, w: Array, claimed: Array, tolerance: Tolerance, draws: Draws
    ) -> None:
        self.function = function
        self.point = point
        self.w = w  # a cotangent of ordinary size, zero on outputs that are not finite
        self.claimed = claimed  # backward's gradient for it
        self.gradient = finite(claimed)
        self.tolerance = tolerance
        self.draws = draws
        self.scales = [input_scale(point.x[part]) for part in function.inputs]
        # Lowered where a fine staircase is known to be the function itself.
        self.noise_ceiling = tolerance.noise_ceiling
        self._ladders: dict[tuple[int, str], Rungs] = {}
        self._noise: dict[int, Noise] = {}
        self._backward_eps: dict[int, float] = {}

    def moved(self, offset: Array) -> Site | None:
        """The site at a nearby point, if forward is as defined there as here."""
        point = self.function.at(self.point.x + offset)
        if point is None:
            return None
        w = np.where(np.isfinite(point.y), self.w, 0)
        site = Site(self.function, point, w, point.pullback(w), self.tolerance, self.draws)
        site.scales, site.noise_ceiling = self.scales, self.noise_ceiling
        return site

    def input_of(self, element: int) -> int:
        return next(k for k, part in enumerate(self.function.inputs) if element < part.stop)

    def uniform(self, step: float, *, aligned: bool = True) -> Array:
        """A step of one size for each input, which suits sums. It may follow the gradient's signs."""
        drawn = self.draws.signed(self.point.x.size)
        direction: Array = np.copysign(drawn, self.gradient if aligned else drawn)
        for part, scale in zip(self.function.inputs, self.scales, strict=True):
            direction[part] *= step * scale
        return self._held(direction)

    def relative(self, step: float, *, zeros: bool = True) -> Array:
        """A random step in proportion to each element, which suits a logarithm near 0."""
        direction: Array = finite(self.point.x) * step
        if zeros and not direction.all():
            for part, scale in zip(self.function.inputs, self.scales, strict=True):
                direction[part][direction[part] == 0] = step * scale
        direction *= self.draws.signed(direction.size)
        return self._held(direction)

    def jitter(self, step: float) -> Array:
        """A random offset that breaks every tie and leaves 0, but never crosses 0."""
        size = np.abs(self.uniform(step))
        limit = np.abs(self.point.x) / 4
        offset: Array = np.where(limit > 0, np.minimum(size, limit), size) * self.draws.signed(size.size)
        return offset

    def ladders(self, k: int) -> Iterator[Rungs]:
        """Differences in input ``k`` alone, along each kind of direction that it needs."""
        yield self._ladder(k, "uniform")
        if self.point.x[self.function.inputs[k]].any():
            yield self._ladder(k, "relative")
        if (np.isinf(self._ladder(k, "uniform").bar).all(0) & np.isfinite(self.point.y)).any():
            yield self._ladder(k, "inward")

    def least_step(self, k: int) -> float:
        return self._ladder(k, "uniform").steps[0]

    def noise(self, k: int) -> Noise:
        """The rounding in forward when input ``k`` moves."""
        if k not in self._noise:
            self._noise[k] = self._measure_noise(k)
        return self._noise[k]

    def _measure_noise(self, k: int) -> Noise:
        part, found = self.function.inputs[k], []
        for rungs in self.ladders(k):
            reach = max(typical(self.point.x[part]) / (typical(rungs.direction[part]) or 1.0), 1.0)
            found.append(noise := measure_noise(self.function, self.point, rungs, self.noise_ceiling, reach))
            if rungs is self._ladders.get((k, "relative")):
                found.append(input_rounding(rungs))
            slopes = best_slopes(rungs, noise, self.tolerance.floor)
            clear = slopes.resolved(self.function.outputs) | ~np.isfinite(self.point.y)
            if noise.level < NOISY and slopes.touched.any() and clear.all():
                # Exact along one direction: what looked coarse along another was a singularity.
                found = [other for other in found if other.level < COARSE]
                break
        return reduce(Noise.joined, found)

    def take_staircase_literally(self) -> None:
        self.noise_ceiling = SINGLE / 4
        self._noise.clear()

    def backward_eps(self, k: int) -> float:
        """The precision that backward works in, whatever it is handed."""
        if k not in self._backward_eps:
            level = self.noise(k).level
            known = max(self.function.backward_eps, EPS32 if level > NOISY else EPS64)
            if level > COARSE:
                known = max(known, min(level, 2.0**-7))
            for eps in sorted({max(self.tolerance.eps, EPS32), EPS32}, reverse=True):
                if eps > known and self._rounds_at(k, eps):
                    known = eps
            self._backward_eps[k] = known
        return self._backward_eps[k]

    def backward_noise(self, w: Array, gradient: Array, eps: float) -> Array:
        """How far each element of ``gradient`` may be off through rounding at ``eps`` alone."""
        level = max(4 * eps, 2.0**-40)
        noise = np.zeros_like(gradient)
        # Two samples of the scatter must cover its tail, and float64 has the most room for that.
        cover = 64 if eps <= EPS64 else 2 if eps <= EPS32 else 0.5
        for _ in range(2):
            first, second = self.shake(w, gradient, level)
            # The arguments' own rounding, and the scatter of the operations.
            noise = np.fmax(noise, 2 * first * eps + cover * second)
        # A jump of the gradient is a kink, which has its own rules.
        most = 1e-4 if eps <= EPS64 else 0.02 if eps <= EPS32 else 0.25
        for part in self.function.inputs:
            natural = natural_gradient(self.point, w, part) * (
                2.0**-30 if eps <= EPS64 else min(2**10 * eps, 2.0**-5)
            )
            ceiling = most * (np.abs(gradient[part]) + typical(gradient[part])) + natural
            np.minimum(noise[part], ceiling, out=noise[part])
        return noise

    def shake(self, w: Array, gradient: Array, level: float) -> tuple[Array, Array]:
        """The sizes of backward's ``response`` when all its arguments move."""
        first, second = response(partial(self.point.shaken, w), gradient, level, self.draws.salt())
        return np.abs(first), np.abs(second)

    @cached_property
    def defined(self) -> bool:
        return all_finite(self.point.y)

    def _held(self, direction: Array) -> Array:
        """An element whose gradient is not finite is judged by itself, and predicts nothing."""
        if self.gradient is not self.claimed:
            direction[~np.isfinite(self.claimed)] = 0
        return direction

    def _rounds_at(self, k: int, eps: float) -> bool:
        """Whether backward's second difference is rounding: curvature would grow 16-fold here."""
        part = self.function.inputs[k]
        size = np.abs(self.gradient[part]) + typical(self.gradient[part])
        size += 2.0**-12 * natural_gradient(self.point, self.w, part)

        level = eps * (8 if eps <= EPS32 else 1)
        scatters = np.array([self.shake(self.w, self.gradient, n * level)[1][part] / size for n in (1, 4)])
        # Elements that either jitter takes out of the domain show nothing.
        scatters = np.sort(scatters[:, np.isfinite(scatters).all(0)])
        low, high = scatters[:, scatters.shape[1] * 3 // 4] if scatters.size else (0.0, 0.0)
        # A function that bends within one such step is flat here too, but far above any rounding.
        if not (eps / 32 < low < max(32 * eps, 2.0**-7) and high < 4 * low):
            return False
        return (
            eps <= EPS32 or self._rounds_cotangent(k, eps) or not self._forward_follows(k, level, low * size)
        )

    def _rounds_cotangent(self, k: int, eps: float) -> bool:
        part = self.function.inputs[k]
        scaled = self.point.pullback(self.function.representable(UNEVEN * self.w))[part] / UNEVEN
        return norm(finite(scaled - self.gradient[part])) > eps / 32 * norm(self.gradient[part])

    def _forward_follows(self, k: int, level: float, scatter: Array) -> bool:
        """Whether forward's slope scatters along with backward, as among many kinks or sharp bends."""
        function, part = self.function, self.function.inputs[k]
        direction = np.zeros_like(self.point.x)
        direction[part] = self.uniform(2.0**-24, aligned=False)[part]
        gaps, room = [], norm(scatter * direction[part]) / 12
        for _ in range(FOLLOWED_POINTS):
            point = function.at(self.point.x + self.relative(level, zeros=False))
            if point is None:
                return False
            change, bar = fit(changes(function, point, direction, CENTRAL), CENTRAL)
            gaps.append(np.dot(self.w, finite(change)) - np.dot(finite(point.pullback(self.w)), direction))
            if not np.ptp(gaps) + norm(self.w * finite(bar)) < room:
                return False
        return True

    def _ladder(self, k: int, kind: str) -> Rungs:
        if (k, kind) in self._ladders:
            return self._ladders[k, kind]
        function, point, part = self.function, self.point, self.function.inputs[k]
        direction, stencil = np.zeros_like(point.x), CENTRAL
        direction[part] = (self.relative(1.0, zeros=False) if kind == "relative" else self.uniform(1.0))[part]
        steps = [step for step in STEPS if step >= function.eps / 16]
        if kind == "uniform":  # tiny inputs may go into a function that bends on the scale of 1
            steps += [step / self.scales[k] for step in STEPS if step / self.scales[k] >= 8 * STEPS[-1]]
        if kind == "inward":  # away from the ends of the range, where a domain's edge would be
            values, stencil = finite(point.x[part]), ONE_SIDED
            middle = (values.min() + values.max()) / 2 if values.any() else 1.0
            direction[part] = np.copysign(
                direction[part], np.where(values == middle, -values, middle - values)
            )
        rungs = climb(function, point, direction, steps, stencil)
        roughness = np.where(rungs.frozen[0], np.nan, rungs.bar[0] / np.abs(rungs.change[0]))
        if function.eps <= EPS64 and typical(np.minimum(roughness, 1)) > 2.0**-16:
            rungs = climb(function, point, direction, FINER_STEPS, stencil).below(rungs)
        self._ladders[k, kind] = rungs
        return rungs
