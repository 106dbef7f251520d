"""How pytest was started."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

# The first four count even when they are empty.
_CONFIGURATIONS = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
_SECTION = re.compile(rb"^\[(tool[.:])?pytest\b", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Start:
    """Taken before a conftest.py or a test has changed it, so that a further seed can start alike."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    # `python -m pytest` has the current folder on it and `pytest` has not, so they may import other code.
    path: tuple[str, ...] = field(default_factory=lambda: tuple(map(str, sys.path)))
    program: str = field(default_factory=lambda: "".join(sys.argv[:1]))


def require_configuration(config: pytest.Config) -> None:
    """pytest looks for its configuration before it knows this plugin's options.

    It so takes the FILE of ``--optest-html FILE``, once that exists, for a path of tests. If FILE lies
    elsewhere, the project's settings would be lost in silence.
    """
    options, folder = config.known_args_namespace, config.invocation_params.dir
    words = [*os.environ.get("PYTEST_ADDOPTS", "").split(), *config.invocation_params.args]
    if "--optest-html" not in words or options.inifilename or not os.path.exists(options.optest_html):
        return
    paths = [os.path.abspath(folder / word.partition("::")[0]) for word in options.file_or_dir]
    start = Path(os.path.commonpath([path for path in paths if os.path.exists(path)] or [folder]))
    files = (parent / name for parent in (start, *start.parents) for name in _CONFIGURATIONS)
    meant = next(filter(_configures_pytest, files), None)
    if meant and meant != config.inipath:
        raise pytest.UsageError(
            f"write --optest-html={options.optest_html}, with an equals sign: pytest has taken that file "
            f"for a path of tests, and so has not read {meant}"
        )


def _configures_pytest(file: Path) -> bool:
    return file.is_file() and ("pytest" in file.name or bool(_SECTION.search(file.read_bytes())))
