"""A TestCase whose random data depends on its name and OPTEST_SEED, and on nothing else."""

from __future__ import annotations

import unittest
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from optest.errors import CheckError
from optest.report.replay import replay_command
from optest.report.text import Origin
from optest.seeding import seed_for, seeded

__unittest = True
__tracebackhide__ = True

_setting_up: set[type] = set()


class SeededCase(unittest.TestCase):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        set_up = getattr(cls.setUpClass, "__func__", None)
        if set_up and not hasattr(set_up, "_optest_seeded"):
            cls.setUpClass = classmethod(_seeding(set_up))  # type: ignore[method-assign,assignment]

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        with seeded(seed_of(self)):
            return super().run(result)

    def debug(self) -> None:
        with seeded(seed_of(self)):
            super().debug()

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        try:
            super()._callTestMethod(method)  # type: ignore[misc]
        except CheckError as error:
            # Python 3.10 puts the frame that re-raises back into the traceback.
            link = error.__traceback__
            while link and link.tb_next and link.tb_next.tb_next:
                link = link.tb_next
            if link and link.tb_next and "__unittest" in link.tb_next.tb_frame.f_globals:
                link.tb_next = None
            raise


def seed_of(test: unittest.TestCase) -> int:
    return seed_for(type(test).__name__, test._testMethodName)


def origin_of(test: unittest.TestCase) -> Origin:
    method = test._testMethodName
    return Origin(f"{type(test).__name__}.{method}", partial(replay_command, type(test), method))


def _seeding(set_up: Callable[[type], None]) -> Callable[[type], None]:
    @wraps(set_up)
    def seeded_set_up(cls: type) -> None:
        if cls in _setting_up:  # called through super(): seeding again would repeat the same numbers
            return set_up(cls)
        _setting_up.add(cls)
        try:
            with seeded(seed_for(cls.__name__)):
                set_up(cls)
        finally:
            _setting_up.remove(cls)

    seeded_set_up._optest_seeded = True  # type: ignore[attr-defined]
    return seeded_set_up
