"""A NumPy function and its hand-written backward, on the arguments of one call."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from optest.backends import trees
from optest.backends.arguments import Arguments, Bound, differentiable, is_floating_host_value
from optest.backends.attributes import in_classes
from optest.backends.detect import home_of, layouts_of, other_framework
from optest.backends.random_state import redrawn, rewound
from optest.core.dtypes import Array, as_dtype, is_floating
from optest.core.errors import ContractError
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Kernel
from optest.core.op import OWN_KERNEL, REQUIRED, Function, Parameters

__unittest = True


def bind_numpy(
    arguments: Arguments,
    backward: Function | None,
    wanted: Sequence[str] | None,
    *,
    dense: bool = False,
    is_compared: bool = False,
) -> Bound:
    """``backward`` is called as an op's is: positional arguments are inputs, and keywords are attrs.

    A number is an input only if it is ``wanted``. With ``dense``, the arrays' layouts are not kept.
    """
    given = _given(arguments, wanted or ())
    inputs = {path: np.array(v, as_dtype(np.asarray(v).dtype), order="C") for path, v in given.items()}
    floating = [name for name, array in inputs.items() if is_floating(array.dtype)]
    checked = tuple(differentiable(inputs) if wanted is None else wanted)
    optional = frozenset(checked if wanted is None else ())
    returned: dict[str, Any] = {}  # the first gradient of each argument that is not checked
    kernel = numpy_kernel(OWN_KERNEL, arguments, arguments.fn, backward, inputs, is_compared=is_compared)
    run_backward, not_kept = kernel.backward, kernel.weaknesses

    def watched(douts: Arrays, outs: Arrays, named: Arrays) -> dict[str, Array | None]:
        assert run_backward
        gradients = run_backward(douts, outs, named)
        for path in gradients.keys() - {*checked, *returned} if wanted is None else ():
            returned[path] = gradients[path]
        return gradients

    def numbers() -> list[str]:
        leaves = ((path, leaf) for path, leaf in arguments.leaves.items() if path not in inputs)
        return [
            path for path, leaf in leaves if returned.get(path) is not None and is_floating_host_value(leaf)
        ]

    def weaknesses() -> list[str]:
        others = {path: gradient for path, gradient in returned.items() if path not in numbers()}
        return [*not_kept(), *_unchecked(others, floating)]

    layouts = {} if dense else layouts_of(given)
    kernel = replace(kernel, backward=run_backward and watched, weaknesses=weaknesses, layouts=layouts)
    return Bound(kernel, inputs, checked, optional=optional, left_out=numbers)


def numpy_kernel(
    name: str,
    arguments: Arguments,
    fn: Function,
    backward: Function | None,
    inputs: Collection[str],
    *,
    is_compared: bool,
) -> Kernel:
    """``fn`` on the ``inputs`` among ``arguments``, which may be another function's.

    If it ``is_compared``, Python's integers and booleans are outputs too.
    """
    arguments = arguments.given_to(fn)
    count, slots, given = len(arguments.positional), _slots(arguments), _given(arguments, inputs)
    fill = arguments.filler({path: path for path in given})
    nest: list[trees.Build] = []  # how forward nests its outputs
    unseen: list[str] = []  # the constants in which a reference leaves a result

    def run_forward(named: Arrays, draw: int = 0) -> Arrays:
        with rewound(arguments.generators):
            args, kwargs = redrawn(fill(named), draw)
            returned = fn(*args, **kwargs)
        arguments.constants.check_guards("forward")
        leaves, kinds = dict(trees.leaves(returned, arguments.out)), np.ndarray | np.generic | float | complex
        outputs = {path: value for path, value in leaves.items() if isinstance(value, kinds)}
        for path in leaves.keys() - outputs.keys() if fn is not arguments.fn else ():
            if hasattr(leaves[path], "shape"):
                raise ContractError(other_framework(home_of(type(leaves[path])), "numpy"))
        if not nest:
            nest.append(trees.template(returned, arguments.out, {name: name for name in outputs}))
            unseen.extend(arguments.constants.written(outputs.values()) if fn is not arguments.fn else ())
        if is_compared:
            outputs = {path: value for path, value in leaves.items() if isinstance(value, kinds | int)}
        return {name: np.asanyarray(value) for name, value in outputs.items()}

    def weaknesses() -> list[str]:
        advice = "pass it among args to compare that too, or else let the reference work on a copy"
        return [f"the reference writes into {path}, which was not compared; {advice}" for path in unseen]

    kernel = Kernel(name, run_forward, None, may_omit=True, reseeded=lambda n: partial(run_forward, draw=n))
    if name != OWN_KERNEL:  # a reference, whose inputs' classes are the kernel's concern
        return replace(in_classes(kernel, given), weaknesses=weaknesses)
    if backward is None:
        return in_classes(kernel, given)
    defaults = {n: value for n, value in Parameters.of(fn, count).attrs.items() if value is not REQUIRED}
    attrs = Parameters.of(backward, count + 2).pick(defaults | arguments.keywords)

    def run_backward(douts: Arrays, outs: Arrays, named: Arrays) -> dict[str, Array | None]:
        with rewound(arguments.generators):
            returned = backward(nest[0](douts), nest[0](outs), *fill(named)[0], **attrs)
        arguments.constants.check_guards("backward")
        gradients = _gradients(returned, arguments, slots)
        for path, number in given.items():
            if not _is_array(number) and gradients.get(path) is not None:  # no dtype is due for a number
                gradients[path] = np.asarray(gradients[path], np.asarray(named[path]).dtype)
        return gradients

    return in_classes(replace(kernel, backward=run_backward), given)


def _given(arguments: Arguments, wanted: Collection[str]) -> dict[str, Any]:
    """The positional arrays, and the numbers that are ``wanted``."""
    leaves = (leaf for name, root in arguments.positional for leaf in trees.leaves(root, name))
    return {path: v for path, v in leaves if _is_array(v) or (path in wanted and is_floating_host_value(v))}


def _unchecked(gradients: dict[str, Any], floating: Collection[str]) -> Iterator[str]:
    """The weaknesses of ``gradients`` that nothing was compared with. Zeros stand for none."""
    for path in sorted(gradients):
        is_zero = False
        with tolerated():
            is_zero = not np.any(gradients[path])
        if not is_zero:
            advice = "name it in inputs_to_check" if path in floating else "pass it as a floating array"
            yield f"backward returns a gradient for {path}, which was not checked; {advice}, or return None"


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
            # An entry for an argument that holds no array may have any nesting.
            given = (path for name in holders for path, value in entries[name].items() if value is not None)
            if all(path in arguments.leaves for path in given):
                return {path: value for entry in entries.values() for path, value in entry.items()}
    raise ContractError(
        f"backward must return a tuple with one entry for each of {', '.join(every)}, "
        "nested as that argument is, and None where there is no gradient"
    )
