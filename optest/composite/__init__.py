"""Composite rules: an op's forward or backward, written in primitive ops. Importing attaches ours."""

from optest.composite import rules as _rules  # noqa: F401
from optest.composite.kernels import decomposes, rule_kernel
from optest.composite.namespace import prim

__all__ = ["decomposes", "prim", "rule_kernel"]
