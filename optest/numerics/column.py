"""The slopes of all outputs in one input element, as sharply as differences give them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from optest.dtypes import Array
from optest.numerics.ladder import NOISY, Noise, Rungs, best_slopes, climb
from optest.numerics.sampling import finite, typical
from optest.numerics.site import FINER_STEPS, STEPS, Site
from optest.numerics.stencil import CENTRAL, ONE_SIDED

MOST_STEPS = 16
# Below this share of an element, a step is mostly the element's own rounding.
LEAST_STEP = 2.0**-44
# A kink whose bar is below this share of the slope is only a wider bar: it may well be rounding.
SLIGHT = 2.0**-18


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


def measure_column(site: Site, element: int, *, finest: bool = False) -> Column:
    """``finest`` takes the smallest steps, and no output for noisier than the usual one."""
    function, point, floor = site.function, site.point, site.tolerance.floor
    k = site.input_of(element)
    noise, own = site.noise(k), abs(float(point.x[element]))
    scale = site.scales[k]
    own = own if 0 < own < np.inf else scale
    steps = _steps(own, scale, noise.level, FINER_STEPS[0] if finest else site.least_step(k))
    if finest:
        usual = 4 * noise.level * np.maximum(np.abs(finite(point.y)), typical(point.y))
        noise = replace(noise, size=np.minimum(noise.size, usual))
    unit = np.zeros_like(point.x)
    unit[element] = 1
    alive = np.isfinite(point.y)
    # Smaller steps come first. Only where all of them leave forward's domain is one side enough.
    for stencil in (CENTRAL, ONE_SIDED, ONE_SIDED.mirrored()):
        rungs = climb(function, point, unit, steps, stencil)
        if not (np.isinf(rungs.bar).all(0) & alive).any():
            break
    defined = np.isfinite(rungs.bar)
    moves = (~rungs.frozen & defined).any(0)
    outputs = np.flatnonzero(alive & (moves | ~defined.any(0)))
    largest = max((step for step, row in zip(steps, defined, strict=True) if row.any()), default=1)
    rungs, own_noise = rungs.of(outputs), noise.of(outputs)
    slopes = best_slopes(rungs, own_noise, floor)
    slight = slopes.kinked & (slopes.bar < SLIGHT * np.abs(slopes.value))

    @cache
    def again() -> tuple[Array, Array]:
        used = [0.7 * steps[rung] for rung in np.unique(slopes.rung)] or [0.7 * largest]
        other = stencil.mirrored() if stencil is CENTRAL else stencil
        second = best_slopes(climb(function, point, unit, used, other).of(outputs), own_noise, floor)
        return second.value, second.bar

    share = max(2.0**-22, noise.level**0.5)
    # No further than the step at which the outputs start to bend.
    kinked = slopes.kinked & ~slight
    smooth = slopes.rung[~kinked]
    straight = steps[int(np.median(smooth))] if smooth.size else np.inf
    return Column(
        element,
        outputs,
        slopes.value,
        np.where(slight, 8 * slopes.bar, slopes.bar),
        kinked,
        noise,
        step=max(min(share * max(scale, own * share), own / 4, straight), steps[0]),
        largest_step=largest,
        one_sided=stencil is not CENTRAL,
        singular=_singular(rungs, own_noise),
        again=again,
    )


def _steps(own: float, scale: float, level: float, least: float) -> list[float]:
    """Steps for every distance that may matter: the element's size, the input's, and 1."""
    noisy = level > NOISY
    top = STEPS[-1] * max(own, scale, 1.0)
    bottom = max(min(own, scale, 1.0) * (min(level, 2.0**-10) if noisy else least), LEAST_STEP * own)
    count = min(int(np.ceil(np.log(top / bottom) / np.log(8 if noisy else 32))) + 1, MOST_STEPS)
    return [float(step) for step in np.geomspace(bottom, top, max(count, 3))]


def _singular(rungs: Rungs, noise: Noise) -> bool:
    """Whether the bar, as a slope, keeps growing down to the smallest step."""
    bars = rungs.bar[:3]
    slopes = bars / np.array(rungs.steps[:3])[:, None]
    real = np.isfinite(bars).all(0) & (bars[0] > 8 * noise.size)
    rough = bars[0] > 0.01 * np.abs(rungs.change[0])
    return bool((real & rough & (slopes[0] > 1.1 * slopes[1]) & (slopes[1] > 1.1 * slopes[2])).any())
