"""A framework's function or module, on the arguments of one call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from optest.backends import state, trees
from optest.backends.adapter import Adapter, Tensors, adapter_for
from optest.backends.arguments import Arguments, Bound
from optest.backends.bridge import Bridge
from optest.backends.detect import home_of, other_framework
from optest.backends.devices import device_of
from optest.backends.modules import NamedTensors, owner_of
from optest.backends.rehearsal import Rehearsal, rehearse
from optest.core.dtypes import FLOAT8S, doubled, is_floating
from optest.core.errors import ContractError
from optest.core.kernel import Kernel
from optest.core.op import Function
from optest.core.precision import narrowest
from optest.numerics.sizes import typical

__unittest = True


def adapter_of(arguments: Arguments) -> Adapter | None:
    """The adapter for the tensors and modules among the arguments; None if there are none."""
    owner = owner_of(arguments.fn)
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


class FrameworkCall:
    """The function never sees the user's tensors: neither the arguments, nor a module's own.

    ``reference`` runs on the same tensors, and so does the module that it may belong to.
    """

    def __init__(
        self, arguments: Arguments, adapter: Adapter, seed: int, reference: Function | None = None
    ) -> None:
        self.arguments, self.adapter, self.seed = arguments, adapter, seed
        self.is_compared = reference is not None
        self.found = found = NamedTensors(adapter)
        self.paths = {
            path: name for path, value in arguments.leaves.items() if (name := found.add(path, value))
        }
        self.fill, self.in_arguments = arguments.filler(self.paths), list(found.tensors)
        ours, theirs = owner_of(arguments.fn), owner_of(reference)
        owners = [
            ("", ours),
            *((f"{path}.", value) for path, value in arguments.leaves.items()),
            ("", theirs),
        ]
        for prefix, module in owners:
            if isinstance(module, adapter.module_types) and not any(module is m for m in found.modules):
                if module is theirs and isinstance(ours, adapter.module_types):
                    found.pair(ours, theirs)
                found.add_module(prefix, module)
        self.views = {name: adapter.to_numpy(tensor) for name, tensor in found.tensors.items()}
        self.inputs = {name: np.array(view, order="C") for name, view in self.views.items()}
        self.required = [name for name, tensor in found.tensors.items() if adapter.requires_grad(tensor)]

    def bound(self, wanted: Sequence[str] | None) -> Bound:
        """``wanted`` are the inputs to differentiate. With a reference, the default ones are optional."""
        compared = self.is_compared
        checked = tuple(self._asking() if wanted is None else wanted)
        optional = (
            frozenset(checked).difference(self.required) if compared and wanted is None else frozenset()
        )
        floating = tuple(n for n in checked if n in self.inputs and is_floating(self.inputs[n].dtype))
        bridge = self.bridge(self.arguments.fn, floating)
        if optional:  # backward then finds the inputs that can have a gradient
            bridge = replace(bridge, may_lack=optional)
        held = frozenset(self.inputs.keys() - set(self.in_arguments))
        # A reference shows which arguments are state. Without one, any that has no gradient may be.
        state_names = held if compared else self.inputs.keys() - set(floating)
        seen = Rehearsal(bridge)
        if self.adapter.mutable:
            seen = self._rehearsed(bridge, state_names)
        # Masks from a generator of the function's own depend on the memory layout too. The framework's own
        # ops honour strides, so where they depend on the layout, as as_strided does, that is their meaning.
        # A reference shows whether it is.
        contiguous = (seen.is_stock and not compared) or bool(self.arguments.generators)
        # What it rightly overwrites is hidden from the checks, unless a reference is to be compared on it.
        hidden, allowed = (frozenset[str](), seen.overwrites) if compared else (seen.overwrites, False)
        kernel = replace(seen.bridge, private=hidden).kernel(
            self.adapter.name, contiguous=contiguous, in_place=allowed
        )
        kernel = replace(kernel, forward=seen.replayed(kernel.forward, self.inputs, hidden))
        return Bound(kernel, self.inputs, checked, seen.differentiable or None, optional, held)

    def reference(self, fn: Function, bound: Bound) -> Kernel:
        wrt = tuple(n for n in bound.checked if n in self.inputs and is_floating(self.inputs[n].dtype))
        bridge = replace(self.bridge(fn, wrt, is_reference=True), tracks=False, may_lack=bound.optional)
        return bridge.kernel("reference", contiguous=True)

    def replaced_buffers(self) -> list[str]:
        """Those whose values in the reference's module are not the kernel's, however they are rounded."""
        replaced = []
        for name, twin in self.found.twins.items():
            ours, theirs = self.inputs[name], self.adapter.to_numpy(twin)
            arrays = {"kernel": ours, "reference": theirs}
            share, least = narrowest(arrays).output_error, narrowest(arrays).underflow
            ours, theirs = doubled(ours), doubled(theirs)
            if not np.allclose(
                ours, theirs, share, least + share * typical(ours.reshape(-1)), equal_nan=True
            ):
                replaced.append(name)
        return sorted(replaced)

    def bridge(self, fn: Function, wrt: tuple[str, ...], is_reference: bool = False) -> Bridge:
        adapter, arguments = self.adapter, self.arguments

        def function(tensors: Tensors, draw: int = 0) -> Tensors:
            self.found.lend(tensors)
            filled = self.fill(tensors)
            args, kwargs = trees.mapped(filled, functools.partial(state.reseeded, draw)) if draw else filled
            leaves = dict(trees.leaves(fn(*args, **kwargs), arguments.out))
            if self.is_compared:  # Python's numbers are results too
                numbers = {n: np.array(v) for n, v in leaves.items() if type(v) in (bool, int, float)}
                leaves |= {name: adapter.from_numpy(number, "cpu") for name, number in numbers.items()}
            for value in leaves.values() if is_reference else ():
                if hasattr(value, "shape") and not adapter.is_tensor(value):
                    raise ContractError(other_framework(home_of(type(value)), adapter.name))
            return {path: value for path, value in leaves.items() if adapter.is_tensor(value)}

        devices = {name: device_of(adapter.place_of(tensor)) for name, tensor in self.found.tensors.items()}
        return Bridge(
            adapter,
            function,
            next((device for device in devices.values() if device != "cpu"), "cpu"),
            self.seed,
            wrt=wrt,
            devices=devices,
            scope=functools.partial(state.preserved, self.found.modules, arguments.generators),
            reseeded=lambda draw: functools.partial(function, draw=draw),
        )

    def _asking(self) -> list[str]:
        """Those that require a gradient. If no argument does, all floating ones do too."""
        floating = [name for name, array in self.inputs.items() if is_floating(array.dtype)]
        if set(self.required) & set(self.in_arguments):
            return [name for name in floating if name in self.required]
        # A float8 argument beside others is a quantised operand.
        data = [name for name in floating if self.inputs[name].dtype not in FLOAT8S] or floating
        return [
            name for name in floating if name in self.required or (name in self.in_arguments and name in data)
        ]

    def _rehearsed(self, bridge: Bridge, state_names: Collection[str]) -> Rehearsal:
        """In the user's own layout if it takes no other, and with no gradient if it can have none."""
        layouts = {name: view for name, view in self.views.items() if not view.flags.c_contiguous}
        attempts = [bridge, *[replace(bridge, layouts=layouts)] * bool(layouts)]
        attempts += [replace(attempt, tracks=False) for attempt in attempts if bridge.may_lack]
        for attempt in attempts[:-1]:
            with suppress(Exception):
                return rehearse(attempt, self.inputs, self.found.tensors, state_names)
        return rehearse(attempts[-1], self.inputs, self.found.tensors, state_names)
