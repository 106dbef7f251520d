"""The noise in forward when one input moves: step-size sweeps along up to three directions, joined."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from optest.core.dtypes import Array
from optest.core.precision import DOUBLE_NOISE, FP64, HALF_NOISE, SINGLE_NOISE
from optest.numerics.linearization import Linearization
from optest.numerics.noise import estimate_noise, uniform_noise, with_input_rounding
from optest.numerics.sizes import finite, typical
from optest.numerics.stencil import CENTRAL, ONE_SIDED, Stencil
from optest.numerics.step_sweep import (
    FINER_STEPS,
    STEPS,
    Noise,
    Sweep,
    best_slopes,
    sweep_steps,
    usable_steps,
)

# Finer steps are added if the residual at the smallest one is typically above this share of the change.
ROUGH = 2.0**-16


def forward_noise(at: Linearization, k: int) -> Noise:
    return at.cached(_key(at, k), partial(_measure, at, k))


def is_measured(at: Linearization, k: int) -> bool:
    """It is not where the joint tests have found forward and backward to be exact."""
    return _key(at, k) in at.cache


def smallest_step(at: Linearization, k: int) -> float:
    """The smallest step that input ``k`` has been found to need."""
    return at.cached(("smallest step", k), lambda: next(input_sweeps(at, k)).steps[0])


def input_sweeps(at: Linearization, k: int) -> Iterator[Sweep]:
    """Differences in input ``k`` alone, along each kind of direction that it needs."""
    yield (first := at.cached((_uniform, k), partial(_uniform, at, k)))
    if at.point.x[at.function.inputs[k]].any():
        yield at.cached((_relative, k), partial(_relative, at, k))
    if first.leaves_domain(at.point):
        yield at.cached((_inward, k), partial(_inward, at, k))


def release_sweeps(at: Linearization, k: int) -> None:
    """Each is some twenty times the outputs' size. What they showed is kept."""
    smallest_step(at, k)
    for kind in (_uniform, _relative, _inward):
        at.cache.pop((kind, k), None)


def only_input(at: Linearization, k: int, direction: Array) -> Array:
    kept = np.zeros_like(direction)
    kept[at.function.inputs[k]] = direction[at.function.inputs[k]]
    return kept


def _key(at: Linearization, k: int) -> tuple[str, int, float, float]:
    return "noise", k, at.max_noise, at.min_noise


def _measure(at: Linearization, k: int) -> Noise:
    function, point, part, found = at.function, at.point, at.function.inputs[k], []
    for sweep in input_sweeps(at, k):
        reach = max(typical(point.x[part]) / (typical(sweep.direction[part]) or 1.0), 1.0)
        found.append(noise := estimate_noise(function, point, sweep, at.max_noise, reach))
        slopes = best_slopes(sweep, noise)
        resolved = slopes.resolved(function.outputs) | ~np.isfinite(point.y)
        if noise.level < SINGLE_NOISE and slopes.changed.any() and resolved.all():
            # Little noise along one direction: what looked like 16 bits along another was kinks or a pole.
            found = [other for other in found if other.level < HALF_NOISE]
            if noise.level < DOUBLE_NOISE:
                break
    noise = reduce(Noise.joined, found)
    if relative := at.cache.get((_relative, k)):
        noise = with_input_rounding(noise, relative)
    return noise.joined(uniform_noise(at.min_noise, function, point)) if at.min_noise else noise


def _uniform(at: Linearization, k: int) -> Sweep:
    # Tiny inputs may go into a function that bends on the scale of 1.
    absolute = [step / at.scales[k] for step in STEPS if step >= at.scales[k]]
    return _sweep(at, k, at.uniform(1.0, at.stream.of("noise")), absolute)


def _relative(at: Linearization, k: int) -> Sweep:
    return _sweep(at, k, at.relative(1.0, at.stream.of("noise"), zeros=False), [])


def _inward(at: Linearization, k: int) -> Sweep:
    """One-sided, away from the ends of the input's range, where a domain's edge would be."""
    x, values = finite(at.point.x), finite(at.point.x[at.function.inputs[k]])
    middle = (values.min() + values.max()) / 2 if values.any() else 1.0
    direction = np.copysign(at.uniform(1.0, at.stream.of("noise")), np.where(x == middle, -x, middle - x))
    return _sweep(at, k, direction, [], ONE_SIDED)


def _sweep(
    at: Linearization, k: int, direction: Array, more: list[float], stencil: Stencil = CENTRAL
) -> Sweep:
    along = partial(sweep_steps, at, only_input(at, k, direction), stencil=stencil)
    sweep = along(usable_steps(at) + more)
    roughness = np.where(sweep.unchanged[0], np.nan, sweep.error[0] / np.abs(sweep.change[0]))
    if at.function.precision is FP64 and typical(np.minimum(roughness, 1)) > ROUGH:
        return along(FINER_STEPS).below(sweep)
    return sweep
