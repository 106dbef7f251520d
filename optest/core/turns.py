"""Threads take turns at the global generators, the warning filters and the tensors lent to a module."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager

_lock = threading.RLock()


def turn() -> AbstractContextManager[object]:
    """Re-entrant, as a kernel may make a check of its own."""
    return _lock


def _renew() -> None:
    """The thread that held the lock may not exist in a forked process."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
