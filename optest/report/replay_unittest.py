"""The arguments with which unittest, or ``optest run``, finds one test again."""

from __future__ import annotations

import glob
import os
import sys
import unittest
from types import ModuleType

from optest.report.shell import relative

# Their classes stand for tests that are made of a function, a docstring or an error.
_STAND_INS = ("unittest.", "doctest", "optest.cli.")


def arguments_for(test: unittest.TestCase, folder: str) -> tuple[list[str], str | None] | None:
    """The arguments in ``folder``, and one more folder for the path. None if the test has no name."""
    cls, method = type(test), test._testMethodName
    if cls.__module__.startswith(_STAND_INS):
        return None
    module, name = _home(cls)
    has_loader = hasattr(module, "load_tests")
    if module is None or not (name or has_loader):
        return None
    dotted, file = module.__name__, getattr(module, "__file__", None)
    path = os.path.realpath(os.path.join(folder, file or ""))
    stem = os.path.splitext(os.path.basename(path))[0]
    if dotted == "__main__" and file:
        dotted = getattr(module.__spec__, "name", stem)
    # -k matches the class's own names, wherever it was put.
    owner = "" if cls.__module__ == "__main__" else cls.__module__
    chosen = ["-k", "*" + glob.escape(f"{owner}.{cls.__qualname__}.{method}")]
    # A loader splits a name at its dots, and makes the test with no arguments.
    is_named = (
        name and "." not in method and not (has_loader and cls.__init__ is not unittest.TestCase.__init__)
    )
    arguments = [f"{dotted}.{name}.{method}"] if is_named else [dotted, *chosen]
    folders = [os.path.dirname(path)]  # up to the one that it was imported from
    for _ in range(dotted.count(".") + (stem == "__init__")):
        folders.append(os.path.dirname(folders[-1]))
    start, top = (relative(each, os.path.realpath(folder)) for each in (folders[0], folders[-1]))
    if not file or top == os.curdir:
        return arguments, None
    # Discovery enters only packages, and files that are named like modules.
    is_packaged = all(os.path.exists(os.path.join(each, "__init__.py")) for each in folders[:-1])
    is_exact = cls.__qualname__ == name and "." not in name and not has_loader
    if is_packaged and stem.isidentifier() and stem != "__init__" and (is_exact or not is_named):
        return ["discover", "-s", start, *["-t", top] * (top != start), "-p", f"{stem}.py", *chosen], None
    return arguments, top


def _home(cls: type) -> tuple[ModuleType | None, str]:
    """Where a loader finds the class. One from a factory may be put in another module, or by another name."""
    own = sys.modules.get(cls.__module__)
    found: object = own
    for part in cls.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is cls:
        return own, cls.__qualname__
    modules = [module for module in (own, *sys.modules.copy().values()) if type(module) is ModuleType]
    for module in modules:
        if names := [name for name, value in vars(module).copy().items() if value is cls]:
            return module, next((name for name in reversed(names) if "." not in name), "")
    return own, ""
