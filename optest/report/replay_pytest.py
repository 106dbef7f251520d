"""The arguments with which pytest runs one of its tests again."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from optest.core.seeding import base_seed
from optest.report.shell import relative

# These decide what is collected and how it is set up. Each takes a value.
_KEPT = (
    *("-c", "--config-file", "--rootdir", "--confcutdir", "--import-mode", "-p", "-o", "--override-ini"),
    *("-m", "-W", "--pythonwarnings"),
)
_DOCTESTS = ("--doctest-modules", "--doctest-glob")


def arguments_for(item: Any) -> list[str]:
    """A node's id will not do: it starts at pytest's rootdir, and not every id can be given back."""
    chain = item.listchain()
    file = max(at for at, node in enumerate(chain) if node.name == item.path.name and node.path == item.path)
    names = [node.name for node in chain[file + 1 :]]
    path = relative(str(item.path), str(item.config.invocation_params.dir))
    # pytest splits at each "::" before the first "[", and takes all after that for parameters.
    plain = [*names[:-1], names[-1].partition("[")[0]]
    usable = next((at for at, name in enumerate(plain) if "::" in name or "[" in name), len(names))
    while "[" in path:
        path, usable = os.path.dirname(path) or os.curdir, 0
    words = ["::".join([path, *names[:usable]])]
    if usable < len(names):
        parts = dict.fromkeys(re.findall(r"\w+", " ".join([item.path.stem, *names])))
        words += ["-k", " and ".join(part for part in parts if part not in ("and", "or", "not"))]
    return ["-m", "pytest", *words, *_options(item.config), *_seeds(item.config)]


def _seeds(config: Any) -> Iterator[str]:
    """The plugin's options in ``addopts`` would otherwise choose the seeds of a replay too."""
    standing = [*config.getini("addopts"), *os.environ.get("PYTEST_ADDOPTS", "").split()]
    names = {word.partition("=")[0] for word in standing}
    yield from [f"--optest-seed={base_seed()}"] * ("--optest-seed" in names)
    yield from ["--optest-seeds=1"] * ("--optest-seeds" in names)


def _options(config: Any) -> Iterator[str]:
    """Those of the command line that the test may depend on, such as a conftest's ``--device``."""
    added = getattr(getattr(config._parser, "_anonymous", None), "options", ())
    custom = {name for option in added for name in option.names()} | {
        *_named_in_conftests(config),
        *_DOCTESTS,
    }
    words = list(map(str, config.invocation_params.args))
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if name in custom or name in _KEPT:
            yield word
            is_value = not following.startswith("-") and following not in config.option.file_or_dir
            if word == name and (is_value or name not in custom):
                yield following


def _named_in_conftests(config: Any) -> Iterator[str]:
    """pytest does not record who added an option to a group, so the names are read from the hook's code."""
    for plugin in config.pluginmanager.get_plugins():
        if isinstance(plugin, ModuleType) and plugin.__name__.endswith("conftest"):
            code = getattr(vars(plugin).get("pytest_addoption"), "__code__", None)
            yield from (
                c for c in getattr(code, "co_consts", ()) if isinstance(c, str) and c.startswith("--")
            )
