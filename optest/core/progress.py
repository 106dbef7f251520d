"""Long work, such as kernel calls for each element: a limit on it, and a progress line on a terminal."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator

# About a minute of a kernel that takes 300 microseconds.
MAX_CALLS = 200_000
QUIET_SECONDS, REFRESH_SECONDS = 2.0, 0.2


def require_affordable(what: str, calls: int, seconds_a_call: float) -> None:
    text = os.environ.get("OPTEST_MAX_CALLS", "").strip() or str(MAX_CALLS)
    try:
        limit = float(text)
    except ValueError:
        limit = -1
    if not limit >= 0:
        raise ValueError(f"OPTEST_MAX_CALLS must be a number of calls, not {text!r}")
    if calls > limit:
        raise ValueError(
            f"{what} would take about {calls:,} kernel calls ({_duration(calls * seconds_a_call)}), over the "
            f"limit of {limit:,.0f}. The default gradient check covers every element in dozens of calls; "
            f"use that, or smaller inputs, or raise the limit with OPTEST_MAX_CALLS={calls}."
        )


def counted(what: str, total: int, unit: str = "elements") -> Iterator[int]:
    """``range(total)``, with a line on a terminal once it runs long."""
    start = time.monotonic()
    due, shown = start + QUIET_SECONDS, False
    terminal = sys.stderr is not None and sys.stderr.isatty()
    try:
        for done in range(total):
            if terminal and done and (now := time.monotonic()) >= due:
                left = _duration((now - start) * (total - done) / done)
                print(f"\r{what}: {done:,} of {total:,} {unit}, {left} left\x1b[K", end="", file=sys.stderr)
                sys.stderr.flush()
                due, shown = now + REFRESH_SECONDS, True
            yield done
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"
