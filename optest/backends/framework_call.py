"""A framework's function or module, on the arguments of one call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optest.backends import state, trees
from optest.backends.adapter import Adapter, Tensors, adapter_for
from optest.backends.arguments import Arguments, Bound
from optest.backends.bridge import Bridge
from optest.backends.detect import home_of
from optest.backends.devices import device_of
from optest.core.dtypes import is_floating
from optest.core.kernel import Arrays

__unittest = True


def adapter_of(arguments: Arguments) -> Adapter | None:
    """The adapter for the tensors and modules among the arguments; None if there are none."""
    owner = _owner(arguments.fn)
    values = [owner, *arguments.leaves.values()]
    homes = {home for value in values if (home := home_of(type(value))) and home in sys.modules} - {"numpy"}
    adapters = [
        adapter
        for adapter in map(adapter_for, sorted(homes))
        if any(adapter.is_tensor(value) or isinstance(value, adapter.module_types) for value in values)
    ]
    if len(adapters) > 1:
        raise TypeError(f"the arguments mix tensors of {' and '.join(adapter.name for adapter in adapters)}")
    return adapters[0] if adapters else None


def bind_framework(arguments: Arguments, adapter: Adapter, wanted: Sequence[str] | None, seed: int) -> Bound:
    """The function never sees the user's tensors: neither the arguments, nor a module's own."""
    found = _Tensors(adapter)
    names = {path: name for path, value in arguments.leaves.items() if (name := found.add(path, value))}
    in_arguments = list(found.tensors)
    owners = {"": _owner(arguments.fn)} | {f"{path}.": value for path, value in arguments.leaves.items()}
    modules = {prefix: value for prefix, value in owners.items() if isinstance(value, adapter.module_types)}
    loans: list[tuple[Any, Any, str]] = [
        (table, key, name)
        for prefix, module in modules.items()
        for path, table, key in state.module_tensors(module)
        if (name := found.add(prefix + path, table[key]))
    ]
    loans += [
        (items, i, found.names[id(item)])
        for module in modules.values()
        for items in state.module_lists(module)
        for i, item in enumerate(items)
        if id(item) in found.names
    ]
    fill = arguments.filler(names)

    def function(tensors: Tensors) -> Tensors:
        for table, key, name in loans:
            table[key] = tensors[name]
        args, kwargs = fill(tensors)
        returned = arguments.fn(*args, **kwargs)
        return {
            path: value for path, value in trees.leaves(returned, arguments.out) if adapter.is_tensor(value)
        }

    views = {name: adapter.to_numpy(tensor) for name, tensor in found.tensors.items()}
    inputs = {name: np.array(view, order="C") for name, view in views.items()}
    floating = [name for name, array in inputs.items() if is_floating(array.dtype)]
    asking = [name for name in floating if adapter.requires_grad(found.tensors[name])]
    if not set(asking) & set(in_arguments):
        asking = [name for name in floating if name in in_arguments or name in asking]
    checked = tuple(wanted or asking)

    devices = {name: device_of(adapter.place_of(tensor)) for name, tensor in found.tensors.items()}
    bridge = Bridge(
        adapter,
        function,
        next((device for device in devices.values() if device != "cpu"), "cpu"),
        seed,
        wrt=tuple(name for name in checked if name in floating),
        devices=devices,
        scope=functools.partial(state.preserved, list(modules.values()), arguments.generators),
    )
    outputs, stock = None, False
    if adapter.mutable and bridge.wrt:
        try:
            bridge, outputs, stock = _rehearse(bridge, inputs, found.tensors)
        except Exception:
            layouts = {name: view for name, view in views.items() if not view.flags.c_contiguous}
            if not layouts:
                raise
            bridge, outputs, stock = _rehearse(replace(bridge, layouts=layouts), inputs, found.tensors)
    # Masks from a generator of the function's own depend on the memory layout too. The framework's own
    # ops honour strides, so where they depend on the layout, as as_strided does, that is their meaning.
    contiguous = stock or bool(arguments.generators)
    return Bound(bridge.kernel(adapter.name, contiguous=contiguous), inputs, checked, outputs)


class _Tensors:
    """Names tensors as they are met. One that is met twice, like a tied weight, stays one tensor."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.tensors: Tensors = {}
        self.names: dict[int, str] = {}

    def add(self, path: str, value: Any) -> str | None:
        if not self.adapter.is_tensor(value):
            return None
        if self.adapter.dtype_of(value) is None:
            if self.adapter.requires_grad(value):
                raise TypeError(
                    f"{path} requires a gradient, but is no dense tensor of a dtype that optest knows"
                )
            return None
        if self.adapter.mutable and id(value) in self.names:
            return self.names[id(value)]
        name = f"self.{path}" if path in self.tensors else path
        self.tensors[name], self.names[id(value)] = value, name
        return name


def _owner(fn: Any) -> Any:
    """The object that is called, or whose method is."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__self__", fn)


def _rehearse(
    bridge: Bridge, inputs: Arrays, originals: Tensors
) -> tuple[Bridge, tuple[str, ...] | None, bool]:
    """Run the function once, to learn which inputs it rightly overwrites, which outputs have a gradient,
    and whether it is made of the framework's own ops.

    Working in place is right where autograd records it, and on state such as running statistics.
    Behind autograd's back it is a fault, which the checks go on to report.
    """
    adapter = bridge.adapter
    recorded: set[str] = set()
    differentiable: list[str] = []
    stock = False

    def watched(tensors: Tensors) -> Tensors:
        nonlocal stock
        before = {name: adapter.history(tensor) for name, tensor in tensors.items()}
        outputs = bridge.function(tensors)
        recorded.update(name for name, tensor in tensors.items() if adapter.history(tensor) != before[name])
        differentiable[:] = [name for name, tensor in outputs.items() if adapter.requires_grad(tensor)]
        live = [outputs[name] for name in differentiable]
        stock = bool(live) and adapter.is_stock(live)
        asking = {
            name: originals[name] for name in bridge.wrt or () if adapter.requires_grad(originals[name])
        }
        # The check would compare zero with zero, and pass whatever the backward does.
        if live and asking and (closed_over := adapter.reached(live, asking)):
            for name in sorted(closed_over - adapter.reached(live, {n: tensors[n] for n in closed_over})):
                raise ValueError(
                    f"fn ignores the copy of {name} that it is handed, and uses the original through another "
                    "reference; use the argument, or pass the module that holds it"
                )
        return outputs

    copies = {name: array.copy() for name, array in inputs.items()}
    replace(bridge, function=watched).forward(copies)
    constants = inputs.keys() - set(bridge.wrt or ())
    changed = {name for name in constants if copies[name].tobytes() != inputs[name].tobytes()}
    return replace(bridge, private=frozenset(recorded | changed)), tuple(differentiable) or None, stock
