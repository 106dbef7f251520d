"""A kernel at one precision, as the flat function that the numerics work on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array
from optest.core.errors import unknown
from optest.core.kernel import Arrays, copies
from optest.core.precision import Precision, narrowest
from optest.core.runner import Runner
from optest.numerics.function import Function
from optest.numerics.jitter import jittered
from optest.numerics.packing import Packing
from optest.numerics.sizes import all_finite
from optest.numerics.streams import COTANGENT, Stream


def jittered_inputs(
    inputs: Arrays, keep: frozenset[str], moved: tuple[str, ...], level: float, salt: int, scale: float = 1.0
) -> Arrays:
    """Jittered copies. Whole numbers that are not under test may be labels, and stay."""

    def moves(name: str, array: Array) -> bool:
        if name in moved or name in keep or not dtypes.is_floating(array.dtype):
            return name in moved
        return array.dtype.kind == "c" or bool((array != np.floor(array)).any())

    return {
        name: jittered(a, level, salt, scale) if moves(name, a) else a.copy() for name, a in inputs.items()
    }


def floating_outputs(outs: Arrays, names: tuple[str, ...] | None, runner: Runner) -> tuple[str, ...]:
    """The arrays that ``names`` stand for. A list slot's name stands for all of its arrays."""
    floating = [name for name, out in outs.items() if dtypes.is_floating(out.dtype)]
    chosen = floating if names is None else []
    for name in names or ():
        members = [out for out in outs if out == name or out.startswith(f"{name}[")]
        # A framework's function may give only the main outputs.
        if not members and not (runner.kernel.autograd and len(names or ()) > 1):
            raise ValueError(unknown("output", name, outs, f"of {runner.sample.op!r} ({runner.kernel.name})"))
        for member in members:
            if member not in floating:
                raise TypeError(f"output {member!r} has dtype {outs[member].dtype}, so it has no gradient")
        chosen += members
    if not chosen:
        raise TypeError(f"{runner.sample.op!r} has no floating output, so it has no gradient to check")
    return tuple(dict.fromkeys(chosen))


class Flat:
    """``inputs`` and ``outs`` are one forward call's, and are never handed to the kernel themselves."""

    def __init__(
        self, runner: Runner, inputs: Arrays, outs: Arrays, checked: tuple[str, ...], outputs: tuple[str, ...]
    ) -> None:
        self.runner, self.inputs = runner, inputs
        self.x, self.y = Packing(inputs, checked), Packing(outs, outputs)
        self.size = self.x.size + self.y.size  # how many elements a call touches
        self.origin = FlatPoint(self, self.x.pack(inputs, copy=False), self.y.pack(outs, copy=False), outs)
        self.precision = narrowest({n: inputs[n] for n in checked}, {n: outs[n] for n in outputs})

    @cached_property
    def working_precision(self) -> Precision:
        """The narrowest of any array that takes part, checked or not: the kernel may work in that."""
        declared = self.runner.kernel.precision or self.precision
        return max(self.precision, declared, narrowest(self.runner.sample.without_exact(self.inputs)))

    @cached_property
    def function(self) -> Function:
        sides, precision = (self.x, self.y), self.precision
        inputs, outputs = (tuple(p for p in side.parts if p.stop > p.start) for side in sides)
        shapes = (tuple(shape for shape in side.real_shapes if 0 not in shape) for side in sides)
        return Function(inputs, outputs, self.value, self.at, self.y.rounded, precision, precision, *shapes)

    def drawn_cotangent(self, stream: Stream) -> Array:
        return self.y.rounded(COTANGENT * stream.signed(self.y.size))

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

    def douts(self, cotangent: Array) -> Arrays:
        given = self.flat.y.unpack(cotangent)
        return {name: given[name] if name in given else np.zeros_like(out) for name, out in self.outs.items()}

    def vjp(self, cotangent: Array) -> Array:
        # Only at the test's own point is an exception the kernel's fault.
        own = self.x is self.flat.origin.x
        return self.backward(self.douts(cotangent), copies(self.outs), self.flat.arrays(self.x), raising=own)

    def jittered_vjp(self, cotangent: Array, level: float, salt: int) -> Array:
        flat = self.flat
        inputs = jittered_inputs(flat.arrays(self.x), flat.runner.sample.exact, flat.x.names, level, salt)

        def move(array: Array) -> Array:
            return jittered(array, level, salt) if dtypes.is_floating(array.dtype) else array.copy()

        douts, outs = ({n: move(a) for n, a in group.items()} for group in (self.douts(cotangent), self.outs))
        return self.backward(douts, outs, inputs)

    def backward(self, douts: Arrays, outs: Arrays, inputs: Arrays, *, raising: bool = False) -> Array:
        flat = self.flat
        try:
            return flat.x.pack(flat.runner.backward(douts, outs, inputs, flat.x.names))
        except Exception:
            if raising:
                raise
            return np.full(flat.x.size, np.nan)

    def defined_part(self, cotangent: Array) -> Array:
        """``cotangent`` without the outputs that are not finite."""
        return cotangent if all_finite(self.y) else np.where(np.isfinite(self.y), cotangent, 0)
