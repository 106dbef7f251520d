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

from optest.errors import CheckError, WeakCheckWarning, keyword_error
from optest.kernel import Arrays
from optest.report import journal
from optest.report.text import Origin, failure_text, weakness_text
from optest.results import Result

__unittest = True
__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_KERNELS = "optest.checks.runner"


def conclude(results: Sequence[Result], inputs: Arrays, origin: Origin) -> Result:
    """Raise one error for all failures, or warn of each weakness. Gives the results summed up."""
    for result in results:
        if result.failure:
            message = failure_text([result, *(r for r in results if not r.failure)], inputs, origin)
        else:
            message = weakness_text(result, origin) if result.weaknesses else result.not_run or ""
        journal.record(journal.Entry(result, message))
    if any(result.failure for result in results):
        raise CheckError(failure_text(results, inputs, origin))
    for result in results:
        if result.weaknesses:
            _warn(weakness_text(result, origin))
    return _summary(results)


def without_own_frames(method: Callable[P, T]) -> Callable[P, T]:
    """A failed check's traceback ends in the user's test, and a kernel's goes from there to the kernel."""

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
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
    is_verdict = isinstance(error, CheckError | WeakCheckWarning) or (
        isinstance(error, AssertionError) and foreign
    )
    from_kernel = any(_module(link.tb_frame) == _CALLS_KERNELS for link in links[:-1])
    error.__traceback__ = None
    for link in reversed(links):
        module = _module(link.tb_frame)
        if not (
            _is_checker(module) and (is_verdict or from_kernel or "__unittest" in link.tb_frame.f_globals)
        ):
            link.tb_next, error.__traceback__ = error.__traceback__, link


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_checker(module: str) -> bool:
    """The built-in ops are kernels like any other."""
    return module.partition(".")[0] == "optest" and not module.startswith("optest.ops.")


def _warn(text: str) -> None:
    if os.environ.get("OPTEST_STRICT", "").strip().lower() not in ("", "0", "false", "no"):
        raise WeakCheckWarning(text)
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and _is_checker(_module(frame)):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, WeakCheckWarning, stacklevel=level)


def _summary(results: Sequence[Result]) -> Result:
    ran = [result for result in results if not result.not_run] or list(results)
    if len(results) == 1:
        return replace(results[0], implementations=tuple(results))
    resolutions = [result.resolution for result in ran if result.resolution is not None]
    return replace(
        ran[0],
        implementation=", ".join(result.implementation for result in ran),
        compared=tuple(dict.fromkeys(item for result in ran for item in result.compared)),
        dtypes=tuple(dict.fromkeys(item for result in ran for item in result.dtypes)),
        resolution=max(resolutions, default=None),
        kinks=max(result.kinks for result in ran),
        unverified=max(result.unverified for result in ran),
        calls=sum(result.calls for result in ran),
        weaknesses=tuple(dict.fromkeys(item for result in ran for item in result.weaknesses)),
        implementations=tuple(results),
    )
