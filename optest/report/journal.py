"""Lets a test runner watch the checks that run in its process. Importing it loads no dependency."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optest.core.errors import CheckError, WeakCheckWarning
    from optest.core.result import Result


@dataclass(frozen=True)
class Entry:
    """One implementation's result in one check."""

    result: Result
    signal: CheckError | WeakCheckWarning | None  # what the check is about to raise or warn for it


_listeners: list[tuple[Callable[[Entry], None], Callable[[], None]]] = []


@contextmanager
def listening(listener: Callable[[Entry], None], began: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Call ``began`` as a check begins, and ``listener`` with each entry before it raises or warns."""
    _listeners.append((listener, began))
    try:
        yield
    finally:
        _listeners.remove((listener, began))


def begin() -> None:
    for _, began in _listeners:
        began()


def record(entry: Entry) -> None:
    for listener, _ in _listeners:
        listener(entry)
