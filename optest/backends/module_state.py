"""What a PyTorch module or a Paddle layer holds, and putting that back after a call or a check."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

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


@contextmanager
def tensors_restored(modules: Sequence[Any]) -> Iterator[None]:
    """Round a call: put back the modules' tensors and attributes."""
    with ExitStack() as stack:
        for module in modules:
            for items in module_lists(module):
                stack.callback(items.__setitem__, slice(None), list(items))
            for _, part in _parts(module):
                for table in (vars(part), *_tables(part)):
                    stack.callback(_refill, table, dict(table.items()))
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
