"""Take the arrays out of nested containers, and put others in their place."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

Build: TypeAlias = Callable[[Mapping[str, Any]], Any]
_Node: TypeAlias = tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]]


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Everything in ``value`` that is no container, with a path such as ``x[0]['a']``."""
    node = _open(value)
    if node is None:
        yield path, value
    else:
        for step, child in node[0]:
            yield from leaves(child, path + step)


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """``value`` with ``function`` applied to everything in it that is no container."""
    node = _open(value)
    return function(value) if node is None else node[1]([mapped(child, function) for _, child in node[0]])


def template(value: Any, path: str, names: Mapping[str, str]) -> Build:
    """A function that rebuilds ``value`` from named leaves. Those whose path is not in ``names`` stay."""
    return _template(value, path, names) or (lambda named: value)


def _template(value: Any, path: str, names: Mapping[str, str]) -> Build | None:
    node = _open(value)
    if node is None:
        name = names.get(path)
        return None if name is None else lambda named: named[name]
    children, rebuild = node
    parts = [(_template(child, path + step, names), child) for step, child in children]
    if not any(build for build, _ in parts):
        return None
    return lambda named: rebuild([build(named) if build else child for build, child in parts])


def _open(value: Any) -> _Node | None:
    """A container's children, and how to make a like one of other children."""
    if isinstance(value, tuple | list):
        make = getattr(value, "_make", type(value))
        return [(f"[{i}]", child) for i, child in enumerate(value)], make
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", child) for key, child in value.items()], lambda new: _mapping(value, new)
    if node := _open_pytree(value):
        return node
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return [(f".{name}", getattr(value, name)) for name in names], lambda new: _record(value, names, new)
    return None


def is_pytree(value: Any) -> bool:
    """Whether it is a container that is registered with JAX."""
    util = sys.modules.get("jax.tree_util")
    return util is not None and value is not None and not util.all_leaves([value])


def _open_pytree(value: Any) -> _Node | None:
    if not is_pytree(value):
        return None
    util = sys.modules["jax.tree_util"]
    children, structure = util.tree_flatten_with_path(value)
    return [(util.keystr(path), child) for path, child in children], structure.unflatten


def _mapping(like: Any, values: list[Any]) -> Any:
    items = dict(zip(like, values, strict=True))
    if not isinstance(like, dict):
        return type(like)(items)
    made = copy.copy(like)
    for key, value in items.items():
        made[key] = value
    return made


def _record(like: Any, names: list[str], values: list[Any]) -> Any:
    made = copy.copy(like)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(made, name, value)
    return made
