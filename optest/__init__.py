"""Test tensor operators and their gradients, with no tolerance to tune."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optest.case import OpTest
    from optest.compat.bfloat16 import convert_float_to_uint16, convert_uint16_to_float
    from optest.compat.checker2017 import GradientChecker, create_op, get_numeric_gradient
    from optest.compat.helpers import skip_check_grad_ci
    from optest.composite import prim
    from optest.core.errors import CheckError, WeakCheckWarning
    from optest.core.op import Op
    from optest.core.result import Result
    from optest.declare.registry import get_op, list_ops, register_op
    from optest.functional import compare, gradcheck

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
]

_HOMES = (
    *("case", "compat.bfloat16", "compat.checker2017", "compat.helpers"),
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
