"""A NumPy function and its hand-written backward, on the arguments of one call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from optest.backends import state, trees
from optest.backends.arguments import Arguments, Bound
from optest.backends.detect import home_of, other_framework
from optest.core.dtypes import FLOAT8S, Array, as_dtype, is_floating
from optest.core.errors import ContractError
from optest.core.kernel import Arrays, Kernel
from optest.core.op import OWN_KERNEL, REQUIRED, Function, Parameters

__unittest = True


def bind_numpy(arguments: Arguments, backward: Function | None, wanted: Sequence[str] | None) -> Bound:
    """``backward`` follows the registry: positional arguments are inputs, and keywords are attrs."""
    inputs = {
        path: np.array(array, as_dtype(array.dtype), order="C")
        for slot in _slots(arguments)
        for path, array in slot.items()
    }
    floating = [name for name, array in inputs.items() if is_floating(array.dtype)]
    # A float8 argument beside others is a quantised operand.
    asking = [name for name in floating if inputs[name].dtype not in FLOAT8S] or floating
    checked, optional = (asking, asking) if wanted is None else (list(wanted), [])
    kernel = numpy_kernel(OWN_KERNEL, arguments, arguments.fn, backward)
    return Bound(kernel, inputs, tuple(checked), optional=frozenset(optional))


def numpy_kernel(name: str, arguments: Arguments, fn: Function, backward: Function | None) -> Kernel:
    """``fn`` on the arrays of ``arguments``, which may be another function's."""
    count, slots = len(arguments.positional), _slots(arguments)
    fill = arguments.filler({path: path for slot in slots for path in slot})
    nest: list[trees.Build] = []  # how forward nests its outputs

    def run_forward(named: Arrays, draw: int = 0) -> Arrays:
        with state.preserved((), arguments.generators):
            args, kwargs = trees.mapped(fill(named), partial(state.reseeded, draw)) if draw else fill(named)
            returned = fn(*args, **kwargs)
        leaves, kinds = dict(trees.leaves(returned, arguments.out)), np.ndarray | np.generic | float | complex
        outputs = {path: value for path, value in leaves.items() if isinstance(value, kinds)}
        for path in leaves.keys() - outputs.keys() if fn is not arguments.fn else ():
            if hasattr(leaves[path], "shape"):
                raise ContractError(other_framework(home_of(type(leaves[path])), "numpy"))
        if not nest:
            nest.append(trees.template(returned, arguments.out, {name: name for name in outputs}))
        return {name: np.asarray(value) for name, value in outputs.items()}

    kernel = Kernel(name, run_forward, None, may_omit=True, reseeded=lambda n: partial(run_forward, draw=n))
    if backward is None:
        return kernel
    defaults = {n: value for n, value in Parameters.of(fn, count).attrs.items() if value is not REQUIRED}
    attrs = Parameters.of(backward, count + 2).pick(defaults | arguments.keywords)

    def run_backward(douts: Arrays, outs: Arrays, named: Arrays) -> dict[str, Array | None]:
        with state.preserved((), arguments.generators):
            returned = backward(nest[0](douts), nest[0](outs), *fill(named)[0], **attrs)
        return _gradients(returned, arguments, slots)

    return replace(kernel, backward=run_backward)


def _slots(arguments: Arguments) -> list[dict[str, Array]]:
    """The arrays of each positional argument."""
    return [
        {path: leaf for path, leaf in trees.leaves(root, name) if _is_array(leaf)}
        for name, root in arguments.positional
    ]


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
