"""A callable JAX pytree, such as an Equinox module, whose arrays are its parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any

from optest.backends import trees
from optest.core.op import Function

__unittest = True

_ROOT = "self"


def parameters_of(fn: Function | None) -> dict[str, Any]:
    """By path, the leaves of the pytree that is called, or whose method is."""
    if trees.is_pytree(fn):
        return dict(trees.leaves(fn, _ROOT))
    if isinstance(fn, functools.partial):
        return parameters_of(fn.func)
    return parameters_of(fn.__self__) if inspect.ismethod(fn) else {}  # type: ignore[arg-type]


def rebuilder(fn: Function, names: Mapping[str, str]) -> trees.Build:
    """A function from named tensors to ``fn`` with those as its parameters. ``names`` are by path."""
    if not names:
        return lambda named: fn
    if trees.is_pytree(fn):
        return trees.template(fn, _ROOT, names)
    if isinstance(fn, functools.partial):
        inner = rebuilder(fn.func, names)
        return lambda named: functools.partial(inner(named), *fn.args, **fn.keywords)
    assert inspect.ismethod(fn)
    owner = rebuilder(fn.__self__, names)  # type: ignore[arg-type]
    return lambda named: MethodType(fn.__func__, owner(named))
