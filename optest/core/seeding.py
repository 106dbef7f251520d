"""Seeds that do not depend on order or runner, and NumPy's and Python's global generators."""

from __future__ import annotations

import os
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def base_seed() -> int:
    text = os.environ.get("OPTEST_SEED", "").strip() or "0"
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"OPTEST_SEED must be a whole number, not {text!r}") from None


def seed_for(*names: str) -> int:
    """A stable 32-bit hash of ``names`` and ``OPTEST_SEED``."""
    return zlib.crc32("/".join((*names, str(base_seed()))).encode(errors="surrogatepass"))


class GeneratorStates:
    """The global generators as they are now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        if self._numpy["bit_generator"] == "MT19937":
            # NumPy reads the key item by item, which is several times quicker from a list.
            self._numpy["state"]["key"] = self._numpy["state"]["key"].tolist()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards."""
    before = GeneratorStates()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        before.restore()
