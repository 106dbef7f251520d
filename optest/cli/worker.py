"""Loads and runs tests, in a process that a kernel may crash."""

from __future__ import annotations

import faulthandler
import io
import os
import pickle
import signal
import sys
import unittest
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from optest.cli.interrupts import handling
from optest.cli.loading import Selection, each_test
from optest.cli.recorder import Recorder, traceback_of
from optest.cli.steps import class_name, narrowed
from optest.cli.uncollected import uncollected
from optest.recording.events import Ended, Event, Heard, Key, Listed, Loaded
from optest.recording.log import Log
from optest.recording.observer import Observer, message_of
from optest.recording.settings import setting
from optest.report import journal, replay

__unittest = True

# The files in a job's folder.
JOB, EVENTS, STACK = "job", "events", "stack"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Job:
    selection: Selection
    folder: str  # where the command was given
    argv: tuple[str, ...]
    seed: int
    maps: int  # how many heat maps to make
    hunting: bool = False  # one of many seeds: nothing is printed, and each test gets a replay line
    surveys: bool = True  # whether to look for tests that cannot be collected
    verbosity: int = 1
    failfast: bool = False
    buffer: bool = False
    catch: bool = False
    tb_locals: bool = False
    # After a crash: the tests that are left, and what must not be loaded again.
    only: frozenset[Key] | None = None
    broken: frozenset[str] = frozenset()


def serve(place: str) -> None:
    """Do the job in the folder ``place``, in a process that is there for nothing else."""
    if sys.platform == "linux":  # so that it does not run on when its supervisor is killed
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    stack = os.open(os.path.join(place, STACK), os.O_WRONLY)
    faulthandler.enable(stack, all_threads=False)
    if sys.platform != "win32" and hasattr(faulthandler, "register"):  # shows where a test hung
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
    work(place)


def work(place: str) -> None:
    with open(os.path.join(place, JOB), "rb") as file:
        job: Job = pickle.load(file)
    log, sys.argv[:] = Log[Event](os.path.join(place, EVENTS)), job.argv
    try:
        with ExitStack() as stack:
            if job.hunting:  # the tests' own output, and their warnings, would come once for each seed
                stack.enter_context(setting("OPTEST_SEED", str(job.seed)))
                stack.enter_context(redirect_stdout(io.StringIO()))
                stack.enter_context(redirect_stderr(io.StringIO()))
            stack.enter_context(replay.launched(job.selection.launch(job.folder)))
            recorder = _recorder(job, log)
            heard = stack.enter_context(_hearing(job, log, recorder))
            suite = _load(job, log, recorder)
            stack.enter_context(journal.listening(recorder.observer.note, recorder.began))
            stack.enter_context(warnings.catch_warnings())
            if not sys.warnoptions:
                warnings.simplefilter("default")
            suite(recorder)
        log.write(Ended(interrupted=job.catch and bool(heard)))
    except BaseException as error:  # unittest lets all but an Exception out of a fixture
        log.write(Ended(message_of(error), traceback_of(error), isinstance(error, KeyboardInterrupt)))


def _recorder(job: Job, log: Log[Event]) -> Recorder:
    recorder = Recorder(unittest.TextTestRunner(sys.stderr).stream, True, job.verbosity)
    recorder.failfast, recorder.buffer, recorder.tb_locals = job.failfast, job.buffer, job.tb_locals
    recorder.log, recorder.keys, recorder.observer = log, {}, Observer(log.write, job.maps)
    return recorder


def _load(job: Job, log: Log[Event], recorder: Recorder) -> Any:
    modules: list[ModuleType] = []
    suite = job.selection.load(log, job.broken, modules)
    tests, seen = list(each_test(suite)), Counter[str]()
    listed, wanted = [], []
    for test in tests:
        key = test.id(), seen[test.id()]
        seen[test.id()] += 1
        wanted.append(job.only is None or key in job.only)
        if wanted[-1]:
            recorder.keys.setdefault(id(test), []).append(key)
            scopes = type(test).__module__, class_name(type(test))
            listed.append(Listed(key, replay.command_for(test) if job.hunting else "", scopes))
    left_out = uncollected(job.selection, job.folder, modules, tests) if job.surveys else {}
    log.write(Loaded(tuple(listed), left_out))
    return narrowed(suite, iter(wanted))


@contextmanager
def _hearing(job: Job, log: Log[Event], recorder: Recorder) -> Iterator[list[int]]:
    """Gives the Ctrl-Cs so far. Under -c the first lets the test finish."""
    heard: list[int] = []

    def hear(number: int, frame: FrameType | None) -> None:
        heard.append(number)
        log.write(Heard())
        if job.catch and len(heard) == 1:
            recorder.stop()
        else:
            raise KeyboardInterrupt

    with handling({signal.SIGINT: hear}):
        yield heard
