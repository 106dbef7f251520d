"""Test tensor operators and their gradients, with no tolerance to tune."""

from optest.errors import CheckError, WeakCheckWarning
from optest.registry import Op, get_op, list_ops, register_op

__all__ = ["CheckError", "Op", "WeakCheckWarning", "get_op", "list_ops", "register_op"]
