"""Optional declarations under a wrong name, which would leave a test running on the defaults."""

from __future__ import annotations

import unittest
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from optest.core.call import Call
from optest.core.dtypes import as_dtype, is_floating
from optest.core.errors import NEAR_SPELLING

# For a dict whose keys suit the declaration too, "attributes" is near enough to "attrs".
LOOSE_SPELLING = 0.6
# The packages whose classes a test inherits from, and whose attributes are not the user's.
_NOT_THEIRS = ("builtins", "unittest", "optest")


def attributes_of(test: unittest.TestCase) -> dict[str, Any]:
    """Those that the user has set. No property is run."""
    theirs = (cls for cls in type(test).__mro__ if cls.__module__.partition(".")[0] not in _NOT_THEIRS)
    found = {name: value for owner in reversed([test, *theirs]) for name, value in vars(owner).items()}
    return {name: value for name, value in found.items() if not name.startswith("__")}


def misspelt(attributes: Mapping[str, Any], call: Call, *, reads_outputs: bool) -> Iterator[str]:
    """A weakness for each attribute that is named like a declaration, and holds what that would."""
    for name, value in attributes.items():
        if name not in ("attrs", "outputs", "inputs", "dtype", "reference", "python_api"):
            meant = _meant(name, value, attributes, call)
            if meant and (reads_outputs or meant != "outputs"):
                yield f"the test sets {name}, which no check reads; did you mean {meant}?"


def _meant(name: str, value: Any, attributes: Mapping[str, Any], call: Call) -> str | None:
    if isinstance(value, Mapping):
        slots = {*(slot.name for slot in call.op.outputs), *call.op.aliases}
        for meant, keys in (("attrs", call.attrs.keys()), ("outputs", slots)):
            declared = attributes.get(meant)
            lost = (value.keys() & keys) - set(declared if isinstance(declared, Mapping) else ())
            if lost and (meant[:-1] in name.lower() or _is_near(name, meant, LOOSE_SPELLING)):
                return meant
    elif callable(value) and not isinstance(value, type):
        unset = (meant for meant in ("reference", "python_api") if attributes.get(meant) is None)
        return next((meant for meant in unset if _is_near(name, meant, NEAR_SPELLING)), None)
    elif attributes.get("dtype") is None and _is_near(name, "dtype", NEAR_SPELLING):
        with suppress(ValueError):
            dtype, used = as_dtype(value), [array.dtype for array in call.sample.inputs.values()]
            # A name like x_dtype is a parameter of the test's own.
            if is_floating(dtype) and dtype not in used and not name.endswith("_dtype"):
                return "dtype"
    return None


def _is_near(name: str, meant: str, least: float) -> bool:
    if name.lower()[0] != meant[0]:
        return False
    from difflib import SequenceMatcher

    return SequenceMatcher(None, name.lower(), meant).ratio() >= least
