"""Weighted least squares of an error on the truth: by what share a tensor is too large, and how sure that is.

Rounding errors that elements share do not average out, so a standard error is the largest of several: that of
independent errors, that which samples of the error show, and cluster-robust ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from optest.core.dtypes import Array
from optest.numerics.sizes import dot
from optest.numerics.slices import slice_sums

# Values whose leading bits agree this far count as equal, up to a power of two.
MANTISSA_BITS = 16
# Fewer slices than this say nothing of how much slices differ.
FEWEST_SLICES = 3
# Keeps the standard error of an exact fit above zero.
LEAST_ERROR = 1e-9


class Projection:
    """``z`` is the error and ``weights`` the truth, both over each element's standard deviation.

    Each of ``samples`` is a group of errors that rounding could make, in ``unit``s. Times ``unit`` over
    ``spread`` they are like ``z``.
    """

    def __init__(
        self,
        z: Array,
        weights: Array,
        truth: Array,
        samples: Sequence[Sequence[Array]],
        spread: Array,
        unit: float,
    ) -> None:
        self.z, self.weights, self.truth, self.samples = z, weights, truth, samples
        self.spread, self.unit = spread, unit
        self.power = dot(weights, weights)
        self.scale = self.of(z)

    def of(self, z: Array) -> float:
        return dot(self.weights, z) / self.power if self.power else 0.0

    @property
    def least_error(self) -> float:
        """The standard error if the elements' errors were independent."""
        return float(self.power**-0.5) if self.power else np.inf

    def standard_error(self, *, clustered: bool = False) -> float:
        """With ``clustered``, slices may each have a scale of their own."""
        if not self.power:
            return np.inf
        return max(self._unclustered_error, self.clustered_error(self.z) if clustered else 0.0)

    def clustered_error(self, z: Array) -> float:
        """The standard error of the scale of ``z``, from how much its slices differ."""
        axes = [axis for axis in self._axes if self.z.shape[axis] >= FEWEST_SLICES]
        if not (axes and self.power):
            return 0.0
        products = self._products(z - self.of(z) * self.weights)
        sums = (slice_sums(products, axis) for axis in axes)
        return float(max(dot(s, s) * s.size / (s.size - 1) for s in sums) ** 0.5 / self.power)

    def beside(self, pattern: Array) -> tuple[float, float]:
        """The error's coefficient on ``pattern``, whatever its scale, and that one's standard error."""
        pattern = pattern - self.of(pattern) * self.weights
        if not (power := dot(pattern, pattern)):
            return 0.0, np.inf
        return dot(pattern, self.z) / power, max(
            self._scatter * self._repeats(pattern) / power**0.5, LEAST_ERROR
        )

    def slices_beyond(self, free: float, limit: float) -> Iterator[tuple[int, int, float, float]]:
        """The worst slice of each axis whose scale is more than ``limit`` standard errors beyond ``free``.

        Gives its axis, its position, its scale, and the statistic over its limit.
        """
        if not self._axes:
            return
        products, squares = self._products(self.z), self._products(self.weights)
        for axis in self._axes:
            sums, power = slice_sums(products, axis), slice_sums(squares, axis)
            length = np.sqrt(np.where(power > 0, power, np.inf))
            beyond = (np.abs(sums) - free * power) / length / limit
            if beyond.max() <= 1:
                continue
            sampled = np.zeros_like(power)
            for group in self.samples:
                sampled += np.mean(
                    [(self._sums(s * self.unit / self.spread, axis) / length) ** 2 for s in group], 0
                )
            # A few samples may happen to be small in one slice, so the others count too.
            chance = np.sqrt(np.maximum(sampled, max(sampled.mean(), self._scatter**2, 1)))
            # Where one element dominates a slice, that element's wider limit applies.
            dominance = self._sums(self.weights * np.abs(self.weights) ** 2, axis) / length**4
            excess = beyond / chance / (1 + dominance)
            if excess[worst := int(excess.argmax())] > 1:
                yield axis, worst, float(sums[worst] / power[worst]), float(excess[worst])

    @property
    def _axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.z.shape) if 1 < length < self.z.size]

    def _sums(self, z: Array, axis: int) -> Array:
        """The dot product with the weights, for each slice along ``axis``."""
        return slice_sums(self._products(z), axis)

    def _products(self, z: Array) -> Array:
        products: Array = (self.weights.conj() * z).real
        return products

    @cached_property
    def _unclustered_error(self) -> float:
        weights = self.weights / (self.spread / self.unit) if self.samples else self.weights
        groups = (np.array([dot(weights, sample) for sample in group]) / self.power for group in self.samples)
        sampled = sum(dot(scales, scales) / scales.size for scales in groups)
        return float(
            max(max(self._scatter, 1) * self._repeats(self.weights) * self.least_error, sampled**0.5)
        )

    @cached_property
    def _scatter(self) -> float:
        """The rms of what the scale leaves of ``z``."""
        left = self.z - self.scale * self.weights
        return float((dot(left, left) / max(int(np.count_nonzero(left != 0)), 1)) ** 0.5)

    def _repeats(self, weights: Array) -> float:
        """How much wider the standard error is because equal values are rounded alike."""
        bits, sizes = np.abs(self.truth).reshape(-1).view(np.int64), np.abs(weights).reshape(-1)
        bits >>= np.finfo(float).nmant - MANTISSA_BITS
        bits &= 2**MANTISSA_BITS - 1
        sums = np.bincount(bits, sizes)
        return float((dot(sums, sums) / dot(sizes, sizes)) ** 0.5)
