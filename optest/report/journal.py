"""Lets a test runner watch the checks that run in its process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from optest.core.errors import CheckError, WeakCheckWarning
from optest.core.result import Result


@dataclass(frozen=True)
class Entry:
    """One implementation's result in one check."""

    result: Result
    signal: CheckError | WeakCheckWarning | None  # what the check is about to raise or warn for it


_listeners: list[Callable[[Entry], None]] = []


@contextmanager
def listening(listener: Callable[[Entry], None]) -> Iterator[None]:
    """Call ``listener`` with each entry, before the check raises or warns."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def record(entry: Entry) -> None:
    for listener in _listeners:
        listener(entry)
