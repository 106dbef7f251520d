"""Keeps ``torch.compile`` compiling through a check's dtypes and layouts, and for the user afterwards.

Past its limit of recompilations it runs the eager code for good, and only logs that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, TypeVar

import torch

from optest.backends.adapter import Notes
from optest.core.fatal import describe, is_fatal

__unittest = True

T = TypeVar("T")
# More compilations than any check needs.
_LIMIT = 2**16
# Each setting under the names that it has had.
_LIMITS = ("recompile_limit", "cache_size_limit")
_TOTALS = ("accumulated_recompile_limit", "accumulated_cache_size_limit")
_LOUD = ("fail_on_recompile_limit_hit", "fail_on_cache_limit_hit")

_compiled: set[CodeType] = set()  # by the check that is running


def compiling(run: Callable[[], T], notes: Notes) -> T:
    """One call. It falls back to eager code only if the user's own call does, and then that is noted."""
    if "torch._dynamo" not in sys.modules:
        return run()
    dynamo, is_first = torch._dynamo, notes.mode is None
    if is_first:
        notes.mode = "compiled"
        _forget(_given_up())
    if notes.mode == "compiled":
        try:
            return _strictly(run)
        except dynamo.exc.TorchDynamoException as error:
            if is_fatal(error) or not (is_first and dynamo.config.suppress_errors):
                raise
            notes.mode = "eager"
            notes.weaknesses.append(f"torch.compile failed, so eager code was checked ({describe(error)})")
    return _with_settings(run, {})


def tidy() -> None:
    """Entries cannot be taken out one by one, so what the user had compiled of the same code goes too."""
    _forget(_compiled)
    _compiled.clear()


def _strictly(run: Callable[[], T]) -> T:
    settings = {"suppress_errors": False} | dict.fromkeys(_known(_LOUD), True)
    try:
        return _with_settings(run, settings)
    except Exception as error:
        if "LimitHit" not in type(error).__name__:
            raise
    _forget(_seen())  # the function has a limit of its own
    return _with_settings(run, settings)


def _with_settings(run: Callable[[], T], settings: dict[str, Any]) -> T:
    limits = dict.fromkeys(_known(_LIMITS) + _known(_TOTALS), _LIMIT)
    hook = torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: _compiled.add(code))
    with hook, torch._dynamo.config.patch(settings | limits):
        return run()


def _known(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if hasattr(torch._dynamo.config, name)][:1]


def _seen() -> list[CodeType]:
    return [code for weak in torch._dynamo.convert_frame.input_codes.seen if (code := weak())]


def _given_up() -> list[CodeType]:
    """The code that may have fallen back before the check."""
    config, entries = torch._dynamo.config, torch._C._dynamo.eval_frame._debug_get_cache_entry_list
    limit = getattr(config, _known(_LIMITS)[0])
    return [code for code in _seen() if config.suppress_errors or len(entries(code)) >= limit]


def _forget(codes: Iterable[CodeType]) -> None:
    for code in codes:
        torch._C._dynamo.eval_frame.reset_code(code)
        # Sizes and strides that it has seen change would be compiled as dynamic ones.
        if profile := sys.modules.get("torch._dynamo.pgo"):
            state, place = profile.get_code_state(), (code.co_name, code.co_firstlineno)
            for key in [key for key in state if (key.name, key.firstlineno) == place]:
                del state[key]
