"""The slopes of all outputs in one input element, as sharply as differences give them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from optest.dtypes import Array
from optest.numerics.ladder import NOISY, SINGLE, Noise, Rungs, best_slopes, climb, measure_noise
from optest.numerics.site import STEPS, Site
from optest.numerics.stencil import CENTRAL, ONE_SIDED

MOST_STEPS = 16
# Below this share of an element, a step is mostly the element's own rounding.
LEAST_STEP = 2.0**-44


@dataclass(frozen=True)
class Column:
    """The arrays cover only ``outputs``: those that are finite and that the element moves."""

    element: int
    outputs: Array
    slope: Array
    bar: Array
    kinked: Array
    noise: Noise  # of all outputs
    step: float  # one that is small, yet clear of the noise
    largest_step: float
    one_sided: bool
    singular: bool  # a jump or an infinite slope, where no value is wrong
    again: Callable[[], tuple[Array, Array]]  # slope and bar from other steps

    @property
    def defined(self) -> bool:
        return bool(np.isfinite(self.bar).all())

    def unseen(self, w: Array) -> float:
        """The slope that could hide in the rounding of an output that never moved."""
        hidden = np.abs(w) * self.noise.quantum
        hidden[self.outputs] = 0
        return float(hidden.max()) / self.largest_step


def measure_column(site: Site, element: int) -> Column:
    function, point, floor = site.function, site.point, site.tolerance.floor
    k = site.input_of(element)
    noise, own = site.noise(k), abs(float(point.x[element]))
    scale = site.scales[k]
    own = own if 0 < own < np.inf else scale
    steps = _steps(own, scale, noise.level, site.least_step(k))
    unit = np.zeros_like(point.x)
    unit[element] = 1
    alive = np.isfinite(point.y)
    # Smaller steps come first. Only where all of them leave forward's domain is one side enough.
    for stencil in (CENTRAL, ONE_SIDED, ONE_SIDED.mirrored()):
        rungs = climb(function, point, unit, steps, stencil)
        if not (np.isinf(rungs.bar).all(0) & alive).any():
            break
    # Moving one element shows no rounding far beyond what moving all of them did.
    ceiling = min(site.noise_ceiling, max(NOISY if stencil is CENTRAL else SINGLE, 8 * noise.level))
    noise = noise.joined(measure_noise(function, point, rungs, ceiling, max(own, scale)))
    slopes = best_slopes(rungs, noise, floor)
    moves = ((rungs.change != 0) | ((rungs.bar > 0) & np.isfinite(rungs.bar))).any(0)
    outputs = np.flatnonzero(alive & (moves | np.isinf(slopes.bar)))

    @cache
    def again() -> tuple[Array, Array]:
        used = [0.7 * steps[rung] for rung in np.unique(slopes.rung[outputs])] or [0.7 * steps[-1]]
        other = stencil.mirrored() if stencil is CENTRAL else stencil
        second = best_slopes(climb(function, point, unit, used, other), noise, floor)
        return second.value[outputs], second.bar[outputs]

    share = max(2.0**-22, noise.level**0.5)
    # No further than the step at which the outputs start to bend.
    smooth = slopes.rung[outputs][~slopes.kinked[outputs]]
    straight = steps[int(np.median(smooth))] if smooth.size else np.inf
    return Column(
        element,
        outputs,
        slopes.value[outputs],
        slopes.bar[outputs],
        slopes.kinked[outputs],
        noise,
        step=max(min(share * max(scale, own * share), own / 4, straight), steps[0]),
        largest_step=max(
            (s for s, bar in zip(steps, rungs.bar, strict=True) if np.isfinite(bar).any()), default=1
        ),
        one_sided=stencil is not CENTRAL,
        singular=_singular(rungs, noise, outputs),
        again=again,
    )


def _steps(own: float, scale: float, level: float, least: float) -> list[float]:
    """Steps for every distance that may matter: the element's size, the input's, and 1."""
    noisy = level > NOISY
    top = STEPS[-1] * max(own, scale, 1.0)
    bottom = max(min(own, scale, 1.0) * (min(level, 2.0**-10) if noisy else least), LEAST_STEP * own)
    count = min(int(np.ceil(np.log(top / bottom) / np.log(8 if noisy else 32))) + 1, MOST_STEPS)
    return [float(step) for step in np.geomspace(bottom, top, max(count, 3))]


def _singular(rungs: Rungs, noise: Noise, outputs: Array) -> bool:
    """Whether the bar, as a slope, keeps growing down to the smallest step."""
    bars = rungs.bar[:3, outputs]
    slopes = bars / np.array(rungs.steps[:3])[:, None]
    real = np.isfinite(bars).all(0) & (bars[0] > 8 * noise.size[outputs])
    rough = bars[0] > 0.01 * np.abs(rungs.change[0, outputs])
    return bool((real & rough & (slopes[0] > 1.1 * slopes[1]) & (slopes[1] > 1.1 * slopes[2])).any())
