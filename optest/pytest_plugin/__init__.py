"""The pytest plugin: its options and its fixture.

pytest loads it in every run, also of other projects. So it imports the rest of optest, and with that NumPy,
only once a test has done so or an option asks for it.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from optest.pytest_plugin.news import Listener, Relay
from optest.pytest_plugin.recorder import Recorder
from optest.pytest_plugin.start import Start, require_configuration
from optest.pytest_plugin.summary import Summary
from optest.recording.settings import setting

_START = "optest-start"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("optest").addoption
    add("--optest-html", metavar="FILE", help="write the table and the failures as one self-contained page")
    add("--optest-seed", type=int, metavar="N", help="seed the tests' data, as OPTEST_SEED=N does")
    add("--optest-seeds", type=int, metavar="N", help="run under N seeds, and name the flaky tests")
    add("--optest-strict", action="store_true", help="fail a weak check, as OPTEST_STRICT=1 does")
    # For the process that runs a further one of --optest-seeds: that seed, and the file to report to.
    add("--optest-further-seed", type=int, help=argparse.SUPPRESS)
    add("--optest-relay", help=argparse.SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """So early that a conftest.py sees the environment that it will see in a replay."""
    require_configuration(early_config)
    _set_environment(early_config, early_config.known_args_namespace)
    early_config.pluginmanager.register(Start(), _START)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    options, register = config.option, config.pluginmanager.register
    if options.optest_seeds is not None and options.optest_seeds < 1:
        raise pytest.UsageError(f"--optest-seeds must be at least 1, not {options.optest_seeds}")
    _set_environment(config, options)  # again, for a plugin that a conftest.py loads
    register(Recorder(has_page=options.optest_html is not None, is_hunt=bool(options.optest_seeds)))
    if hasattr(config, "workerinput"):  # an xdist worker, whose reports go to the controller
        return
    start = config.pluginmanager.get_plugin(_START)
    start = start if isinstance(start, Start) else Start()
    receiver = Relay(config) if options.optest_relay else Summary(config, start)
    register(Listener(receiver.take))
    register(receiver)


@pytest.fixture
def optest_seed(request: pytest.FixtureRequest) -> Iterator[int]:
    """Seeds Python's, NumPy's, PyTorch's and Paddle's global generators, as OpTest does, and gives the seed.

    The seed depends only on the test's name and OPTEST_SEED. The generators are put back afterwards.
    """
    from optest.core.seeding import seed_for
    from optest.declare.generators import seeded_test

    names = [request.cls.__name__] if request.cls else []
    with seeded_test(seed := seed_for(*names, request.node.name)):
        yield seed


def _set_environment(config: pytest.Config, options: argparse.Namespace) -> None:
    stack = ExitStack()
    config.add_cleanup(stack.close)
    for seed in (options.optest_seed, options.optest_further_seed):
        if seed is not None:
            stack.enter_context(setting("OPTEST_SEED", str(seed)))
    if options.optest_strict:
        stack.enter_context(setting("OPTEST_STRICT", "1"))
