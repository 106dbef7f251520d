"""One line on a terminal, for a check that runs long. Kernel calls drive it, so there is no thread."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TextIO

QUIET_SECONDS, REFRESH_SECONDS = 2.0, 0.2
# For a terminal that does not tell its width.
COLUMNS = 80

_ERASE = "\x1b[K"


@dataclass
class _Line:
    terminal: TextIO
    start: float
    due: float
    op: str = ""
    calls: int = 0
    phases: list[str] = field(default_factory=list)  # the outermost first
    step: str = ""
    is_drawn: bool = False

    def refresh(self) -> None:
        if (now := monotonic()) < self.due:
            return
        head = f"{self.op}: {self.calls:,} calls in {duration(now - self.start)}"
        text, columns = "; ".join(filter(None, [head, *self.phases, self.step])), self._columns()
        # Spaces wrap to a new row only if this one is in use, as by a test runner's dots.
        self._write(" " * columns * (not self.is_drawn) + f"\r{text[: columns - 1]}{_ERASE}")
        self.due, self.is_drawn = now + REFRESH_SECONDS, True

    def erase(self) -> None:
        if self.is_drawn:
            self.is_drawn = False
            self._write(f"\r{_ERASE}")

    def _columns(self) -> int:
        with suppress(AttributeError, OSError, ValueError):
            return os.get_terminal_size(self.terminal.fileno()).columns or COLUMNS
        return COLUMNS

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # a terminal that has gone is no fault of the kernel
            self.terminal.write(text)
            self.terminal.flush()


# Threads pass a door in turns, so there is at most one.
_line: _Line | None = None


@contextmanager
def shown() -> Iterator[None]:
    """Round a door. A check that a kernel makes of its own shares the line."""
    global _line
    if _line or not _is_terminal(sys.stderr):
        yield
        return
    _line = line = _Line(sys.stderr, now := monotonic(), now + QUIET_SECONDS)
    try:
        yield
    finally:
        _line = None
        line.erase()


def erase() -> None:
    """Before anything else is written."""
    if _line:
        _line.erase()


def count_call() -> None:
    if _line:
        _line.calls += 1


def tick(op: str) -> None:
    """Before each call of a kernel or a reference."""
    if _line:
        _line.op = op
        _line.refresh()


def step(what: str) -> None:
    """It lasts until the next, or until its phase ends."""
    if _line:
        _line.step = what


@contextmanager
def phase(what: str) -> Iterator[None]:
    """A part of the work that has steps of its own."""
    if not (line := _line):
        yield
        return
    before, line.step = line.step, ""
    line.phases.append(what)
    try:
        yield
    finally:
        line.phases.pop()
        line.step = before


def counted(total: int, unit: str = "elements") -> Iterator[int]:
    """``range(total)``, with how far it has come on the line."""
    start = monotonic()
    for done in range(total):
        if not _line:
            yield done
            continue
        left = f", {duration((monotonic() - start) * (total - done) / done)} left" if done else ""
        with phase(f"{done:,} of {total:,} {unit}{left}"):
            yield done


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # a bare writer, or a closed file
        return False
