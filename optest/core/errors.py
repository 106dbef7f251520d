"""The signals of a check, and the wording of a misspelt name."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

from optest.core.spelling import FEW_NAMES, nearest

P = ParamSpec("P")
T = TypeVar("T")
Names: TypeAlias = str | Iterable[str]  # one name, or a list, tuple or set of them

# A message that has no name to suggest lists up to this many.
MOST_NAMES = 40
# difflib's ratio for one slip in a name of five letters.
NEAR_SPELLING = 0.8
# How the frameworks say that a function has no backward.
_NO_GRADIENT = re.compile(
    r"^NotImplementedError|no autograd formula|derivative for .* is not implemented|Tensor that requires grad"
    r"|(not|n't) support (automatic differentiation|JVP|transpose)|cannot be differentiated"
    r"|Linearization failed|Reverse-mode differentiation does not work|Tracer\w+ConversionError"
)


class CheckError(AssertionError):
    """The kernel is wrong, or breaks its contract."""


class WeakCheckWarning(UserWarning):
    """The check passed, but could not have failed or left elements unverified."""


class ContractError(Exception):
    """A kernel returned something of the wrong structure. Checks turn this into a failure."""

    def __init__(self, text: str, tensor: str | None = None, returned: Any = None) -> None:
        super().__init__(text)
        self.tensor, self.returned = tensor, returned


class NoTruth(ValueError):
    """At these inputs the reference gives nothing to judge by."""


class OtherShape(ValueError):
    """An output has another shape than the reference's."""


class OtherOutputs(TypeError):
    """The outputs differ from the reference's in their number or their nesting."""


class ModeMissing(ValueError):
    """The kernel cannot be called in a mode that the test names."""


def lacks_gradient(error: Exception) -> bool:
    """Whether ``error`` says that there is no backward, and not that a backward is broken."""
    return bool(_NO_GRADIENT.search(f"{type(error).__name__}: {text_of(error)}"))


def text_of(error: BaseException) -> str:
    """All of an exception's text, even if it cannot be printed."""
    try:
        return str(error)
    except (Exception, SystemExit):
        return "(it cannot be printed)"


def unknown(kind: str, name: object, valid: Iterable[str], where: str = "", catalogue: str = "") -> str:
    """Say that ``name`` is no valid ``kind``, and which is meant or else which are valid.

    ``catalogue`` says where to find them, should they be too many to list.
    """
    names = list(dict.fromkeys(valid))
    text = f"unknown {kind} {name!r}{where and ' ' + where}"
    if not names:
        return f"{text}; there is none"
    listing = f"Valid: {', '.join(names[:MOST_NAMES])}"
    if meant := nearest(str(name), names):
        return f"{text}; did you mean {meant!r}?" + f" {listing}." * (1 < len(names) <= FEW_NAMES)
    if len(names) == 1:
        return f"{text}; the only one is {names[0]!r}"
    if len(names) <= MOST_NAMES:
        return f"{text}. {listing}."
    return f"{text}. {catalogue or f'{listing} and {len(names) - MOST_NAMES} more'}."


def listed(names: Sequence[str], most: int = FEW_NAMES) -> str:
    """The first few, and how many more there are."""
    more = len(names) - most
    return ", ".join(names[:most]) + f" and {more} more" * (more > 0)


def keyword_error(function: Callable[..., Any], keywords: Iterable[str]) -> TypeError | None:
    """The error for the first of ``keywords`` that ``function`` does not take."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    valid = [name for name in parameters if name != "self"]
    for name in keywords:
        if name not in valid:
            return TypeError(unknown("keyword", name, valid, f"of {function.__name__}()"))
    return None


def suggests_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """A misspelt keyword's error gives the nearest valid one."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except TypeError:
            if misspelt := keyword_error(function, kwargs):
                raise misspelt from None
            raise

    return call


def name_list(names: object, what: str) -> list[str]:
    """Read one name or a collection of names. A set is sorted, so that runs agree."""
    if isinstance(names, str):
        return [names]
    listed: list[Any] = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{what} must be a name, or a list, tuple or set of names, not {names!r}")
    return sorted(listed) if isinstance(names, set | frozenset) else list(dict.fromkeys(listed))
