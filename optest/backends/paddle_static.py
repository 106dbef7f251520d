"""Gives a check its own ``to_static`` programs, as one keeps the parameters that it was traced with."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from paddle.jit.dy2static.program_translator import ProgramCache, StaticFunction
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

__unittest = True

_PROGRAMS = "_program_cache"


@dataclass
class Workspace:
    """For the calls that have the same dtypes and want the same gradients."""

    # What layers are lent in place of their own tensors, by the identity of those. Each call refills them.
    stand_ins: dict[int, Any] = field(default_factory=dict)
    programs: dict[Any, Any] = field(default_factory=dict)  # by static function
    translations: dict[str, Any] = field(default_factory=lambda: {"cache": {}, "compile_time_stats": {}})


_workspaces: dict[Hashable, Workspace] = {}


@contextmanager
def workspace(key: Hashable) -> Iterator[Workspace]:
    space = _workspaces.setdefault(key, Workspace())

    def programs(function: Any) -> Any:
        return space.programs.get(function) or space.programs.setdefault(function, ProgramCache())

    # On the class, since a static function may be called from anywhere inside the user's.
    private = property(programs, lambda function, cache: vars(function).update({_PROGRAMS: cache}))
    with ExitStack() as stack:
        if outer := vars(StaticFunction).get(_PROGRAMS):
            stack.callback(setattr, StaticFunction, _PROGRAMS, outer)
        else:
            stack.callback(delattr, StaticFunction, _PROGRAMS)
        setattr(StaticFunction, _PROGRAMS, private)
        shared = vars(OpcodeExecutorCache())
        for name in space.translations.keys() & shared.keys():
            stack.callback(shared.__setitem__, name, shared[name])
            shared[name] = space.translations[name]
        yield space


def tidy() -> None:
    _workspaces.clear()
