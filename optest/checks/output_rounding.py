"""The allowances for an output that is beyond its plain limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import copysign

import numpy as np

from optest.checks.flat import jittered_inputs
from optest.core import dtypes
from optest.core.dtypes import FLOAT32, FLOAT64, Array, DType
from optest.core.kernel import Arrays, Sample
from optest.core.precision import FP32, FP64, narrowest, precision_of
from optest.numerics.layouts import same_bits
from optest.numerics.rounding import FINE, JITTER_ROUNDINGS, JITTERS, Judge, Term
from optest.numerics.sizes import finite, norm, rms
from optest.numerics.streams import Stream

# A smooth change grows by this ratio with the jitter, while a jump does not. The least is 64 float64 eps.
JUMP_RATIO, LEAST_JITTER = 64, 2.0**-46
# Shares of an output's natural size below which a change is a run's noise, and no jump (empirical).
SMALLEST_JUMP64, SMALLEST_JUMP32 = 1e-6, 1e-3
# Random inputs land within float32's rounding of a jump less often than this; more were put there.
RARE = 1e-3
# A test's own 16-bit arithmetic is allowed up to this share, and without a warning up to this many eps.
MOST_EXPECTED_ERROR, QUIET_ROUNDINGS = 0.1, 8.0


@dataclass(frozen=True)
class OutputRounding:
    """``inputs`` and ``out`` are those of the widest run that works."""

    judge: Judge
    sample: Sample
    forward: Callable[[Arrays], Arrays | None]
    inputs: Arrays
    out: Array
    stream: Stream
    mirrored: str | None = None  # the input whose jitter has the other sign

    def settle(self, given: DType | None) -> tuple[Array, str | None, str | None]:
        """The entries that stay wrong, a note for that failure, and a weakness for a pass.

        ``given`` is the dtype of the expected values, if the test computed them itself.
        """
        judge = self.judge
        wrong, limit = judge.settle(self._terms(given is not None)), judge.limit
        is_half = given is not None and dtypes.is_floating(given) and precision_of(given).width == "half"
        if not (wrong.size and is_half):
            return wrong, None, None
        # If forward matches its own wide run, what is left may be the test's 16-bit arithmetic.
        if not (np.abs(judge.actual - self._base) <= limit)[np.isfinite(self._base)].all():
            return wrong, None, None
        advice = f"the expected values are in {given}; compute them in float32 or float64"
        note = f"Forward agrees with its wider run, and {advice} to rule out their rounding."
        eps, error, length = judge.precision.eps, finite(judge.actual - judge.truth), norm(judge.size)
        share = min(eps * (2 + self._summands**0.5 / 2), MOST_EXPECTED_ERROR)
        amount = share * (judge.size + judge.rms[0]) + JITTER_ROUNDINGS * eps * judge.sensitivity
        # Rounding errors have both signs, until a long sum stops growing.
        if (bias := judge.bias(0, amount / 2)) and not (bias > 0 and self._summands * eps > 2):
            return wrong, note, None
        weakness = None
        if length and norm(np.maximum(np.abs(error) - limit, 0)) > QUIET_ROUNDINGS * eps * length:
            weakness = f"{self._name} is off by {norm(error) / length:.1%}, and passes only because {advice}"
        return judge.settle(iter([Term("16-bit expected values", amount)])), note, weakness

    def _terms(self, given: bool) -> Iterator[Term]:
        judge, declared = self.judge, self.sample.originals
        if given and declared:  # the test computed its values before its dtype rounded the inputs
            inputs = {n: declared[n].astype(a.dtype) if n in declared else a for n, a in self.inputs.items()}
            yield Term("input cast", finite(np.abs(self._run(inputs) - self._base)), measured=False)
        data = self.sample.without_exact(self.inputs)
        wide = narrowest(data, {self._name: self.out})
        # Forward may compute in float32 whatever it is given, where the finest jitter is lost.
        base, natural = self._base, [self._natural]
        hidden = wide is FP64 < judge.precision and same_bits(base, base.astype(FLOAT32).astype(FLOAT64))
        for precision in (wide, FP32)[: 1 + hidden] if dtypes.is_floating(judge.packing.dtypes[0]) else ():
            for _ in range(JITTERS):
                salt = self.stream.salt()
                yield judge.conditioning(self._smooth_part, base, precision, natural, salt)
            # The jitters of x and y may cancel in x - y every time, but not once one of them is mirrored.
            for name in list(data)[:JITTERS] if len(data) > 1 else ():
                run = replace(self, mirrored=name)._smooth_part
                yield judge.conditioning(run, base, precision, natural, salt)
        for _ in range(JITTERS if wide < judge.precision else 0):
            yield self._across_jumps()

    @property
    def _name(self) -> str:
        return self.judge.packing.names[0]

    @cached_property
    def _base(self) -> Array:
        return self.judge.packing.pack({self._name: self.out})

    @cached_property
    def _summands(self) -> float:
        """About how many values each element sums."""
        sizes = [array.size for array in self.inputs.values() if dtypes.is_floating(array.dtype)]
        return max(max(sizes, default=1) / max(self._base.size, 1), 1)

    @cached_property
    def _natural(self) -> float:
        """The output's size if nothing cancelled."""
        floating = (array for array in self.inputs.values() if dtypes.is_floating(array.dtype))
        value = max((rms(np.abs(array).astype(FLOAT64).reshape(-1)) for array in floating), default=0.0)
        summed = 0 if self.judge.precision.width == "half" else min(value, 1) * self._summands**0.5
        return float(max(self.judge.rms[0], summed))

    @property
    def _wide_is_right(self) -> Array:
        right: Array = np.abs(self._base - self.judge.truth) <= self.judge.plain
        return right

    def _run(self, inputs: Arrays) -> Array:
        outs = self.forward(inputs)
        return np.full_like(self._base, np.nan) if outs is None else self.judge.packing.pack(outs)

    def _jittered(self, level: float, salt: int) -> Array:
        # Each input by itself, so that x - y moves even where rounding has made the two equal.
        inputs: Arrays = {}
        for i, (name, array) in enumerate(self.inputs.items()):
            signed = -level if name == self.mirrored else level
            inputs.update(jittered_inputs({name: array}, self.sample.exact, (), signed, salt + i))
        return self._run(inputs)

    def _smooth_part(self, level: float, salt: int) -> Array:
        """A jittered run without its jumps. Where the wide run is wrong too, a jump shows a wrong rule."""
        moved, base, coarse = self._jittered(level, salt), self._base, abs(level) > FINE
        smallest = self._natural * (SMALLEST_JUMP32 if coarse else SMALLEST_JUMP64)
        suspects = ~self._wide_is_right & (np.abs(moved - base) > smallest)
        if not suspects.any():
            return moved
        least = level if coarse else copysign(LEAST_JITTER, level)
        near, far = (np.abs(self._jittered(size, salt) - base) for size in (least, least * JUMP_RATIO))
        jumps = suspects & (near > smallest) & (near > far / 2)
        return moved if coarse and jumps.mean() < RARE else np.where(jumps, base, moved)

    def _across_jumps(self) -> Term:
        """Where the wide run is right, the dtype's rounding may take forward across a jump nearby."""
        eps, salt = self.judge.precision.eps, self.stream.salt()
        up, down = (self._jittered(level, salt) - self._base for level in (2 * eps, -2 * eps))
        change = np.maximum(finite(np.abs(up)), finite(np.abs(down)))
        jumps = self._wide_is_right & (change > JUMP_RATIO * eps * self.judge.sensitivity)
        return Term("crossed jump", np.where(jumps, change, 0))
