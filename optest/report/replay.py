"""The command that runs one test again: under the same runner, from the folder where that was started."""

from __future__ import annotations

import os
import shlex
import sys
import unittest
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from optest.core.plan import Origin
from optest.core.seeding import base_seed
from optest.report import replay_pytest, replay_unittest, whereabouts
from optest.report.shell import command_line

# Besides the seed, a verdict may depend on these.
_SETTINGS = ("OPTEST_PLACE", "OPTEST_STRICT", "OPTEST_MAX_CALLS")


@dataclass(frozen=True)
class Launch:
    """How a runner that takes unittest's arguments was started."""

    runner: Sequence[str]  # Python's arguments, before those that choose tests
    folder: str
    whole: Sequence[str]  # Python's arguments for all of the run, if they are known


_launches: list[Launch] = []


@contextmanager
def launched(launch: Launch) -> Iterator[None]:
    _launches.append(launch)
    try:
        yield
    finally:
        _launches.pop()


def origin_of_call(door: str) -> Origin:
    """For a plain function, such as ``gradcheck``."""
    return Origin(_pytests_word() or door, partial(replay_command, None))


def replay_command(own: unittest.TestCase | None, case: str = "") -> str:
    """For the test that is running. ``own`` made the check, but may be only that test's helper."""
    if not _launches and (item := whereabouts.pytest_item()):
        return command_for_item(item, case)
    if test := whereabouts.unittest_case():
        return command_for(test, case)
    if name := _pytests_word():  # in a process that a test started
        return command(["-m", "pytest", name], case=case)
    if own:
        return command_for(own, case)
    chosen = f" OPTEST_CASE={shlex.quote(case)}" * bool(case)
    return f"To replay, set OPTEST_SEED={base_seed()}{chosen} and pass the same arguments."


def command_for_item(item: Any, case: str = "") -> str:
    """Under pytest."""
    return command(replay_pytest.arguments_for(item), case=case)


def command_for(test: unittest.TestCase, case: str = "") -> str:
    """Under unittest or ``optest run``. A test that these cannot name is replayed with all the others."""
    launch = _launches[-1] if _launches else _unittest()
    if found := replay_unittest.arguments_for(test, launch.folder):
        return command([*launch.runner, *found[0]], found[1], case=case)
    return command(launch.whole or [*launch.runner, test.id()], case=case)


def command(
    arguments: Sequence[str], on_path: str | None = None, seed: int | None = None, case: str = ""
) -> str:
    settings = {"OPTEST_SEED": str(base_seed() if seed is None else seed)}
    settings |= {name: value for name in _SETTINGS if (value := os.environ.get(name, "").strip())}
    if case:
        settings["OPTEST_CASE"] = case
    if on_path:
        folders = dict.fromkeys([on_path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    as_script = list(arguments[:2]) == ["-m", "pytest"] and whereabouts.is_pytest_script()
    return command_line(settings, arguments, as_script=as_script)


def _unittest() -> Launch:
    whole = sys.orig_argv[1:] if whereabouts.is_unittest_main() else []
    return Launch(["-m", "unittest"], whereabouts.START_FOLDER, whole)


def _pytests_word() -> str:
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
