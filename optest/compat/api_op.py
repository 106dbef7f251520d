"""An op that is in no registry, and that a test defines by its ``python_api``."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optest.backends.detect import signature_of
from optest.compat.flags import HINTS, IGNORED_ATTRS, OFF_HINTS
from optest.compat.paddle_ops import Order, Schema, order_of, schema_of
from optest.core.errors import name_list
from optest.core.op import Framework, Function, Op, Parameters, Slot
from optest.core.spelling import nearest
from optest.declare.arrays import is_named_list
from optest.declare.registry import list_ops
from optest.ops import BUILTINS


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
    if schema and framework == "paddle":
        order = order_of(name, inputs.keys() & {slot.name for slot in schema.inputs}, attrs)
        assert order
        return _paddles(name, api, schema, order, inputs)
    taken = set(signature.parameters) if (signature := signature_of(api)) else set()
    taken |= {"is_test"} if "training" in taken else set()
    ignored = {*HINTS, *OFF_HINTS, *IGNORED_ATTRS.get(name, ())} - taken
    returned = name_list(getattr(test, "python_out_sig", None) or (), "python_out_sig")
    inner = {member for value in outputs.values() if is_named_list(value) for member, _ in value}
    outputs |= {slot: None for slot in returned if slot not in outputs and slot not in inner}
    declared = Schema(
        _slots(inputs, schema.inputs if schema else ()),
        _slots(outputs or {"Out": None}, schema.outputs if schema else ()),
        dict.fromkeys(_ordered([a for a in attrs if a not in ignored], list(schema.attrs) if schema else [])),
        (),
    )
    return ApiOp(name, api, declared)


def misspelt_op(op: ApiOp) -> list[str]:
    """A weakness if the test may have meant a kernel of the user's, which then was not checked."""
    meant = not op.is_paddles and nearest(op.name, [name for name in list_ops() if name not in BUILTINS])
    return [f"op {op.name!r} is not registered, so only python_api ran; did you mean {meant!r}?"] * bool(
        meant
    )


def _paddles(name: str, api: Function, schema: Schema, order: Order, given: Mapping[str, Any]) -> ApiOp:
    # The function has the last word on what it needs.
    inputs = tuple(replace(s, optional=s.optional or s.name not in given) for s in schema.inputs)
    exact = [slot.name for slot in inputs if slot.name in order.attrs]
    return ApiOp(name, api, replace(schema, inputs=inputs), exact, is_paddles=True)


def _given(test: unittest.TestCase, side: str) -> dict[str, Any]:
    """What is no dict gets its error when the declaration is read."""
    given = getattr(test, side, None)
    return dict(given) if isinstance(given, Mapping) else {}


def _slots(given: Mapping[str, Any], paddles: Sequence[Slot]) -> tuple[Slot, ...]:
    names = _ordered(list(given), [slot.name for slot in paddles])
    return tuple(Slot(name, is_named_list(given[name]), given[name] is None) for name in names)


def _ordered(names: list[str], paddles: list[str]) -> list[str]:
    return sorted(names, key=paddles.index) if set(names) <= set(paddles) else names
