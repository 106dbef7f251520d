"""A test's arrays, sorted into the op's slots and cast, with a clear error for whatever is wrong."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from optest.backends import device_of, trees
from optest.backends.detect import adapter_of_tensor, layouts_of
from optest.core import dtypes
from optest.core.call import Call
from optest.core.dtypes import Array, DType
from optest.core.errors import unknown
from optest.core.fatal import is_fatal
from optest.core.kernel import Arrays, Sample
from optest.core.op import Framework, Op, Slot
from optest.core.precision import precision_of
from optest.declare.bits import Decode
from optest.ops import is_builtin

Side: TypeAlias = Literal["input", "output"]


def bind(
    op: Op, inputs: Any, attrs: Any, dtype: DType | None, seed: int, outputs: Any, decode: Decode
) -> Call:
    given = _by_slot(op, inputs, op.inputs, "input")
    arrays: Arrays = {}
    written: dict[str, Any] = {}
    layout: list[str | tuple[str, ...] | None] = []
    exact, untyped, from_bits = set(), set(), set()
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
        if members and not slot.is_list and is_builtin(op):
            raise TypeError(f"input slot {slot.name!r} of op {op.name!r} takes one array, not a list of them")
        layout.append(slot.name if members is None else tuple(name for name, _ in members))
        for name, member in members or [(slot.name, value)]:
            if name in arrays:
                raise ValueError(f"two inputs of op {op.name!r} are named {name!r}")
            declared, written[name] = as_array(member, f"input {name!r}"), member
            arrays[name] = decode(slot.name, declared)
            if arrays[name].dtype != declared.dtype:
                from_bits.add(name)
            if slot.name in op.exact:
                exact.add(name)
            elif isinstance(member, float | complex | list | tuple) and not isinstance(member, np.generic):
                untyped.add(name)
    if not isinstance(attrs, Mapping | None):
        raise TypeError(f"attrs must be a dict, not {type(attrs).__name__}")
    cast = _cast(arrays, exact, untyped, dtype)
    # Bits are made by truncation, most often after the expected values were computed.
    originals = {name: array for name, array in arrays.items() if name in cast or name in from_bits}
    arrays.update(cast)
    sample = Sample(op.name, arrays, _infer(arrays, exact), seed, frozenset(exact), originals)
    inner_names = _inner_names(op, outputs)
    return Call(
        op, op.bind_attrs(attrs or {}), tuple(layout), sample, inner_names, written, layouts_of(written)
    )


def as_array(value: Any, what: str) -> Array:
    """A native, C-ordered array that cannot be written to. The user's own array is never touched."""
    if is_sequence_tensor(value):
        raise TypeError(f"{what} is a sequence tensor, (array, lod), which needs a python_api of Paddle's")
    try:
        adapter = adapter_of_tensor(value)
        array = np.asarray(adapter.to_numpy(value) if adapter else value)
    except (ValueError, TypeError, RuntimeError) as error:
        if is_fatal(error):
            raise
        raise TypeError(f"{what} is not an array, a number or a regular list of numbers: {error}") from None
    native = dtypes.native(array.dtype)
    if native not in dtypes.KNOWN:
        raise TypeError(
            f"{what} must hold numbers of a supported dtype, not {array.dtype} ({type(value).__name__})"
        )
    array = np.asarray(array, native, order="C").view()
    array.flags.writeable = False
    return array


def home(inputs: Any) -> tuple[Framework, str] | None:
    """The framework and the device of the first tensor among a test's inputs."""
    for _, value in trees.leaves(inputs, ""):
        if adapter := adapter_of_tensor(value):
            return adapter.name, device_of(adapter.place_of(value))
    return None


def expected_outputs(op: Op, outputs: Any, skipped: frozenset[str], decode: Decode) -> Arrays:
    expected = {}
    given = {} if outputs is None else _by_slot(op, outputs, op.outputs, "output")
    for slot in op.outputs:
        if (value := given.get(slot.name)) is not None and slot.name not in skipped:
            for name, member in _members(slot, value, "output") or [(slot.name, value)]:
                expected[name] = decode(slot.name, as_array(member, f"output {name!r}"))
    return expected


def user_arrays(values: Any, names: Iterable[str], what: str, decode: Decode) -> Arrays | None:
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


def _by_slot(op: Op, given: Any, slots: Iterable[Slot], side: Side) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{side}s must be a dict from slot name to array, not {type(given).__name__}")
    names, found = [slot.name for slot in slots], {}
    for key, value in given.items():
        name = key if key in names else op.aliases.get(key)
        if name not in names:
            raise ValueError(unknown(f"{side} slot", key, names, f"of op {op.name!r}"))
        if name in found:
            raise ValueError(f"{side} slot {name!r} of op {op.name!r} is given twice, once as {key!r}")
        found[name] = value
    return found


def _members(slot: Slot, value: Any, side: Side) -> list[tuple[str, Any]] | None:
    """The named arrays of a list-valued slot, or None for a single array."""
    is_sequence = isinstance(value, list | tuple)
    if is_named_list(value):
        names = [name for name, _ in value]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two arrays of the {side} slot {slot.name!r} are named {twice[0]!r}")
        return [(name, member) for name, member in value]
    if not slot.is_list:
        return None
    if not is_sequence or _is_pair(value) or any(map(_is_pair, value)):
        raise TypeError(
            f"{side} slot {slot.name!r} is a list: give it (name, array) tuples, as in "
            f'[("x0", a), ("x1", b)], not {"a mix of forms" if is_sequence else "a bare array"}'
        )
    return [(f"{slot.name}[{i}]", member) for i, member in enumerate(value)]


def is_named_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_pair, value))


def is_sequence_tensor(value: Any) -> bool:
    array, lod = value if isinstance(value, tuple) and len(value) == 2 else (None, None)
    return isinstance(array, np.ndarray) and isinstance(lod, list) and all(isinstance(x, list) for x in lod)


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
        follows |= not typed and target.kind == "c"
        wanted = target if follows else dtypes.with_precision(array.dtype, target)
        if (array.dtype == leader or name in untyped) and array.dtype != wanted:
            with np.errstate(all="ignore"):
                cast[name] = array.astype(wanted)
                overflowed = np.isfinite(array) & ~np.isfinite(cast[name])
            if overflowed.any():
                raise ValueError(
                    f"input {name!r} overflows when cast to {wanted}: "
                    f"it holds {array[overflowed][0].item():.6g}, "
                    f"and the largest {wanted} is {precision_of(wanted).largest:.6g}"
                )
    return cast


def _infer(arrays: Arrays, exact: set[str]) -> DType:
    ranked = sorted(arrays, key=lambda name: (name in exact, not dtypes.is_floating(arrays[name].dtype)))
    return arrays[ranked[0]].dtype if ranked else dtypes.FLOAT64


def _listing(slots: Iterable[Slot]) -> str:
    return ", ".join(map(str, slots))
