"""Marks for the tests that `make test` leaves out: slow ones, and those that need a framework."""

import functools
import importlib.util
import os
import unittest

RUNS_SLOW = os.environ.get("OPTEST_SLOW_TESTS") == "1"
slow = unittest.skipUnless(RUNS_SLOW, "slow: set OPTEST_SLOW_TESTS=1, or run make test-all")


def needs(*frameworks):
    """Decorator for a test or a class: skip it where one of ``frameworks`` is not installed.

    Under OPTEST_REQUIRE_FRAMEWORKS=1 it fails instead. Nothing is imported: do that inside the test.
    """
    missing = [name for name in frameworks if importlib.util.find_spec(name) is None]
    reason = f"needs {', '.join(missing)}"

    def fail(*args, **kwargs):
        raise AssertionError(f"{reason}, and OPTEST_REQUIRE_FRAMEWORKS=1 forbids a skip")

    def decorate(test):
        if not missing:
            return test
        if os.environ.get("OPTEST_REQUIRE_FRAMEWORKS") != "1":
            return unittest.skip(reason)(test)
        if isinstance(test, type):
            test.setUpClass = classmethod(fail)
            return test
        return functools.wraps(test)(fail)

    return decorate
