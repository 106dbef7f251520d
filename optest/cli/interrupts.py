"""Ctrl-C and its kin, which must not cost the report."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]


@contextmanager
def handling(
    handlers: Mapping[Any, Callable[[int, FrameType | None], object] | int | None],
) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number, handler in handlers.items() if is_main else ():
            if handler is not None and signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class Interrupts:
    """Notes the signals that ask the command to stop, for the supervisor to act on."""

    def __init__(self) -> None:
        self.pending: list[tuple[int, float]] = []  # each one's number and time
        self.usual = {number: signal.getsignal(number) for number in _STOPS}

    @contextmanager
    def noted(self) -> Iterator[None]:
        def note(number: int, frame: FrameType | None) -> None:
            self.pending.append((number, time.monotonic()))

        with handling(dict.fromkeys(_STOPS, note)):
            yield
