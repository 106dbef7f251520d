"""Starts a worker, and stays with it until it ends."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path

from optest.cli import worker
from optest.cli.interrupts import Interrupts, handling
from optest.recording.events import Event, Heard
from optest.recording.exits import Exit
from optest.recording.log import Log

# Seconds between looks at the worker.
LOOK = 0.02
# A terminal sends Ctrl-C to the worker too. One that it has not had after this many seconds is passed on.
ECHO = 0.5
# Seconds that a worker is given to obey.
GRACE = 2.0
# The number of sys.monitoring's tool ids.
_MONITORS = 6
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from optest.cli.worker import serve; serve(sys.argv[1])"
_RUNNERS = (os.path.dirname(__file__), os.path.dirname(unittest.__file__), "<string>")


def run_worker(job: worker.Job, take: Callable[[Event], None], interrupts: Interrupts) -> Exit:
    """Hands each event to ``take``. The signals that the worker has dealt with leave ``interrupts``."""
    with tempfile.TemporaryDirectory(prefix="optest-", ignore_cleanup_errors=True) as place:
        Path(place, worker.JOB).write_bytes(pickle.dumps(job))
        for name in (worker.EVENTS, worker.STACK):
            Path(place, name).touch()
        log, code = Log[Event](os.path.join(place, worker.EVENTS)), 0
        if _is_watched() and not job.hunting:
            with handling(interrupts.usual):
                worker.work(place)
            for event in log.news():
                take(event)
        else:
            code = _attend(*_start(job, place, interrupts), log, take, interrupts)
        return Exit(code, _stack(Path(place, worker.STACK).read_text(errors="replace")) if code else "")


def _is_watched() -> bool:
    """A debugger, a profiler, coverage or a caller that captures the output would miss another process."""
    monitoring = getattr(sys, "monitoring", None)
    tools = [
        sys.gettrace(),
        sys.getprofile(),
        *(map(monitoring.get_tool, range(_MONITORS)) if monitoring else ()),
    ]
    follows = any(name.startswith(("COVERAGE_PROCESS_", "COV_CORE_")) for name in os.environ)
    return (any(tools) and not follows) or (sys.stdout, sys.stderr) != (sys.__stdout__, sys.__stderr__)


def _start(job: worker.Job, place: str, interrupts: Interrupts) -> tuple[int, Callable[[], int | None]]:
    """The worker's id, and a function that gives its exit code once it has one."""
    # Forking saves each seed the imports, and is safe only on Linux. A single run gets an interpreter of its
    # own, with stdin, exit handlers and all.
    if job.hunting and sys.platform == "linux":
        forked = multiprocessing.get_context("fork").Process(target=_serve, args=(place, interrupts))
        forked.start()
        assert forked.pid
        return forked.pid, lambda: forked.exitcode
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags += ["-u"] * getattr(sys.stdout, "write_through", False)
    command = [sys.executable, *flags, "-c", _BOOT, place, *map(str, sys.path)]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL if job.hunting else None, close_fds=False)
    return process.pid, process.poll


def _serve(place: str, interrupts: Interrupts) -> None:
    with handling(interrupts.usual):
        worker.serve(place)


def _attend(
    pid: int,
    poll: Callable[[], int | None],
    log: Log[Event],
    take: Callable[[Event], None],
    interrupts: Interrupts,
) -> int:
    """The worker's exit code. A signal to stop is passed on to it, and enforced if it does not obey."""
    pending, sent = interrupts.pending, set[object]()
    heard = float("-inf")

    def send(number: int, occasion: object) -> None:
        if (number, occasion) not in sent:
            sent.add((number, occasion))
            os.kill(pid, number)

    try:
        while True:
            code, now = poll(), time.monotonic()
            for event in log.news():
                heard = now if isinstance(event, Heard) else heard
                take(event)
            for number, since in pending.copy():
                if number == signal.SIGINT and since < heard + LOOK:  # the worker's to deal with
                    pending.remove((number, since))
            if code is not None:
                return code
            for count, (number, since) in enumerate(pending.copy()):
                # Python hears no Ctrl-C while a kernel hangs in compiled code, so a second one ends that.
                due = since if number != signal.SIGINT else since + GRACE if count else float("inf")
                if now > due + GRACE:
                    send(_KILL, None)
                elif now > due:
                    send(signal.SIGTERM, None)
                elif now > since + ECHO and sys.platform != "win32":
                    send(signal.SIGINT, since)
            time.sleep(LOOK)
    finally:
        if poll() is None:
            os.kill(pid, _KILL)


def _stack(dump: str) -> str:
    """faulthandler's last stack, as a traceback of the user's frames."""
    last = dump.rpartition("Stack (most recent call first):")[2]
    frames = re.findall(r'^  File "(.*)", line (\d+) in (.*)', last, re.MULTILINE)
    outermost = next((at for at, frame in enumerate(frames) if frame[0].startswith(_RUNNERS)), len(frames))
    own = os.path.dirname(_RUNNERS[0]) + os.sep
    lines = [
        f'  File "{file}", line {line}, in {function}\n'
        for file, line, function in reversed(frames[:outermost])
        if not file.startswith((own, "<frozen importlib"))
    ]
    return "".join(["Traceback (most recent call last):\n"] * bool(lines) + lines)
