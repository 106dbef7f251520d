"""Outputs that have lost their inputs to rounding, as a row of a softmax has when all of it is masked.

``x + mask`` is then ``mask`` whatever ``x`` is, so forward has no slope there that backward could match.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest.checks.adjustment import Adjustment
from optest.checks.flat import floating_outputs
from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays, Backward, Forward, Kernel, copies
from optest.core.precision import FP32, FP64, precision_of
from optest.core.result import Failure
from optest.core.runner import Runner
from optest.numerics.linearization import input_scale
from optest.numerics.packing import Packing
from optest.numerics.sizes import LEAST_FILL, SAME_FILL, finite, typical
from optest.numerics.streams import Stream

# In units of the input's scale: a step that moves any ordinary output, and one that leaves any dead zone.
ORDINARY, BEYOND_DEAD_ZONES = 1 / 4, 16
# Steps that may get through a mask: these powers of two, and these shares of the dtype's largest value.
POWERS, NEAR_LARGEST = (6, 9, 12, 16, 24, 32, 48, 64), (2.0**-16, 2.0**-8, 2.0**-4)
# A change of this many roundings cannot be lost in the output's own.
CLEAR = 16
# A mask that absorbs only the last digits shows at a step of this many eps, or at one of its halvings.
FINE_STEP, FINE_TRIES = 2**7, 3
# Besides the one whose gradient failed, so many inputs are tried.
MOST_INPUTS = 4


def absorbed_outputs(runner: Runner, checked: Sequence[str], failure: Failure) -> Adjustment | None:
    inputs = runner.sample.inputs
    outs = runner.outputs(inputs)
    packing = Packing(outs, floating_outputs(outs, None, runner))
    real = [name for name, array in inputs.items() if array.dtype in dtypes.FLOATS and array.size]
    has_mask = any(_has_fill(doubled(inputs[name])) for name in real)
    names = [name for name in checked or real if name in real and name not in runner.sample.exact]
    absorbed, y = np.zeros(packing.size, bool), packing.pack(outs)
    for name in dict.fromkeys([*(n for n in names if n == failure.tensor), *names[:MOST_INPUTS]]):
        moves = _Moves(runner, packing, y, name, has_mask)
        found = moves.absorbed()
        # A formula has failed in the widest run, so what is lost only in a narrower one is no excuse.
        if name == failure.tensor and failure.kind == "formula" and not moves.loses_when_wide(found):
            return None
        absorbed |= found
    # Without a mask in sight, outputs that are all like that are a coarse staircase.
    if not absorbed.any() or (absorbed.all() and not has_mask):
        return None
    masks = {name: view != 0 for name, view in packing.views(absorbed.astype(float)).items() if view.any()}

    def without(arrays: Arrays) -> Arrays:
        return {n: np.where(masks[n], a.dtype.type(0), a) if n in masks else a for n, a in arrays.items()}

    def forward(run: Forward) -> Forward:
        return lambda given: without({name: np.asarray(out) for name, out in run(given).items()})

    def backward(kernel: Kernel) -> Backward:
        def run(douts: Arrays, outs: Arrays, given: Arrays) -> dict[str, Array | None]:
            assert kernel.backward
            whole = {} if kernel.autograd else kernel.forward(copies(given))
            restored = {n: np.where(masks[n], whole[n], outs[n]) for n in masks.keys() & whole.keys()}
            return kernel.backward(without(douts), outs | restored, given)

        return run

    counts = " and ".join(f"{mask.sum():,} of {mask.size:,} elements of {n}" for n, mask in masks.items())
    weakness = f"{counts} were left out: they lose their inputs to rounding, as a wholly masked row does"
    return Adjustment("absorbed outputs", forward, backward, weakness)


def _has_fill(values: Array) -> bool:
    """Whether the very low values are mostly one, give or take what was added to it."""
    low = values[np.isfinite(values) & (values <= -LEAST_FILL)]
    return bool(low.size and np.mean(np.abs(low / typical(low) + 1) <= SAME_FILL) >= 0.5)


@dataclass(frozen=True)
class _Moves:
    """How the packed outputs ``y`` answer to steps in the input ``name``."""

    runner: Runner
    packing: Packing
    y: Array
    name: str
    has_mask: bool

    def absorbed(self) -> Array:
        """Those that stay as they are at steps that should move them, and do move at far larger ones."""
        lost, flat = self._lost_in_this_dtype(), self._still(ORDINARY * self._scale)
        if flat.any():
            flat &= self._still(BEYOND_DEAD_ZONES * max(self._scale, 1))
        up, down = np.zeros((2, self.y.size), bool)
        for step, wide in self._large_steps():
            if not ((lost & ~(up | down)) | (flat & ~(up & down))).any():
                break
            start = self._change(0, wide=True) if wide else 0
            changes = (finite(self._change(side, wide=wide) - start) != 0 for side in (step, -step))
            up, down = (moved | change for moved, change in zip((up, down), changes, strict=True))
        # A clamp gives way on one side only.
        absorbed: Array = (lost & (up | down)) | (flat & up & down)
        return absorbed

    def loses_when_wide(self, outputs: Array) -> bool:
        if not (outputs.any() and self.runner.supports(FP64)):
            return bool(outputs.any())
        step = ORDINARY * self._scale
        # NaN, where float64 is refused, shows no change either.
        return bool(
            (outputs & (finite(self._change(step, wide=True) - self._change(0, wide=True)) == 0)).any()
        )

    def _lost_in_this_dtype(self) -> Array:
        """Those that a step moves in float64 only."""
        lost, eps = np.zeros(self.y.size, bool), precision_of(self._x.dtype).eps
        if eps == FP64.eps or not self.runner.supports(FP64):
            return lost
        fine = [FINE_STEP * eps * 2.0**-k for k in range(FINE_TRIES)] * self.has_mask
        for step in (share * self._scale for share in (ORDINARY, *fine) if share <= ORDINARY):
            if (still := self._still(step)).any():
                wide = np.abs(finite(self._change(step, wide=True) - self._change(-step, wide=True))) * still
                if (wide > CLEAR * eps * (np.abs(self.y) + typical(self.y))).any():
                    lost |= wide > 0
        return lost

    def _large_steps(self) -> Iterator[tuple[float, bool]]:
        """Each with whether it needs float64: a float16 kernel may add its mask in float32."""
        largest = precision_of(self._x.dtype).largest
        ends = {share * end for share in NEAR_LARGEST for end in (largest, max(largest, FP32.largest))}
        for step in sorted({*(2.0**power for power in POWERS), *ends}):
            if not (wide := step > largest * NEAR_LARGEST[-1]) or self.runner.supports(FP64):
                yield step, wide

    def _still(self, step: float) -> Array:
        still: Array = self._change(step) == 0
        return still & (self._change(-step) == 0) if still.any() else still

    def _change(self, step: float, *, wide: bool = False) -> Array:
        """NaN where forward raises."""
        inputs, moved = self.runner.sample.inputs, np.asarray(doubled(self._x) + step * self._direction)
        if self._x.min() > 0:  # it may be all of the domain, outside which a solver might never end
            moved = np.abs(moved)
        is_held = abs(step) < precision_of(self._x.dtype).largest / 2
        inputs = inputs | {self.name: moved.astype(self._x.dtype) if is_held else moved}
        outs = self.runner.attempt(self.runner.widened(inputs, FP64) if wide else inputs)
        fits = outs is not None and self.packing.fits(outs)
        return self.packing.pack(outs) - self.y if outs and fits else np.full(self.y.size, np.nan)

    @property
    def _x(self) -> Array:
        return self.runner.sample.inputs[self.name]

    @cached_property
    def _scale(self) -> float:
        values = doubled(self._x).reshape(-1)
        return input_scale(np.where(values > -LEAST_FILL, values, 0))

    @cached_property
    def _direction(self) -> Array:
        return Stream(self.runner.sample.seed).of("absorption").signed(self._x.size).reshape(self._x.shape)
