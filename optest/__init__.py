"""Test tensor operators and their gradients, with no tolerance to tune.

PYTEST_DONT_REWRITE: or pytest would warn, where a program imports optest and then starts pytest.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optest.case import OpTest
    from optest.compat.bfloat16 import (
        convert_float_to_uint16,
        convert_uint16_to_float,
        copy_bits_from_float_to_uint16,
    )
    from optest.compat.checker2017 import GradientChecker, create_op, get_numeric_gradient
    from optest.compat.helpers import (
        OpTestTool,
        _set_use_system_allocator,
        check_out_dtype,
        paddle_static_guard,
        randomize_probability,
        skip_check_grad_ci,
        skip_check_inplace_ci,
    )
    from optest.compat.places import get_device_place, get_places, is_custom_device
    from optest.composite import prim
    from optest.core.errors import CheckError, WeakCheckWarning
    from optest.core.op import Op
    from optest.core.result import Result
    from optest.declare.registry import get_op, list_ops, register_op
    from optest.functional import compare, gradcheck, sweep

__all__ = [
    "CheckError",
    "GradientChecker",
    "Op",
    "OpTest",
    "Result",
    "WeakCheckWarning",
    "compare",
    "convert_float_to_uint16",
    "convert_uint16_to_float",
    "create_op",
    "get_numeric_gradient",
    "get_op",
    "gradcheck",
    "list_ops",
    "prim",
    "register_op",
    "skip_check_grad_ci",
    "sweep",
]
# Paddle's test files import these beside OpTest.
__all__ += [
    "OpTestTool",
    "_set_use_system_allocator",
    "check_out_dtype",
    "copy_bits_from_float_to_uint16",
    "get_device_place",
    "get_places",
    "is_custom_device",
    "paddle_static_guard",
    "randomize_probability",
    "skip_check_inplace_ci",
]

_HOMES = (
    *("case", "compat.bfloat16", "compat.checker2017", "compat.helpers", "compat.places"),
    *("composite", "core.errors", "core.op", "core.result", "declare.registry", "functional"),
)

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name):
        """The package loads on first use of a name: ml_dtypes alone takes several times as long as NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'optest' has no attribute {name!r}")
        for home in _HOMES:
            found = vars(import_module(f"optest.{home}"))
            globals().update({public: found[public] for public in __all__ if public in found})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
