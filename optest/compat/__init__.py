"""Paddle's extra names and flags, and the checker of its 2017 design."""

from optest.compat.helpers import (
    _set_use_system_allocator,
    paddle_static_guard,
    randomize_probability,
    skip_check_inplace_ci,
)

__all__ = [
    "_set_use_system_allocator",
    "paddle_static_guard",
    "randomize_probability",
    "skip_check_inplace_ci",
]
