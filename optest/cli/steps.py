"""A loader and a suite that say what they are about to do."""

from __future__ import annotations

import os
import sys
import unittest
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from types import ModuleType
from typing import Any

from optest.recording.events import Event, Left, Step
from optest.recording.log import Log

__unittest = True


def begin(log: Log[Event], step: Step) -> None:
    for stream in (sys.stdout, sys.stderr):  # a crash would lose what earlier tests printed
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    log.write(step)


@contextmanager
def taking(log: Log[Event], step: Step) -> Iterator[None]:
    """An exception leaves the step open, to be blamed."""
    begin(log, step)
    yield
    log.write(Left())


class Loader(unittest.TestLoader):
    """Leaves out the ``broken`` files, which ended an earlier worker."""

    def __init__(self, log: Log[Event], broken: Collection[str], modules: list[ModuleType]) -> None:
        super().__init__()
        self.log, self.broken, self.modules = log, broken, modules
        self._interrupt: KeyboardInterrupt | None = None

    def loadTestsFromModule(self, module: ModuleType, *arguments: Any, **options: Any) -> unittest.TestSuite:
        self.modules.append(module)
        return super().loadTestsFromModule(module, *arguments, **options)

    def _find_test_path(self, path: str, pattern: str, *arguments: Any, **options: Any) -> Any:
        if path in self.broken or not (os.path.isdir(path) or fnmatch(os.path.basename(path), pattern)):
            return None, False
        name = self._get_name_from_path(path)  # type: ignore[attr-defined]
        with taking(self.log, Step(name, f"loading {name}", source=path)):
            found = super()._find_test_path(path, pattern, *arguments, **options)  # type: ignore[misc]
            if self._interrupt:
                raise self._interrupt
        return found

    def _get_module_from_name(self, name: str) -> Any:
        try:
            return super()._get_module_from_name(name)  # type: ignore[misc]
        except KeyboardInterrupt as interrupt:  # discovery would take it for a failed import, and go on
            self._interrupt = interrupt
            raise


class Suite(unittest.TestSuite):
    """unittest tells a result of a fixture only once it has failed."""

    def _handleModuleFixture(self, test: Any, result: Any) -> None:
        with _fixture("setUpModule", type(test).__module__, test, result):
            super()._handleModuleFixture(test, result)  # type: ignore[misc]

    def _handleClassSetUp(self, test: Any, result: Any) -> None:
        with _fixture("setUpClass", class_name(type(test)), test, result):
            super()._handleClassSetUp(test, result)  # type: ignore[misc]

    def _tearDownPreviousClass(self, test: Any, result: Any) -> None:
        with _fixture("tearDownClass", class_name(result._previousTestClass or object), test, result):
            super()._tearDownPreviousClass(test, result)  # type: ignore[misc]

    def _handleModuleTearDown(self, result: Any) -> None:
        with _fixture("tearDownModule", (result._previousTestClass or object).__module__, self, result):
            super()._handleModuleTearDown(result)  # type: ignore[misc]


@contextmanager
def _fixture(method: str, scope: str, test: Any, result: Any) -> Iterator[None]:
    if type(test) is result._previousTestClass:  # no fixture runs between two tests of a class
        yield
        return
    name = f"{method} ({scope})"
    with taking(result.log, Step(name, name)):
        yield


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def narrowed(suite: Any, wanted: Iterator[bool]) -> Any:
    """``suite`` with those of its tests that are ``wanted``, in turn. A user's kind of suite stays one."""
    tests = [
        narrowed(item, wanted) if isinstance(item, unittest.BaseTestSuite) else item
        for item in suite
        if isinstance(item, unittest.BaseTestSuite) or next(wanted)
    ]
    if type(suite) is unittest.TestSuite:
        return Suite(tests)
    suite._tests = tests
    return suite
