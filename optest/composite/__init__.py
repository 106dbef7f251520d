"""Composite rules: an op's forward or backward, written in primitive ops."""

from optest.composite import rules
from optest.composite.kernels import rule_kernel
from optest.composite.namespace import prim
from optest.ops import BUILTINS  # taken from here, they have their rules

__all__ = ["BUILTINS", "prim", "rule_kernel", "rules"]
