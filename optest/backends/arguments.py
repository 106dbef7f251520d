"""The arguments of a plain call ``fn(*args, **kwargs)``, with their arrays taken out and named."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optest.backends import trees
from optest.backends.adapter import adapter_for
from optest.backends.constants import Constants
from optest.backends.detect import home_of, signature_of
from optest.backends.random_state import is_generator
from optest.core.dtypes import FLOAT8S, KNOWN, is_floating, native
from optest.core.kernel import Arrays, Kernel
from optest.core.op import Function

__unittest = True


@dataclass(frozen=True)
class Bound:
    """A call as a kernel, with its data."""

    kernel: Kernel
    inputs: Arrays
    checked: tuple[str, ...]
    outputs: tuple[str, ...] | None = None  # those that have a gradient, if not every floating one
    optional: frozenset[str] = frozenset()  # checked inputs that nobody asked a gradient for
    held: frozenset[str] = frozenset()  # the inputs that modules hold
    # What is checked only if it turns out to have a gradient, such as a number. Asked after the check.
    left_out: Callable[[], Collection[str]] = tuple
    # False if no derivative rule in it is the user's.
    has_own_rules: Callable[[], bool] = lambda: True


class Arguments:
    """Paths start at the parameters' names: ``x``, ``weights[0]``, ``batch['image']``."""

    def __init__(self, fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.constants = Constants({})
        self.fn = fn
        self.positional = list(zip(_parameter_names(fn, args, kwargs), args, strict=True))
        self.keywords = dict(kwargs)
        roots = [*self.positional, *kwargs.items()]
        self.leaves = dict(leaf for path, root in roots for leaf in trees.leaves(root, path))
        self.generators = [value for value in self.leaves.values() if is_generator(value)]
        self.out = "result" if any(path == "out" for path, _ in roots) else "out"

    def with_constants(self, *, positional: bool) -> Arguments:
        """With copies of the NumPy arrays among the keywords, and among the ``positional`` ones too."""
        roots = [*(self.positional if positional else ()), *self.keywords.items()]
        return self._with(Constants(dict(leaf for path, root in roots for leaf in trees.leaves(root, path))))

    def given_to(self, function: Function) -> Arguments:
        """A reference gets constants of its own: what it writes there must not pass for the kernel's work."""
        return self if function is self.fn else self._with(Constants(self.constants.leaves))

    def _with(self, constants: Constants) -> Arguments:
        args, kwargs = self.filler({path: path for path in constants.copies})(constants.copies)
        made = Arguments(self.fn, args, kwargs)
        made.constants = constants
        return made

    def filler(
        self, names: Mapping[str, str]
    ) -> Callable[[Mapping[str, Any]], tuple[list[Any], dict[str, Any]]]:
        """A function from named arrays to ``args`` and ``kwargs``. ``names`` has the name at each path."""
        args = [trees.template(root, path, names) for path, root in self.positional]
        kwargs = {path: trees.template(root, path, names) for path, root in self.keywords.items()}
        return lambda named: (
            [build(named) for build in args],
            {k: build(named) for k, build in kwargs.items()},
        )


def differentiable(inputs: Arrays) -> list[str]:
    """The floating inputs. One in float8 beside wider ones is a quantised operand, which has no gradient."""
    floating = [name for name, array in inputs.items() if is_floating(array.dtype)]
    return [name for name in floating if inputs[name].dtype not in FLOAT8S] or floating


def is_floating_host_value(value: Any) -> bool:
    """True for a floating number or NumPy array."""
    if isinstance(value, np.ndarray | np.generic):
        return native(value.dtype) in KNOWN and is_floating(native(value.dtype))
    return isinstance(value, float | complex)


def _parameter_names(fn: Function, args: Sequence[Any], taken: Mapping[str, Any]) -> list[str]:
    signature, count = signature_of(fn) or _overload(fn, args), len(args)
    names, rest = [], "args"
    for parameter in signature.parameters.values() if signature else ():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name + "_" * (parameter.name in taken))
        elif parameter.kind is parameter.VAR_POSITIONAL:
            rest = parameter.name
    rest += "_" * (rest in names or rest in taken)
    return names[:count] + [f"{rest}[{i}]" for i in range(count - len(names))]


def _overload(fn: Function, args: Sequence[Any]) -> inspect.Signature | None:
    """The overload of a PyTorch operator that has tensors where ``args`` does."""
    if home_of(fn) != "torch":
        return None
    adapter = adapter_for("torch")
    for signature in adapter.signatures(fn):
        kinds = [p.annotation for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        pairs = zip(kinds, args, strict=False)
        if len(kinds) >= len(args) and all("Tensor" in kind for kind, arg in pairs if adapter.is_tensor(arg)):
            return signature
    return None
