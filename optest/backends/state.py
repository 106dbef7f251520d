"""Modules and generators among a function's arguments: lend them to a call, and put them back."""

from __future__ import annotations

import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from optest.backends.adapter import Adapter

# Where both torch.nn.Module and paddle.nn.Layer keep their tensors.
_TABLES = ("_parameters", "_buffers")


def module_tensors(module: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each parameter and buffer: its dotted name, the dict that holds it, and its key there."""
    for prefix, part in _parts(module):
        for table in _tables(part):
            for key, tensor in table.items():
                if tensor is not None:
                    yield f"{prefix}.{key}".lstrip("."), table, key


def module_lists(module: Any) -> list[list[Any]]:
    """Its attributes that are lists. Recurrent layers read their parameters from one."""
    return [value for _, part in _parts(module) for value in vars(part).values() if type(value) is list]


def is_generator(value: Any) -> bool:
    kinds = np.random.Generator | np.random.RandomState | random.Random
    return isinstance(value, kinds) or (type(value).__name__ == "Generator" and hasattr(value, "set_state"))


def reseeded(draw: int, value: Any) -> Any:
    """A generator or a JAX key that gives other numbers. ``preserved`` puts a generator back."""
    jax = sys.modules.get("jax")
    if jax and isinstance(value, jax.Array):
        is_raw_key = value.dtype == np.uint32 and value.shape == (2,)
        is_key = is_raw_key or (jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) and not value.shape)
        return jax.random.fold_in(value, draw) if is_key else value
    if is_generator(value) and hasattr(value, "manual_seed"):
        value.manual_seed(value.initial_seed() ^ draw)
    elif is_generator(value):
        for _ in range(draw):
            value.random()
    return value


@contextmanager
def preserved(modules: Sequence[Any], generators: Sequence[Any]) -> Iterator[None]:
    """Put back the modules' tensors and attributes, and the generators' states."""
    with ExitStack() as stack:
        for module in modules:
            for items in module_lists(module):
                stack.callback(items.__setitem__, slice(None), list(items))
            for _, part in _parts(module):
                for table in (vars(part), *_tables(part)):
                    stack.callback(_refill, table, dict(table.items()))
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                stack.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            else:
                stack.callback(generator.set_state, generator.get_state())
        yield


@contextmanager
def contents_restored(modules: Sequence[Any], adapter: Adapter) -> Iterator[None]:
    """Round a check: put back what the modules' other attributes hold, which may be a cache or a counter."""
    pending = [value for module in modules for _, part in _parts(module) for value in _own_attributes(part)]
    seen = set()
    with ExitStack() as stack:
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            if type(value) in (dict, OrderedDict, defaultdict):
                stack.callback(_refill, value, dict(value))
                pending += value.values()
            elif type(value) in (list, deque, set):
                stack.callback(_refill_collection, value, list(value))
                pending += value
            elif type(value) is tuple:
                pending += value
            elif adapter.is_tensor(value):
                stack.enter_context(adapter.values_restored(value))
        yield


def _own_attributes(part: Any) -> list[Any]:
    return [value for name, value in vars(part).items() if name not in _TABLES]


def _refill_collection(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _tables(part: Any) -> list[Any]:
    """A traced module has them only through ``__getattr__``."""
    return [getattr(part, name) for name in _TABLES]


def _parts(module: Any) -> list[tuple[str, Any]]:
    if hasattr(module, "named_sublayers"):
        return list(module.named_sublayers(include_self=True))
    return list(module.named_modules())


def _refill(table: Any, items: dict[str, Any]) -> None:
    if isinstance(table, dict):  # those of a scripted module are not
        table.clear()
    for key, value in items.items():
        table[key] = value
