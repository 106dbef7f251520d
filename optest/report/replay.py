"""The command that runs exactly one test again, from the current folder."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

from optest.seeding import base_seed


def replay_command(cls: type, method: str, seed: int | None = None) -> str:
    module, name = cls.__module__, f"{cls.__name__}.{method}"
    arguments = [f"{module}.{name}"]
    if file := getattr(sys.modules.get(module), "__file__", None):
        path = Path(file).resolve()
        module = path.stem if module == "__main__" else module
        depth = module.count(".") + (path.name == "__init__.py")
        top = path.parents[min(depth, len(path.parents) - 1)]
        arguments = [f"{module}.{name}"]
        if top != Path.cwd().resolve():
            # The module was imported from another folder, which only discovery puts on the path.
            arguments = ["discover", "-s", _relative(path.parent), *["-t", _relative(top)] * bool(depth)]
            arguments += ["-p", path.name, "-k", f"*.{name}"]
    return f"OPTEST_SEED={base_seed() if seed is None else seed} python -m unittest {shlex.join(arguments)}"


def _relative(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd().resolve()) else str(path)
