"""A framework's function under each of the transforms."""

from __future__ import annotations

from typing import Any

from optest.backends.adapter import Adapter, Named, Tensors
from optest.core.dtypes import is_floating
from optest.core.fatal import tolerated
from optest.core.transforms import Interleaved, Jvp, SecondBackward, Transform, Vmap, tangent_name

__unittest = True

# The first pass's cotangent, and the factor on the other call's inputs. A kernel may skip its work for 1.
OTHER = 0.75


def applied(
    transform: Transform, adapter: Adapter, function: Named, held: frozenset[str], tensors: Tensors
) -> Tensors:
    """``held`` are the inputs that a module holds."""
    match transform:
        case Jvp(moving):
            inputs = {name: t for name, t in tensors.items() if name not in map(tangent_name, moving)}
            found = adapter.jvp(function, inputs, {name: tensors[tangent_name(name)] for name in moving})
            return {tangent_name(name): tangent for name, tangent in found.items()}
        case Vmap(axes):
            return adapter.vmap(function, tensors, axes)
        case SecondBackward():
            outputs = function(tensors)
            ends, starts = (
                [t for t in side.values() if adapter.requires_grad(t)] for side in (outputs, tensors)
            )
            if ends and starts:
                adapter.pull_back(ends, starts, OTHER)
            return outputs
        case Interleaved():
            others = {name: t if name in held else _other(adapter, t) for name, t in tensors.items()}
            outputs = function(tensors)
            with tolerated():  # the other values may be outside its domain
                function(others)
            return outputs


def _other(adapter: Adapter, tensor: Any) -> Any:
    dtype = adapter.dtype_of(tensor)
    if not (dtype is not None and is_floating(dtype) and adapter.requires_grad(tensor)):
        return tensor.clone()
    return adapter.track(tensor.detach() * OTHER)
