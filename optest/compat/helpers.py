"""The decorators and small functions that Paddle's test files import."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from optest.core.dtypes import Array

C = TypeVar("C")


def skip_check_grad_ci(reason: str | None = None) -> Callable[[C], C]:
    """Class decorator: record why a class has no gradient check. It skips nothing."""
    _require_reason("skip_check_grad_ci", reason)

    def record(cls: Any) -> Any:
        cls.no_need_check_grad, cls.no_grad_check_reason = True, reason
        return cls

    return record


def no_gradient_reason(cls: type) -> str | None:
    """Why a test class declares no gradient check, if it does."""
    if not getattr(cls, "no_need_check_grad", False):
        return None
    return getattr(cls, "no_grad_check_reason", "no reason given (no_need_check_grad)")


def skip_check_inplace_ci(reason: str | None = None) -> Callable[[C], C]:
    """Class decorator with no effect: there is no in-place pass to skip."""
    _require_reason("skip_check_inplace_ci", reason)
    return lambda cls: cls


def randomize_probability(batch_size: int, class_num: int, dtype: Any = "float32") -> Array:
    """Random rows that are positive and sum to 1."""
    weights = np.random.uniform(0.1, 1, (batch_size, class_num))
    rows: Array = (weights / weights.sum(1, keepdims=True)).astype(dtype)
    return rows


def _set_use_system_allocator(value: bool | None = None) -> bool:
    """No effect: NumPy always uses the system's allocator."""
    return True


@contextmanager
def paddle_static_guard() -> Iterator[None]:
    """Put Paddle, if the test has imported it, in static mode for a while."""
    paddle = sys.modules.get("paddle")
    if paddle is None or not paddle.in_dynamic_mode():
        yield
        return
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


def _require_reason(decorator: str, reason: object) -> None:
    if not isinstance(reason, str):
        raise TypeError(f'{decorator} needs its reason: write @{decorator}(reason="...")')
    if not reason.strip():
        raise ValueError(f"the reason of {decorator} is empty")
