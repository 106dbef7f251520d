"""The rounding judge: whether one tensor is as near the truth as rounding explains.

Each element has a standard deviation ``s``: one rounding of itself, plus whatever samples of the error have
been added. The statistics are those of ``z = error / s``: its largest value, its rms, and its projection on
the truth, for the whole tensor and for each slice. Independent roundings average out of a projection, and a
fault does not, so it shows an error of scale far below one rounding.
"""

from __future__ import annotations

import copy
from functools import cached_property, reduce
from math import hypot, sqrt
from typing import Any, Literal, NamedTuple

import numpy as np

from optest.core import dtypes
from optest.core.allowances import Allowance, Allowances
from optest.core.dtypes import Array, DType
from optest.core.precision import FP32, Precision, precision_of
from optest.numerics.projection import Projection
from optest.numerics.sizes import FILL_OVER_REST, dot, fills, finite, typical
from optest.numerics.slices import slice_means

# The limits, in standard deviations (empirical).
ELEMENT_LIMIT, RMS_LIMIT, SLICE_RMS_LIMIT, SCALE_LIMIT, SLICE_SCALE_LIMIT = 16.0, 2.0, 4.0, 6.0, 8.0
# A heavy tail raises an element's limit by at most this factor.
MOST_TAIL = 3
# The limit of an rms over n elements grows by this over sqrt(n).
FEW_ELEMENTS = 3.0
# One rounding's standard deviation, in eps: that of a uniform error of half a step either way.
ROUNDING = 12**-0.5
# Another algorithm rounds other intermediates, so each element gets this share of the rms ``s``: of
# the tensor, or of one of its slices if that is larger.
POOLED = 0.4
# A share that is granted as a standard deviation is granted this many times as an error of scale.
SHARED = 2.4
# In eps. A 16-bit format has so few values that their roundings do not average out below this.
FINEST_SCALE = 1 / 12
# In eps. A row's statistic may be rounded twice, as a mean and its root are, which scales the whole row.
STATISTIC = 1.0
# Truncation loses half a step on average. At least this much must show, with this many standard errors, in
# this many distinct values. With other roundings, the usual error is still below the last, in steps.
TRUNCATED, TRUNCATION_LIMIT, FEWEST_TRUNCATED = 0.3, 5.0, 32
MOST_STEPS = 1.5
# An error right at the limit fails only half of the time, and further samples may widen the limit.
SURELY = 2
# A standard error that rests on one run is taken to be this much larger: it gives too much weight to the
# elements whose error is small by chance.
ONE_RUN = 1.25
# A result this many eps below the dtype's largest value may already overflow.
NEAR_OVERFLOW = 8
# In eps. A mask's fill may have been rounded, added to and scaled.
FILL_ERROR = 2
# Relative to the tensor's peak: keeps squares within float64's range.
TINY = 1e-100
# A share that widens the standard deviations by less than this is not worth computing them again for.
NEGLIGIBLE = 1e-3

# What a judge has worked out from its samples, and from its slack.
_OF_SAMPLES = "spread", "_fit"
_OF_SLACK = "error", "_fit"

Kind = Literal["element", "truncation", "scale", "slice", "noise", "noisy slice"]
TermKind = Literal[
    "sample",  # a signed error that rounding could make; samples of one name are averaged
    "run",  # a sample from the reference itself
    "jump",  # a sample that concerns only the elements where it is not 0
    "slack",  # an error that is not counted at all
    "share",  # a relative standard deviation
    "scale",  # an error of scale that passes
    "tail",  # an error that single elements may have, and that still counts in the other statistics
    "precision",  # replaces that in which the tensor is taken to be computed
]


class Finding(NamedTuple):
    """A statistic that is beyond its limit."""

    kind: Kind
    excess: float  # the statistic over its limit
    scale: float = 0.0  # by what share the tensor, or the slice, is too large
    axis: int | None = None  # a slice's, and its position along that
    position: int = 0


class _Samples(NamedTuple):
    """Those of one kind and name, in a judge's units."""

    errors: list[Array]
    squares: Array  # their sum

    @property
    def mean_square(self) -> Array:
        return self.squares / len(self.errors) if len(self.errors) > 1 else self.squares


class Judge:
    """``actual`` against ``truth``. It was computed in ``precision``, and is stored in ``dtype``.

    Elements whose truth is not finite are not judged. ``share`` is the least relative standard deviation.
    The arrays that it gives are kept until a term changes them, and must not be written to.
    """

    def __init__(
        self,
        actual: Array,
        truth: Array,
        dtype: DType,
        precision: Precision,
        share: float,
        allowances: Allowances,
    ) -> None:
        self.dtype, self.precision, self.allowances = dtype, precision, allowances
        self.stored = precision_of(dtype) if dtypes.is_floating(dtype) else None
        self._floor = 0.0  # the least ``s``
        self._set_values(actual, truth)
        if self.stored and (filled := self._right_fills(self.stored, share)).any():
            # As infinities they are not judged. Else their rounding would excuse the other values.
            infinity = np.copysign(np.inf, truth)
            self._set_values(np.where(filled, infinity, actual), np.where(filled, infinity, truth))
            # They may be data, such as saturated losses, beside others that have vanished in a sum with 1.
            self._floor = ROUNDING * min(precision, FP32).eps
        self.unit = float(self.peak or np.abs(finite(self.actual)).max(initial=0) or 1)
        is_coarse = self.stored is not None and self.stored > precision
        # Codes, such as integers or a quantised float8, are right or wrong: no statistics apply.
        self.codes = self.stored is None or (
            is_coarse and dtype in dtypes.FLOAT8S and np.array_equal(self.nearest, self.truth, True)
        )
        self.share, self.scale = share, FINEST_SCALE * precision.eps
        self.tail = 0.0
        self.variance_factor = 1.0  # 2 if the truth has been rounded as much
        self.unrounded = self.truth  # where these are equal, so may the errors be
        self._slack: dict[Allowance | None, Any] = {}
        self._samples: dict[tuple[str, Allowance | None], _Samples] = {}
        if is_coarse and not self.codes:  # any value must become the nearest that the dtype has
            self._slack[None] = self.step / 2

    def add(self, kind: TermKind, amount: Any, name: Allowance | None = None) -> None:
        if kind == "slack":
            self._slack[name] = np.fmax(self._slack.get(name, 0), amount)
            self._forget(*_OF_SLACK)
        elif kind == "share":
            before, self.share = self._rounding, self.share + amount
            if self._rounding > (1 + NEGLIGIBLE) * before:
                self._forget(*_OF_SAMPLES)
        elif kind == "scale":
            self.scale = max(self.scale, amount)
        elif kind == "tail":
            self.tail = max(self.tail, amount)
        elif kind == "precision":
            self.precision, self.scale = amount, max(self.scale, FINEST_SCALE * amount.eps)
            self._forget(*_OF_SAMPLES, *_OF_SLACK)
        elif not self.codes:
            self._add_sample((kind, None if kind == "run" else name), amount)

    def against(self, actual: Array, truth: Array | None = None) -> Judge:
        """The same judge of other values, as when a repair is tried."""
        other = copy.copy(self)
        other.actual, other.truth = actual, self.truth if truth is None else truth
        other._forget(*_OF_SLACK, "_judged")
        return other

    @property
    def step(self) -> Array:
        """The gap between the dtype's values at each element."""
        assert self.stored
        exponent = np.frexp(self.size)[1] - 1
        step: Array = np.maximum(np.ldexp(self.stored.eps, exponent) * (self.size > 0), self.stored.underflow)
        return step

    @property
    def nearest(self) -> Array:
        """The truth, rounded to the dtype."""
        is_real = self.dtype.kind != "c"
        return dtypes.doubled((self.truth.real if is_real else self.truth).astype(self.dtype))

    @property
    def slack(self) -> Any:
        return sum(self._slack.values())

    @cached_property
    def spread(self) -> Array:
        """Each element's ``s``."""
        variance = sum((group.mean_square for group in self._jumps), self._variance())
        return np.asarray(self.unit * np.sqrt(variance))

    @property
    def smooth_spread(self) -> Array:
        """``spread`` without the jumps."""
        return np.asarray(self.unit * np.sqrt(self._variance())) if self._jumps else self.spread

    @property
    def most_z(self) -> Any:
        """Each element's limit, in standard deviations."""
        if not self.tail:
            return ELEMENT_LIMIT
        return np.clip(self.tail / self.spread, ELEMENT_LIMIT, MOST_TAIL * ELEMENT_LIMIT)

    @property
    def limit(self) -> Array:
        """The most that one element may be off, whatever the others do."""
        limit: Array = self.most_z * self.spread + self.free_scale * self.size
        return self.slack + limit if self._slack else limit

    @property
    def free_scale(self) -> float:
        """An error of scale that always passes."""
        return 0.0 if self.codes else self.scale + SHARED * self.share

    @cached_property
    def error(self) -> Array:
        """What is beyond the slack. It is infinite where the result is not finite, and should be."""
        error = np.asarray(self.actual - self.truth)
        if not np.isfinite(error).all():
            error = np.where(np.isfinite(self.truth), np.where(np.isfinite(error), error, np.inf), 0)
        if self.stored and self.unit * (1 + NEAR_OVERFLOW * self.precision.eps) >= self.stored.largest:
            error = self._without_overflow(error, self.stored.largest)
        if self._slack:
            size, slack = np.abs(error), self.slack
            error = np.where(size > slack, error * (1 - slack / np.maximum(size, TINY**3)), 0)
        return error

    def finding(self, level: float = 1.0) -> Finding | None:
        """The first statistic beyond ``level`` times its limit, from the most local to the most diffuse."""
        if not self.size.size:
            return None
        z = self.error / self.spread if self.codes else self._fit.z
        if self.codes or not _is_moderate(z):
            if wrong := int(np.count_nonzero(z if self.codes else ~(np.abs(z) < 1 / TINY))):
                return Finding("element", 1 + wrong / TINY)
            if self.codes:
                return None
        fit = self._fit
        free = min(max(fit.scale, -self.free_scale), self.free_scale)
        left = np.abs(z - free * fit.weights)
        if (excess := float((left / self.most_z).max() if self.tail else left.max() / ELEMENT_LIMIT)) > level:
            return Finding("element", excess, fit.scale)
        if (beyond := abs(fit.scale - free)) > level * SCALE_LIMIT * fit.least_error:
            excess = beyond / (SCALE_LIMIT * fit.standard_error(clustered=True))
            if excess > level:
                return Finding("scale", excess, fit.scale)
        if (excess := self.truncation() / TRUNCATION_LIMIT) > level:
            return Finding("truncation", excess, fit.scale)
        free_slice = max(self.free_scale, STATISTIC * self.precision.eps)
        for axis, position, scale, excess in fit.slices_beyond(free_slice, level * SLICE_SCALE_LIMIT):
            return Finding("slice", level * excess, scale, axis, position)
        squares = np.square(left)
        if (excess := float(np.sqrt(squares.sum() / self.count)) / _rms_limit(RMS_LIMIT, self.count)) > level:
            return Finding("noise", excess, fit.scale)
        for axis, means in slice_means(squares):
            excess = float(np.sqrt(means.max())) / _rms_limit(SLICE_RMS_LIMIT, left.size / means.size)
            if excess > level:
                return Finding("noisy slice", excess, fit.scale, axis, int(means.argmax()))
        return None

    def fit(self, z: Array) -> Projection:
        """The projection of ``z`` on the truth."""
        samples = [group.errors for group in self._samples.values()]
        truth = self.truth if self._judged is None else np.where(self._judged, self.truth, 0)
        unrounded = truth if self.unrounded is self.truth else finite(self.unrounded)
        return Projection(z, truth / self.spread, unrounded, samples, self.spread, self.unit)

    def truncation(self) -> float:
        """In standard errors, how clearly the error follows the dtype's step rather than the value.

        Chopping loses half a step, which doubles at each power of two. A rounded constant loses a share.
        """
        if self.stored is None or self.stored.width != "half":
            return 0.0
        if (fit := self._fit).scale > -TRUNCATED * self.stored.eps / 2:
            return 0.0
        # Chopping misses the nearest value half of the time. A few values may be rounded down by chance.
        missed = np.isfinite(self.truth) & (self.actual != self.nearest)
        if missed.sum() < TRUNCATED * self.count or np.unique(self.size[missed]).size < FEWEST_TRUNCATED:
            return 0.0
        # A sum that stalls also falls short, but by many steps.
        if np.median((np.abs(self.actual - self.truth) / self.step)[missed]) > MOST_STEPS:
            return 0.0
        loss, error = fit.beside(-np.sign(finite(self.truth)) * self.step / self.spread)
        return loss / error if loss > TRUNCATED else 0.0

    def resolution(self) -> float:
        """The smallest error of scale that would fail."""
        if not self.peak:
            return np.inf
        if self.codes:
            return self.precision.kink_distance + float(np.min((self.slack / self.size)[self.size > 0]))
        fit = self._fit if _is_moderate(self._fit.z) else self.fit(finite(np.asarray(self._fit.z)))
        slack = fit.of(np.sign(finite(self.truth)) * self.slack / self.spread) if self._slack else 0.0
        error, runs = fit.standard_error(), self._samples.get(("run", None))
        if runs and len(runs.errors) == 1:
            # One run's scale may be small by chance. Its slices show what further runs would give.
            error = ONE_RUN * max(error, fit.clustered_error(runs.errors[0] * self.unit / self.spread))
        return self.free_scale + slack + SURELY * SCALE_LIMIT * error

    def element_resolution(self) -> float:
        """The smallest error that would fail in any element off the kinks, relative to it or to the rms."""
        usual = self.unit * self._length / self.count**0.5
        if not usual:
            return np.inf
        shares = np.asarray(self.limit / np.maximum(self.size, usual))
        if self._judged is None and not self._jumps and "crossed kink" not in self._slack:
            return float(shares.max())
        judged = np.isfinite(self.truth)
        smooth = judged & (self._slack.get("crossed kink", 0) == 0) & (self.spread == self.smooth_spread)
        return float(shares[smooth if smooth.any() else judged].max())

    def relative(self, error: Array) -> float:
        """An error's rms over the truth's. One that is not finite where the truth is counts as infinite."""
        ours = _length((error if self._judged is None else np.where(self._judged, error, 0)) / self.unit)
        return 0.0 if not ours else ours / self._length if self._length and ours < np.inf else np.inf

    def expected_error(self) -> float:
        """What the reference's runs show, or else the samples, or else one rounding of the truth."""
        if runs := self._samples.get(("run", None)):
            return self.relative(runs.errors[0] * self.unit)
        error = finite(np.asarray(self.nearest - self.truth)) if self.stored else np.zeros(self.size.shape)
        sampled = sum(float(group.mean_square.sum()) for group in self._samples.values()) ** 0.5
        return float(np.hypot(self.relative(error), sampled and sampled / np.float64(self._length)))

    def largest_run_error(self) -> float:
        """Among the elements below the rms, whose own rounding is small."""
        if not (self.size.size and (runs := self._samples.get(("run", None)))):
            return 0.0
        small = self.size / self.unit <= self._length / self.size.size**0.5
        return self.unit * max(float(np.abs(run * small).max()) for run in runs.errors)

    def _set_values(self, actual: Array, truth: Array) -> None:
        self.actual, self.truth = actual, truth
        self._forget("_judged")
        self.size = np.abs(truth if self._judged is None else np.where(self._judged, truth, 0))
        self.count = max(truth.size if self._judged is None else int(np.count_nonzero(self._judged)), 1)
        self.peak = float(self.size.max(initial=0))

    def _right_fills(self, stored: Precision, share: float) -> Array:
        """Where the truth has a mask's fill, and the kernel has it too."""
        if self.peak <= FILL_OVER_REST or self.truth.dtype.kind == "c" or stored.dtype in dtypes.FLOAT8S:
            return np.zeros((), bool)
        # The lowest value of float64 stands for that of the dtype.
        size = np.minimum(self.size, stored.largest)
        if (right := fills(size)).any():
            allowed = FILL_ERROR * max(stored, self.precision).eps + SHARED * share
            right &= np.abs(self.actual - np.copysign(size, self.truth)) <= allowed * size
        return right

    def _add_sample(self, key: tuple[str, Allowance | None], amount: Any) -> None:
        sample = np.asarray(amount / self.unit)
        if self._judged is not None or not _is_moderate(sample):
            sample = finite(sample) * np.isfinite(self.truth)
            squares = np.square(np.minimum(np.abs(sample), 1 / TINY))
        else:
            squares = (sample.conj() * sample).real
        errors, before = self._samples.get(key, ([], None))
        self._samples[key] = _Samples([*errors, sample], squares if before is None else before + squares)
        self._forget(*_OF_SAMPLES)

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)

    @cached_property
    def _judged(self) -> Array | None:
        """Where the truth is finite. None if it is everywhere."""
        judged: Array = np.isfinite(self.truth)
        return None if judged.all() else judged

    @cached_property
    def _length(self) -> float:
        """The truth's 2-norm, in units."""
        return _length(self.size / self.unit)

    @cached_property
    def _fit(self) -> Projection:
        return self.fit(self.error / self.spread)

    @property
    def _rounding(self) -> float:
        """The relative standard deviation that needs no sample."""
        return hypot(ROUNDING * self.precision.eps, self.share)

    @property
    def _jumps(self) -> list[_Samples]:
        return [group for (kind, _), group in self._samples.items() if kind == "jump"]

    def _variance(self) -> Array:
        if self.codes:
            return np.full(self.size.shape, TINY**2)
        size = self.size / self.unit
        variance = np.square(size * self._rounding)
        for (kind, _), group in self._samples.items():
            if kind != "jump":
                variance += group.mean_square
        # A few huge elements must not excuse the rest: they take at most half the digits of a typical one.
        # But errors on the scale of 1 are everywhere.
        huge = max(typical(size.reshape(-1)) / self.precision.eps**0.5, 1 / self.unit)
        counted = variance if huge >= 1 else variance * np.square(huge / np.maximum(size, huge))
        assert self.stored
        lost = max(self.precision.underflow, min(self.stored, self.precision).underflow)
        least = min(max(max(lost, self._floor) / self.unit, TINY), 1 / TINY)
        variance += _pooled(counted, POOLED**2 * size.size / self.count, least**2)
        return np.asarray(variance if self.variance_factor == 1 else self.variance_factor * variance)

    def _without_overflow(self, error: Array, largest: float) -> Array:
        """Hardware gives an infinity, a NaN or the largest value for what the dtype cannot hold."""
        too_large = self.size * (1 + NEAR_OVERFLOW * self.precision.eps) >= largest
        saturated = (self.actual == np.sign(self.truth) * largest) & (self.size > largest)
        overflowed = too_large & (saturated | ~np.isfinite(self.actual)) & (error != 0)
        return (
            np.where(overflowed, 0, error) if overflowed.any() and self.allowances.use("overflow") else error
        )


def _rms_limit(limit: float, count: float) -> float:
    return float(limit * (1 + FEW_ELEMENTS / count**0.5))


def _pooled(variance: Array, factor: float, least: float) -> Any:
    """``least`` plus ``factor`` times the mean over the tensor, or over an element's slice if larger."""
    whole = variance.sum() / max(variance.size, 1)
    means = (whole, *(means for _, means in slice_means(variance)))
    return reduce(np.maximum, (factor * mean + least for mean in means))


def _length(values: Array) -> float:
    return sqrt(dot(values, values))


def _is_moderate(values: Array) -> bool:
    """Whether all are finite, and can be squared. It reads them once, and writes nothing."""
    return _length(values) < 1 / TINY
