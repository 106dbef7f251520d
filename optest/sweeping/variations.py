"""Hard inputs: named variations of a test's arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays, Sample
from optest.core.precision import Precision, narrowest
from optest.numerics.structure import Structure

# Hard values go among ordinary ones, which keep the scale that errors are judged on.
SHARE = 0.25
# exp overflows float32 at 89, a square overflows float16 at 256, and exp overflows float64 at 710.
LARGE = (100, -100, 256, -256, 10_000, -10_000)
# Its square is zero in float16, and it is lost beside 1 in float32.
TINY = 2.0**-24
# The variance becomes about 1e-6, where a misplaced epsilon shows. At its square, exp(x) - 1 has few digits.
SMALL = 2.0**-10
# exp of the whole row is zero in float32, and not in float64.
LOW_ROW = -200
# In standard deviations. About 1 / sqrt(eps), where E[x^2] - E[x]^2 has no digit left.
HALF_SHIFT, SHIFT = 64, 4096
# In standard deviations. Zeros that pad a row stand out, and 16 bits still hold the data.
SLIGHT_SHIFT = 4
# The softmax of a logit that is this far above the others' logsumexp is 0.999, which 16 bits round to 1.
DOMINANT = 7


@dataclass(frozen=True)
class Source:
    """What a variation makes one input's new values from."""

    x: Array  # widened, with zeros for what is not finite
    first: Array  # the same for the first input that is varied with it
    precision: Precision
    rng: np.random.Generator
    others: Arrays  # all the inputs
    attrs: Mapping[str, object]

    @property
    def ignored(self) -> int | None:
        """The label that an attr such as ``ignore_index`` or ``padding_idx`` names."""
        named = (value for name, value in self.attrs.items() if re.search("ignore_|pad(ding)?_id", name))
        return next((value for value in named if type(value) is int), None)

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
    # Of several inputs: all at once, each by itself, or both, where one change could hide another's effect.
    # Or else each input that holds integers.
    inputs: Literal["together", "alone", "both", "labels"] = "together"
    is_extreme: bool = False  # large enough for a formula to overflow, or for its terms to swamp the result
    suits_constants: bool = False  # it is also for inputs that have no gradient, such as targets
    shows_padding: bool = False  # it is also tried at ragged sizes


def _ties(s: Source) -> Array:
    ordered = np.sort(s.first, axis=None)
    pool = ordered[[0, ordered.size // 2, -1]]
    return np.asarray(pool[s.rng.integers(pool.size, size=s.x.shape)])


def _shifted(s: Source, spreads: float | None = None) -> Array:
    spreads = spreads or (HALF_SHIFT if s.precision.width == "half" else SHIFT)
    return np.asarray(s.x + spreads * (s.x.std() or 1))


def _dominant(s: Source) -> Array:
    """In each row. It is the label's, if some input may hold labels."""
    if not s.x.ndim or s.x.dtype.kind == "c":
        return s.x
    rows, width = s.x.shape[:-1], s.x.shape[-1]
    integers = (a for a in s.others.values() if a.dtype.kind in "iu" and a.size * width == s.x.size)
    labels = next(integers, s.rng.integers(width, size=rows)).reshape(*rows, 1)
    return np.where(np.arange(width) == labels, np.logaddexp.reduce(s.x, -1, keepdims=True) + DOMINANT, s.x)


def _thresholds(s: Source) -> Array:
    numbers = [value for value in s.attrs.values() if isinstance(value, float) and 0 < abs(value) < np.inf]
    signed = [sign * number for number in numbers for sign in (1, -1)]
    return s.some(s.rng.choice(signed, s.x.shape)) if signed else s.x


def _at(value: float) -> Variation:
    return Variation(f"values of {value:g}", lambda s: s.some(value), "alone", is_extreme=True)


VARIATIONS = (
    Variation("one zero", lambda s: s.some(0, share=0)),
    Variation("some zeros", lambda s: s.some(0), "both", suits_constants=True),
    Variation("all zeros", lambda s: np.zeros_like(s.x), "both", suits_constants=True),
    Variation("a row of zeros", lambda s: s.row(np.zeros(())), suits_constants=True),
    Variation("ties", _ties, shows_padding=True),
    Variation("whole numbers", lambda s: np.round(s.x)),
    Variation("a constant row", lambda s: s.row(np.atleast_1d(s.x)[..., :1])),
    Variation("equal values", lambda s: np.full_like(s.x, s.x.flat[0])),
    Variation("flipped signs", lambda s: -s.x),
    Variation("negative values", lambda s: -np.abs(s.x), shows_padding=True),
    Variation("the attrs' values", _thresholds),
    Variation("a dominant logit", _dominant, "alone"),
    Variation("a slightly shifted mean", lambda s: _shifted(s, SLIGHT_SHIFT), shows_padding=True),
    *map(_at, LARGE),
    Variation("values 256 times as large", lambda s: s.x * 256, "alone", is_extreme=True),
    Variation(
        f"a row shifted by {LOW_ROW}",
        lambda s: s.row(s.x + LOW_ROW),
        "alone",
        is_extreme=True,
        shows_padding=True,
    ),
    Variation("a shifted mean", _shifted, "alone", is_extreme=True, shows_padding=True),
    Variation("some tiny values", lambda s: s.some(np.where(s.x.real < 0, -TINY, TINY))),
    Variation("small values", lambda s: s.x * SMALL, "both"),
    Variation("tiny values", lambda s: s.x * SMALL**2 if s.precision.underflow < TINY else s.x),
    Variation("some ignored labels", lambda s: s.some(s.ignored) if s.ignored is not None else s.x, "labels"),
    Variation(
        "only ignored labels", lambda s: s.x * 0 + s.ignored if s.ignored is not None else s.x, "labels"
    ),
)
BY_NAME = {variation.name: variation for variation in VARIATIONS}


def varied(variation: Variation, sample: Sample, names: Sequence[str], attrs: Mapping[str, object]) -> Arrays:
    """Those inputs in their own dtypes. An element stays if it, or its new value, is not finite."""
    with np.errstate(all="ignore"):
        return dict(_each_varied(variation, sample, [n for n in names if sample.inputs[n].size], attrs))


def _each_varied(
    variation: Variation, sample: Sample, names: Sequence[str], attrs: Mapping[str, object]
) -> Iterator[tuple[str, Array]]:
    rng, first = np.random.default_rng([sample.seed, VARIATIONS.index(variation)]), None
    for name in names:
        array = sample.inputs[name]
        wide = np.where(np.isfinite(array), doubled(array), 0)
        first = wide if first is None else first
        source = Source(wide, first, narrowest({name: array}), rng, sample.inputs, attrs)
        values = np.asarray(variation.make(source))
        if np.array_equal(values, wide):
            yield name, array
            continue
        values = np.where(
            np.isfinite(array), values if array.dtype.kind == "c" else values.real, doubled(array)
        )
        values = np.asarray(Structure.of(array).imposed(values)).astype(array.dtype)
        yield name, np.where(np.isfinite(array) & np.isfinite(values), values, array)
