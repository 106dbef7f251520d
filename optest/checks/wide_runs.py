"""Samples of rounding from a wide run alone: how it answers to rounded arguments and intermediates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.core.precision import BF16, FP16, FP32, FP64, Precision, arithmetic_of, precision_of
from optest.numerics.jitter import (
    FINE,
    JITTER_ROUNDINGS,
    UNEVEN,
    finest_level,
    jittered,
    rounding_error,
    smooth_change,
)
from optest.numerics.judge import Judge
from optest.numerics.linearization import UNSATURATED, input_scale
from optest.numerics.sizes import finite, norm, rms, tensor_rms, typical
from optest.numerics.streams import Stream
from optest.numerics.terms import Term

# Pairs of runs for each term: one may happen to leave an element where it was.
PAIRS = 4
# In eps: a jitter that has the standard deviation of one rounding, and the least that moves every value.
ONE_ROUNDING, LEAST_JITTER = 0.35, 1.5
# In eps of the terms' size, the most that 16-bit intermediates add: a sum is not to be kept in 16 bits.
INTERMEDIATES = 0.35
# A kernel whose float64 run is right may add this many terms in 16 bits. In eps: the most that this may add,
# the error of scale that goes with it, and the least that shows it to be a sum.
SHORT_SUM, SHORT_SUM_ERROR, SHORT_SUM_SCALE, SUMMED = 128, 1.5, 2.5, 0.6
# An algorithm whose standard deviation is above this share of a result, or of its terms, is unstable.
UNSTABLE, UNSTABLE_TERMS = 0.002, 0.001
# A second difference above this many roundings is a kink, or a narrower dtype inside.
MOST_SCATTER = 2**18
# A saturated probability has at least this many roundings (empirical).
FEWEST_ROUNDINGS = 4
# A change is a slope's if its second difference is below this share of it.
SLOPED = 1 / 16


@dataclass(frozen=True)
class WideRuns:
    """Terms for ``judges``, of a kernel that computes in ``precision``."""

    subject: Evaluation
    reference: Evaluation
    precision: Precision
    judges: Mapping[str, Judge]
    stream: Stream

    @property
    def accuracy(self) -> Precision:
        data = self.reference.runner.sample.without_exact(self.reference.point.inputs)
        return max(self.reference.accuracy, arithmetic_of(data))

    def conditioning(self) -> Term:
        """A stable kernel is exact for arguments that are a rounding away."""
        wanted = self._rounding
        level, salt = max(wanted, LEAST_JITTER * self.accuracy.eps), self.stream.salt()
        # Equal inputs are moved alike in some samples and apart in others, as x - y may need.
        up, down = (self.reference.change(self.judges, s * level, salt, apart=salt % 2 == 1) for s in (1, -1))
        return Term(
            "conditioning", "sample", {n: smooth_change(up[n], down[n]) * (wanted / level) for n in up}
        )

    def intermediates(
        self, names: list[str], most_roundings: float = INTERMEDIATES, *, may_upcast: bool = False
    ) -> Term:
        """The wide run's own rounding, scaled up as if each step were rounded to the dtype.

        A run that ``may_upcast`` to float32 rounds in that, whatever it is given.
        """
        salt, found = self.stream.salt(), []
        for wide in [self.accuracy, FP32][: 1 + (may_upcast and self.accuracy is FP64)]:
            up, down = self._fine_pair(wide, salt)
            found.append({name: rounding_error(up[name], down[name]) / wide.eps for name in names})
        return self._scaled_up(found, names, most_roundings)

    def estimates(self, names: list[str], *, with_conditioning: bool) -> Iterator[Term]:
        """What the other methods would give, from a single pair of runs where that shows enough."""
        wide = self.accuracy
        up, down = self._fine_pair(wide, self.stream.salt(), apart=True)
        errors = {name: rounding_error(up[name], down[name]) for name in names}
        found = [{name: error / wide.eps for name, error in errors.items()}]
        yield self._scaled_up(found, names, INTERMEDIATES)
        if wide is FP64 and (short := self._short(names)):
            yield from self._as_short_sums(self._scaled_up(found, short, SHORT_SUM_ERROR))
        if with_conditioning:
            # A kernel that rounds to float32 inside shows no slope under so fine a jitter.
            is_sloped = (typical(np.ravel(errors[n])) < SLOPED * typical(np.ravel(up[n])) for n in names)
            yield (
                self._extrapolated(names, up, down)
                if wide is FP64 and all(is_sloped)
                else self.conditioning()
            )
        if self.subject.is_gradient:
            most = self._saturation(dict.fromkeys(names, np.inf))
            is_small = (
                typical(np.ravel(self.judges[n].limit)) > amount for n, amount in most.amounts.items()
            )
            yield most if all(is_small) else self.saturation()

    def _extrapolated(self, names: list[str], up: Arrays, down: Arrays) -> Term:
        samples = {}
        for name in names:
            size = self.judges[name].size
            change, most = smooth_change(up[name], down[name] / UNEVEN), size + tensor_rms(size)
            # A jump does not grow with the jitter.
            samples[name] = np.sign(change) * np.minimum(np.abs(change) * (self._rounding / FINE), most)
        return Term("conditioning", "sample", samples)

    def _scaled_up(self, found: list[Arrays], names: list[str], most_roundings: float) -> Term:
        eps, samples = self.precision.eps, {}
        for name in names:
            judge = self.judges[name]
            roundings, *others = (each[name] for each in found)
            if others:
                roundings = max(roundings, *others, key=lambda r: np.median(np.abs(finite(r))))
            size, whole, terms = np.abs(roundings), tensor_rms(judge.size), self._term_size(name)
            most = UNSTABLE * (judge.size + whole) + UNSTABLE_TERMS * terms
            allowed = np.minimum(size * min(eps, FP32.eps), most)
            if self.precision.width == "half":
                usual = max(whole, terms if self.subject.is_gradient else 0)
                allowed = np.maximum(allowed, eps * np.minimum(size, most_roundings * usual))
            is_rounding = (size > 0) & (size < MOST_SCATTER * (judge.size + whole + terms))
            samples[name] = np.where(is_rounding, roundings / size * allowed, 0)
        return Term("rounded intermediates", "sample", samples)

    def short_sums(self) -> Iterator[Term]:
        """Plain NumPy, and some of PyTorch's CPU kernels, add a few dozen terms in 16 bits."""
        names = self._short(self.judges)
        wide = self.subject.widened if names else None
        if wide is None or wide.accuracy is not FP64:
            return
        names = [name for name in names if not self.judges[name].against(wide.doubled[name]).finding()]
        own = replace(self, reference=wide)
        for _ in range(PAIRS if names else 0):
            yield from self._as_short_sums(own.intermediates(names, SHORT_SUM_ERROR))

    def _short(self, names: Iterable[str]) -> list[str]:
        few = (n for n in names if summands(self.subject, n) <= SHORT_SUM and not self.judges[n].codes)
        return list(few) if self.precision in (FP16, BF16) else []

    def _as_short_sums(self, sample: Term) -> Iterator[Term]:
        yield sample._replace(name="short sum")
        # Such a sum also drops its smallest terms.
        eps = self.precision.eps
        sizes = {name: self.judges[name].relative(error) for name, error in sample.amounts.items()}
        scales = {name: SHORT_SUM_SCALE * eps for name, size in sizes.items() if size > SUMMED * eps}
        yield Term("short sum", "scale", scales)

    def saved_output(self) -> Term:
        """How far the wide gradient moves when backward is handed ``out`` as the dtype holds it."""
        reference, salt, outs = self.reference, self.stream.salt(), dict(self.reference.outs)
        for name, out in reference.outs.items():
            if dtypes.is_floating(out.dtype) and name in self.subject.outs:
                dtype = self.subject.outs[name].dtype
                rounded = out.astype(dtype).astype(out.dtype)
                level = ONE_ROUNDING * precision_of(dtype).eps if dtypes.is_floating(dtype) else 0
                # What rounds exactly, such as a maximum, stays as it is.
                outs[name] = np.where(rounded == out, out, jittered(rounded, level, salt))
        moved = reference.at(reference.point, outs) or reference.doubled
        changes = {name: moved[name] - reference.doubled[name] for name in self.judges}
        if all(np.isfinite(change).all() for change in changes.values()):
            return Term("saved output", "sample", changes)
        # Where the dtype cannot hold ``out``, no gradient can be asked for.
        sizes = {
            n: np.where(np.isfinite(c), JITTER_ROUNDINGS * np.abs(c), np.inf) for n, c in changes.items()
        }
        return Term("saved output", "slack", sizes)

    def saturation(self) -> Term:
        """1 - p is lost once p rounds to 1, and no jitter shows it: the cancellation stays exact."""
        reference, inputs = self.reference, self.reference.point.inputs
        smaller = {n: np.asarray(UNSATURATED * inputs[n], inputs[n].dtype) for n in self.judges}
        unsaturated = reference.at(replace(reference.point, inputs=inputs | smaller)) or reference.doubled
        peaks = {name: float(np.abs(finite(unsaturated[name])).max(initial=0)) for name in self.judges}
        return self._saturation({name: max(self._term_size(name), peak) for name, peak in peaks.items()})

    def _saturation(self, slopes: Mapping[str, float]) -> Term:
        point, eps, amounts = self.reference.point, min(self.precision, FP32).eps, {}
        steepest = max(float(np.abs(doubled(dout)).max(initial=0)) for dout in point.douts.values())
        for name, slope in slopes.items():
            # As in exp(x - logsumexp(x)), p may have the rounding of the largest input.
            largest = np.abs(finite(doubled(point.inputs[name]))).max(initial=0)
            roundings = np.clip(largest, FEWEST_ROUNDINGS, FP32.gradient_error / FP32.eps)
            amounts[name] = roundings * eps * min(slope, steepest)
        return Term("saturation", "slack", amounts)

    @property
    def _rounding(self) -> float:
        """The jitter that is as large as the arguments' rounding."""
        return ONE_ROUNDING * self.precision.argument_roundings * self.precision.eps

    def _fine_pair(self, wide: Precision, salt: int, apart: bool = False) -> tuple[Arrays, Arrays]:
        level = finest_level(wide)
        up, down = (self.reference.change(self.judges, s * level, salt, apart) for s in (1, -UNEVEN))
        return up, down

    def _term_size(self, name: str) -> float:
        """How large the terms of a tensor may be, even where they cancel."""
        point, outs = self.reference.point, self.reference.outs
        if not self.subject.is_gradient:
            floating = [a for a in point.inputs.values() if dtypes.is_floating(a.dtype)]
            size = max((rms(_sizes(array)) for array in floating), default=0.0)
            return float(min(size, 1) * summands(self.subject, name) ** 0.5)
        x = _sizes(point.inputs[name])
        total = np.hypot.reduce([norm(_sizes(dout) * _sizes(outs[out])) for out, dout in point.douts.items()])
        return float(total / min(input_scale(x), 1) / x.size**0.5) if x.size else 0.0


def summands(run: Evaluation, name: str) -> float:
    """About how many values each element of a tensor sums."""
    sizes = [array.size for array in (*run.point.inputs.values(), *run.point.douts.values())]
    return max(max(sizes, default=1) / max(run.values[name].size, 1), 1)


def _sizes(array: Array) -> Array:
    return finite(np.abs(doubled(array)).reshape(-1))
