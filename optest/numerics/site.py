"""A point under test: its step sizes, its ordinary gradient and, measured on demand, its noise."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, reduce

import numpy as np

from optest.dtypes import Array
from optest.numerics.function import EPS64, Function, Point
from optest.numerics.ladder import COARSE, NOISY, SINGLE, Noise, Rungs, best_slopes, climb
from optest.numerics.noise import assumed, measure_noise, with_input_rounding
from optest.numerics.sampling import Draws, all_finite, finite, norm, sample, typical
from optest.numerics.stencil import CENTRAL, ONE_SIDED
from optest.numerics.tolerance import Tolerance

# From below float32's last bit to where bfloat16 shows a slope; closer where noise needs large steps.
STEPS = tuple(2.0**power for power in (-26, -21, -16, -12, -9, -6, -3))
# Added where even the smallest of those is not small to the function.
FINER_STEPS = tuple(2.0**power for power in (-41, -36, -31))
# With more outputs than this, a search that is unlikely to find anything takes seconds.
LARGE = 2**16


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


def unsaturated(function: Function, point: Point, w: Array) -> Array:
    """The gradient's size at smaller inputs, where nothing has saturated yet."""
    shrunk = function.at(point.x / 8)
    return np.abs(finite(shrunk.pullback(w))) if shrunk else np.zeros_like(point.x)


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
        # Raised where forward has shown rounding that the ladders missed.
        self.least_noise = 0.0
        self._ladders: dict[tuple[int, str], Rungs] = {}
        self._noise: dict[int, Noise] = {}
        self._least_steps: dict[int, float] = {}
        self.known_backward_eps: dict[int, float] = {}  # filled by backward_noise.py

    def moved(self, offset: Array) -> Site | None:
        """The site at a nearby point, if forward is as defined there as here."""
        point = self.function.at(self.point.x + offset)
        if point is None:
            return None
        w = np.where(np.isfinite(point.y), self.w, 0)
        site = Site(self.function, point, w, point.pullback(w), self.tolerance, self.draws)
        site.scales, site.noise_ceiling, site.least_noise = self.scales, self.noise_ceiling, self.least_noise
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

    def pointed_ladders(self, k: int) -> Iterator[Rungs]:
        """Directions along which a common fault adds up, and so stands out of the noise."""
        silent = self.gradient[self.function.inputs[k]] == 0
        if silent.any() and not silent.all():
            yield self._ladder(k, "silent")
        # A normalisation's forgotten term lies along one of these.
        if self.noise(k).level > COARSE:
            yield from (self._ladder(k, kind) for kind in ("radial", "shift"))

    def least_step(self, k: int) -> float:
        if k not in self._least_steps:
            self._least_steps[k] = self._ladder(k, "uniform").steps[0]
        return self._least_steps[k]

    def release_ladders(self, k: int) -> None:
        """Each is some twenty times the outputs' size. What they showed is kept."""
        self.least_step(k)
        self._ladders = {key: rungs for key, rungs in self._ladders.items() if key[0] != k}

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
            slopes = best_slopes(rungs, noise, self.tolerance.floor)
            clear = slopes.resolved(self.function.outputs) | ~np.isfinite(self.point.y)
            if noise.level < SINGLE and slopes.touched.any() and clear.all():
                # Fine along one direction: what looked coarse along another was kinks or a singularity.
                found = [other for other in found if other.level < COARSE]
                if noise.level < NOISY:
                    break
        noise = reduce(Noise.joined, found)
        if relative := self._ladders.get((k, "relative")):
            noise = with_input_rounding(noise, relative)
        if self.least_noise:
            noise = noise.joined(assumed(self.least_noise, self.function, self.point))
        return noise

    def assume_noise(self, level: float) -> None:
        self.least_noise = level
        self._noise.clear()
        self.known_backward_eps.clear()

    def take_staircase_literally(self) -> None:
        self.noise_ceiling = SINGLE / 4
        self._noise.clear()

    @cached_property
    def unsaturated(self) -> Array:
        return unsaturated(self.function, self.point, self.w)

    @property
    def is_large(self) -> bool:
        return self.point.y.size > LARGE

    @cached_property
    def defined(self) -> bool:
        return all_finite(self.point.y)

    def _held(self, direction: Array) -> Array:
        """An element whose gradient is not finite is judged by itself, and predicts nothing."""
        if self.gradient is not self.claimed:
            direction[~np.isfinite(self.claimed)] = 0
        return direction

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
        if kind == "silent":  # the elements for which backward claims nothing
            direction[self.gradient != 0] = 0
        if kind in ("radial", "shift"):
            direction[part] = finite(point.x[part]) if kind == "radial" else self.scales[k]
            direction = self._held(direction)
        rungs = climb(function, point, direction, steps, stencil)
        if kind not in ("uniform", "relative", "inward"):  # these do not measure noise, and are used once
            return rungs
        roughness = np.where(rungs.frozen[0], np.nan, rungs.bar[0] / np.abs(rungs.change[0]))
        if function.eps <= EPS64 and typical(np.minimum(roughness, 1)) > 2.0**-16:
            rungs = climb(function, point, direction, FINER_STEPS, stencil).below(rungs)
        self._ladders[k, kind] = rungs
        return rungs
