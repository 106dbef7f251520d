"""The noise in forward when one input moves: step-size sweeps along up to three directions, joined."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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
    if not is_measured(at, k):
        at.cache[_key(at, k)] = _measure(at, k)
        if at.is_large:
            _release_sweeps(at, k)
    noise: Noise = at.cache[_key(at, k)]
    return noise


def noise_and_sweeps(at: Linearization, k: int) -> tuple[Noise, Iterator[Sweep]]:
    """The sweeps can be read once, since each is some twenty times the outputs' size."""
    noise = at.cached(_key(at, k), partial(_measure, at, k))
    sweeps = list(_input_sweeps(at, k))
    _release_sweeps(at, k)
    return noise, (sweeps.pop(0) for _ in range(len(sweeps)))


def common_noise(at: Linearization) -> tuple[Noise, list[Sweep]] | None:
    """The noise when all inputs move, and its sweeps. None if forward is exact, or on its domain's edge."""
    stream, sweeps = at.stream.of("noise"), list[Sweep]()

    def swept() -> Iterator[Sweep]:
        steps = input_steps(at, 0) if len(at.inputs) == 1 else usable_steps(at)
        sweeps.append(sweep_steps(at, at.uniform(1.0, stream), steps))
        yield sweeps[0]
        if at.point.x.any() and not sweeps[0].leaves_domain(at.point.y):
            sweeps.append(sweep_steps(at, at.relative(1.0, stream, zeros=False), usable_steps(at)))
            yield sweeps[1]

    noise = _joined(at, slice(None), swept(), SINGLE_NOISE)
    if not noise.is_rounded or sweeps[0].leaves_domain(at.point.y):
        return None
    return reduce(with_input_rounding, sweeps[1:], noise), sweeps


def input_steps(at: Linearization, k: int) -> list[float]:
    """Tiny inputs may go into a function that bends on the scale of 1."""
    return usable_steps(at) + [step / at.scales[k] for step in STEPS if step >= at.scales[k]]


def is_measured(at: Linearization, k: int) -> bool:
    """Whether that noise is known. It is never measured where the joint tests find forward exact."""
    return _key(at, k) in at.cache


def smallest_step(at: Linearization, k: int) -> float:
    """The smallest step that input ``k`` has been found to need."""
    return at.cached(("smallest step", k), lambda: next(_input_sweeps(at, k)).steps[0])


def _input_sweeps(at: Linearization, k: int) -> Iterator[Sweep]:
    """Differences in input ``k`` alone, along each kind of direction that it needs."""
    yield (first := at.cached((_uniform, k), partial(_uniform, at, k)))
    if at.point.x[at.function.inputs[k]].any():
        yield at.cached((_relative, k), partial(_relative, at, k))
    if first.leaves_domain(at.point.y):
        yield at.cached((_inward, k), partial(_inward, at, k))


def _release_sweeps(at: Linearization, k: int) -> None:
    """Free their memory, after caching the one thing that is still read from them."""
    smallest_step(at, k)
    for kind in (_uniform, _relative, _inward):
        at.cache.pop((kind, k), None)


def _key(at: Linearization, k: int) -> tuple[str, int, float, float]:
    return "noise", k, at.max_noise, at.min_noise


def _measure(at: Linearization, k: int) -> Noise:
    noise = _joined(at, at.function.inputs[k], _input_sweeps(at, k), DOUBLE_NOISE)
    if relative := at.cache.get((_relative, k)):
        noise = with_input_rounding(noise, relative)
    return noise.joined(uniform_noise(at.min_noise, at.function, at.point)) if at.min_noise else noise


def _joined(at: Linearization, part: slice, sweeps: Iterable[Sweep], enough: float) -> Noise:
    """A sweep that resolves every output, with less noise than ``enough``, is the last that is taken."""
    function, point, found = at.function, at.point, []
    for sweep in sweeps:
        reach = max(typical(point.x[part]) / (typical(sweep.direction[part]) or 1.0), 1.0)
        found.append(noise := estimate_noise(function, point, sweep, at.max_noise, reach))
        if noise.level < SINGLE_NOISE and _resolves_all(at, sweep, noise):
            # Little noise along one direction: what looked like 16 bits along another was kinks or a pole.
            found = [other for other in found if other.level < HALF_NOISE]
            if noise.level < enough:
                break
    return reduce(Noise.joined, found)


def _resolves_all(at: Linearization, sweep: Sweep, noise: Noise) -> bool:
    """By this sweep's own noise. The tests take their slopes afresh, with the noise of all sweeps."""
    slopes = best_slopes(sweep, noise)
    resolved = slopes.resolved(at.function.outputs) | ~np.isfinite(at.point.y)
    return bool(slopes.changed.any() and resolved.all())


def _uniform(at: Linearization, k: int) -> Sweep:
    return _sweep(at, k, at.uniform(1.0, at.stream.of("noise")), input_steps(at, k))


def _relative(at: Linearization, k: int) -> Sweep:
    return _sweep(at, k, at.relative(1.0, at.stream.of("noise"), zeros=False), usable_steps(at))


def _inward(at: Linearization, k: int) -> Sweep:
    """One-sided, away from the ends of the input's range, where a domain's edge would be."""
    x, values = finite(at.point.x), finite(at.point.x[at.function.inputs[k]])
    middle = (values.min() + values.max()) / 2 if values.any() else 1.0
    direction = np.copysign(at.uniform(1.0, at.stream.of("noise")), np.where(x == middle, -x, middle - x))
    return _sweep(at, k, direction, usable_steps(at), ONE_SIDED)


def _sweep(
    at: Linearization, k: int, direction: Array, steps: list[float], stencil: Stencil = CENTRAL
) -> Sweep:
    along = partial(sweep_steps, at, at.only_inputs([k], direction), stencil=stencil)
    sweep = along(steps)
    roughness = np.where(sweep.unchanged[0], np.nan, sweep.error[0] / np.abs(sweep.change[0]))
    # Where the smallest step is already lost in rounding, finer ones show nothing.
    is_lost = 2 * np.count_nonzero(~sweep.unchanged[0]) < np.count_nonzero(~sweep.unchanged[1])
    if at.function.precision is FP64 and typical(np.minimum(roughness, 1)) > ROUGH and not is_lost:
        return along(FINER_STEPS).below(sweep)
    return sweep
