"""The random generators and JAX keys among a function's arguments."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from optest.backends import trees


def is_generator(value: Any) -> bool:
    kinds = np.random.Generator | np.random.RandomState | random.Random
    return isinstance(value, kinds) or (type(value).__name__ == "Generator" and hasattr(value, "set_state"))


@contextmanager
def rewound(generators: Sequence[Any]) -> Iterator[None]:
    """Round a call: put back the generators' states."""
    with ExitStack() as stack:
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                stack.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            else:
                stack.callback(generator.set_state, generator.get_state())
        yield


def redrawn(arguments: Any, draw: int) -> Any:
    """``arguments`` with generators and keys that give other numbers for each ``draw``, and their own for 0.

    A generator is changed in place, so call this within ``rewound``.
    """
    return trees.mapped(arguments, partial(_reseeded, draw)) if draw else arguments


def _reseeded(draw: int, value: Any) -> Any:
    jax = sys.modules.get("jax")
    if jax and isinstance(value, jax.Array):
        is_raw_key = value.dtype == np.uint32 and value.shape == (2,)
        is_key = is_raw_key or (jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) and not value.shape)
        return jax.random.fold_in(value, draw) if is_key else value
    if is_generator(value) and hasattr(value, "manual_seed"):
        value.manual_seed(value.initial_seed() ^ draw)
    elif is_generator(value):
        for _ in range(draw):
            value.random()
    return value
