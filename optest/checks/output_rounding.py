"""What rounding may excuse in an output that is beyond its plain tolerance."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import copysign

import numpy as np

from optest import dtypes
from optest.checks.flat import coarsest, shake_inputs
from optest.dtypes import FLOAT32, FLOAT64, Array, DType
from optest.kernel import Arrays, Subject
from optest.numerics.function import EPS32
from optest.numerics.layouts import same_bits
from optest.numerics.rounding import FINE, Allowance, rms
from optest.numerics.sampling import Draws, finite, norm

# One pair of shaken runs may happen to leave an element where it was; four hardly do.
SHAKES = 4
# A smooth change grows by this ratio with the jitter, while a jump does not. The least is 64 float64 eps.
JUMP_RATIO, LEAST_JITTER = 64, 2.0**-46
# Shares of an output's natural size below which a change is a run's noise, and no jump.
SMALLEST_JUMP64, SMALLEST_JUMP32 = 1e-6, 1e-3
# Random inputs land within float32's rounding of a jump less often than this; more were put there.
RARE = 1e-3
# A test's own 16-bit arithmetic is excused up to this share.
SLOPPIEST_EXPECTED = 0.1
# In eps of a 16-bit output: the most that rounded constants scale it, and that is excused without a warning.
BIAS, QUIET_EXCUSE = 2.5, 8.0


@dataclass
class Rounding:
    """Widens ``allowance`` stage by stage. ``inputs`` and ``outs`` are those of the widest run that works."""

    subject: Subject
    forward: Callable[[Arrays], Arrays | None]
    inputs: Arrays
    outs: Arrays
    allowance: Allowance
    actual: Array
    eps: float
    draws: Draws
    weakness: str | None = None
    note: str | None = None  # for a failure

    def stages(self, given: DType | None) -> Iterator[Callable[[], None]]:
        """``given`` is the dtype of the expected values, if the test computed them itself."""
        if given is not None and self.subject.originals:
            yield self._cast
        name = self.allowance.packing.names[0]
        data = {n: array for n, array in self.inputs.items() if n not in self.subject.exact}
        base_eps = coarsest(data, {name: self.outs[name]})
        if dtypes.is_floating(self.allowance.packing.dtypes[0]):
            yield from [lambda: self._measure(base_eps)] * SHAKES
            # Forward may compute in float32 whatever it is given, where the finest jitter is lost.
            if base_eps < EPS32 <= self.eps and same_bits(
                self.base, self.base.astype(FLOAT32).astype(FLOAT64)
            ):
                yield from [lambda: self._measure(EPS32)] * SHAKES
        if base_eps < self.eps:
            yield from [self._across_jumps] * SHAKES
        if given is not None and dtypes.is_half(given):
            yield lambda: self._sloppy(given)

    @cached_property
    def base(self) -> Array:
        return self.allowance.packing.pack(self.outs)

    @cached_property
    def _terms(self) -> float:
        """About how many values each element sums."""
        sizes = [array.size for array in self.inputs.values() if dtypes.is_floating(array.dtype)]
        return max(max(sizes, default=1) / max(self.base.size, 1), 1)

    @cached_property
    def _natural(self) -> float:
        """The output's size if nothing cancelled."""
        floating = (array for array in self.inputs.values() if dtypes.is_floating(array.dtype))
        value = max((rms(np.abs(array).astype(FLOAT64).reshape(-1)) for array in floating), default=0.0)
        return float(max(self.allowance.rms[0], min(value, 1) * self._terms**0.5 * (self.eps <= EPS32)))

    def _run(self, inputs: Arrays) -> Array:
        outs = self.forward(inputs)
        return np.full_like(self.base, np.nan) if outs is None else self.allowance.packing.pack(outs)

    def _cast(self) -> None:
        """The test computed its values before its dtype rounded the inputs."""
        declared = self.subject.originals
        inputs = {n: declared[n].astype(a.dtype) if n in declared else a for n, a in self.inputs.items()}
        self.allowance.plain += finite(np.abs(self._run(inputs) - self.base))

    def _measure(self, base_eps: float) -> None:
        self.allowance.measure(self._shaken, self.base, self.eps, base_eps, [self._natural], self.draws)

    def _moved(self, level: float, salt: int) -> Array:
        # Each input by itself, so that x - y moves even where rounding has made the two equal.
        inputs: Arrays = {}
        for i, (name, array) in enumerate(self.inputs.items()):
            inputs.update(shake_inputs({name: array}, self.subject.exact, (), level, salt + i))
        return self._run(inputs)

    def _shaken(self, level: float, salt: int) -> Array:
        """Where the wide run is wrong too, a jump right at the input is no excuse: that is a wrong rule."""
        moved, base, coarse = self._moved(level, salt), self.base, abs(level) > FINE
        smallest = self._natural * (SMALLEST_JUMP32 if coarse else SMALLEST_JUMP64)
        suspects = ~self._wide_is_right & (np.abs(moved - base) > smallest)
        if not suspects.any():
            return moved
        least = level if coarse else copysign(LEAST_JITTER, level)
        near, far = (np.abs(self._moved(size, salt) - base) for size in (least, least * JUMP_RATIO))
        jumps = suspects & (near > smallest) & (near > far / 2)
        return moved if coarse and jumps.mean() < RARE else np.where(jumps, base, moved)

    def _across_jumps(self) -> None:
        """Where the wide run is right, the dtype's rounding may take forward across a jump nearby."""
        allowance, salt = self.allowance, self.draws.salt()
        for level in (2 * self.eps, -2 * self.eps):
            change = finite(np.abs(self._moved(level, salt) - self.base))
            jumps = self._wide_is_right & (change > JUMP_RATIO * self.eps * allowance.sensitivity)
            allowance.widen(np.where(jumps, change, 0))

    @property
    def _wide_is_right(self) -> Array:
        right: Array = np.abs(self.base - self.allowance.truth) <= self.allowance.plain
        return right

    def _sloppy(self, given: DType) -> None:
        """If forward matches its own wide run, what is left may be the test's 16-bit arithmetic."""
        allowance, eps, limit = self.allowance, self.eps, self.allowance.limit
        if not (np.abs(self.actual - self.base) <= limit)[np.isfinite(self.base)].all():
            return
        advice = f"the expected values are in {given}; compute them in float32 or float64"
        self.note = f"Forward agrees with its wider run, and {advice} to rule out their rounding."
        share = min(eps * (2 + self._terms**0.5 / 2), SLOPPIEST_EXPECTED)
        excuse = share * (allowance.size + allowance.rms[0]) + 4 * eps * allowance.sensitivity
        error, length = finite(self.actual - allowance.truth), norm(allowance.size)
        if length:
            unit = finite(allowance.truth) / length
            bias = float(np.dot(error, unit)) / length
            # Rounding errors have both signs, until a long sum stops growing.
            stalled = bias > 0 and self._terms * eps > 2
            if abs(bias) > BIAS * eps + norm(excuse * unit) / length / 2 and not stalled:
                return
            if norm(np.maximum(np.abs(error) - limit, 0)) > QUIET_EXCUSE * eps * length:
                name = allowance.packing.names[0]
                self.weakness = (
                    f"{name} is off by {norm(error) / length:.1%}, and passes only because {advice}"
                )
        allowance.widen(excuse)
