"""pytest's marks that would silently do nothing on a TestCase."""

from __future__ import annotations

import inspect
import re
import sys
import unittest
from typing import Any


def refuse_parametrize(test: unittest.TestCase) -> None:
    """The test would run once, and might pass on its parameters' defaults."""
    if _is_parametrized(test):
        raise TypeError(
            f"pytest.mark.parametrize has no effect on {type(test).__name__}.{test._testMethodName}, as on "
            'any unittest.TestCase. Use @parameterized.expand(["float32", "float16"]) on the method instead, '
            "with `from parameterized import parameterized`."
        )


def _is_parametrized(test: unittest.TestCase) -> bool:
    """A module's mark may be meant for its functions, so it counts only if the method takes its names."""
    cls = type(test)
    method = getattr(cls, test._testMethodName, None)
    if any(map(_marks, (method, *cls.__mro__))):
        return True
    listed = [mark.kwargs.get("argnames") or mark.args[0] for mark in _marks(sys.modules.get(cls.__module__))]
    names = set(re.findall(r"\w+", str(listed)))
    return bool(names and callable(method) and names & inspect.signature(method).parameters.keys())


def _marks(owner: object) -> list[Any]:
    marks = getattr(owner, "pytestmark", [])
    listed = marks if isinstance(marks, list) else [marks]
    return [mark for mark in listed if getattr(mark, "name", None) == "parametrize"]
