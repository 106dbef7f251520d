"""The arrays that a check's arguments name."""

from __future__ import annotations

from typing import Any

from optest.core import dtypes
from optest.core.call import Call
from optest.core.errors import name_list, unknown
from optest.core.kernel import slot_of


def input_names(call: Call, names: Any, what: str) -> tuple[str, ...]:
    """The arrays that ``names`` stand for. A list slot's own name stands for all of its arrays."""
    slots = {slot.name: members for slot, members in zip(call.op.inputs, call.layout, strict=True)}
    found: list[str] = []
    for name in name_list(names, what):
        members = name if name in call.sample.inputs else slots.get(call.op.aliases.get(name, name), "")
        if members == "":
            raise ValueError(unknown("input", name, call.sample.inputs, f"of op {call.op.name!r} in {what}"))
        if members is None and what == "inputs_to_check":
            raise ValueError(f"input {name!r} is in {what}, but the test does not give it")
        found += [members] if isinstance(members, str) else members or ()
    return tuple(dict.fromkeys(found))


def checked_inputs(call: Call, names: Any, no_grad_set: Any) -> tuple[str, ...]:
    checked = input_names(call, names, "inputs_to_check")
    unwanted = _unwanted(call, no_grad_set)
    for name in checked:
        dtype = call.sample.inputs[name].dtype
        if name in unwanted:
            raise ValueError(f"input {name!r} is both in inputs_to_check and in no_grad_set")
        if not dtypes.is_floating(dtype):
            kind = "boolean" if dtype == dtypes.BOOL else "integer"
            raise TypeError(f"input {name!r} has the {kind} dtype {dtype}, so it has no gradient to check")
    return checked


def floating_inputs(call: Call, no_grad_set: Any) -> tuple[str, ...]:
    """Those not in ``no_grad_set``. Exact ones count only if there are no others, as in a cast."""
    inputs, unwanted = call.sample.inputs, _unwanted(call, no_grad_set)
    floating = [name for name, array in inputs.items() if dtypes.is_floating(array.dtype)]
    free = [name for name in floating if name not in call.sample.exact]
    return tuple(name for name in free or floating if name not in unwanted)


def differentiable_inputs(call: Call, no_grad_set: Any) -> tuple[str, ...]:
    """The default of ``inputs_to_check``."""
    if not (names := floating_inputs(call, no_grad_set)):
        raise ValueError(
            f"op {call.sample.op!r} has no floating input left whose gradients could be compared"
        )
    return names


def output_names(call: Call, names: Any, what: str) -> tuple[str, ...]:
    """As ``input_names``. A list slot whose arrays the test did not name keeps its own name."""
    slots = [slot.name for slot in call.op.outputs]
    inner = [name for members in call.output_names.values() for name in members]
    found: list[str] = []
    for given in name_list(names, what):
        name = given if given in inner or given in slots else call.op.aliases.get(given, given)
        if name not in inner and slot_of(name) not in slots:
            raise ValueError(unknown("output", given, [*slots, *inner], f"of op {call.op.name!r} in {what}"))
        found += call.output_names.get(name, (name,))
    return tuple(dict.fromkeys(found))


def _unwanted(call: Call, no_grad_set: Any) -> tuple[str, ...]:
    """``set("Label")`` is a common slip for ``{"Label"}``, and is read as that."""
    names = {*call.sample.inputs, *(slot.name for slot in call.op.inputs)}
    is_set = isinstance(no_grad_set, set | frozenset) and len(no_grad_set) > 1 and not no_grad_set <= names
    if is_set and all(isinstance(item, str) and len(item) == 1 for item in no_grad_set):
        no_grad_set = {name for name in names if set(name) == no_grad_set}
    listed = name_list(() if no_grad_set is None else no_grad_set, "no_grad_set")
    outputs = {slot.name for slot in call.op.outputs} - names  # Paddle's tests list these too
    return input_names(call, [name for name in listed if name not in outputs], "no_grad_set")
