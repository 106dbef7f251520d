"""What can be told by inspection: the framework of a function or a tensor, its parameters or its layout."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np

from optest.backends.adapter import Adapter, adapter_for
from optest.core.memory import Layouts, MemoryLayout
from optest.core.op import FRAMEWORKS, Framework, Op

_PACKAGES: dict[str, Framework] = {name: name for name in FRAMEWORKS}
_PACKAGES |= {"jaxlib": "jax", "scipy": "numpy"}
_DEPTH = 4  # a lambda, the helper that it calls, a class and its method


def home_of(value: Any) -> Framework | None:
    """The framework that defines a module, function, class or object."""
    if isinstance(value, Op):
        return "numpy"
    if inspect.ismodule(value):
        modules = [value.__name__]
    else:
        owner = getattr(value, "__objclass__", value)
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        modules = [getattr(item, "__module__", "") for item in (value, *classes)]
    roots = (module.partition(".")[0] for module in modules if isinstance(module, str))
    return next((_PACKAGES[root] for root in roots if root in _PACKAGES), None)


def adapter_of_tensor(value: Any) -> Adapter | None:
    """The adapter of the framework whose tensor ``value`` is."""
    home = None if isinstance(value, np.ndarray) else home_of(type(value))
    adapter = adapter_for(home) if home and home != "numpy" else None
    return adapter if adapter and adapter.is_tensor(value) else None


def layouts_of(values: Mapping[str, Any]) -> Layouts:
    """Of the arrays and tensors among ``values`` that are not laid out as new ones would be."""
    layouts = {}
    for name, value in values.items():
        adapter = adapter_of_tensor(value)
        layout = (
            MemoryLayout.of(value) if isinstance(value, np.ndarray) else adapter and adapter.layout_of(value)
        )
        if layout and not layout.is_plain:
            layouts[name] = layout
    return layouts


def other_framework(theirs: str | None, ours: str) -> str:
    """The error text for a reference that is written in another framework than the kernel."""
    return (
        f"it works on {theirs or 'other'} arrays, but the kernel on {ours} ones; write both in one framework"
    )


def is_native(function: Any) -> bool:
    """True for a framework's own function, and false for a user's, even under ``jax.jit``."""
    written = inspect.unwrap(_written(function))
    return not isinstance(written, Op) and home_of(written) is not None


def signature_of(function: Any) -> inspect.Signature | None:
    """The parameters that a caller fills: for a module or an ``apply``, those of its ``forward``."""
    try:
        signature = inspect.signature(written := _written(function))
    except (TypeError, ValueError):
        return None
    parameters = list(signature.parameters.values())
    # Forward's first parameter is the context, unless the class sets that up apart.
    if written is not function and _is_apply(function):
        setup = getattr(function.__self__, "setup_context", None)
        if setup is None or home_of(setup):
            return signature.replace(parameters=parameters[1:])
    return signature


def _written(function: Any) -> Any:
    if _is_apply(function):
        return function.__self__.forward
    return getattr(function, "forward", function) if home_of(function) else function


def _is_apply(function: Any) -> bool:
    """True for ``apply`` of a ``torch.autograd.Function`` or a ``paddle.autograd.PyLayer``."""
    owner = getattr(function, "__self__", None)
    return isinstance(owner, type) and hasattr(owner, "forward") and function.__name__ == "apply"


def framework_of(function: Any, *, guess: bool = True) -> Framework | None:
    """The framework that ``function`` is from or uses; as a ``guess``, one that its module imports."""
    if home := home_of(function.__self__ if _is_apply(function) else function):
        return home
    used = set(_used(function, _DEPTH))
    # NumPy is often a helper beside a framework, and nearly every test module imports it.
    frameworks = used - {"numpy"} or used
    if guess and not frameworks:
        namespace = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
        homes = {home_of(value) for value in namespace.values() if inspect.ismodule(value)}
        frameworks = {home for home in homes if home and home != "numpy"}
    return frameworks.pop() if len(frameworks) == 1 else None


def _used(value: Any, depth: int, names: frozenset[str] = frozenset()) -> Iterator[Framework]:
    """The frameworks of all that ``value`` refers to. ``names`` are attributes that may be read."""
    if home := home_of(value):
        yield home
        return
    if not depth:
        return
    if inspect.isfunction(value):
        names = frozenset(_names(value.__code__))
        yield from (_PACKAGES[root] for name in names if (root := name.partition(".")[0]) in _PACKAGES)
        parts = [value.__globals__[name] for name in names if name in value.__globals__]
        parts += [*(value.__defaults__ or ()), *_closure(value)]
    elif isinstance(value, functools.partial):
        parts = [value.func]
    elif inspect.ismethod(value):
        parts = [value.__func__]
    else:
        parts = [inspect.getattr_static(value, name, None) for name in (*names, "__call__", "__wrapped__")]
    for part in parts:
        if part is not None:
            yield from _used(part, depth - 1, names)


def _names(code: CodeType) -> Iterator[str]:
    """The globals, attributes and imported modules that the code names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _closure(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
