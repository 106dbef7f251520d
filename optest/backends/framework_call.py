"""A framework's function or module, on the arguments of one call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from optest.backends import trees
from optest.backends.adapter import Adapter, Tensors, adapter_for
from optest.backends.arguments import Arguments, Bound, differentiable, is_floating_host_value
from optest.backends.bridge import Bridge
from optest.backends.detect import home_of, layouts_of, other_framework
from optest.backends.devices import device_of
from optest.backends.module_state import tensors_restored
from optest.backends.modules import NamedTensors, owner_of
from optest.backends.pytree_callables import parameters_of, rebuilder
from optest.backends.random_state import redrawn, rewound
from optest.backends.rehearsal import Rehearsal, rehearse
from optest.core.dtypes import doubled, is_floating
from optest.core.errors import ContractError
from optest.core.fatal import describe, is_fatal
from optest.core.kernel import Kernel, refused_layouts
from optest.core.op import Function
from optest.core.precision import narrowest
from optest.numerics.sizes import typical

__unittest = True


def adapter_of(arguments: Arguments, *, has_backward: bool = False) -> Adapter | None:
    """The adapter for the tensors and modules among the arguments; None if there are none."""
    values = [owner_of(arguments.fn), *arguments.leaves.values()]
    if not has_backward:
        values += [value for value in parameters_of(arguments.fn).values() if home_of(type(value)) == "jax"]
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

    ``reference`` runs on the same tensors, and so does the module that it may belong to. ``wanted`` are the
    inputs to differentiate, or None for the default. With ``dense``, the tensors' layouts are not kept.
    """

    def __init__(
        self,
        arguments: Arguments,
        adapter: Adapter,
        seed: int,
        wanted: Sequence[str] | None,
        reference: Function | None = None,
        *,
        dense: bool = False,
    ) -> None:
        self.arguments, self.adapter, self.seed = arguments, adapter, seed
        self.wanted, self.dense, self.is_compared = wanted, dense, reference is not None
        self.found = found = NamedTensors(adapter)
        self.left_out: list[str] = []
        self.paths = self._add(arguments.leaves)
        self.in_arguments = list(found.tensors)
        self.parameters = self._add_parameters() if adapter.differentiates_host_values else {}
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
        self.inputs = {name: np.array(adapter.to_numpy(t), order="C") for name, t in found.tensors.items()}
        self.layouts = layouts_of(found.tensors)
        self.held = frozenset(self.inputs.keys() - set(self.in_arguments))  # by modules and pytrees
        # A module may hold what it has computed from its parameters, as under weight normalisation.
        self.required = [
            name
            for name, tensor in found.tensors.items()
            if adapter.requires_grad(tensor) and (name in self.in_arguments or tensor.is_leaf)
        ]

    def bound(self) -> Bound:
        """With a reference, the default inputs are optional."""
        compared, wanted = self.is_compared, self.wanted
        checked = self._checked_by_default() if wanted is None else tuple(wanted)
        optional = (
            frozenset(checked).difference(self.required) if compared and wanted is None else frozenset()
        )
        floating = self._floating(checked)
        bridge = self.bridge(self.arguments.fn, floating)
        if floating:
            bridge = replace(bridge, asking=tuple(name for name in self.required if name not in floating))
        if optional:  # backward then finds the inputs that can have a gradient
            bridge = replace(bridge, may_lack=optional)
        # A reference shows which arguments are state. Without one, any that has no gradient may be.
        state_names = self.held if compared else self.inputs.keys() - set(floating)
        seen = self._rehearsed(bridge, state_names) if self.adapter.mutable else Rehearsal(bridge)
        # Other layouts are not tried where a result may rightly depend on the layout: a generator fills a
        # mask in memory order, and some of the framework's own ops, like as_strided, read strides by design.
        # A reference tells such ops from a fault.
        contiguous = (seen.is_stock and not compared) or bool(self.arguments.generators)
        # What it rightly overwrites is hidden from the checks, unless a reference is to be compared on it.
        hidden, allowed = (frozenset[str](), seen.overwrites) if compared else (seen.overwrites, False)
        kernel = replace(seen.bridge, private=hidden).kernel(
            self.adapter.name, contiguous=contiguous, in_place=allowed
        )
        kernel = replace(kernel, forward=seen.replayed(kernel.forward, self.inputs, hidden))
        self.layouts = kernel.layouts
        outputs = seen.differentiable or None
        return Bound(
            kernel,
            self.inputs,
            checked,
            outputs,
            optional,
            self.held,
            self.left_out.copy,
            bridge.has_own_rules,
        )

    def reference(self, fn: Function, bound: Bound) -> Kernel:
        wrt = self._floating(bound.checked)
        paired = self._paired(fn).values()
        if lone := ", ".join(name for name in wrt if name in self.parameters.values() and name not in paired):
            raise ValueError(f"the reference must be a pytree that has {lone} too")
        bridge = replace(self.bridge(fn, wrt, is_reference=True), tracks=False, may_lack=bound.optional)
        return replace(bridge, layouts=dict(self.layouts)).as_reference()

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
        adapter, arguments, likes = self.adapter, self.arguments.given_to(fn), self.found.tensors
        fill = arguments.filler(self.paths)
        rebuild = rebuilder(fn, self._paired(fn) if is_reference else self.parameters)

        def function(tensors: Tensors, draw: int = 0) -> Tensors:
            adapter.carry_attributes(tensors, likes)
            self.found.lend(tensors)
            args, kwargs = redrawn(fill(tensors), draw)
            leaves = dict(trees.leaves(rebuild(tensors)(*args, **kwargs), arguments.out))
            arguments.constants.check_guards("the function")
            if self.is_compared:  # Python's numbers are results too
                numbers = {
                    n: np.array(v) for n, v in leaves.items() if type(v) in (bool, int, float, complex)
                }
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
            own=self.inputs,
            likes=likes,
            held=self.held,
            scope=self._restored,
            reseeded=lambda draw: functools.partial(function, draw=draw),
        )

    @contextmanager
    def _restored(self) -> Iterator[None]:
        with tensors_restored(self.found.modules), rewound(self.arguments.generators):
            yield

    def _add(self, leaves: Mapping[str, Any]) -> dict[str, str]:
        """The inputs' names by path. A number or a NumPy array is an input only if it is ``wanted``."""
        adapter, names = self.adapter, {}
        for path, value in leaves.items():
            is_host = adapter.differentiates_host_values and is_floating_host_value(value)
            if is_host and path not in (self.wanted or ()):
                self.left_out.append(path)
            elif name := self.found.add(path, adapter.from_host(value) if is_host else value):
                names[path] = name
        return names

    def _add_parameters(self) -> dict[str, str]:
        """Those of a callable pytree. Its numbers are settings, and some of its arrays may be buffers."""
        leaves = parameters_of(self.arguments.fn)
        names = self._add({path: leaf for path, leaf in leaves.items() if hasattr(leaf, "shape")})
        self.left_out += [name for name in names.values() if is_floating(self.found.tensors[name].dtype)]
        return names

    def _paired(self, reference: Function) -> dict[str, str]:
        """A pytree as the reference runs on the kernel's parameters that have the same path and shape."""
        shapes = {path: getattr(leaf, "shape", None) for path, leaf in parameters_of(reference).items()}
        return {p: name for p, name in self.parameters.items() if shapes.get(p) == self.inputs[name].shape}

    def _floating(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.inputs and is_floating(self.inputs[name].dtype))

    def _checked_by_default(self) -> tuple[str, ...]:
        """Those that require a gradient. If no argument does, all floating arguments too."""
        chosen = set(self.required)
        if chosen.isdisjoint(self.in_arguments):
            chosen |= set(differentiable(self.inputs)) - self.held
        return self._floating(name for name in self.inputs if name in chosen)

    def _rehearsed(self, bridge: Bridge, state_names: Collection[str]) -> Rehearsal:
        """The first of ``_ways`` in which the function runs. If there is none, the first error is raised."""
        errors: list[Exception] = []
        for way, weakness in self._ways(bridge):
            for tracks in (True, False) if bridge.may_lack else (True,):
                try:
                    seen = rehearse(replace(way, tracks=tracks), self.inputs, self.found.tensors, state_names)
                except Exception as error:
                    if is_fatal(error):
                        raise
                    refusal = error
                    continue
                if weakness:
                    bridge.notes.weaknesses.append(weakness(errors[0]))
                return seen
            errors.append(refusal)
        raise errors[0]

    def _ways(self, bridge: Bridge) -> Iterator[tuple[Bridge, Callable[[Exception], str] | None]]:
        """To hand the tensors over: as the user gave them, then plainer. Each comes with the weakness that it
        would be, as a function of the first one's error.
        """
        laid_out = replace(bridge, layouts=dict(self.layouts))
        yield bridge if self.dense else laid_out, None
        if self.layouts and self.dense:
            yield laid_out, None
        elif self.layouts:
            yield bridge, functools.partial(refused_layouts, "forward", self.layouts)
        arguments = (self.found.tensors[name] for name in self.in_arguments)
        if bridge.asking or any(type(tensor).__name__ != "Tensor" for tensor in arguments):
            held = {name: bridge.likes[name] for name in bridge.held}
            text = "forward refused the tensors as given ({}), so it was checked on plain copies"
            yield replace(bridge, likes=held, asking=()), lambda error: text.format(describe(error))
