"""The decorators and small functions that Paddle's test files import."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from optest.core.dtypes import BFLOAT16, Array, as_dtype

C = TypeVar("C")
F = TypeVar("F", bound=Callable[..., Any])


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


def check_out_dtype(
    api_fn: Callable[..., Any],
    in_specs: Sequence[Sequence[Any]],
    expect_dtypes: Iterable[str],
    target_index: int = 0,
    **configs: Any,
) -> None:
    """In a static graph, ``api_fn`` must give each of ``expect_dtypes`` for an input of that dtype.

    A spec is ``(shape, dtype)`` or ``(shape,)``. The second means that dtype at ``target_index``, and
    otherwise float32.
    """
    import paddle

    if any(len(spec) not in (1, 2) for spec in in_specs):
        raise ValueError(f"each of in_specs must be (shape,) or (shape, dtype), unlike in {in_specs!r}")
    for due in expect_dtypes:
        filled = [(*spec, due if i == target_index else "float32")[:2] for i, spec in enumerate(in_specs)]
        # The older graph infers a dtype without asking whether there is a kernel for it.
        with (
            paddle_static_guard(),
            paddle.pir_utils.OldIrGuard(),
            paddle.static.program_guard(paddle.static.Program()),
        ):
            inputs = [paddle.static.data(f"input_{i}", *spec) for i, spec in enumerate(filled)]
            found = as_dtype(api_fn(*inputs, **configs).dtype)
        if found != (BFLOAT16 if due == "uint16" else as_dtype(due)):
            raise ValueError(f"{getattr(api_fn, '__name__', api_fn)} gives {found} for {due} inputs")


class OpTestTool:
    """Decorators that skip a test or a class."""

    @staticmethod
    def skip_if(condition: object, reason: str) -> Callable[[F], F]:
        return unittest.skipIf(condition, reason)

    @staticmethod
    def skip_if_not_cpu() -> Callable[[F], F]:
        import paddle

        return unittest.skipIf(paddle.get_device() != "cpu", "Paddle's device is not the CPU")

    @staticmethod
    def skip_if_not_cpu_bf16() -> Callable[[F], F]:
        import paddle

        is_able = paddle.get_device() == "cpu" and paddle.base.core.supports_bfloat16()
        return unittest.skipUnless(is_able, "Paddle's device is not a CPU with bfloat16")


def _require_reason(decorator: str, reason: object) -> None:
    if not isinstance(reason, str):
        raise TypeError(f'{decorator} needs its reason: write @{decorator}(reason="...")')
    if not reason.strip():
        raise ValueError(f"the reason of {decorator} is empty")
