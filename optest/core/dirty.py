"""New arrays that hold NaNs, so that an element which a kernel never writes shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from optest.core.dtypes import KNOWN, Array, is_floating


@contextmanager
def dirtied(library: ModuleType, soil: Callable[[Any], Any]) -> Iterator[None]:
    """What the library's ``empty`` and ``empty_like`` return goes through ``soil``."""

    def allocate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return soil(original(*args, **kwargs))

    with ExitStack() as stack:
        for name in ("empty", "empty_like"):
            stack.callback(setattr, library, name, original := getattr(library, name))
            setattr(library, name, partial(allocate, original))
        yield


def dirty_numpy() -> AbstractContextManager[None]:
    return dirtied(np, _soiled)


def _soiled(array: Array) -> Array:
    if array.dtype in KNOWN and is_floating(array.dtype):
        array[...] = np.nan
    return array
