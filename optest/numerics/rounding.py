"""How far rounding alone may take a result from the truth."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from optest import dtypes
from optest.dtypes import Array
from optest.numerics.function import EPS32, EPS64
from optest.numerics.packing import Packing
from optest.numerics.sampling import Draws, by_value, finite, norm, typical

# Small enough that a second difference is pure float64 rounding, large enough to redraw that rounding.
FINE = 2.0**-30
# An algorithm that loses more than this share of a well-conditioned result is unstable, not rounded.
UNSTABLE = 0.02
UNEVEN = 0.77


class Shaken(Protocol):
    def __call__(self, level: float, salt: int) -> Array:
        """The truth again, with its arguments moved by about ``level`` of themselves."""


def jittered(array: Array, level: float, salt: int) -> Array:
    """Each value moved by about ``level`` of itself. Equal values stay equal, so ``x == max(x)`` holds."""
    wide = np.array(array, dtypes.with_precision(array.dtype, dtypes.FLOAT64), order="C")
    values = wide.reshape(-1).view(np.float64)
    values *= 1 + level * by_value(np.abs(values), salt)
    return wide.astype(array.dtype, copy=False)


def response(shaken: Shaken, base: Array, level: float, salt: int) -> tuple[Array, Array]:
    """A result's slope under a relative jitter of its arguments, and what is left: mostly rounding."""
    # Unequal moves, because rounding errors cancel between two that mirror each other.
    up, down = shaken(level, salt) - base, shaken(-UNEVEN * level, salt) - base
    return (up - down) / ((1 + UNEVEN) * level), UNEVEN * up + down


def rms(values: Array) -> float:
    return norm(finite(values)) / max(values.size, 1) ** 0.5 if values.size else 0.0


class Allowance:
    """A limit for each entry of a packed result, which starts plain and widens as effects are measured."""

    def __init__(
        self, truth: Array, packing: Packing, relative: float, scaled: float, absolute: float = 0
    ) -> None:
        """The plain limit is ``relative`` of the entry, ``scaled`` of its array's scale, and ``absolute``."""
        self.truth, self.packing = truth, packing
        self.size = np.abs(finite(truth))
        self.plain = self.size * relative
        self.rms = [rms(truth[part]) for part in packing.parts]
        for part, dtype, whole in zip(packing.parts, packing.dtypes, self.rms, strict=True):
            # A few huge entries must not excuse the rest, but errors on the scale of 1 are everywhere.
            scale = min(whole, max(2 * typical(truth[part]), 1.0))
            lost = dtypes.underflow(dtype) if dtypes.is_floating(dtype) else 0
            self.plain[part] += scaled * scale + absolute + lost
        self.measured = np.zeros_like(self.size)
        self.drifts: list[Array] = []  # samples of the error that rounding could make, with their signs
        self.sensitivity = np.zeros_like(self.size)  # to a relative change of all arguments

    @property
    def limit(self) -> Array:
        limit: Array = self.plain + self.measured
        return limit

    def beyond(self, actual: Array) -> Array:
        """The entries that are too far from a finite truth."""
        limit = self.limit
        wrong = ~(np.abs(actual - self.truth) <= limit)
        if wrong.any():
            wrong &= np.isfinite(self.truth) & (limit < np.inf)
            for part, dtype in zip(self.packing.parts, self.packing.dtypes, strict=True):
                if dtypes.is_floating(dtype):
                    too_large = self.size[part] + limit[part] >= dtypes.largest(dtype)
                    wrong[part] &= ~(too_large & ~np.isfinite(actual[part]))
        return np.flatnonzero(wrong)

    def worst(self, actual: Array, entries: Array) -> int:
        """The entry furthest past its own limit."""
        ratio = np.abs(actual[entries] - self.truth[entries]) / self.limit[entries]
        return int(entries[np.argmax(np.where(np.isnan(ratio), np.inf, ratio))])

    def widen(self, amount: Array) -> None:
        np.fmax(self.measured, amount, out=self.measured)

    def measure(
        self, shaken: Shaken, base: Array, eps: float, base_eps: float, natural: Sequence[float], draws: Draws
    ) -> None:
        """Widen by what one pair of shaken runs shows. ``base`` is the unshaken run, made at ``base_eps``.

        ``natural`` is each array's size if nothing cancelled, which bounds its intermediates' rounding.
        """
        level, salt = FINE if base_eps <= EPS64 else 4 * base_eps, draws.salt()
        slope, rest = map(finite, response(shaken, base, level, salt))
        self.drifts += [slope * eps, rest * (eps / base_eps)]
        first, second = np.abs(slope), np.abs(rest)
        np.maximum(self.sensitivity, first, out=self.sensitivity)
        # A stable kernel is exact for arguments that are a few roundings away.
        amount = first * (eps * (1.0 if eps > EPS32 else 8.0))
        # The run's own scatter, scaled up: sums may be kept in float32, other intermediates in the dtype.
        scatter = 2 * second / base_eps
        for part, whole, usual in zip(self.packing.parts, self.rms, natural, strict=True):
            own = scatter[part] + typical(scatter[part])
            ceiling = UNSTABLE * (self.size[part] + whole) + UNSTABLE / 4 * usual
            amount[part] += np.minimum(own * min(eps, EPS32) * 16, ceiling)
            if eps > EPS32:
                amount[part] += eps * np.minimum(own, 2 * usual)
        self.widen(amount)


def settle(allowance: Allowance, actual: Array, stages: Iterator[Callable[[], None]]) -> Array:
    """Run the widening ``stages`` only as long as some entry is beyond its limit; give those that stay."""
    wrong = allowance.beyond(actual)
    while wrong.size and (stage := next(stages, None)):
        stage()
        wrong = allowance.beyond(actual)
    return wrong
