"""Kernels that run out of range or precision in the test's dtype."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array, DType, doubled
from optest.core.kernel import Arrays, Sample
from optest.core.precision import precision_of
from optest.core.result import Failure
from optest.diagnosis.cause import Cause, attempt, explained
from optest.diagnosis.errors import Errors
from optest.diagnosis.regions import FEW_RIGHT
from optest.numerics.streams import Stream

# Powers of two, which scale exactly: from just out of range to the square of float32's.
POWERS = (1, 3, 6, 10, 24, 64)
# Larger powers read better as 2**n.
LAST_IN_FULL = 10
# Results agree if they are this many roundings apart, as a share of the element and of a usual one.
ROUNDINGS = 16
# Summing in pieces cuts the error of a running sum by their number's root at least; half of that is asked.
PIECES, LEAST_GAIN = 64, 4.0
# A sum of this few terms is accurate in any accumulator.
FEW_TERMS = 4
# A result within this many subnormal steps of zero has too few bits left to compare.
VANISHED = 64
# A value that an overflow has turned into 0 is off by at least this share.
LOST = 0.5


@dataclass(frozen=True)
class TwoPrecisions:
    """One tensor computed in the test's dtype, and in a wider one by the kernel or by its reference."""

    dtype: DType
    wide_dtype: DType | None  # None for a reference
    arguments: Arrays  # in the test's dtypes, by the names that a message uses
    free: tuple[str, ...]  # the floating arguments that may be changed
    narrow: Callable[[Arrays], Array]
    wide: Callable[[Arrays], Array]
    errors: Errors
    stream: Stream
    fails_when_wide: bool = False  # whether the kernel's own wider run is not finite either

    def changed(self, values: Arrays) -> Arrays:
        cast = {name: np.asarray(v).astype(self.arguments[name].dtype) for name, v in values.items()}
        return self.arguments | cast

    def when_wide(self, joint: str) -> str:
        return f"in {self.wide_dtype}{joint}" if self.wide_dtype else ""

    def agree(self, arguments: Arrays) -> bool:
        actual, truth = self.narrow(arguments), self.wide(arguments)
        return _close(actual[self.errors.judged], truth[self.errors.judged], self.dtype)


def free_inputs(sample: Sample) -> tuple[str, ...]:
    arrays = sample.inputs.items()
    return tuple(n for n, a in arrays if dtypes.is_floating(a.dtype) and a.size and n not in sample.exact)


def explain_low_precision(failure: Failure, both: TwoPrecisions) -> Failure:
    if cause := attempt(_out_of_range, both):
        return explained(failure, cause)
    cause, errors = attempt(_bad_sum, both), both.errors
    if cause and errors.count < errors.wrong.size <= FEW_RIGHT:
        # Each of a few long sums has this rounding, and chance decides which of them cross the limit.
        failure = replace(failure, extent=f"at least {errors.count} of {errors.wrong.size} elements")
    return explained(failure, cause)


def _out_of_range(both: TwoPrecisions) -> Cause | None:
    errors = both.errors
    seen = _overflow_seen(both)
    if errors.finite and not (seen or (both.wide_dtype and _overflow_likely(both))):
        return None
    # Smaller values also clear a wrong formula's NaN, which unlike an overflow stays in a wider dtype.
    if not seen and both.fails_when_wide:
        return None
    groups = [(name,) for name in both.free] + [both.free] * (len(both.free) > 1)
    signs = (-1,) if errors.finite else (-1, 1)
    for sign, power, names in product(signs, POWERS, groups):
        scaled = both.changed({n: doubled(both.arguments[n]) * 2.0 ** (sign * power) for n in names})
        if attempt(both.agree, scaled):
            # exp(-x * x) underflows for a large x, and 1 / x overflows for a small one.
            unseen = "overflow, underflow or saturation" if sign < 0 else "underflow or overflow"
            trouble = f"{'overflow' if seen else unseen} at {'large' if sign < 0 else 'small'} values"
            size = 2**power if power <= LAST_IN_FULL else f"2**{power}"
            factor = f"{'divided' if sign < 0 else 'multiplied'} by {size}"
            return Cause(
                f"{trouble} in {both.dtype}: it is right {both.when_wide(', and ')}"
                f"in {both.dtype} with {' and '.join(names)} {factor}",
                "Keep intermediates in a wider dtype, or rearrange the formula so that they stay in range.",
            )
    return None


def _bad_sum(both: TwoPrecisions) -> Cause | None:
    # A float32 kernel may keep its sum in 16 bits, and is then no better than that on a few terms.
    accumulators = (both.dtype, dtypes.BFLOAT16)[: 1 + (both.dtype == dtypes.FLOAT32 and not both.wide_dtype)]
    for dtype, name in product(accumulators, reversed(both.free)) if both.errors.finite else ():
        left = _left_by_pieces(replace(both, dtype=dtype), name)
        if left * LEAST_GAIN <= 1:
            wider = "float32" if precision_of(dtype).width == "half" else "float64, or pairwise"
            return Cause(
                f"a long sum accumulates rounding in {dtype if dtype == both.dtype else '16 bits'}: "
                f"it is right {both.when_wide(' and ')}on a few terms, and summing {name} in {PIECES} pieces "
                f"removes {np.floor(100 - 100 * left):.0f}% of the error",
                f"Accumulate in {wider}, and round once at the end.",
            )
    return None


def _left_by_pieces(both: TwoPrecisions, name: str) -> float:
    """The share of the error that stays when the kernel gets a few elements of ``name`` at a time.

    A wrong formula is as wrong in pieces as it is whole; only the rounding of a running sum goes away.
    """
    errors, values = both.errors, doubled(both.arguments[name])
    lots = np.random.default_rng(both.stream.salt()).random(values.shape)

    def piece(low: float, high: float) -> Arrays:
        return both.changed({name: np.where((low <= lots) & (lots < high), values, 0)})

    whole = both.wide(piece(0, 0.5)) + both.wide(piece(0.5, 1)) - both.wide(piece(0, 0))
    additive = (np.abs(whole - errors.expected) <= errors.allowed).all()
    few = max(min(FEW_TERMS * whole.size / values.size, 1 / PIECES), np.nextafter(lots.min(), 1))
    if not additive or not both.agree(piece(0, few)):
        return 1.0
    start = both.narrow(piece(0, 0))
    total = start + sum(both.narrow(piece(k / PIECES, (k + 1) / PIECES)) - start for k in range(PIECES))
    before, after = (np.linalg.norm((a - errors.expected)[errors.wrong]) for a in (errors.actual, total))
    return float(after / before)


def _close(actual: Array, truth: Array, dtype: DType) -> bool:
    size = np.abs(truth)
    usual = float(np.sqrt(np.mean(size**2)))
    lost = precision_of(dtype).underflow
    limit = ROUNDINGS * precision_of(dtype).eps * (size + usual) + lost
    # Results that have all but vanished agree whatever the kernel does.
    return bool(usual > VANISHED * lost and (np.abs(actual - truth) <= limit).all())


def _overflow_seen(both: TwoPrecisions) -> bool:
    """Whether NumPy reports one. A compiled kernel, or one that silences NumPy, never does."""
    seen: list[str] = []
    with np.errstate(over="call", call=lambda kind, flag: seen.append(kind)):
        both.narrow(both.arguments)
    return bool(seen)


def _overflow_likely(both: TwoPrecisions) -> bool:
    """An overflow can end in a finite result, as in x / inf."""
    if both.errors.relative < LOST:
        return False
    if both.dtype != dtypes.FLOAT16:
        squares = (np.square(doubled(both.arguments[name])).sum().astype(both.dtype) for name in both.free)
        return any(np.isinf(square) for square in squares)
    # bfloat16 is as coarse, but has the range.
    ranged = {
        n: a.astype(dtypes.BFLOAT16) if a.dtype == dtypes.FLOAT16 else a for n, a in both.arguments.items()
    }
    return _close(both.narrow(ranged), both.wide(ranged), dtypes.BFLOAT16)
