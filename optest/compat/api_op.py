"""An op that is in no registry, and that a test defines by its ``python_api``."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from optest.backends.detect import signature_of
from optest.compat.flags import HINTS, IGNORED_ATTRS, OFF_HINTS
from optest.compat.paddle_ops import Schema, order_of, schema_of
from optest.core.errors import name_list
from optest.core.op import Framework, Function, Op, Parameters, Slot
from optest.declare.arrays import is_named_list
from optest.declare.registry import list_ops

# difflib's ratio for one letter that is missing from six. Shorter names, like cos and cosh, are other ops.
_ONE_LETTER = 0.9


class ApiOp(Op):
    """It has slots and attrs, but no kernel of its own."""

    has_kernel = False

    def __init__(
        self, name: str, api: Function, schema: Schema, exact: Iterable[str] = (), is_paddles: bool = False
    ) -> None:
        super().__init__(
            name, api, schema.inputs or ["X"], schema.outputs, exact=exact, in_place=schema.in_place
        )
        self.inputs, self.ignored_attrs = schema.inputs, schema.hints
        self.parameters = Parameters(schema.attrs, False, len(schema.inputs))
        self.is_paddles = is_paddles  # whether the slots and attrs are Paddle's, or else the test's


def api_op(test: unittest.TestCase, name: str, api: Function, framework: Framework) -> ApiOp:
    inputs, attrs, outputs = (_given(test, side) for side in ("inputs", "attrs", "outputs"))
    # For another framework's function, Paddle is not worth an import.
    schema = schema_of(name) if framework == "paddle" or "paddle" in sys.modules else None
    slots = [slot.name for slot in schema.inputs] if schema else []
    if schema and framework == "paddle":
        order = order_of(name, inputs.keys() & slots, attrs)
        return ApiOp(name, api, schema, set(slots) & set(order.attrs if order else ()), is_paddles=True)
    if inputs.keys() <= set(slots):
        inputs = {slot: inputs[slot] for slot in slots if slot in inputs}
    taken = set(signature.parameters) if (signature := signature_of(api)) else set()
    taken |= {"is_test"} if "training" in taken else set()
    ignored = {*HINTS, *OFF_HINTS, *IGNORED_ATTRS.get(name, ())} - taken
    kept = {attr: None for attr in attrs if attr not in ignored}
    return ApiOp(name, api, Schema(_slots(inputs), _outputs(test, outputs), kept, ()))


def misspelt_op(op: ApiOp) -> Iterator[str]:
    """A weakness if the test may have meant a registered op, whose kernel then was not checked."""
    from difflib import get_close_matches

    for meant in () if op.is_paddles else get_close_matches(op.name, list_ops(), 1, _ONE_LETTER):
        yield f"op {op.name!r} is not registered, so only python_api ran; did you mean {meant!r}?"


def _given(test: unittest.TestCase, side: str) -> dict[str, Any]:
    """What is no dict gets its error when the declaration is read."""
    given = getattr(test, side, None)
    return dict(given) if isinstance(given, Mapping) else {}


def _outputs(test: unittest.TestCase, expected: dict[str, Any]) -> tuple[Slot, ...]:
    """Those that the test expects or names. If there are none, ``Out`` is all that the function returns."""
    named = name_list(getattr(test, "python_out_sig", None) or (), "python_out_sig")
    known = {*expected, *(name for value in expected.values() if is_named_list(value) for name, _ in value)}
    is_slip = bool(known) and known.isdisjoint(named)  # then it gets the error of an unknown output
    others = {name: None for name in named if name not in known and not is_slip}
    return _slots(expected | others) or (Slot("Out", is_list=True),)


def _slots(given: Mapping[str, Any]) -> tuple[Slot, ...]:
    def is_list(value: Any) -> bool:
        has_arrays = isinstance(value, list | tuple) and all(getattr(item, "ndim", 0) for item in value)
        return is_named_list(value) or (has_arrays and len(value) > 0)

    return tuple(Slot(name, is_list(value), value is None) for name, value in given.items())
