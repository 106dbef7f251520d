"""The values of a tensor subclass, and an instance of it with other values."""

from __future__ import annotations

from typing import Any

import torch

from optest.backends.attributes import slots_of
from optest.core.fatal import tolerated

__unittest = True

PLAIN = (torch.Tensor, torch.nn.Parameter)
# Keeps optest's own steps from a subclass's ``__torch_function__``.
unseen = torch._C.DisableTorchFunctionSubclass


def is_opaque(tensor: Any) -> bool:
    """True for a wrapper that is more than one tensor of its values, like a quantised or a sharded weight."""
    if not _is_wrapper(tensor):
        return False
    with unseen():
        names = _inner_names(tensor)
        if len(names) != 1 or is_opaque(inner := getattr(tensor, names[0])):
            return True
        # The values of one that cannot be copied out are taken to be those of its inner tensor.
        with tolerated():
            values = torch.empty_like(stripped(inner)).copy_(tensor.detach())
            return type(values) is torch.Tensor and not values.isclose(stripped(inner), 0, 0, True).all()
    return False


def stripped(tensor: Any) -> Any:
    """A plain tensor of its values, outside any graph."""
    if type(tensor) in PLAIN:
        return tensor.detach()
    with unseen():
        if not _is_wrapper(tensor):
            with torch._C._DisableTorchDispatch():
                return torch.Tensor._make_subclass(torch.Tensor, tensor)
        if names := _inner_names(tensor):
            return stripped(getattr(tensor, names[0]))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def in_class_of(like: Any, tensor: Any) -> Any:
    """A plain ``tensor`` as a leaf of the class of ``like``, on the same memory."""
    kind = type(like)
    if kind is torch.Tensor:
        return tensor
    with unseen():
        if not _is_wrapper(like):
            return torch.Tensor._make_subclass(kind, tensor)
        (name,) = _inner_names(like)
        geometry = {"strides": tensor.stride(), "storage_offset": tensor.storage_offset()}
        made = torch.Tensor._make_wrapper_subclass(
            kind, tensor.shape, dtype=tensor.dtype, device=tensor.device, **geometry
        )
        setattr(made, name, in_class_of(getattr(like, name), tensor))
        return made


def _is_wrapper(tensor: Any) -> bool:
    """Whether it has no memory of its own."""
    if type(tensor) in PLAIN or type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    with unseen(), tolerated():
        return bool(hasattr(tensor, "__tensor_flatten__") or not tensor.data_ptr())
    return True


def _inner_names(wrapper: Any) -> list[str]:
    """The attributes that may hold its values."""
    held = {name: getattr(wrapper, name, None) for name in (*vars(wrapper), *slots_of(wrapper))}
    tensors = {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}
    return [name for name, t in tensors.items() if (t.shape, t.dtype) == (wrapper.shape, wrapper.dtype)]
