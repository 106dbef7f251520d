"""A kernel at one precision, as the flat function that the numerics work on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest import dtypes
from optest.checks.runner import Runner, copies
from optest.dtypes import Array
from optest.kernel import Arrays
from optest.numerics.function import Function
from optest.numerics.packing import Packing
from optest.numerics.rounding import jittered
from optest.numerics.sampling import all_finite


def coarsest(*groups: Arrays) -> float:
    """The largest eps among floating arrays."""
    found = (dtypes.eps(a.dtype) for arrays in groups for a in arrays.values() if dtypes.is_floating(a.dtype))
    return max(found, default=dtypes.eps(dtypes.FLOAT64))


def shake_inputs(
    inputs: Arrays, keep: frozenset[str], moved: tuple[str, ...], level: float, salt: int
) -> Arrays:
    """Jittered copies. Whole numbers that are not under test may be labels, and stay."""

    def moves(name: str, array: Array) -> bool:
        if name in moved or name in keep or not dtypes.is_floating(array.dtype):
            return name in moved
        return array.dtype.kind == "c" or bool((array != np.floor(array)).any())

    return {name: jittered(a, level, salt) if moves(name, a) else a.copy() for name, a in inputs.items()}


class Flat:
    """``inputs`` and ``outs`` are one forward call's, and are never handed to the kernel themselves."""

    def __init__(
        self, runner: Runner, inputs: Arrays, outs: Arrays, checked: tuple[str, ...], outputs: tuple[str, ...]
    ) -> None:
        self.runner, self.inputs = runner, inputs
        self.x, self.y = Packing(inputs, checked), Packing(outs, outputs)
        self.origin = FlatPoint(self, self.x.pack(inputs, copy=False), self.y.pack(outs, copy=False), outs)
        self.eps = coarsest({name: inputs[name] for name in checked}, {name: outs[name] for name in outputs})

    @cached_property
    def loosest_eps(self) -> float:
        """Of any array that takes part, checked or not: the kernel may work in that dtype."""
        exact = self.runner.subject.exact
        return max(self.eps, coarsest({name: a for name, a in self.inputs.items() if name not in exact}))

    @cached_property
    def function(self) -> Function:
        return self.differencing(self.value, self.eps, self.at)

    def differencing(
        self, value: Callable[[Array], Array | None], eps: float, at: Callable[[Array], FlatPoint | None]
    ) -> Function:
        inputs, outputs = (
            tuple(p for p in packing.parts if p.stop > p.start) for packing in (self.x, self.y)
        )
        return Function(inputs, outputs, value, at, self.y.rounded, eps, self.eps)

    def arrays(self, x: Array, *, copy: bool = True) -> Arrays:
        moved = self.x.unpack(x, copy=copy)
        return {name: moved[name] if name in moved else array.copy() for name, array in self.inputs.items()}

    def value(self, x: Array) -> Array | None:
        outs = self._forward(self.arrays(x, copy=False))
        return None if outs is None else self.y.pack(outs, copy=False)

    def at(self, x: Array) -> FlatPoint | None:
        outs = self._forward(self.arrays(x))
        if outs is None:
            return None
        outs = copies(outs)
        return FlatPoint(self, x, self.y.pack(outs, copy=False), outs)

    def _forward(self, inputs: Arrays) -> Arrays | None:
        try:
            outs = self.runner.forward(inputs)
        except Exception:  # the point is outside forward's domain
            return None
        return outs if self.y.fits(outs) else None


@dataclass(frozen=True)
class FlatPoint:
    flat: Flat
    x: Array
    y: Array
    outs: Arrays

    def cotangents(self, w: Array) -> Arrays:
        given = self.flat.y.unpack(w)
        return {name: given[name] if name in given else np.zeros_like(out) for name, out in self.outs.items()}

    def pullback(self, w: Array) -> Array:
        # Only at the test's own point is an exception the kernel's fault.
        own = self.x is self.flat.origin.x
        return self.backward(self.cotangents(w), copies(self.outs), self.flat.arrays(self.x), raising=own)

    def shaken(self, w: Array, level: float, salt: int) -> Array:
        flat = self.flat
        inputs = shake_inputs(flat.arrays(self.x), flat.runner.subject.exact, flat.x.names, level, salt)
        douts, outs = (
            {
                name: jittered(a, level, salt) if dtypes.is_floating(a.dtype) else a.copy()
                for name, a in arrays.items()
            }
            for arrays in (self.cotangents(w), self.outs)
        )
        return self.backward(douts, outs, inputs)

    def with_rounded_outputs(self, w: Array, narrow: Arrays, level: float, salt: int) -> Array:
        """The gradient with ``dout`` jittered, and ``out`` rounded to ``narrow``'s dtypes."""
        douts, outs = self.cotangents(jittered(w, level, salt)), copies(self.outs)
        for name, out in outs.items():
            if dtypes.is_floating(out.dtype) and name in narrow:
                rounded = out.astype(narrow[name].dtype).astype(out.dtype)
                # What rounds exactly, such as a maximum, stays as it is.
                outs[name] = np.where(rounded == out, out, jittered(rounded, level, salt))
        return self.backward(douts, outs, self.flat.arrays(self.x))

    def backward(self, douts: Arrays, outs: Arrays, inputs: Arrays, *, raising: bool = False) -> Array:
        flat = self.flat
        try:
            return flat.x.pack(flat.runner.backward(douts, outs, inputs, flat.x.names))
        except Exception:
            if raising:
                raise
            return np.full(flat.x.size, np.nan)

    def defined_part(self, w: Array) -> Array:
        """``w`` without the outputs that are not finite."""
        return w if all_finite(self.y) else np.where(np.isfinite(self.y), w, 0)
