"""The command that runs exactly one test again, from the current folder."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from types import ModuleType

from optest.core.plan import Origin
from optest.core.seeding import base_seed


def origin_of_call(door: str) -> Origin:
    """For a plain function, such as ``gradcheck``."""
    seed = f"OPTEST_SEED={base_seed()}"
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    if test:
        return Origin(test, lambda: f"{seed} python -m pytest {shlex.quote(test)}")
    return Origin(door, lambda: f"To replay, set {seed} and pass the same arguments.")


def replay_command(cls: type, method: str, seed: int | None = None) -> str:
    settings = [f"OPTEST_SEED={base_seed() if seed is None else seed}"]
    if place := os.environ.get("OPTEST_PLACE", "").strip():
        settings.append(f"OPTEST_PLACE={shlex.quote(place)}")
    module, name = _home(cls)
    dotted = cls.__module__ if module is None else module.__name__
    arguments = [f"{dotted}.{name}.{method}"]
    if file := getattr(module, "__file__", None):
        path = Path(file).resolve()
        if dotted == "__main__":
            dotted = getattr(getattr(module, "__spec__", None), "name", path.stem)
        depth = dotted.count(".") + (path.name == "__init__.py")
        top = path.parents[min(depth, len(path.parents) - 1)]
        arguments = [f"{dotted}.{name}.{method}"]
        # A module that was imported from another folder needs that folder on the path.
        if top != Path.cwd().resolve() and _discoverable(cls, name, path, depth):
            arguments = ["discover", "-s", _relative(path.parent), *["-t", _relative(top)] * bool(depth)]
            arguments += ["-p", path.name, "-k", f"*.{name}.{method}"]
        elif top != Path.cwd().resolve():
            folders = filter(None, [_relative(top), os.environ.get("PYTHONPATH")])
            settings.append(f"PYTHONPATH={shlex.quote(os.pathsep.join(folders))}")
    return f"{' '.join(settings)} python -m unittest {shlex.join(arguments)}"


def _home(cls: type) -> tuple[ModuleType | None, str]:
    """Where a loader finds the class. One from a factory may be put in another module, or by another name."""
    own = sys.modules.get(cls.__module__)
    for name, value in vars(own).items() if own else ():
        if value is cls:
            return own, name
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(cls.__name__) is cls:
            return module, cls.__name__
    return own, cls.__name__


def _discoverable(cls: type, name: str, path: Path, depth: int) -> bool:
    """Discovery picks by qualified name, and enters only packages and files that are named like modules."""
    packaged = all((folder / "__init__.py").exists() for folder in list(path.parents)[:depth])
    return cls.__qualname__ == name and path.stem.isidentifier() and path.stem != "__init__" and packaged


def _relative(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd().resolve()) else str(path)
