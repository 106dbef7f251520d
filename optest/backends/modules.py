"""The tensors of a call by name: its arguments', and those that modules lend it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from optest.backends.adapter import Adapter, Tensors
from optest.backends.module_state import module_lists, module_tensors

__unittest = True

# What torch.compile puts before the names of a module's parameters.
_COMPILED = "_orig_mod."


def owner_of(fn: Any) -> Any:
    """The object that is called, or whose method is."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__self__", fn)


def trained_parameters(fn: Any, adapter: Adapter) -> tuple[str, ...]:
    """Those that require a gradient, if ``fn`` is a module or a module's method."""
    if not isinstance(module := owner_of(fn), adapter.module_types):
        return ()
    found = _by_path(module).items()
    return tuple(path for path, (t, is_parameter) in found if is_parameter and adapter.requires_grad(t))


class NamedTensors:
    """Names tensors as they are met. One that is met twice, like a tied weight, stays one tensor."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.tensors: Tensors = {}
        self.modules: list[Any] = []
        self.twins: Tensors = {}  # the buffers of a reference that the kernel's stand in for
        self._names: dict[int, str] = {}
        self._loans: list[tuple[Any, Any, str]] = []  # a module's table or list, a key there, and a name

    def add(self, path: str, value: Any) -> str | None:
        if not self.adapter.is_tensor(value):
            return None
        if self.adapter.dtype_of(value) is None:
            if self.adapter.requires_grad(value):
                raise TypeError(
                    f"{path} requires a gradient, but is no dense tensor of a dtype that optest knows"
                )
            return None
        if self.adapter.mutable and id(value) in self._names:
            return self._names[id(value)]
        name = f"self.{path}" if path in self.tensors else path
        self.tensors[name], self._names[id(value)] = value, name
        return name

    def add_module(self, prefix: str, module: Any) -> None:
        self.modules.append(module)
        for path, table, key in module_tensors(module):
            if name := self.add(prefix + path, table[key]):
                self._loans.append((table, key, name))
        for items in module_lists(module):
            self._loans += [
                (items, i, self._names[id(v)]) for i, v in enumerate(items) if id(v) in self._names
            ]

    def pair(self, ours: Any, theirs: Any) -> None:
        """Let the module ``theirs`` run on the tensors that have the same names in ``ours``."""
        kernel, reference = _by_path(ours), _by_path(theirs)
        for side, paths, other in (("kernel", kernel, reference), ("reference", reference, kernel)):
            lone = [
                path for path, (tensor, is_parameter) in paths.items() if is_parameter and path not in other
            ]
            if lone:
                raise ValueError(
                    f"two modules are paired by their parameters' names, but only the {side} has "
                    f"{', '.join(lone)}; the other has {', '.join(other) or 'none'}"
                )
        for path in kernel.keys() & reference.keys():
            (tensor, is_parameter), twin = kernel[path], reference[path][0]
            if tuple(tensor.shape) == tuple(twin.shape) and id(tensor) in self._names:
                self._names.setdefault(id(twin), name := self._names[id(tensor)])
                self.twins |= {} if is_parameter else {name: twin}
            elif is_parameter and id(tensor) in self._names:
                shapes = f"{tuple(tensor.shape)} in the kernel, but {tuple(twin.shape)} in the reference"
                raise ValueError(f"the parameter {path} has shape {shapes}")

    def lend(self, tensors: Mapping[str, Any]) -> None:
        """Put ``tensors`` into the modules. ``tensors_restored`` takes them out again."""
        for table, key, name in self._loans:
            table[key] = tensors[name]


def _by_path(module: Any) -> dict[str, tuple[Any, bool]]:
    parameters = {id(parameter) for parameter in module.parameters()}
    tensors = ((path.replace(_COMPILED, ""), table[key]) for path, table, key in module_tensors(module))
    return {path: (tensor, id(tensor) in parameters) for path, tensor in tensors}
