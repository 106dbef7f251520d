"""From unittest's ways of naming tests to a suite."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import unittest
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from optest.cli.steps import Loader, taking
from optest.recording.events import Event, Step
from optest.recording.exits import UsageError
from optest.recording.log import Log
from optest.report.replay import Launch

__unittest = True

DEFAULT_PATTERN = "test*.py"
_RUNNER = ("-m", "optest", "run")


@dataclass(frozen=True)
class Selection:
    folders: tuple[str, ...]  # searched by discovery
    names: tuple[str, ...]
    pattern: str
    top: str | None
    keywords: tuple[str, ...]

    @classmethod
    def read(cls, arguments: argparse.Namespace) -> Selection:
        targets, keywords = list(arguments.targets), arguments.keywords or ()
        start, pattern, top = arguments.start_directory, arguments.pattern, arguments.top_level_directory
        discover = targets[:1] == ["discover"]
        targets = targets[discover:]
        if targets and (discover or _is_discovery(targets)):
            if len(targets) > 3:
                raise UsageError("discovery takes at most a start folder, a pattern and a top-level folder")
            given: list[str | None] = [start, pattern, top]
            given[: len(targets)] = targets
            (start, pattern, top), targets = given, []
        folders = [start] if start else [] if targets else ["."]
        folders += [target for target in targets if os.path.isdir(target)]
        names = [target for target in targets if not os.path.isdir(target)]
        return cls(tuple(folders), tuple(names), pattern or DEFAULT_PATTERN, top, tuple(keywords))

    @property
    def name_patterns(self) -> list[str]:
        return [keyword if "*" in keyword else f"*{keyword}*" for keyword in self.keywords]

    def load(self, log: Log[Event], broken: Collection[str], modules: list[ModuleType]) -> unittest.TestSuite:
        """Fresh test instances, from ``modules``, which this fills, and from nothing that is ``broken``.

        What cannot be loaded becomes a test that raises the error.
        """
        suite = unittest.TestSuite()
        for target in (target for target in (*self.folders, *self.names) if target not in broken):
            loader = Loader(log, broken, modules)
            loader.testNamePatterns = self.name_patterns or None
            with taking(log, Step(target, f"loading {target}", source=target)):
                try:
                    if target in self.folders or _is_package(target):
                        suite.addTest(loader.discover(target, self.pattern, self.top))
                    else:
                        suite.addTest(loader.loadTestsFromName(_dotted(target)))
                except Exception as error:
                    suite.addTest(LoadFailure(target, error))
        return suite

    def launch(self, folder: str) -> Launch:
        words = [*self.folders, *self.names, "-p", self.pattern, *(["-t", self.top] if self.top else [])]
        words += [word for keyword in self.keywords for word in ("-k", keyword)]
        return Launch(_RUNNER, folder, [*_RUNNER, *words])


class LoadFailure(unittest.TestCase):
    def __init__(self, target: str, error: BaseException) -> None:
        super().__init__()
        self._target, self._error = target, error

    def runTest(self) -> None:
        raise self._error

    def id(self) -> str:
        return self._target

    def __str__(self) -> str:
        return f"loading {self._target}"


def each_test(suite: unittest.BaseTestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from each_test(item) if isinstance(item, unittest.BaseTestSuite) else [item]


def _is_discovery(targets: Sequence[str]) -> bool:
    """Whether these are discovery's START PATTERN [TOP], rather than several things to run."""
    if len(targets) < 2 or not os.path.isdir(targets[0]) or os.path.exists(targets[1]):
        return False
    pattern = targets[1]
    return os.path.basename(pattern) == pattern and (pattern.endswith(".py") or "*" in pattern)


def _is_package(name: str) -> bool:
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # a class or a method, or nothing: the loader says which
        return False
    return bool(spec and spec.origin and spec.submodule_search_locations)


def _dotted(name: str) -> str:
    """A file's module name: from the current folder if it lies there, else from its own."""
    path = Path(os.path.abspath(name))
    if not name.endswith(".py"):
        return name
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {name}")
    if path.is_relative_to(Path.cwd()):
        return ".".join(path.relative_to(Path.cwd()).with_suffix("").parts)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    return path.stem
