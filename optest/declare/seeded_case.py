"""A TestCase whose random data depends on its name and OPTEST_SEED, and on nothing else."""

from __future__ import annotations

import threading
import unittest
from collections.abc import Callable
from functools import partial
from typing import Any

from optest.core.errors import WeakCheckWarning
from optest.core.plan import Origin
from optest.core.seeding import seed_for
from optest.declare.generators import seeded_test
from optest.declare.marks import refuse_parametrize
from optest.report.replay import replay_command
from optest.report.signals import drop_own_frames

__unittest = True
__tracebackhide__ = True

_NO_SET_UP = vars(unittest.TestCase)["setUpClass"].__func__
_setting_up: set[tuple[int, type]] = set()


class SeededCase(unittest.TestCase):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "setUpClass" in vars(cls) or not hasattr(cls.setUpClass, "_optest_seeded"):
            cls.setUpClass = classmethod(_seeded_set_up(cls))  # type: ignore[method-assign,assignment]

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        with seeded_test(seed_of(self)):
            return super().run(result)

    def debug(self) -> None:
        with seeded_test(seed_of(self)):
            super().debug()

    def _callSetUp(self) -> None:
        refuse_parametrize(self)
        super()._callSetUp()  # type: ignore[misc]

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        try:
            super()._callTestMethod(method)  # type: ignore[misc]
        except (AssertionError, WeakCheckWarning) as error:
            # Python 3.10 puts the frame that re-raises back into the traceback.
            ours = error.__traceback__
            drop_own_frames(error)
            if ours:
                ours.tb_next = error.__traceback__
            raise


def seed_of(test: unittest.TestCase) -> int:
    return seed_for(type(test).__name__, test._testMethodName)


def origin_of(test: unittest.TestCase) -> Origin:
    return Origin(f"{type(test).__name__}.{test._testMethodName}", partial(replay_command, test))


def _seeded_set_up(owner: Any) -> Callable[[type], None]:
    own = vars(owner).get("setUpClass")

    def seeded_set_up(cls: type) -> None:
        # An inherited one is looked up now, as a subclass may have put a mixin in between.
        set_up = own.__get__(None, cls) if own else super(owner, cls).setUpClass
        key = threading.get_ident(), cls
        # unittest's own draws nothing. Called through super(), seeding again would repeat the same numbers.
        if getattr(set_up, "__func__", None) is _NO_SET_UP or key in _setting_up:
            set_up()
            return
        _setting_up.add(key)
        try:
            with seeded_test(seed_for(cls.__name__)):
                set_up()
        finally:
            _setting_up.remove(key)

    seeded_set_up._optest_seeded = True  # type: ignore[attr-defined]
    return seeded_set_up
