"""A cause that a test has confirmed, and how to run a test that the kernel may refuse."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ParamSpec, TypeVar

from optest.core.budget import OutOfCalls
from optest.core.fatal import Aborted, is_fatal
from optest.core.result import Failure

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Cause:
    text: str  # exactly what a test has shown
    hint: str | None = None  # what to do about it


def explained(failure: Failure, cause: Cause | None) -> Failure:
    if cause is None:
        return failure
    return replace(failure, cause=cause.text, notes=(*filter(None, [cause.hint]), *failure.notes))


def attempt(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """A kernel may refuse the odd arguments of an experiment, which then shows nothing."""
    try:
        return function(*args, **kwargs)
    except (Exception, OutOfCalls) as error:
        if isinstance(error, Exception) and is_fatal(error):
            raise Aborted(error) from None
        return None
