"""Test tensor operators and their gradients, with no tolerance to tune."""

from optest import ops as _ops  # noqa: F401  (registers the built-in ops)
from optest.case import OpTest
from optest.compat.bfloat16 import convert_float_to_uint16, convert_uint16_to_float
from optest.compat.checker2017 import GradientChecker, create_op, get_numeric_gradient
from optest.compat.helpers import skip_check_grad_ci
from optest.composite import prim
from optest.errors import CheckError, WeakCheckWarning
from optest.functional import gradcheck
from optest.registry import Op, get_op, list_ops, register_op
from optest.results import Result

__all__ = [
    "CheckError",
    "GradientChecker",
    "Op",
    "OpTest",
    "Result",
    "WeakCheckWarning",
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
