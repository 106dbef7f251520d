"""A plain call's kernel and its reference, bound to the same named arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from optest.backends import trees
from optest.backends.adapter import Adapter
from optest.backends.arguments import Arguments, Bound
from optest.backends.detect import adapter_of_tensor, framework_of, home_of, is_native, other_framework
from optest.backends.framework_call import FrameworkCall
from optest.backends.numpy_call import bind_numpy, numpy_kernel
from optest.backends.updates import with_updates
from optest.checks.reference import blaming_the_reference
from optest.core.call import Call
from optest.core.dtypes import FLOAT64, DType, as_dtype
from optest.core.errors import ContractError
from optest.core.fatal import is_fatal
from optest.core.kernel import Arrays, InPlace, Kernel, Sample
from optest.core.op import Function, Op
from optest.declare.implementations import own_kernel
from optest.declare.updated import left_alone, only_the_reference, updated_by_reference

__unittest = True


def bind_pair(
    arguments: Arguments,
    adapter: Adapter | None,
    backward: Function | None,
    reference: Function | Op,
    wanted: Sequence[str] | None,
    seed: int,
    in_place: InPlace,
    *,
    dense: bool = False,
) -> tuple[Bound, Kernel, tuple[str, ...]]:
    """``wanted`` are the inputs to differentiate, or None for the default. It also gives any weaknesses."""
    framework = adapter.name if adapter else "numpy"
    if is_native(reference) and adapter and (home := home_of(reference)) not in (None, framework):
        raise TypeError(f"reference: {other_framework(home, framework)}")
    call = FrameworkCall(arguments, adapter, seed, wanted, reference, dense=dense) if adapter else None
    bound = call.bound() if call else bind_numpy(arguments, backward, wanted, dense=dense, is_compared=True)
    if isinstance(reference, Op):
        names = call.paths if call else {name: name for name in bound.inputs}
        theirs = _of_op(reference, arguments, names, bound.inputs)
        if call:  # the op's numbers are attrs, which have no gradient
            bound = replace(bound, left_out=tuple)
        return bound, theirs, tuple(_unchecked_state(call, bound, set(), in_place))
    theirs = (
        call.reference(reference, bound)
        if call
        else numpy_kernel("reference", arguments, reference, None, bound.inputs, is_compared=True)
    )
    updates = _updated(theirs, bound.inputs, reference, framework)
    changed, named = set(updates), in_place if isinstance(in_place, frozenset) else frozenset()
    weaknesses = list(_unchecked_state(call, bound, changed, in_place) if call else theirs.weaknesses())
    unsure = {name: updates[name] for name in changed - bound.held - named}
    for name in left_alone(bound.kernel, bound.inputs, unsure):
        changed.remove(name)
        weaknesses.append(only_the_reference(name, f"pass in_place={[name]}"))
    if changed:
        bound = replace(bound, kernel=with_updates(bound.kernel, sorted(changed)))
        theirs = with_updates(theirs, sorted(changed))
    return bound, theirs, tuple(weaknesses)


def bind_alone(
    arguments: Arguments, adapter: Adapter | None, function: Function | Op, seed: int
) -> tuple[Kernel, Arrays, frozenset[str]]:
    """Forward of ``function`` as a reference, the inputs, and those that modules hold. Nothing is called."""
    if adapter:
        call = FrameworkCall(arguments, adapter, seed, (), function)
        inputs, names, held = call.inputs, call.paths, call.held
    else:
        inputs, held = bind_numpy(arguments, None, ()).inputs, frozenset()
        names = {name: name for name in inputs}
    if isinstance(function, Op) and function is not arguments.fn:
        return _of_op(function, arguments, names, inputs), inputs, held
    if adapter:
        return call.bridge(function, (), is_reference=True).kernel("reference"), inputs, held
    is_compared = function is not arguments.fn
    return numpy_kernel("reference", arguments, function, None, inputs, is_compared=is_compared), inputs, held


def made_by(reference: Function, arguments: Arguments) -> tuple[Adapter | None, DType]:
    """For a call with no array, as of a table's maker: the framework and the dtype of what it returns."""
    args, kwargs = arguments.filler({})({})
    with blaming_the_reference():
        values = [value for _, value in trees.leaves(reference(*args, **kwargs), "")]
    for value in values:
        if (adapter := adapter_of_tensor(value)) or isinstance(value, np.ndarray):
            return adapter, as_dtype(value.dtype)
    raise TypeError(
        "there is no array or tensor among the arguments or the results; args is one tuple of them"
    )


def _unchecked_state(
    call: FrameworkCall | None, bound: Bound, changed: set[str], in_place: InPlace
) -> Iterator[str]:
    """Weaknesses: what the two sides hold or overwrite differently. The reference overwrites ``changed``."""
    if not call:
        return
    if replaced := ", ".join(call.replaced_buffers()):
        advice = "a constant must be the same in both, and state must be loaded into the reference"
        yield f"the reference has other values in {replaced}, and ran on the kernel's; {advice}"
    if in_place is not True and isinstance(overwritten := bound.kernel.in_place, frozenset):
        own_state = bound.held - call.found.twins.keys()
        for name in sorted(overwritten - changed - own_state - (in_place or set())):
            advice = f"if that is meant, pass in_place={[name]}"
            yield f"the kernel overwrites {name}, and the reference does not; {advice}"


def _updated(kernel: Kernel, inputs: Arrays, reference: Function, framework: str) -> Arrays:
    try:
        return updated_by_reference(kernel, inputs)
    except ContractError:
        return {}
    except Exception as error:  # the check will try other dtypes, and report it if none runs
        if is_fatal(error):
            raise
        if (home := framework_of(reference, guess=False)) not in (None, "numpy", framework):
            raise TypeError(f"reference: {other_framework(home, framework)}") from error
        return {}


def _of_op(op: Op, arguments: Arguments, names: Mapping[str, str], inputs: Arrays) -> Kernel:
    """``op`` takes the arrays in the order of its slots, and then its attrs. ``names`` are by path."""
    slots, given = op.inputs, arguments.positional
    layout: list[str | tuple[str, ...] | None] = []
    for slot, (path, value) in zip(slots, chain(given, [("", None)] * len(slots)), strict=False):
        members = [names.get(leaf) for leaf, _ in trees.leaves(value, path)]
        if value is None and slot.optional:
            layout.append(None)
        elif None in members:
            raise TypeError(f"the reference, op {op.name!r}, takes an array for {slot.name}, not {value!r}")
        else:
            layout.append(names[path] if path in names else tuple(map(str, members)))
    for path in (path for path, value in given[len(slots) :] if path in inputs and np.isscalar(value)):
        raise TypeError(f"the reference, op {op.name!r}, takes {path} as an attr, which has no gradient")
    extra = [value for _, value in given[len(slots) :]]
    if len(extra) > len(op.parameters.attrs):
        raise TypeError(f"the reference, op {op.name!r}, does not take {len(given)} arguments")
    attrs = dict(zip(op.parameters.attrs, extra, strict=False)) | arguments.given_to(op).keywords
    call = Call(op, op.bind_attrs(attrs), tuple(layout), Sample(op.name, inputs, FLOAT64, 0), {})
    return replace(own_kernel(call), name="reference", may_omit=True, by_position=True)
