"""Hard inputs: named variations of a test's arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.core.precision import Precision, precision_of

# Hard values go among ordinary ones, which keep the scale that errors are judged on.
SHARE = 0.25
# exp overflows float32 at 89, a square overflows float16 at 256, and exp overflows float64 at 710.
LARGE = (100, -100, 256, -256, 10_000, -10_000)
# Its square is zero in float16, and it is lost beside 1 in float32.
TINY = 2.0**-24
# The variance becomes about 1e-6, where a misplaced epsilon shows.
SMALL = 2.0**-10
# exp of the whole row is zero in float32, and not in float64.
LOW_ROW = -200
# In standard deviations. About 1 / sqrt(eps), where E[x^2] - E[x]^2 has no digit left.
HALF_SHIFT, SHIFT = 64, 4096


@dataclass(frozen=True)
class Source:
    """What a variation makes one input's new values from."""

    x: Array  # widened, with zeros for what is not finite
    first: Array  # the same for the first input that is varied with it
    precision: Precision
    rng: np.random.Generator

    def some(self, values: Array | float, share: float = SHARE) -> Array:
        """``x`` with ``values`` in a random share of its elements, and in at least one."""
        chosen = self.rng.permutation(self.x.size) < max(share * self.x.size, 1)
        return np.where(chosen.reshape(self.x.shape), values, self.x)

    def row(self, values: Array) -> Array:
        """``x`` with ``values`` in one row. An array of one row stays as it is."""
        if self.x.ndim < 2 or self.x.size == self.x.shape[-1]:
            return self.x
        rows = np.arange(self.x.size // self.x.shape[-1]).reshape(*self.x.shape[:-1], 1)
        return np.where(rows == self.rng.integers(rows.size), values, self.x)


@dataclass(frozen=True)
class Variation:
    name: str
    make: Callable[[Source], Array]
    # Also vary each input by itself, because the others' variations could hide its effect.
    alone: bool = False


def _ties(s: Source) -> Array:
    ordered = np.sort(s.first, axis=None)
    pool = ordered[[0, ordered.size // 2, -1]]
    return np.asarray(pool[s.rng.integers(pool.size, size=s.x.shape)])


def _shifted(s: Source) -> Array:
    spreads = HALF_SHIFT if s.precision.width == "half" else SHIFT
    return np.asarray(s.x + spreads * (s.x.std() or 1))


def _at(value: float) -> Variation:
    return Variation(f"values of {value:g}", lambda s: s.some(value))


VARIATIONS = (
    Variation("one zero", lambda s: s.some(0, share=0)),
    Variation("some zeros", lambda s: s.some(0)),
    Variation("all zeros", lambda s: np.zeros_like(s.x), alone=True),
    Variation("ties", _ties),
    Variation("whole numbers", lambda s: np.round(s.x)),
    Variation("a constant row", lambda s: s.row(np.atleast_1d(s.x)[..., :1])),
    Variation("equal values", lambda s: np.full_like(s.x, s.x.flat[0])),
    Variation("flipped signs", lambda s: -s.x),
    Variation("negative values", lambda s: -np.abs(s.x)),
    *map(_at, LARGE),
    Variation("values 256 times as large", lambda s: s.x * 256, alone=True),
    Variation(f"a row shifted by {LOW_ROW}", lambda s: s.row(s.x + LOW_ROW)),
    Variation("a shifted mean", _shifted),
    Variation("some tiny values", lambda s: s.some(np.where(s.x.real < 0, -TINY, TINY))),
    Variation("small values", lambda s: s.x * SMALL, alone=True),
)


def varied(variation: Variation, arrays: Arrays, seed: int) -> Arrays:
    """``arrays`` in their own dtypes. An element stays if it, or its new value, is not finite."""
    rng = np.random.default_rng([seed, VARIATIONS.index(variation)])
    return dict(_each_varied(variation, arrays, rng))


def _each_varied(
    variation: Variation, arrays: Arrays, rng: np.random.Generator
) -> Iterator[tuple[str, Array]]:
    first = None
    for name, array in arrays.items():
        wide = np.where(np.isfinite(array), doubled(array), 0)
        first = wide if first is None else first
        values = np.asarray(variation.make(Source(wide, first, precision_of(array.dtype), rng)))
        values = (values if array.dtype.kind == "c" else values.real).astype(array.dtype)
        yield name, np.where(np.isfinite(array) & np.isfinite(values), values, array)
