"""JAX."""

from __future__ import annotations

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
        def chosen(moving: Tensors) -> Tensors:
            outputs = function(inputs | moving)
            return {name: outputs[name] for name in cotangents}

        outputs, backward = jax.vjp(chosen, {name: inputs[name] for name in wrt})
        # JAX's complex cotangents and gradients are the conjugates of PyTorch's.
        (gradients,) = backward({n: _conjugate(c).astype(outputs[n].dtype) for n, c in cotangents.items()})
        return {name: _conjugate(gradient) for name, gradient in gradients.items()}


def _conjugate(tensor: Any) -> Any:
    return tensor.conj() if tensor.dtype.kind == "c" else tensor


def _device(device: str) -> Any:
    kind, index = parse_device(device)
    return jax.devices("gpu" if kind == "cuda" else kind)[index]


ADAPTER = Jax()
