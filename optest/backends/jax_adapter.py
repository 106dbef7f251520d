"""JAX."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.experimental
import numpy as np

from optest.backends.adapter import Adapter, Named, Tensors
from optest.backends.devices import parse_device
from optest.core.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, KNOWN, Array, DType
from optest.core.kernel import Arrays

__unittest = True

_WIDE = {FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}
_enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


class Jax(Adapter):
    name = "jax"
    mutable = False

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def dtype_of(self, tensor: Any) -> DType | None:
        dtype = tensor.dtype  # that of a random key is not NumPy's
        return dtype if isinstance(dtype, np.dtype) and dtype in KNOWN else None

    def native_dtype(self, dtype: DType) -> Any:
        return dtype

    def place_of(self, tensor: Any) -> Any:
        return min(tensor.devices(), key=lambda device: device.id)

    def has_device(self, device: str) -> bool:
        try:
            _device(device)
        except (RuntimeError, IndexError):
            return False
        return True

    def from_numpy(self, array: Array, device: str) -> Any:
        # A copy, as the function may donate it. ``calling`` has chosen the device.
        return jax.numpy.array(array)

    def to_numpy(self, tensor: Any) -> Array:
        return np.array(tensor)  # a view would be read-only

    @contextmanager
    def calling(self, device: str, seed: int) -> Iterator[Callable[[], bool]]:
        with jax.default_device(_device(device)):
            yield lambda: False

    def attempt(self, run: Callable[[], Arrays], inputs: Arrays) -> Arrays:
        """Call with x64 on, for narrow inputs too: random numbers differ between the two modes.

        But x64 widens the constants of code that was written without it. So a narrow call's results are
        narrowed as the user's mode would, and if it fails it is made again in that mode.
        """
        if jax.config.jax_enable_x64 or any(a.dtype in _WIDE for a in inputs.values()):
            with _enable_x64(True):
                return run()
        with suppress(Exception), _enable_x64(True):
            return {name: a.astype(_WIDE.get(a.dtype, a.dtype), copy=False) for name, a in run().items()}
        return run()

    def zeros_like(self, tensor: Any) -> Any:
        return jax.numpy.zeros_like(tensor)

    def vjp(
        self, function: Named, inputs: Tensors, wrt: Collection[str], cotangents: Tensors, *, graph: bool
    ) -> Tensors:
        reached = set(wrt if graph else ())

        def chosen(moving: Tensors) -> Tensors:
            outputs = function(inputs | (moving if graph else _watched(reached)(moving)))
            return {name: outputs[name] for name in cotangents}

        try:
            outputs, backward = jax.vjp(chosen, {name: inputs[name] for name in wrt})
        except AssertionError as error:  # with no text, where a Pallas kernel reads its program's id
            if not any(
                "pallas_call_jvp" in frame.name for frame in traceback.extract_tb(error.__traceback__)
            ):
                raise
            raise NotImplementedError(
                "JAX cannot differentiate this pallas_call; give it a custom_vjp"
            ) from error
        # JAX's complex cotangents and gradients are the conjugates of PyTorch's.
        (gradients,) = backward({n: _conjugate(c).astype(outputs[n].dtype) for n, c in cotangents.items()})
        return {name: _conjugate(gradient) for name, gradient in gradients.items() if name in reached}


def _watched(reached: set[str]) -> Named:
    """The identity, which notes the inputs that get a cotangent: ``jax.vjp`` turns a missing one to zeros."""

    def forward(primals: Tensors) -> tuple[Tensors, None]:
        return {name: primal.value for name, primal in primals.items()}, None

    def backward(_: None, cotangents: Tensors) -> tuple[Tensors]:
        reached.update(
            n for n, c in cotangents.items() if not isinstance(c, jax.custom_derivatives.SymbolicZero)
        )
        return (cotangents,)

    identity = jax.custom_vjp(lambda tensors: tensors)
    identity.defvjp(forward, backward, symbolic_zeros=True)
    watched: Named = identity
    return watched


def _conjugate(tensor: Any) -> Any:
    return tensor.conj() if tensor.dtype.kind == "c" else tensor


def _device(device: str) -> Any:
    kind, index = parse_device(device)
    return jax.devices("gpu" if kind == "cuda" else kind)[index]


ADAPTER = Jax()
