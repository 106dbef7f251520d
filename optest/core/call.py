"""An op bound to a test's attrs and slot layout: between the kernels' convention and named arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

from optest.core.errors import ContractError, unknown
from optest.core.kernel import Arrays, Direction, InPlace, Kernel, Sample
from optest.core.memory import Layouts
from optest.core.op import REQUIRED, Function, Op, Parameters

# An error shows this much of a value that a kernel should not have returned.
LONGEST_REPR = 40

# For each slot: its array's name, its arrays' names if it is a list, or None if it is absent.
Layout: TypeAlias = tuple[str | tuple[str, ...] | None, ...]


@dataclass(frozen=True)
class Call:
    """One declared use of an op. The methods move any values: NumPy's, a framework's or traced ones."""

    op: Op
    attrs: dict[str, Any]  # complete: the test's, then the defaults
    layout: Layout
    sample: Sample
    # Inner names that the test gave to list-valued outputs. Others are named like Out[0].
    output_names: Mapping[str, tuple[str, ...]]
    # The inputs as the test wrote them, and the layouts of those that are no plain arrays.
    given: Mapping[str, Any] = field(default_factory=dict)
    memory_layouts: Layouts = field(default_factory=dict)

    def arguments(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Named inputs as forward's positional arguments."""
        return [
            None if names is None else inputs[names] if isinstance(names, str) else [inputs[n] for n in names]
            for names in self.layout
        ]

    def overwritable(self, declared: InPlace) -> InPlace:
        """``declared`` by the names of arrays. A slot stands for those that the test gives, if any."""
        if isinstance(declared, bool):
            return declared
        slots = {slot.name: names for slot, names in zip(self.op.inputs, self.layout, strict=True)}
        found: set[str] = set()
        for name in declared:
            members = name if name in self.sample.inputs else slots.get(self.op.aliases.get(name, name), name)
            found.update([members] if isinstance(members, str) else members or ())
        return frozenset(found)

    def named_outputs(self, returned: Any, *, partial: bool = False) -> dict[str, Any]:
        """What forward returned, by name. With ``partial``, trailing outputs may be left out."""
        slots = self.op.outputs
        if len(slots) == 1:
            lone = isinstance(returned, tuple) and not self._is_list(slots[0].name)
            values = returned if lone else (returned,)
        else:
            values = returned if isinstance(returned, tuple | list) else (returned,)
        if len(values) > len(slots) or (len(values) < len(slots) and not partial):
            due = ", ".join(slot.name for slot in slots)
            kind = f"a tuple of {len(slots)}" if len(slots) > 1 else "one array"
            raise TypeError(f"forward returned {_describe(returned)}, but {kind} ({due}) is due")
        named: dict[str, Any] = {}
        for slot, value in zip(slots, values, strict=False):
            if isinstance(value, list | tuple):
                named.update(zip(self._inner_names(slot.name, len(value)), value, strict=True))
            elif value is not None:
                named[slot.name] = value
            elif not (slot.optional or partial):
                raise ContractError(f"forward returned None for {slot.name}")
        return named

    def nested_outputs(self, named: Mapping[str, Any]) -> Any:
        """The reverse of ``named_outputs``: backward's ``out`` or ``dout``."""
        values = [
            named[slot.name]
            if slot.name in named
            else [named[name] for name in self.members(slot.name, named)] or ([] if slot.is_list else None)
            for slot in self.op.outputs
        ]
        return values[0] if len(values) == 1 else tuple(values)

    def members(self, slot: str, named: Mapping[str, Any]) -> list[str]:
        """The names in ``named`` of the arrays of an output slot."""
        given = self.output_names.get(slot, ())
        return [name for name in named if name == slot or name in given or name.startswith(f"{slot}[")]

    def named_gradients(self, returned: Any) -> dict[str, Any]:
        """What backward returned, by input name."""
        slots = self.op.inputs
        if len(slots) == 1:
            wrapped = isinstance(returned, tuple) and len(returned) == 1
            if wrapped and not isinstance(self.layout[0], str):
                wrapped = isinstance(returned[0], list | tuple)
            returned = returned if wrapped else (returned,)
        if not isinstance(returned, tuple | list) or len(returned) != len(slots):
            raise TypeError(
                f"backward returned {_describe(returned)}, but a tuple with one entry per input "
                f"({', '.join(slot.name for slot in slots)}) is due, with None where there is no gradient"
            )
        return dict(self._gradients(returned))

    def kernel(self, name: str, forward: Function, backward: Function | None, **traits: Any) -> Kernel:
        """Bind NumPy kernels in the registry's convention. ``traits`` are ``Kernel``'s other fields."""
        count = len(self.layout)
        if forward is self.op.forward:
            self._require_arrays(self.op.parameters, "forward", ())
            forward_attrs = self.attrs
        else:
            forward_attrs = self.attrs_for(forward, count)

        def run_forward(inputs: Arrays) -> Arrays:
            return self.named_outputs(forward(*self.arguments(inputs), **forward_attrs))

        if backward is None:
            return Kernel(name, run_forward, None, **traits)

        @cache  # bound late, so that an output check does not depend on backward
        def backward_attrs() -> dict[str, Any]:
            parameters = Parameters.of(backward, count + 2)
            self._require_arrays(parameters, "backward", ("dout", "out"))
            return self._pick(parameters, backward, count + 2)

        def run_backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Any]:
            arguments = self.nested_outputs(douts), self.nested_outputs(outs), *self.arguments(inputs)
            return self.named_gradients(backward(*arguments, **backward_attrs()))

        return Kernel(name, run_forward, run_backward, **traits)

    def reference(self, function: Function) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """A test's reference over named values. It may leave out trailing absent inputs and outputs."""
        count = len(self.layout)
        while count and self.layout[count - 1] is None and not _takes_array(function, count - 1, self.attrs):
            count -= 1
        attrs = self.attrs_for(function, count)

        def run(inputs: dict[str, Any]) -> dict[str, Any]:
            returned = function(*self.arguments(inputs)[:count], **attrs)
            if returned is None:
                raise TypeError("the reference returned None, but the expected outputs are due")
            return self.named_outputs(returned, partial=True)

        return run

    def attrs_for(self, function: Function, arrays: int) -> dict[str, Any]:
        """The attrs that ``function`` names after its first ``arrays`` parameters."""
        return self._pick(Parameters.of(function, arrays), function, arrays)

    def _pick(self, parameters: Parameters, function: Function, arrays: int) -> dict[str, Any]:
        for name, default in parameters.attrs.items():
            if default is REQUIRED and name not in self.attrs:
                raise TypeError(
                    f"{getattr(function, '__name__', 'a kernel')} gets {arrays} array "
                    f"argument{'s' * (arrays != 1)} by position, and then takes the "
                    + unknown("attr", name, self.attrs, f"of op {self.op.name!r}")
                )
        return parameters.pick(self.attrs)

    def _require_arrays(self, parameters: Parameters, direction: Direction, leading: tuple[str, ...]) -> None:
        due = (*leading, *(slot.name for slot in self.op.inputs))
        # With an array left out of the signature, an attr's parameter would be handed one.
        last = parameters.positional[len(due) - 1 : len(due)]
        if not parameters.takes_arrays or (leading and last and last[0] in self.attrs):
            raise TypeError(
                f"the {direction} of op {self.op.name!r} takes ({', '.join(parameters.positional)}), "
                f"but it is called with ({', '.join(due)}) by position, and then the attrs by keyword"
            )

    def _is_list(self, slot: str) -> bool:
        return slot in self.output_names or any(s.is_list for s in self.op.outputs if s.name == slot)

    def _inner_names(self, slot: str, count: int) -> tuple[str, ...]:
        names = self.output_names.get(slot) or tuple(f"{slot}[{i}]" for i in range(count))
        if len(names) != count:
            raise ContractError(
                f"forward returned {count} arrays for {slot}, but the test expects {len(names)}"
            )
        return names

    def _gradients(self, returned: tuple[Any, ...] | list[Any]) -> Iterator[tuple[str, Any]]:
        for slot, names, value in zip(self.op.inputs, self.layout, returned, strict=True):
            if isinstance(names, str):
                if isinstance(value, list | tuple):
                    raise TypeError(f"backward returned {_describe(value)} for {names}, but one array is due")
                yield names, value
            elif names and value is not None:
                if not isinstance(value, list | tuple) or len(value) != len(names):
                    raise TypeError(
                        f"backward returned {_describe(value)} for {slot.name}, "
                        f"but a list of {len(names)} is due"
                    )
                yield from zip(names, value, strict=True)


def _takes_array(function: Function, position: int, attrs: Mapping[str, Any]) -> bool:
    positional = Parameters.of(function, 0).positional
    return position < len(positional) and positional[position] not in attrs


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "a bare array" if hasattr(value, "shape") else repr(value)[:LONGEST_REPR]
