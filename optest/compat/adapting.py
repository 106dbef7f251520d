"""A declaration with Paddle's flags, execution hints and ``python_api`` applied."""

from __future__ import annotations

import unittest
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optest.compat.flags import without_hints
from optest.compat.python_api import python_api_kernel
from optest.core.call import Call
from optest.core.kernel import Kernel
from optest.declare.declaration import Declaration, function_of

__unittest = True


def adapted(declared: Declaration, test: unittest.TestCase, flags: Mapping[str, Any]) -> Declaration:
    api = function_of(test, "python_api") or function_of(test, "public_python_api")

    def api_kernel(call: Call) -> Kernel:
        given = [name for name, value in (declared.attrs or {}).items() if value is not None]
        outputs, framework = (getattr(test, n, None) for n in ("python_out_sig", "python_api_framework"))
        return python_api_kernel(call, api, outputs, framework, given)

    eager = all(flags.get(name) is None or flags[name] for name in ("check_dygraph", "check_eager"))
    with_rule = flags.get("check_prim") or flags.get("check_prim_pir")
    selection = replace(
        declared.selection,
        rule="only" if flags.get("only_check_prim") else "on" if with_rule else "off",
        python_api=api_kernel if api and eager and not getattr(test, "use_custom_device", False) else None,
    )
    attrs = without_hints(declared.op, declared.attrs)
    return replace(declared, attrs=attrs, selection=selection, atol=flags.get("atol"))
