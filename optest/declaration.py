"""From what a test declares to a bound call, with a clear error for whatever is declared wrongly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from optest import dtypes
from optest.call import Call
from optest.dtypes import Array, DType
from optest.errors import name_list, unknown
from optest.kernel import Arrays, Subject
from optest.registry import Op, Slot, builtin_ops

# Given a slot's name and one of its arrays, the array that is meant.
Decode: TypeAlias = Callable[[str, Array], Array]


def as_is(slot: str, array: Array) -> Array:
    return array


def bind(
    op: Op,
    inputs: Any,
    attrs: Any,
    dtype: DType | None,
    seed: int,
    outputs: Any = None,
    decode: Decode = as_is,
) -> Call:
    given = _by_slot(op, inputs, op.inputs, "input")
    arrays: Arrays = {}
    layout: list[str | tuple[str, ...] | None] = []
    exact, untyped = set(), set()
    for slot in op.inputs:
        value = given.get(slot.name)
        if value is None or (slot.is_list and isinstance(value, list | tuple) and not value):
            if not slot.optional:
                raise ValueError(
                    f"input {slot.name!r} of op {op.name!r} is missing; it takes {_listing(op.inputs)}"
                )
            layout.append(None)
            continue
        members = _members(slot, value, "input")
        # A user's op may take a list in a slot that is not marked so. The built-ins mark theirs.
        if members and not slot.is_list and builtin_ops().get(op.name) is op:
            raise TypeError(f"input slot {slot.name!r} of op {op.name!r} takes one array, not a list of them")
        layout.append(slot.name if members is None else tuple(name for name, _ in members))
        for name, member in members or [(slot.name, value)]:
            if name in arrays:
                raise ValueError(f"two inputs of op {op.name!r} are named {name!r}")
            arrays[name] = decode(slot.name, as_array(member, f"input {name!r}"))
            if slot.name in op.exact:
                exact.add(name)
            elif isinstance(member, float | complex | list | tuple) and not isinstance(member, np.generic):
                untyped.add(name)
    if not isinstance(attrs, Mapping | None):
        raise TypeError(f"attrs must be a dict, not {type(attrs).__name__}")
    cast = _cast(arrays, exact, untyped, dtype)
    originals = {name: arrays[name] for name in cast}
    arrays.update(cast)
    subject = Subject(op.name, arrays, _infer(arrays, exact), seed, frozenset(exact), originals)
    return Call(op, op.bind_attrs(attrs or {}), tuple(layout), subject, _inner_names(op, outputs))


def as_array(value: Any, what: str) -> Array:
    """A native, C-ordered array that cannot be written to. The user's own array is never touched."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{what} is not an array, a number or a regular list of numbers: {error}") from None
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if native not in dtypes.KNOWN:
        raise TypeError(
            f"{what} must hold numbers of a supported dtype, not {array.dtype} ({type(value).__name__})"
        )
    array = np.asarray(array, native, order="C").view()
    array.flags.writeable = False
    return array


def expected_outputs(op: Op, outputs: Any, skipped: frozenset[str], decode: Decode = as_is) -> Arrays:
    expected = {}
    given = {} if outputs is None else _by_slot(op, outputs, op.outputs, "output")
    for slot in op.outputs:
        if (value := given.get(slot.name)) is not None and slot.name not in skipped:
            for name, member in _members(slot, value, "output") or [(slot.name, value)]:
                expected[name] = decode(slot.name, as_array(member, f"output {name!r}"))
    return expected


def input_names(call: Call, names: Any, what: str) -> tuple[str, ...]:
    """The arrays that ``names`` stand for. A list slot's own name stands for all of its arrays."""
    slots = {slot.name: members for slot, members in zip(call.op.inputs, call.layout, strict=True)}
    found: list[str] = []
    for name in name_list(names, what):
        members = name if name in call.subject.inputs else slots.get(call.op.aliases.get(name, name), "")
        if members == "":
            raise ValueError(unknown("input", name, call.subject.inputs, f"of op {call.op.name!r} in {what}"))
        if members is None and what == "inputs_to_check":
            raise ValueError(f"input {name!r} is in {what}, but the test does not give it")
        found += [members] if isinstance(members, str) else members or ()
    return tuple(dict.fromkeys(found))


def checked_inputs(call: Call, names: Any, no_grad_set: Any) -> tuple[str, ...]:
    checked = input_names(call, names, "inputs_to_check")
    unwanted = input_names(call, () if no_grad_set is None else no_grad_set, "no_grad_set")
    for name in checked:
        dtype = call.subject.inputs[name].dtype
        if name in unwanted:
            raise ValueError(f"input {name!r} is both in inputs_to_check and in no_grad_set")
        if not dtypes.is_floating(dtype):
            kind = "boolean" if dtype == dtypes.BOOL else "integer"
            raise TypeError(f"input {name!r} has the {kind} dtype {dtype}, so it has no gradient to check")
    return checked


def differentiable_inputs(call: Call, no_grad_set: Any) -> tuple[str, ...]:
    """Every floating input that is neither exact nor in ``no_grad_set``."""
    subject = call.subject
    left_out = subject.exact.union(
        input_names(call, () if no_grad_set is None else no_grad_set, "no_grad_set")
    )
    names = tuple(n for n, a in subject.inputs.items() if dtypes.is_floating(a.dtype) and n not in left_out)
    if not names:
        raise ValueError(f"op {subject.op!r} has no floating input left whose gradients could be compared")
    return names


def output_names(call: Call, names: Any, what: str) -> tuple[str, ...]:
    """As ``input_names``. A list slot whose arrays the test did not name keeps its own name."""
    slots = [slot.name for slot in call.op.outputs]
    inner = [name for members in call.output_names.values() for name in members]
    found: list[str] = []
    for given in name_list(names, what):
        name = given if given in inner or given in slots else call.op.aliases.get(given, given)
        if name not in inner and name.partition("[")[0] not in slots:
            raise ValueError(unknown("output", given, [*slots, *inner], f"of op {call.op.name!r} in {what}"))
        found += call.output_names.get(name, (name,))
    return tuple(dict.fromkeys(found))


def user_arrays(values: Any, names: Iterable[str], what: str, decode: Decode = as_is) -> Arrays | None:
    """Arrays that a test lists in the order of ``names``, or gives by those names."""
    if values is None:
        return None
    if isinstance(values, Mapping):
        if set(values) != set(names):
            raise ValueError(
                f"{what} must have the keys {', '.join(names)}, not {', '.join(map(str, values))}"
            )
        values = [values[name] for name in names]
    listed = values if isinstance(values, list | tuple) else [values]
    return {str(i): decode("", as_array(value, f"{what}[{i}]")) for i, value in enumerate(listed)}


def _by_slot(op: Op, given: Any, slots: Iterable[Slot], kind: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{kind}s must be a dict from slot name to array, not {type(given).__name__}")
    names, found = [slot.name for slot in slots], {}
    for key, value in given.items():
        name = key if key in names else op.aliases.get(key)
        if name not in names:
            raise ValueError(unknown(f"{kind} slot", key, names, f"of op {op.name!r}"))
        if name in found:
            raise ValueError(f"{kind} slot {name!r} of op {op.name!r} is given twice, once as {key!r}")
        found[name] = value
    return found


def _members(slot: Slot, value: Any, kind: str) -> list[tuple[str, Any]] | None:
    """The named arrays of a list-valued slot, or None for a single array."""
    is_sequence = isinstance(value, list | tuple)
    if is_sequence and value and all(map(_is_pair, value)):
        names = [name for name, _ in value]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two arrays of the {kind} slot {slot.name!r} are named {twice[0]!r}")
        return [(name, member) for name, member in value]
    if not slot.is_list:
        return None
    if not is_sequence or _is_pair(value) or any(map(_is_pair, value)):
        raise TypeError(
            f"{kind} slot {slot.name!r} is a list: give it (name, array) tuples, as in "
            f'[("x0", a), ("x1", b)], not {"a mix of forms" if is_sequence else "a bare array"}'
        )
    return [(f"{slot.name}[{i}]", member) for i, member in enumerate(value)]


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _inner_names(op: Op, outputs: Any) -> dict[str, tuple[str, ...]]:
    given = {} if outputs is None else _by_slot(op, outputs, op.outputs, "output")
    members = {
        s.name: _members(s, given[s.name], "output") for s in op.outputs if given.get(s.name) is not None
    }
    return {slot: tuple(name for name, _ in pairs) for slot, pairs in members.items() if pairs}


def _cast(arrays: Arrays, exact: set[str], untyped: set[str], dtype: DType | None) -> Arrays:
    """The inputs that the test's dtype changes. Python numbers have no dtype of their own, and follow."""
    floating = {n: a for n, a in arrays.items() if dtypes.is_floating(a.dtype) and n not in exact}
    typed = [array.dtype for name, array in floating.items() if name not in untyped]
    if not floating:
        return {}
    leader = typed[0] if typed else next(iter(floating.values())).dtype
    target = dtype if dtype is not None and dtypes.is_floating(dtype) else leader
    cast = {}
    for name, array in floating.items():
        follows = array.dtype == leader and name not in untyped and array.dtype.kind != "c"
        wanted = (
            target
            if follows or (not typed and target.kind == "c")
            else dtypes.with_precision(array.dtype, target)
        )
        if (array.dtype == leader or name in untyped) and array.dtype != wanted:
            with np.errstate(all="ignore"):
                cast[name] = array.astype(wanted)
                overflowed = np.isfinite(array) & ~np.isfinite(cast[name])
            if overflowed.any():
                raise ValueError(
                    f"input {name!r} overflows when cast to {wanted}: "
                    f"it holds {array[overflowed][0].item():.6g}, "
                    f"and the largest {wanted} is {dtypes.largest(wanted):.6g}"
                )
    return cast


def _infer(arrays: Arrays, exact: set[str]) -> DType:
    ranked = sorted(arrays, key=lambda name: (name in exact, not dtypes.is_floating(arrays[name].dtype)))
    return arrays[ranked[0]].dtype if ranked else dtypes.FLOAT64


def _listing(slots: Iterable[Slot]) -> str:
    return ", ".join(map(str, slots))
