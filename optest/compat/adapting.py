"""A declaration with Paddle's flags, execution hints, places and ``python_api`` applied."""

from __future__ import annotations

import unittest
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from optest.backends.detect import framework_of
from optest.compat.api_op import ApiOp, api_op, misspelt_op
from optest.compat.flags import without_hints
from optest.compat.places import chosen_devices, overrides_places
from optest.compat.python_api import PythonApi, framework_for
from optest.compat.sequences import without_lods
from optest.core.dtypes import BFLOAT16
from optest.core.op import Function
from optest.declare.bits import decoder
from optest.declare.declaration import Declaration, function_of
from optest.declare.implementations import Api
from optest.declare.registry import list_ops

__unittest = True


def adapted(test: unittest.TestCase, flags: Mapping[str, Any]) -> Declaration:
    function = function_of(test, "python_api") or function_of(test, "public_python_api")
    eager = all(flags.get(flag) is None or flags[flag] for flag in ("check_dygraph", "check_eager"))
    is_off = not eager or bool(getattr(test, "use_custom_device", False))
    declared = _with_api(test, function, is_off) if function else Declaration.of(test)
    with_rule = flags.get("check_prim") or flags.get("check_prim_pir")
    selection = replace(
        declared.selection,
        rule="only" if flags.get("only_check_prim") else "on" if with_rule else "off",
        devices=partial(chosen_devices, test) if overrides_places(test) else None,
    )
    attrs = without_hints(declared.op, declared.attrs)
    return replace(declared, attrs=attrs, selection=selection, atol=flags.get("atol"))


def _with_api(test: unittest.TestCase, function: Function, is_off: bool) -> Declaration:
    name, stated = getattr(test, "op_type", None), getattr(test, "python_api_framework", None)
    if isinstance(name, str) and name not in list_ops():
        declared = Declaration.of(test, op := api_op(test, name, function, framework_for(function, stated)))
        declared = replace(declared, weaknesses=(*declared.weaknesses, *misspelt_op(op)))
    else:
        declared = Declaration.of(test)
    lods: dict[str, Any] = {}
    if (stated or framework_of(function)) == "paddle":
        (inputs, lods), (outputs, _) = without_lods(declared.inputs), without_lods(declared.outputs)
        declared = replace(declared, inputs=inputs, outputs=outputs)
        if not (is_off and declared.op.has_kernel):  # Paddle has no uint16
            declared = replace(declared, decode=decoder(declared.op, BFLOAT16))
    written = declared.attrs if isinstance(declared.attrs, Mapping) else {}
    # None stands for the op's default, where the op has defaults.
    has_defaults = not isinstance(declared.op, ApiOp) or declared.op.is_paddles
    attrs = {attr: value for attr, value in written.items() if value is not None or not has_defaults}
    api = PythonApi(function, stated, getattr(test, "python_out_sig", None), attrs, lods, is_off)
    selection = replace(declared.selection, python_api=Api(api.kernel, api.unavailable, is_off))
    return replace(declared, selection=selection)
