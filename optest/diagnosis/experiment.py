"""One input's wrong gradient, with the means to call backward and to difference forward."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optest.checks.flat import Flat, FlatPoint
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays, copies
from optest.numerics.backward_noise import backward_precision
from optest.numerics.forward_noise import forward_noise
from optest.numerics.linearization import Linearization
from optest.numerics.sizes import finite
from optest.numerics.step_sweep import Noise, Slopes, best_slopes, sweep_steps
from optest.numerics.streams import Stream

# Adding the same terms in another order moves a result by up to this many roundings.
REORDERING = 2**8
# Changes the sign and the size of dout, and is exact.
FLIP = -0.25


@dataclass(frozen=True)
class Arguments:
    """What backward is handed."""

    douts: Arrays
    outs: Arrays
    inputs: Arrays

    def with_input(self, name: str, value: Array) -> Arguments:
        return replace(self, inputs={**self.inputs, name: np.asarray(value, self.inputs[name].dtype)})

    def with_out(self, name: str, value: Array) -> Arguments:
        return replace(self, outs={**self.outs, name: np.asarray(value, self.outs[name].dtype)})

    def with_douts(self, douts: Arrays) -> Arguments:
        cast = {name: np.asarray(value, self.douts[name].dtype) for name, value in douts.items()}
        return replace(self, douts={**self.douts, **cast})


@dataclass(frozen=True)
class Experiment:
    """Tensors of the input's shape have at least one axis here, so that they can be indexed."""

    flat: Flat
    at: Linearization  # where the check failed
    point: FlatPoint  # the same, or one nearby
    name: str
    cotangent: Array  # a packed cotangent under which the gradient is wrong
    stream: Stream

    @cached_property
    def x(self) -> Array:
        return np.atleast_1d(self.flat.x.views(self.point.x)[self.name])

    @cached_property
    def k(self) -> int:
        """The input's number in ``at``."""
        return self.at.input_of(self.flat.x.parts[self.flat.x.names.index(self.name)].start)

    @property
    def scale(self) -> float:
        return self.at.scales[self.k]

    @property
    def noise(self) -> Noise:
        return forward_noise(self.at, self.k)

    @property
    def accuracy(self) -> float:
        """About how good a relative value from differences is."""
        return float(self.noise.level ** (2 / 3) + backward_precision(self.at, self.k).eps)

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.point.douts(self.cotangent), self.point.outs, self.flat.arrays(self.point.x))

    @cached_property
    def analytic(self) -> Array:
        return np.atleast_1d(self.backward(self.arguments))

    @cached_property
    def linear(self) -> bool:
        """Whether backward follows the sign and the size of dout."""
        return self.same(finite(self.analytic), finite(self.vjp(FLIP * self.cotangent) / FLIP))

    def backward(self, arguments: Arguments, name: str | None = None) -> Array:
        if arguments is self.arguments and name is None and "analytic" in vars(self):
            return self.analytic.reshape(arguments.inputs[self.name].shape)
        name = name or self.name
        douts = {key: arguments.douts[key].copy() for key in arguments.outs}
        outs, inputs = copies(arguments.outs), copies(arguments.inputs)
        return doubled(self.flat.runner.backward(douts, outs, inputs, (name,))[name])

    def vjp(self, cotangent: Array) -> Array:
        """Backward's gradient for another packed cotangent."""
        return np.atleast_1d(self.backward(replace(self.arguments, douts=self.point.douts(cotangent))))

    def fresh(self) -> Array:
        return self.point.defined_part(self.flat.drawn_cotangent(self.stream))

    def signs(self) -> Array:
        """Random values of size 0.5 to 1, like the input."""
        drawn = self.stream.signed(self.x.view(np.float64).size)
        return drawn.copy().view(self.x.dtype).reshape(self.x.shape)

    def same(self, a: Array, b: Array) -> bool:
        """Whether two of backward's results differ by no more than the order of a sum."""
        eps = backward_precision(self.at, self.k).eps
        return bool(np.abs(a - b).max() <= REORDERING * eps * np.abs(a).max())

    def packed(self, step: Array) -> Array:
        vector = np.zeros(self.flat.x.size)
        view = self.flat.x.views(vector)[self.name]
        view[...] = step.reshape(view.shape)
        return vector

    def shift(self, step: Array) -> Array:
        """The change in the packed outputs when the input moves by ``step``, from one call."""
        y = self.at.function.value(self.point.x + self.packed(step))
        if y is None:
            return np.full_like(self.cotangent, np.nan)
        change: Array = np.where(np.isfinite(self.point.y), y - self.point.y, 0)
        return change

    def slopes(self, step: Array) -> Slopes:
        """The same from a central stencil, with error estimates. Undefined outputs count as exact."""
        sweep = sweep_steps(replace(self.at, point=self.point), self.packed(step), [1.0])
        sweep.error[:, ~np.isfinite(self.point.y)] = 0
        return best_slopes(sweep, self.noise)

    def moved(self, offset: Array) -> Experiment | None:
        """The experiment at another point. ``offset`` is packed."""
        point = self.at.function.at(self.point.x + offset)
        if point is None or (np.isfinite(point.y) != np.isfinite(self.point.y)).any():
            return None
        assert isinstance(point, FlatPoint)
        return replace(self, point=point)
