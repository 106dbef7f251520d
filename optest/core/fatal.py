"""Errors that say nothing of one dtype or one point, and so end a check at once."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from optest.core.errors import text_of

# How the frameworks and drivers say that memory has run out, or that a device can no longer be trusted.
_FATAL = re.compile(
    r"out ?of ?memory|(can'?t|cannot|failed to|unable to) allocate|bad_alloc|RESOURCE_?EXHAUSTED"
    r"|\b(CUDA|HIP|XPU|MPS|NPU|NCCL)( driver| runtime)?[ _]error|Triton Error \[|\bcudaError"
    r"|_STATUS_(ALLOC_FAILED|EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR|NOT_INITIALIZED)"
    r"|device-side assert|illegal memory access|DEVICE_LOST|^AcceleratorError",
    re.IGNORECASE,
)
# These come in the words of a device error, but only refuse one call.
_REFUSAL = re.compile(r"NOT_SUPPORTED|out of resource: shared memory", re.IGNORECASE)


class Aborted(BaseException):
    """Carries a fatal error past the handlers that take an ``Exception`` for a kernel's refusal."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def describe(error: BaseException) -> str:
    """Its type and the first line of its text, even if it cannot be printed."""
    text = next(iter(text_of(error).strip().splitlines()), "")
    return type(error).__name__ + (text and f": {text}")


def is_fatal(error: BaseException) -> bool:
    text = describe(error)
    if isinstance(error, MemoryError) or (_FATAL.search(text) and not _REFUSAL.search(text)):
        return True
    return error.__cause__ is not None and error.__cause__ is not error and is_fatal(error.__cause__)


@contextmanager
def tolerated() -> Iterator[None]:
    """As ``suppress(Exception)``, round a user's code that runs outside a ``Runner``. Fatal errors go on."""
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise
