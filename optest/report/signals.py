"""Results into the signals that a test runner sees: an exception, a warning, or nothing."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from types import FrameType
from typing import ParamSpec, TypeVar

from optest.core import progress
from optest.core.errors import CheckError, WeakCheckWarning, keyword_error
from optest.core.kernel import Arrays
from optest.core.plan import Origin
from optest.core.result import Result, TensorError, extended
from optest.core.turns import turn
from optest.report import journal
from optest.report.text import failure_text, weakness_text

__unittest = True
__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_KERNELS = "optest.core.runner"


def conclude(results: Sequence[Result], inputs: Arrays, origin: Origin) -> Result:
    """Raise one error for all failures, or warn of each weakness. Gives the results summed up."""
    progress.erase()
    failed = any(result.failure for result in results)
    error = CheckError(failure_text(results, inputs, origin)) if failed else None
    weak = [WeakCheckWarning(weakness_text(r, origin)) if r.weaknesses else None for r in results]
    for result, warning in zip(results, weak, strict=True):
        journal.record(journal.Entry(result, error if result.failure else warning))
    if error:
        raise error
    for warning in filter(None, weak):
        _warn(warning)
    return _summary(results)


def without_own_frames(method: Callable[P, T]) -> Callable[P, T]:
    """Makes ``method`` a door, which one thread passes at a time.

    A failed check's traceback ends in the user's test, and a kernel's goes from there to the kernel.
    """

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with turn(), progress.shown():
                journal.begin()
                return method(*args, **kwargs)
        except Exception as error:
            if isinstance(error, TypeError) and (misspelt := keyword_error(method, kwargs)):
                raise misspelt from None
            ours = error.__traceback__
            drop_own_frames(error)
            if ours:  # Python 3.10 raises again with this link, whatever the exception holds
                ours.tb_next = error.__traceback__
            raise

    return call


def drop_own_frames(error: BaseException) -> None:
    """Unlink the checker's frames. For an error of its own, those that raised it stay."""
    links, link = [], error.__traceback__
    while link:
        links.append(link)
        link = link.tb_next
    foreign = bool(links) and not _is_checker(_module(links[-1].tb_frame))
    is_verdict = isinstance(error, CheckError | WeakCheckWarning)
    is_verdict |= isinstance(error, AssertionError) and foreign
    from_kernel = any(_module(link.tb_frame) == _CALLS_KERNELS for link in links[:-1])
    error.__traceback__ = None
    for link in reversed(links):
        hidden = is_verdict or from_kernel or "__unittest" in link.tb_frame.f_globals
        if not (hidden and _is_checker(_module(link.tb_frame))):
            link.tb_next, error.__traceback__ = error.__traceback__, link


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_checker(module: str) -> bool:
    """The built-in ops are kernels like any other."""
    return module.partition(".")[0] == "optest" and not module.startswith("optest.ops.")


def _warn(warning: WeakCheckWarning) -> None:
    if os.environ.get("OPTEST_STRICT", "").strip().lower() not in ("", "0", "false", "no"):
        raise warning
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and _is_checker(_module(frame)):
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)


def _worst_errors(results: Sequence[Result]) -> dict[str, TensorError]:
    """For each tensor, the figures of the implementation that is furthest off."""
    rows = [row for result in results for row in result.errors.items()]
    return dict(rows) | dict(sorted(rows, key=lambda row: row[1].kernel))


def _summary(results: Sequence[Result]) -> Result:
    ran = [result for result in results if not result.not_run] or list(results)
    if len(results) == 1:
        return replace(results[0], implementations=tuple(results))
    total = replace(
        ran[0],
        implementation=", ".join(result.implementation for result in ran),
        kinks=max(result.kinks for result in ran),
        unverified=max(result.unverified for result in ran),
        calls=sum(result.calls for result in ran),
        cases=sum(result.cases for result in ran),
        grid=(),  # each implementation has its own
        implementations=tuple(results),
        errors=_worst_errors(ran),
        tallies=min(ran, key=lambda result: sum(result.verified.values())).tallies,
    ).no_finer_than(*ran)
    lists = ("compared", "dtypes", "weaknesses", "allowances", "refusals", "left_out")
    return extended(total, **{name: [item for r in ran for item in getattr(r, name)] for name in lists})
