"""The folder in which this run was started, and the test that is running."""

from __future__ import annotations

import os
import sys
import threading
import traceback
import unittest
from collections.abc import Iterator
from typing import Any

# Python keeps no record of it, and a test may change folder. Tests import optest before they do so.
try:
    START_FOLDER = os.getcwd()
except OSError:  # it has been removed
    START_FOLDER = os.path.dirname(__file__)


def pytest_item() -> Any:
    """pytest's node for the test that it is running, if it is."""
    return next(_locals("_pytest.runner", "call_and_report", "item"), None)


def is_pytest_script() -> bool:
    """Whether the user typed ``pytest``. An xdist worker is told its controller's command."""
    worker = getattr(item.config, "workerinput", {}) if (item := pytest_item()) else {}
    return os.path.basename("".join(worker.get("mainargv", sys.argv)[:1])) == "pytest"


def unittest_case() -> unittest.TestCase | None:
    """The test that is running, or whose class or module is being set up."""
    tests = [*_locals("unittest.case", "run", "self"), *_locals("unittest.suite", "run", "test")]
    return next((test for test in tests if isinstance(test, unittest.TestCase)), None)


def is_unittest_main() -> bool:
    return any(_locals("unittest.main", "runTests", "self"))


def _locals(module: str, function: str, name: str) -> Iterator[Any]:
    """A variable of each call of ``function``, the outermost first. A test may check in another thread."""
    for innermost in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        for frame, _ in reversed(list(traceback.walk_stack(innermost)) if innermost else []):
            if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
                yield frame.f_locals.get(name)
