"""JAX."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optest.backends.adapter import Adapter, Loan, Named, Notes, Tensors
from optest.backends.devices import parse_device
from optest.backends.jax_modes import in_mode, x64
from optest.core.dtypes import COMPLEX128, FLOAT64, KNOWN, Array, DType
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Forward

__unittest = True


class Jax(Adapter):
    name = "jax"
    mutable = False
    differentiates_host_values = has_modes = True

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
        with x64() if array.dtype in (FLOAT64, COMPLEX128) else nullcontext():
            return jax.numpy.array(array)

    @contextmanager
    def lent(self, loans: Mapping[str, Loan]) -> Iterator[Tensors]:
        yield {
            name: _like(loan.like, self.from_numpy(loan.array, loan.device)) for name, loan in loans.items()
        }

    def from_host(self, value: Any) -> Any:
        return jax.numpy.asarray(value)

    def to_numpy(self, tensor: Any) -> Array:
        return np.array(tensor)  # a view would be read-only

    @contextmanager
    def calling(self, device: str, seed: int) -> Iterator[Callable[[], bool]]:
        with jax.default_device(_device(device)):
            yield lambda: False

    def attempt(
        self, run: Callable[[], Arrays], inputs: Arrays, notes: Notes, forward: Forward, own: Arrays
    ) -> Arrays:
        return in_mode(run, inputs, notes, forward, own)

    def has_own_rules(self, function: Named, inputs: Tensors) -> bool:
        with tolerated():
            return _has_own_rules(jax.make_jaxpr(function)(inputs))
        return True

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
        (gradients,) = backward({n: _cotangent(c, outputs[n]) for n, c in cotangents.items()})
        return {name: _conjugate(gradient) for name, gradient in gradients.items() if name in reached}

    def jvp(self, function: Named, inputs: Tensors, tangents: Tensors) -> Tensors:
        primals = {name: inputs[name] for name in tangents}
        _, found = jax.jvp(lambda moving: function(inputs | moving), (primals,), (tangents,))
        return {name: tangent for name, tangent in found.items() if tangent.dtype != jax.dtypes.float0}

    def vmap(self, function: Named, inputs: Tensors, axes: Mapping[str, int]) -> Tensors:
        batched = jax.vmap(lambda members: function(inputs | members), (dict(axes),))
        outputs: Tensors = batched({name: inputs[name] for name in axes})
        return outputs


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


def _has_own_rules(jaxpr: Any) -> bool:
    """JAX has ``custom_jvp`` rules itself, as for ``relu``."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name.startswith("custom_vjp"):
            return True
        if name.startswith("custom_jvp"):
            source = params["jvp_jaxpr_fun"].debug_info.func_filename
            if not Path(source).is_relative_to(jax.__path__[0]):
                return True
        elif any(_has_own_rules(inner) for inner in jax.tree.leaves(params) if hasattr(inner, "eqns")):
            return True
    return False


def _like(like: Any, tensor: Any) -> Any:
    """``tensor`` with the weak type and the sharding of ``like``."""
    if like is None:
        return tensor
    if like.weak_type:
        # No public function makes a type weak, but an update keeps that of the array that it updates.
        with x64() if tensor.dtype in (FLOAT64, COMPLEX128) else nullcontext():
            blank = jax.numpy.full(tensor.shape, np.zeros((), tensor.dtype).item())
            if blank.dtype != tensor.dtype and like.dtype == tensor.dtype:
                blank = jax.numpy.zeros_like(like)
            tensor = blank.at[...].set(tensor) if blank.dtype == tensor.dtype else tensor
    return jax.device_put(tensor, like.sharding) if getattr(like, "committed", True) else tensor


def _cotangent(tensor: Any, output: Any) -> Any:
    """In the output's type, of which the sharding is a part where a mesh's axes are explicit."""
    tensor = _conjugate(tensor).astype(output.dtype)
    sharding = getattr(jax.typeof(output), "sharding", None) if hasattr(jax, "typeof") else None
    return tensor + jax.numpy.zeros_like(output) if sharding and not sharding.mesh.empty else tensor


def _conjugate(tensor: Any) -> Any:
    return tensor.conj() if tensor.dtype.kind == "c" else tensor


def _device(device: str) -> Any:
    kind, index = parse_device(device)
    return jax.devices("gpu" if kind == "cuda" else kind)[index]


ADAPTER = Jax()
