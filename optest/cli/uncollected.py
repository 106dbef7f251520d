"""Tests that pytest would run, and unittest's loader passes over."""

from __future__ import annotations

import inspect
import os
import re
import sys
import unittest
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch, fnmatchcase
from types import ModuleType

from optest.cli.loading import DEFAULT_PATTERN, Selection
from optest.core.errors import listed
from optest.report.shell import relative

# pytest's defaults.
_FILES = ("test_*.py", "*_test.py")
_NOT_ENTERED = (".*", "*.egg", "build", "dist", "node_modules", "venv", "__pycache__")
_DEFINITION = re.compile(r"^\s*(?:async\s+)?(?:def\s+(?=test)|class\s+(?=Test))(\w+)", re.MULTILINE)
# Of each file.
MOST_NAMES = 3


def uncollected(
    selection: Selection, folder: str, modules: Sequence[ModuleType], tests: Sequence[unittest.TestCase]
) -> dict[str, str]:
    """By file, what is left out. ``tests`` were loaded from ``modules``, starting in ``folder``."""
    found, wrapped = {}, {id(getattr(test, "_testFunc", None)) for test in tests}
    for module in modules:
        names = [
            name for name in _plain_tests(module, wrapped) if _is_chosen(selection, module.__name__, name)
        ]
        if names and (file := getattr(module, "__file__", None)):
            found[relative(file, folder)] = f"not in a TestCase: {listed(names, MOST_NAMES)}"
    homes = [*modules, *(sys.modules.get(name) for name in {type(test).__module__ for test in tests})]
    seen = {os.path.realpath(file) for home in homes if (file := getattr(home, "__file__", None))}
    packages = [sys.modules.get(name) for name in selection.names]
    starts = [
        *selection.folders,
        *(path for package in packages for path in getattr(package, "__path__", ())),
    ]
    for start in starts:
        for path, reason in _passed_over(os.path.join(folder, start), selection.pattern):
            if os.path.realpath(path) not in seen and _has_tests(selection, path):
                found[relative(path, folder)] = reason
    return found


def _plain_tests(owner: object, wrapped: set[int]) -> Iterator[str]:
    for name, value in list(vars(owner).items()):
        if not str(name).startswith(("test", "Test")) or id(value) in wrapped:
            continue
        if inspect.isfunction(value) and name.startswith("test"):
            is_fixture = hasattr(value, "_pytestfixturefunction")
            yield from [name] * (bool(getattr(value, "__test__", True)) and not is_fixture)
        elif inspect.isclass(value) and name.startswith("Test") and _is_plain_class(value):
            methods = [method for method in dir(value) if method.startswith("test")]
            yield from (f"{name}.{method}" for method in methods if callable(getattr(value, method, None)))
            nested = (inner for inner in _plain_tests(value, wrapped) if "." in inner)
            yield from (f"{name}.{inner}" for inner in nested)


def _is_plain_class(cls: type) -> bool:
    """False for a TestCase and for its mixins."""
    if issubclass(cls, unittest.TestCase) or not getattr(cls, "__test__", True):
        return False
    return all(map(_is_plain_class, type.__subclasses__(cls)))


def _passed_over(start: str, pattern: str) -> Iterator[tuple[str, str]]:
    """The files that look like tests, and that discovery does not load."""
    patterns = (pattern, *_FILES) if pattern == DEFAULT_PATTERN else (pattern,)
    outside: dict[str, bool] = {}  # by folder, whether discovery stops short of it
    for folder, children, files in os.walk(start):
        is_environment = folder != start and ("pyvenv.cfg" in files or "conda-meta" in children)
        children[:] = sorted(c for c in children if not any(fnmatch(c, skipped) for skipped in _NOT_ENTERED))
        if is_environment:
            children.clear()
            continue
        is_package = "__init__.py" in files and not outside.get(os.path.dirname(folder))
        outside[folder] = folder != start and not is_package
        for name in sorted(f for f in files if f.endswith(".py") and any(fnmatch(f, p) for p in patterns)):
            if not fnmatch(name, pattern):
                yield os.path.join(folder, name), f"its name does not match {pattern}"
            elif outside[folder]:
                yield os.path.join(folder, name), "discovery enters only folders with an __init__.py"
            elif not name.removesuffix(".py").isidentifier():
                yield os.path.join(folder, name), "its name is not that of a module"


def _has_tests(selection: Selection, path: str) -> bool:
    """The file is only read: importing it would run it."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            names = _DEFINITION.findall(file.read())
    except OSError:
        return False
    return any(_is_chosen(selection, os.path.basename(path).removesuffix(".py"), name) for name in names)


def _is_chosen(selection: Selection, module: str, name: str) -> bool:
    return any(fnmatchcase(f"{module}.{name}", pattern) for pattern in selection.name_patterns or ["*"])
