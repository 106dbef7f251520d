"""A kernel's outputs, or its gradients, as a function of its arguments."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from optest.checks.flat import Flat, jittered_inputs
from optest.core import dtypes
from optest.core.dtypes import Array, as_double, doubled
from optest.core.kernel import Arrays, Kernel, copies, grad_name, tensor_words
from optest.core.precision import Precision, arithmetic_of, narrowest
from optest.core.runner import Runner
from optest.numerics.jitter import jittered
from optest.numerics.sizes import finite


@dataclass(frozen=True)
class Point:
    """The arguments of one call. ``douts`` has the cotangents of the checked outputs, for gradients."""

    inputs: Arrays
    douts: Arrays = field(default_factory=dict)

    def like(self, other: Point) -> Point:
        """The same values in the dtypes of ``other``."""
        return Point(_cast(self.inputs, other.inputs), _cast(self.douts, other.douts))


@dataclass(frozen=True)
class Evaluation:
    """``values`` are the tensors to judge: some of ``outs``, or with cotangents the gradients by input."""

    runner: Runner
    point: Point
    outs: Arrays
    values: Arrays

    @classmethod
    def of_outputs(cls, runner: Runner, inputs: Arrays, outs: Arrays, names: Iterable[str]) -> Evaluation:
        return cls(runner, Point(inputs), outs, {name: outs[name] for name in names})

    @classmethod
    def of_gradient(cls, flat: Flat, cotangent: Array, gradient: Array) -> Evaluation:
        point = Point(flat.inputs, flat.y.unpack(cotangent))
        return cls(flat.runner, point, flat.origin.outs, flat.x.unpack(gradient, copy=False))

    @property
    def is_gradient(self) -> bool:
        return bool(self.point.douts)

    @cached_property
    def doubled(self) -> Arrays:
        return {name: as_double(value) for name, value in self.values.items()}

    @cached_property
    def precision(self) -> Precision:
        """The narrowest arithmetic that the kernel may use: as declared, or that of any array in the call."""
        data = self.runner.sample.without_exact(self.point.inputs)
        return self.runner.kernel.precision or arithmetic_of(data, self.point.douts, self.values)

    @cached_property
    def accuracy(self) -> Precision:
        """How good the values are as a truth."""
        return narrowest({n: v for n, v in self.values.items() if v.dtype not in dtypes.FLOAT8S})

    @cached_property
    def widened(self) -> Evaluation | None:
        """The same kernel in the widest precision that runs, if that is wider."""
        moved = tuple(self.values) if self.is_gradient else ()
        return next((run for _, run in self.runner.wider(self._again, moved)), None)

    def label(self, name: str) -> str:
        return grad_name(name) if self.is_gradient else name

    def words(self, name: str) -> str:
        return tensor_words(name, self.is_gradient)

    def only(self, names: Iterable[str]) -> Evaluation:
        values = {name: self.values[name] for name in names}
        return self if values.keys() == self.values.keys() else replace(self, values=values)

    def on(self, kernel: Kernel) -> Evaluation:
        """For calls of a variant of the kernel."""
        return replace(self, runner=Runner(kernel, self.runner.sample, beside=self.runner))

    def at(self, point: Point, outs: Arrays | None = None) -> Arrays | None:
        """The values elsewhere, in float64. None where the kernel raises, or gives other shapes.

        ``outs`` is handed to backward in place of forward's own.
        """
        try:
            found = self._call(point, outs)
        except Exception:
            return None
        fits = all(name in found and found[name].shape == value.shape for name, value in self.values.items())
        return {name: doubled(found[name]) for name in self.values} if fits else None

    def jittered(self, level: float, salt: int, *, apart: bool = False, scale: float = 1.0) -> Point:
        """The point, moved. Values that two inputs share stay equal, unless they are moved ``apart``."""
        exact, moved = self.runner.sample.exact, tuple(self.values) if self.is_gradient else ()
        inputs: Arrays = {}
        for i, (name, array) in enumerate(self.point.inputs.items()):
            inputs |= jittered_inputs({name: array}, exact, moved, level, salt + i * apart, scale)
        return Point(inputs, {name: jittered(dout, level, salt) for name, dout in self.point.douts.items()})

    def change(self, names: Iterable[str], level: float, salt: int, apart: bool) -> Arrays:
        """How some of the values move at the ``jittered`` point. It is 0 where they are not defined."""
        moved = self.at(self.jittered(level, salt, apart=apart)) or self.doubled
        return {name: finite(np.asarray(moved[name] - self.doubled[name])) for name in names}

    def _call(self, point: Point, outs: Arrays | None) -> Arrays:
        runner, douts = self.runner, copies(point.douts)
        if not self.is_gradient:
            return runner.outputs(point.inputs)
        if runner.kernel.autograd:  # it runs forward by itself
            return runner.backward(douts, {}, copies(point.inputs), tuple(self.values))
        outs = runner.outputs(point.inputs) if outs is None else copies(outs)
        douts = {name: np.zeros_like(out) for name, out in outs.items()} | _cast(douts, outs)
        return runner.backward(douts, outs, copies(point.inputs), tuple(self.values))

    def _again(self, inputs: Arrays) -> Evaluation | None:
        outs = self.runner.outputs(inputs)
        point = Point(inputs, _cast(self.point.douts, outs))
        found = self._call(point, outs) if self.is_gradient else outs
        if any(found[name].shape != value.shape for name, value in self.values.items()):
            return None
        return Evaluation(self.runner, point, outs, {name: found[name].copy() for name in self.values})


def _cast(arrays: Arrays, like: Arrays) -> Arrays:
    return {name: array.astype(like[name].dtype, copy=False) for name, array in arrays.items()}
