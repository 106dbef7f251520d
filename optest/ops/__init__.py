"""The built-in ops, one module a family."""

from importlib import import_module
from pkgutil import iter_modules
from types import MappingProxyType

from optest.core.op import Op

_FAMILIES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
BUILTINS = MappingProxyType(
    {op.name: op for family in _FAMILIES for op in vars(family).values() if isinstance(op, Op)}
)


def is_builtin(op: Op) -> bool:
    """False also for a user's op that has a built-in's name."""
    return BUILTINS.get(op.name) is op
