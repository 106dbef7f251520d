"""The rounding judge: whether a result is as near the truth as rounding explains.

Each entry starts with a mixed relative and absolute limit. While some are beyond it, allowances are measured
and added. The main one is stochastic arithmetic: a run with jittered arguments gives each entry's condition
number, and its scatter. Last, the error's projection on the truth shows a bias that no single entry does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optest.core import dtypes
from optest.core.allowances import Allowance, Allowances
from optest.core.dtypes import Array
from optest.core.precision import FP32, FP64, Precision, precision_of
from optest.numerics.packing import Packing
from optest.numerics.sizes import finite, norm, rms, typical
from optest.numerics.streams import by_value

# A float64 jitter: small enough that its second difference is pure rounding, large enough to redraw that.
FINE = 2.0**-30
# A narrower jitter, in eps: enough to change every argument.
JITTER_ROUNDINGS = 4
# The second move of a pair is this share of the first, since rounding errors cancel between mirrored moves.
UNEVEN = 0.77
# One pair of jittered runs may happen to leave an entry where it was; this many hardly do.
JITTERS = 4
# One sample of the scatter is multiplied by this to cover its tail (empirical).
SCATTER_TAIL = 16
# An algorithm that loses more than this share of a result, or of the terms that cancel in it, is unstable.
UNSTABLE, UNSTABLE_TERMS = 0.02, 0.005
# In eps: the most that rounded constants scale a 16-bit result (empirical).
BIAS = 2.5

# The truth again, with its arguments moved by about ``level`` of themselves, as drawn by ``salt``.
Jittered: TypeAlias = Callable[[float, int], Array]


class Term(NamedTuple):
    """An allowance for each entry."""

    name: Allowance
    amount: Array
    # Measured terms are samples of one and the same error, so only the largest counts. The others add up.
    measured: bool = True


def jittered(array: Array, level: float, salt: int) -> Array:
    """Each value moved by about ``level`` of itself. Equal values stay equal, so ``x == max(x)`` holds."""
    wide = dtypes.doubled(array)
    values = wide.reshape(-1).view(np.float64)
    values *= 1 + level * by_value(np.abs(values), salt)
    return wide.astype(array.dtype, copy=False)


def response(run: Jittered, base: Array, level: float, salt: int) -> tuple[Array, Array]:
    """A result's slope under a relative jitter of its arguments, and what is left: mostly rounding."""
    up, down = run(level, salt) - base, run(-UNEVEN * level, salt) - base
    return (up - down) / ((1 + UNEVEN) * level), UNEVEN * up + down


class Judge:
    """``actual`` against ``truth``, both packed. ``precision`` is that in which ``actual`` was computed."""

    def __init__(
        self, actual: Array, truth: Array, packing: Packing, precision: Precision, allowances: Allowances
    ) -> None:
        self.actual, self.truth, self.packing = actual, truth, packing
        self.precision, self.allowances = precision, allowances
        self.size = np.abs(finite(truth))
        self.rms = [rms(truth[part]) for part in packing.parts]
        self.plain, self.measured = np.zeros((2, truth.size))
        self.sensitivity = np.zeros(truth.size)  # to a relative change of all arguments
        self.drifts: list[Array] = []  # samples of the error that rounding could make, with their signs

    def tolerate(self, relative: float, scaled: float, absolute: Sequence[float] | float = 0) -> None:
        """The plain limit: ``relative`` of the entry, ``scaled`` of its array's scale, and ``absolute``."""
        np.multiply(self.size, relative, out=self.plain)
        floors = np.broadcast_to(absolute, len(self.rms))
        arrays = zip(self.packing.parts, self.packing.dtypes, self.rms, floors, strict=True)
        for part, dtype, whole, floor in arrays:
            # A few huge entries must not excuse the rest, but errors on the scale of 1 are everywhere.
            scale = min(whole, max(2 * typical(self.truth[part]), 1.0))
            lost = precision_of(dtype).underflow if dtypes.is_floating(dtype) else 0
            self.plain[part] += scaled * scale + floor + lost

    @property
    def limit(self) -> Array:
        limit: Array = self.plain + self.measured
        return limit

    def wrong(self) -> Array:
        """The entries that are too far from a finite truth."""
        limit = self.limit
        wrong = ~(np.abs(self.actual - self.truth) <= limit)
        if wrong.any():
            wrong &= np.isfinite(self.truth) & (limit < np.inf)
            for part, dtype in zip(self.packing.parts, self.packing.dtypes, strict=True):
                if dtypes.is_floating(dtype):
                    too_large = self.size[part] + limit[part] >= precision_of(dtype).largest
                    overflowed = wrong[part] & too_large & ~np.isfinite(self.actual[part])
                    if overflowed.any() and self.allowances.use("overflow"):
                        wrong[part] &= ~overflowed
        return np.flatnonzero(wrong)

    def settle(self, terms: Iterator[Term], beyond: Callable[[], Array] | None = None) -> Array:
        """Take ``terms``, which cost kernel calls, only while entries are wrong. Gives those that stay so."""
        beyond = beyond or self.wrong
        wrong = beyond()
        while wrong.size and (term := next(terms, None)):
            if self.allowances.offers(term.name):
                if term.measured:
                    np.fmax(self.measured, term.amount, out=self.measured)
                else:
                    self.plain += term.amount
                if (left := beyond()).size < wrong.size:
                    self.allowances.use(term.name)
                wrong = left
        return wrong

    def conditioning(
        self, run: Jittered, base: Array, of: Precision, natural: Sequence[float], salt: int
    ) -> Term:
        """What one pair of jittered runs shows. ``base`` is the run without jitter, in precision ``of``.

        ``natural`` is each array's size if nothing cancelled, which bounds its intermediates' rounding.
        """
        eps, level = self.precision.eps, FINE if of is FP64 else JITTER_ROUNDINGS * of.eps
        slope, rest = map(finite, response(run, base, level, salt))
        self.drifts += [slope * eps, rest * (eps / of.eps)]
        np.maximum(self.sensitivity, np.abs(slope), out=self.sensitivity)
        amount = np.abs(slope) * (eps * self.precision.argument_roundings)
        # The run's own scatter, scaled up: sums may be kept in float32, other intermediates in the dtype.
        scatter = 2 * np.abs(rest) / of.eps
        for part, whole, usual in zip(self.packing.parts, self.rms, natural, strict=True):
            own = scatter[part] + typical(scatter[part])
            most = UNSTABLE * (self.size[part] + whole) + UNSTABLE_TERMS * usual
            amount[part] += np.minimum(own * min(eps, FP32.eps) * SCATTER_TAIL, most)
            if self.precision.width == "half":
                amount[part] += eps * np.minimum(own, 2 * usual)
        return Term("conditioning", amount)

    def bias(self, k: int, scatter: Array, relative: float = 0) -> float:
        """By what share array ``k`` is too large overall, or 0 if rounding explains it.

        ``scatter`` bounds each entry's independent error, and ``relative`` is a further share allowed.
        """
        part = self.packing.parts[k]
        usable = np.isfinite(self.actual[part]) & np.isfinite(scatter[part])
        truth = np.where(usable, finite(self.truth[part]), 0)
        if not (length := norm(truth)):
            return 0.0
        unit = truth / length
        bias = float(np.dot(np.where(usable, finite(self.actual[part] - truth), 0), unit)) / length
        # Errors that are independent mostly cancel; one in a value that all entries share does not.
        shared = max((abs(float(np.dot(drift[part], unit))) for drift in self.drifts), default=0.0)
        dtype = self.packing.dtypes[k]
        lost = precision_of(dtype).underflow * float(np.abs(unit).sum()) if dtypes.is_floating(dtype) else 0
        chance = norm(np.where(usable, scatter[part], 0) * unit) + 2 * shared + lost
        return bias if abs(bias) > BIAS * self.precision.eps + relative + chance / length else 0.0
