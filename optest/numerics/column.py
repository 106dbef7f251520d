"""One column of the Jacobian, the slopes of all outputs in one input element, by a step-size sweep."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.forward_noise import forward_noise, smallest_step
from optest.numerics.linearization import TOWARDS_ZERO, Linearization
from optest.numerics.sizes import finite, typical
from optest.numerics.stencil import CENTRAL, ONE_SIDED, Stencil
from optest.numerics.step_sweep import (
    FINER_STEPS,
    STEPS,
    Noise,
    Slopes,
    Sweep,
    best_slopes,
    sparse_sweep,
)

# At four calls a step. Three are the fewest that tell a kink from a singularity.
FEWEST_STEPS, MOST_STEPS = 3, 16
# The ratio of one step to the next. Noise leaves a narrower range of useful ones.
RATIO, NOISY_RATIO = 32, 8
# Below this share of an element, a step is mostly the element's own rounding.
LEAST_STEP = 2.0**-44
# A smaller step than this has too few bits of its own.
LEAST_SUBNORMAL = 2.0**-1040
# A slope above this may overflow once it is multiplied by a cotangent.
NEAR_OVERFLOW = 2.0**1016
# Beyond this ratio between the largest and the smallest step, each distance gets a sweep of its own.
FAR_APART = 2.0**112
# Under noise the steps start at the noise's level, or at float16's eps if that is less.
LEAST_NOISY_STEP = 2.0**-10
# A secant's step is the root of the noise's level, and in float64 a little more (empirical).
LEAST_SECANT = 2.0**-22
# The finest sweep takes no output for noisier than this many times the usual level (empirical).
USUAL_NOISE = 4
# A kink whose error is below this share of the slope may well be rounding, and is not taken for a kink.
SLIGHT = 2.0**-18
# At a singularity the residual is this many times the noise, and this share of the change. As a slope, it
# grows by this ratio with each smaller step (all empirical).
SINGULAR_NOISE, SINGULAR_SHARE, SINGULAR_GROWTH = 8, 0.01, 1.1


@dataclass(frozen=True)
class Column:
    at: Linearization
    element: int
    outputs: Array  # those that are finite and that the element moves
    sweep: Sweep  # of these outputs alone, like ``slopes``
    slopes: Slopes
    noise: Noise  # of all outputs
    largest_step: float  # among those inside forward's domain

    @property
    def is_defined(self) -> bool:
        return bool(np.isfinite(self.slopes.error).all())

    @property
    def is_one_sided(self) -> bool:
        return self.sweep.stencil is not CENTRAL

    @property
    def is_singular(self) -> bool:
        """Whether there is a jump or an infinite slope: the slope's error grows down to the smallest step."""
        errors = self.sweep.error[:FEWEST_STEPS]
        small, middle, large = errors / np.array(self.sweep.steps[:FEWEST_STEPS])[:, None]
        real = np.isfinite(errors).all(0) & (errors[0] > SINGULAR_NOISE * self.noise.size[self.outputs])
        rough = errors[0] > SINGULAR_SHARE * np.abs(self.sweep.change[0])
        grows = (small > SINGULAR_GROWTH * middle) & (middle > SINGULAR_GROWTH * large)
        return bool((real & rough & grows).any())

    @property
    def overflows(self) -> bool:
        """Whether a slope at the smallest step is too large for float64, or nearly so."""
        return bool((np.abs(self.sweep.change[0]) / self.sweep.steps[0] > NEAR_OVERFLOW).any())

    @property
    def secant_step(self) -> float:
        """A step that is small, yet clear of the noise, and short of where the outputs start to bend."""
        (own, scale), steps = _distances(self.at, self.element), self.sweep.steps
        share, rows = max(LEAST_SECANT, self.noise.level**0.5), self.slopes.row[~self.slopes.kinked]
        straight = steps[int(np.median(rows))] if rows.size else np.inf
        return max(min(share * max(scale, own * share), TOWARDS_ZERO * own, straight), steps[0])

    def unseen(self, cotangent: Array) -> float:
        """The slope that could hide in the rounding of an output that never changed."""
        hidden = np.abs(cotangent) * self.noise.quantum
        hidden[self.outputs] = 0
        return float(hidden.max()) / self.largest_step


def measure_column(at: Linearization, element: int, *, finest: bool = False) -> Column:
    """``finest`` takes the smallest steps, and no output for noisier than the usual one."""
    k, y = at.input_of(element), at.point.y
    noise = forward_noise(at, k)
    steps = _steps(*_distances(at, element), noise, FINER_STEPS[0] if finest else smallest_step(at, k))
    if finest:
        usual = USUAL_NOISE * noise.level * np.maximum(np.abs(finite(y)), typical(y))
        noise = replace(noise, size=np.minimum(noise.size, usual))
    return column_at(at, element, steps, noise, ONE_SIDED, ONE_SIDED.mirrored())


def column_at(at: Linearization, element: int, steps: list[float], noise: Noise, *others: Stencil) -> Column:
    """From these steps. The ``others`` are tried where the central stencil leaves forward's domain."""
    for stencil in (CENTRAL, *others):
        touched, sweep = sparse_sweep(at, at.unit(element), steps, stencil)
        if not sweep.leaves_domain(at.point.y[touched]):
            break
    defined = np.isfinite(sweep.error)
    moves = ((~sweep.unchanged & defined).any(0) | ~defined.any(0)) & np.isfinite(at.point.y[touched])
    are_all = touched.size == at.point.y.size  # an output that is not touched is defined
    largest = max(
        (step for step, row in zip(steps, defined, strict=True) if row.any() or not are_all), default=1
    )
    outputs, sweep = touched[moves], sweep.of(moves)
    slopes = best_slopes(sweep, noise.of(outputs))
    slight = slopes.kinked & (slopes.error < SLIGHT * np.abs(slopes.value))
    slopes = replace(slopes, kinked=slopes.kinked & ~slight)
    return Column(at, element, outputs, sweep, slopes, noise, largest)


def _distances(at: Linearization, element: int) -> tuple[float, float]:
    """The element's own size, and its input's scale."""
    own, scale = abs(float(at.point.x[element])), at.scales[at.input_of(element)]
    return own if 0 < own < np.inf else scale, scale


def _steps(own: float, scale: float, noise: Noise, least: float) -> list[float]:
    """Steps for every distance that may matter: the element's size, the input's, and 1."""
    least, ratio = (min(noise.level, LEAST_NOISY_STEP), NOISY_RATIO) if noise.is_rounded else (least, RATIO)
    distances = sorted((own, scale, 1.0))
    top, bottom = STEPS[-1] * distances[-1], max(distances[0] * least, LEAST_STEP * own, LEAST_SUBNORMAL)
    if top / bottom < FAR_APART:
        return _geometric(bottom, top, ratio, MOST_STEPS)
    # One sweep through all that lies between would have no two steps near any of the three.
    spans = ((max(size * least, LEAST_STEP * own, LEAST_SUBNORMAL), STEPS[-1] * size) for size in distances)
    steps: list[float] = []
    for low, high in spans:
        if (low := max(low, ratio * steps[-1]) if steps else low) * ratio < high:
            steps += _geometric(low, high, ratio, MOST_STEPS // 2)
    return steps


def _geometric(bottom: float, top: float, ratio: float, most: int) -> list[float]:
    count = min(int(np.ceil(np.log(top / bottom) / np.log(ratio))) + 1, most)
    return [float(step) for step in np.geomspace(bottom, top, max(count, FEWEST_STEPS))]
