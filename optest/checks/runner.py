"""Calls to a kernel: counted, with the same random numbers each time, and with their results vetted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from optest import dtypes
from optest.dtypes import FLOAT32, FLOAT64, Array, DType
from optest.errors import ContractError
from optest.kernel import Arrays, Kernel, Subject
from optest.seeding import GeneratorStates

T = TypeVar("T")


def copies(arrays: Mapping[str, Array]) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


class Runner:
    """The kernel may overwrite what it is handed, and may reuse the buffers that it returns."""

    def __init__(self, kernel: Kernel, subject: Subject) -> None:
        self.kernel, self.subject = kernel, subject
        self.calls = 0
        self.ran = [subject.dtype]
        self._generators = GeneratorStates()

    def forward(self, inputs: Arrays, occasion: str = "") -> Arrays:
        returned = self._call("forward", occasion, self.kernel.forward, inputs)
        return {name: _as_array(value, f"forward's {name}") for name, value in returned.items()}

    def backward(
        self, douts: Arrays, outs: Arrays, inputs: Arrays, wanted: tuple[str, ...], occasion: str = ""
    ) -> Arrays:
        """The ``wanted`` gradients, each of its input's shape."""
        assert self.kernel.backward is not None
        shapes = {name: inputs[name].shape for name in wanted}
        returned = self._call("backward", occasion, self.kernel.backward, douts, outs, inputs)
        gradients = {}
        for name, shape in shapes.items():
            value = returned.get(name)
            if value is None and not self.kernel.autograd:
                raise ContractError(f"backward returned None for {name}, whose gradient is checked", name)
            gradient = (
                np.zeros(shape, inputs[name].dtype)
                if value is None
                else _as_array(value, f"{name}'s gradient")
            )
            if gradient.shape != shape:
                text = f"the gradient of {name} has shape {gradient.shape}, but {name} has shape {shape}"
                raise ContractError(text, name, gradient)
            gradients[name] = gradient
        return gradients

    def wider_inputs(self, moved: tuple[str, ...] = ()) -> Iterator[tuple[DType, Arrays]]:
        """The inputs in each wider precision that the kernel takes, widest first."""
        for precision in (FLOAT64, FLOAT32):
            wide = self.widened(self.subject.inputs, precision, moved)
            changed = any(wide[name] is not array for name, array in self.subject.inputs.items())
            if changed and self.supports(precision):
                yield precision, wide

    def supports(self, precision: DType) -> bool:
        supported = self.kernel.dtypes
        return supported is None or dtypes.with_precision(self.subject.dtype, precision) in supported

    def widened(self, inputs: Arrays, precision: DType, moved: tuple[str, ...] = ()) -> Arrays:
        def widen(name: str, array: Array) -> Array:
            if not dtypes.is_floating(array.dtype) or (name in self.subject.exact and name not in moved):
                return array
            narrower = dtypes.eps(array.dtype) > dtypes.eps(precision)
            return array.astype(dtypes.with_precision(array.dtype, precision)) if narrower else array

        return {name: widen(name, array) for name, array in inputs.items()}

    def note_ran(self, precision: DType) -> None:
        dtype = dtypes.with_precision(self.subject.dtype, precision)
        if dtype not in self.ran:
            self.ran.append(dtype)

    def finish(self) -> None:
        """Leave the global generators as they were."""
        self._generators.restore()

    def _call(self, direction: str, occasion: str, function: Callable[..., T], *arguments: Arrays) -> T:
        if self.calls:
            self._generators.restore()
        self.calls += 1
        try:
            return function(*arguments)
        except ContractError:
            raise
        except Exception as error:
            inputs = ", ".join(f"{name} {a.dtype}{list(a.shape)}" for name, a in arguments[-1].items())
            kernel = f"{direction} of {self.subject.op!r} ({self.kernel.name})"
            _annotate(error, f"raised by the {kernel}, called {occasion and occasion + ', '}with {inputs}")
            raise


def _annotate(error: Exception, note: str) -> None:
    """Add to an exception's text, keeping its type and its traceback."""
    if type(error).__str__ is BaseException.__str__ and len(error.args) <= 1:
        error.args = (f"{error}\n{note}" if error.args else note,)
    elif hasattr(error, "add_note"):
        error.add_note(note)
    else:
        error.args = (*error.args, note)


def _as_array(value: Any, what: str) -> Array:
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic | int | float | complex) else None
    if array is not None and not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array is None or array.dtype not in dtypes.KNOWN:
        found = type(value).__name__ if array is None else f"array of dtype {array.dtype}"
        raise ContractError(f"{what} is a {found}, but a numeric NumPy array is due")
    return array
