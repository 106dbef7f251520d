"""A NumPy function and its hand-written backward, on the arguments of one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from optest.backends import state, trees
from optest.backends.arguments import Arguments, Bound
from optest.core.dtypes import Array, as_dtype, is_floating
from optest.core.errors import ContractError
from optest.core.kernel import Arrays, Kernel
from optest.core.op import OWN_KERNEL, REQUIRED, Function, Parameters

__unittest = True


def bind_numpy(arguments: Arguments, backward: Function, wanted: Sequence[str] | None) -> Bound:
    """``backward`` follows the registry: positional arguments are inputs, and keywords are attrs."""
    fn, count = arguments.fn, len(arguments.positional)
    # The arrays of each positional argument.
    slots = [
        {path: leaf for path, leaf in trees.leaves(root, name) if _is_array(leaf)}
        for name, root in arguments.positional
    ]
    inputs = {path: np.array(a, as_dtype(a.dtype), order="C") for slot in slots for path, a in slot.items()}
    fill = arguments.filler({name: name for name in inputs})
    defaults = {
        name: value for name, value in Parameters.of(fn, count).attrs.items() if value is not REQUIRED
    }
    attrs = Parameters.of(backward, count + 2).pick(defaults | arguments.keywords)
    nest: list[trees.Build] = []  # how forward nests its outputs

    def run_forward(named: Arrays) -> Arrays:
        args, kwargs = fill(named)
        with state.preserved((), arguments.generators):
            returned = fn(*args, **kwargs)
        kinds = np.ndarray | np.generic | float | complex
        outputs = {path: v for path, v in trees.leaves(returned, arguments.out) if isinstance(v, kinds)}
        if not nest:
            nest.append(trees.template(returned, arguments.out, {name: name for name in outputs}))
        return {name: np.asarray(value) for name, value in outputs.items()}

    def run_backward(douts: Arrays, outs: Arrays, named: Arrays) -> dict[str, Array | None]:
        with state.preserved((), arguments.generators):
            returned = backward(nest[0](douts), nest[0](outs), *fill(named)[0], **attrs)
        found = _gradients(returned, arguments, slots)
        # Nobody asked for these gradients by name, so None only claims that the input has no effect.
        return {
            name: np.zeros_like(named[name]) if found.get(name) is None else found[name] for name in named
        }

    checked = wanted or [name for name, array in inputs.items() if is_floating(array.dtype)]
    return Bound(Kernel(OWN_KERNEL, run_forward, run_backward), inputs, tuple(checked))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMm"


def _gradients(returned: Any, arguments: Arguments, slots: list[dict[str, Array]]) -> dict[str, Any]:
    """Backward gives an entry for each positional argument, or for each that holds arrays."""
    every = [name for name, _ in arguments.positional]
    holders = [name for name, slot in zip(every, slots, strict=True) if slot]
    if len(holders) == 1:
        paths = next(slot for slot in slots if slot).keys()
        bare = dict(trees.leaves(returned, holders[0]))
        if returned is None or bare.keys() == paths:
            return bare
    for names in (every, holders):
        if isinstance(returned, tuple | list) and len(returned) == len(names):
            entries = {name: dict(trees.leaves(e, name)) for e, name in zip(returned, names, strict=True)}
            # An entry for an argument that holds no array is ignored.
            given = (path for name in holders for path, value in entries[name].items() if value is not None)
            if all(path in arguments.leaves for path in given):
                return {path: value for entry in entries.values() for path, value in entry.items()}
    raise ContractError(
        f"backward must return a tuple with one entry for each of {', '.join(every)}, "
        "nested as that argument is, and None where there is no gradient"
    )
