"""What rounding can do to a result, measured on its reference.

The best evidence is the reference itself in the test's dtype, at points nearby. Where it cannot run so, its
wide run shows how the result answers to rounded arguments, and to rounded intermediates.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optest.checks.evaluation import Evaluation, Point
from optest.checks.jumps import Jumps
from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arithmetic, Arrays
from optest.core.precision import BF16, FP16, FP32, FP64, TF32, Precision, arithmetic_of, precision_of
from optest.numerics.jitter import FINE, JITTER_ROUNDINGS, UNEVEN, jittered, rounding_error, smooth_change
from optest.numerics.judge import STATISTIC, Judge, Term
from optest.numerics.linearization import UNSATURATED, input_scale
from optest.numerics.sizes import finite, norm, rms
from optest.numerics.streams import Stream

# Runs of the reference in the dtype: those that every check makes, and the most.
FIRST_RUNS, RUNS = 2, 8
# Pairs of wide runs for each measured term: one may happen to leave an element where it was.
PAIRS = 4
# In eps. Nearby points are rounded afresh, yet have the data's distribution.
NEARBY = 1.5
# Their cotangents are scaled by 0.5 to 1 times this.
COTANGENT_SCALE = 1.25
# A jitter of this many eps has the standard deviation of one rounding.
ONE_ROUNDING = 0.35
# The hardware's exp2, log2 and rsqrt have this many times the error of a rounded float32 result.
FAST_FUNCTIONS = 4
# The error of scale that rounded constants give a tensor of so many elements is allowed this many times.
FEWEST_FITTED, KNOWN_SHIFT = 256, 1.25
# Where the reference runs in the dtype, rounded arguments add at most this share of what its runs show.
BEYOND_RUNS = 1.0
# In eps, the error of scale that a kernel's own rounded constants make. Tensor cores chop their operands,
# so the products of a chain each lose a little.
CONSTANTS, CHOPPED_PRODUCTS = 0.75, 3.0
# Even in float8, no more than this share is put down to constants.
MOST_CONSTANTS = 2.0**-4
# With fewer rows than this, the rounding of their statistics cannot be told from an error of scale.
FEW_ROWS = 32
# A running sum of n terms is off by this many eps times sqrt(n). No axis counts as longer than the second.
RUNNING_SUM, LONGEST_AXIS = 0.15, 2**15
# In eps of the terms' size, the most that 16-bit intermediates add: a sum is not to be kept in 16 bits.
INTERMEDIATES = 0.35
# A kernel whose float64 run is right may add this many terms in 16 bits. In eps: the most that this may add,
# the error of scale that goes with it, and the least that shows it to be a sum.
SHORT_SUM, SHORT_SUM_ERROR, SHORT_SUM_SCALE, SUMMED = 128, 1.5, 2.5, 0.6
# An algorithm whose standard deviation is above this share of a result, or of its terms, is unstable.
UNSTABLE, UNSTABLE_TERMS = 0.002, 0.001
# A second difference above this many roundings is a kink, or a narrower dtype inside.
MOST_SCATTER = 2**18
# A run whose error is below this many times that of the rounded truth has computed in a wider dtype.
ONLY_ROUNDED = 1.15
# With more relative error than this, a reference is no measure of what its dtype allows.
INACCURATE = {"half": 0.1, "single": 0.01, "double": 0.01}
# A saturated probability has at least this many roundings (empirical).
FEWEST_ROUNDINGS = 4


@dataclass(frozen=True)
class ErrorModel:
    """The terms for ``judges``, of a kernel that computes in ``precision``."""

    subject: Evaluation
    wide_run: Callable[[], Evaluation]  # the reference's; only some terms need it
    precision: Precision
    judges: Mapping[str, Judge]
    stream: Stream
    runs_narrow: bool = False  # whether the reference is a framework's, and so takes any dtype
    with_jumps: bool = True

    @cached_property
    def reference(self) -> Evaluation:
        return self.wide_run()

    @cached_property
    def first_runs(self) -> list[Term]:
        """The reference's error in the dtype, if it can run in that."""
        if not (self.runs_narrow and self.precision in (FP32, FP16, BF16) and self._wide < self.precision):
            return []
        first = self._run_error("narrow", nearby=False)
        if self.reference.runner.kernel.recast and (first is None or self.inaccurate(first)):
            written = self._run_error(None, nearby=False)
            if written is not None and not self.inaccurate(written):
                return []  # its casts are there for a reason
        if first is None:
            return []
        return [Term(None, "run", first), *(self._run() for _ in range(FIRST_RUNS - 1))]

    def inaccurate(self, errors: Arrays) -> bool:
        return any(
            INACCURATE[self.precision.width] < judge.relative(finite(np.asarray(errors[name])))
            and judge.size.any()
            for name, judge in self.judges.items()
            if name in errors and not judge.codes
        )

    def free_terms(self) -> Iterator[Term]:
        """Those that cost no call."""
        subject, precision = self.subject, self.precision
        # Only in PyTorch can the reference's constants be rounded for it.
        if precision.width == "half" and not (self.first_runs and self.reference.runner.kernel.recast):
            scale = min(
                (CHOPPED_PRODUCTS if precision is TF32 else CONSTANTS) * precision.eps, MOST_CONSTANTS
            )
            yield Term("rounded constant", "scale", dict.fromkeys(self.judges, scale))
        elif precision.width == "half":
            rows = {name: self._rows(judge.size) for name, judge in self.judges.items()}
            scales = {
                n: STATISTIC * self.judges[n].precision.eps / k**0.5 for n, k in rows.items() if k < FEW_ROWS
            }
            yield Term("rounded statistic", "scale", scales)
        shapes = [array.shape for array in (*subject.point.inputs.values(), *subject.outs.values())]
        longest = min(max((length for shape in shapes for length in shape), default=1), LONGEST_AXIS)
        terms = {name: max(self._summands(name), longest) for name in self.judges}
        eps = min(precision, FP32).eps
        yield Term(
            "summation order", "share", {name: RUNNING_SUM * eps * n**0.5 for name, n in terms.items()}
        )

    def terms(self) -> Iterator[Term]:
        """The measured ones, the likeliest first."""
        if self.first_runs:
            for _ in range(FIRST_RUNS, RUNS, 2):
                yield from self._hardware_run()
                yield self._run()
        unmeasured = self._unmeasured()
        # A fused op in the reference hides its intermediates, but its runs show their order of size.
        most = {n: BEYOND_RUNS * judge.spread for n, judge in self.judges.items() if n not in unmeasured}
        for k in range(PAIRS):
            sample = self.conditioning()
            capped = {name: self._as_noise(sample.amounts[name], most[name]) for name in most}
            yield sample._replace(amounts={**sample.amounts, **capped})
            if unmeasured:
                yield self._intermediates(unmeasured)
            if self.subject.is_gradient and not self.reference.runner.kernel.autograd:
                yield self._saved_output()
            if k == 0 and self.subject.is_gradient:
                yield self._saturation()
        yield from self._short_sums()
        is_separate = self.reference.runner is not self.subject.runner
        if (
            is_separate
            and self.precision is FP32
            and not self.first_runs
            and self.reference.runner.supports(FP32)
        ):
            # Tables that are made in the dtype, such as RoPE's angles, show in no wide run.
            yield Term("own constants", "sample", self._run_error(None, nearby=False) or {})
        if self.with_jumps:
            yield from Jumps(self.subject, self.reference, self.precision, self.judges, self.stream).terms()

    def conditioning(self) -> Term:
        """A stable kernel is exact for arguments that are a rounding away."""
        wanted = ONE_ROUNDING * self.precision.argument_roundings * self.precision.eps
        level, salt = max(wanted, NEARBY * self._wide.eps), self.stream.salt()
        # Equal inputs are moved alike in some samples and apart in others, as x - y may need.
        up, down = (self._change(sign * level, salt, apart=salt % 2 == 1) for sign in (1, -1))
        return Term(
            "conditioning", "sample", {n: smooth_change(up[n], down[n]) * (wanted / level) for n in up}
        )

    @property
    def _wide(self) -> Precision:
        data = self.reference.runner.sample.without_exact(self.reference.point.inputs)
        return max(self.reference.accuracy, arithmetic_of(data))

    def _unmeasured(self) -> list[str]:
        """The tensors whose rounding no run shows: it has overflowed, or has computed in a wider dtype."""
        if not self.first_runs:
            return list(self.judges)
        errors, can_recast = self.first_runs[0].amounts, bool(self.reference.runner.kernel.recast)

        def is_unmeasured(judge: Judge, error: Array) -> bool:
            if (np.isfinite(error) != np.isfinite(judge.truth)).any():
                return True
            rounded = judge.relative(judge.nearest - judge.truth)
            return not can_recast and judge.relative(error) <= ONLY_ROUNDED * rounded

        return [n for n, judge in self.judges.items() if not judge.codes and is_unmeasured(judge, errors[n])]

    def _as_noise(self, sample: Array, most: Array) -> Array:
        """With random signs, so that it excuses no error of scale."""
        signs = np.sign(self.stream.signed(sample.size)).reshape(sample.shape)
        return np.asarray(signs * np.minimum(np.abs(sample), most))

    def _change(self, level: float, salt: int, apart: bool = False) -> Arrays:
        base = self.reference.doubled
        moved = self.reference.at(self.reference.jittered(level, salt, apart=apart)) or base
        return {name: finite(np.asarray(moved[name] - base[name])) for name in self.judges}

    def _run(self, arithmetic: Arithmetic = "narrow") -> Term:
        # A nearby point may be outside the domain, and then only the cotangent changes.
        errors = self._run_error(arithmetic, nearby=True) or self._run_error(arithmetic, nearby=False)
        return Term(None, "run", errors or {})

    def _hardware_run(self) -> Iterator[Term]:
        errors, scales = dict(self._run("hardware").amounts), {}
        for name, error in errors.items():
            judge = self.judges[name]
            if self.precision is FP32:
                errors[name] = FAST_FUNCTIONS * error
            elif error.size >= FEWEST_FITTED and not judge.codes:
                # A rounded constant's shift is known, and needs none of the margin that a random error gets.
                scale = judge.fit(finite(np.asarray(error / judge.spread))).scale
                errors[name], scales[name] = error - scale * finite(judge.truth), KNOWN_SHIFT * abs(scale)
        yield Term("fast functions", "run", errors)
        yield Term("fast functions", "scale", scales)

    def _run_error(self, arithmetic: Arithmetic | None, nearby: bool) -> Arrays | None:
        """The reference in the dtype, less its wide run at the same point."""
        reference, point, dtype = self.reference, self.subject.point, self.precision.dtype
        truth: Arrays | None = reference.doubled
        if nearby:
            # A common factor too, so that a row's mean or a loss's cotangent is rounded afresh.
            level, (factor, scale) = NEARBY * self.precision.eps, self.stream.signed(2)
            inputs = self.subject.jittered(level, self.stream.salt(), scale=1 + level * factor).inputs
            douts = {
                n: _rounded(doubled(d) * (COTANGENT_SCALE * scale), self.precision, d)
                for n, d in point.douts.items()
            }
            point = Point(inputs, douts)
            truth = reference.at(point.like(reference.point))
        recast = reference.runner.kernel.recast
        narrow = reference.on(recast(arithmetic, dtype)) if recast else reference
        found = narrow.at(self._in_precision(point)) or narrow.at(point)
        return found and truth and {name: found[name] - truth[name] for name in self.judges}

    def _in_precision(self, point: Point) -> Point:
        """Mixed dtypes stay as they are, unless the kernel's arithmetic is none of them."""
        data = self.subject.runner.sample.without_exact(point.inputs)
        mixed = arithmetic_of(data) is self.precision

        def cast(name: str, array: Array) -> Array:
            follows = array.dtype in dtypes.FLOAT8S or (name in data and not mixed)
            if not (follows and dtypes.is_floating(array.dtype)):
                return array
            return array.astype(dtypes.with_precision(array.dtype, self.precision.dtype))

        return replace(point, inputs={name: cast(name, array) for name, array in point.inputs.items()})

    def _intermediates(self, names: list[str], most_roundings: float = INTERMEDIATES) -> Term:
        """The wide run's own rounding, scaled up as if each step were rounded to the dtype."""
        wide, eps, salt = self._wide, self.precision.eps, self.stream.salt()
        level = FINE if wide is FP64 else JITTER_ROUNDINGS * wide.eps
        up, down = self._change(level, salt), self._change(-UNEVEN * level, salt)
        samples = {}
        for name in names:
            judge = self.judges[name]
            roundings = rounding_error(up[name], down[name]) / wide.eps
            size, whole, terms = np.abs(roundings), rms(judge.size.reshape(-1)), self._natural(name)
            most = UNSTABLE * (judge.size + whole) + UNSTABLE_TERMS * terms
            allowed = np.minimum(size * min(eps, FP32.eps), most)
            if self.precision.width == "half":
                usual = max(whole, terms if self.subject.is_gradient else 0)
                allowed = np.maximum(allowed, eps * np.minimum(size, most_roundings * usual))
            is_rounding = (size > 0) & (size < MOST_SCATTER * (judge.size + whole + terms))
            samples[name] = np.where(is_rounding, roundings / size * allowed, 0)
        return Term("rounded intermediates", "sample", samples)

    def _short_sums(self) -> Iterator[Term]:
        """Plain NumPy, and some of PyTorch's CPU kernels, add a few dozen terms in 16 bits."""
        names = [
            name
            for name, judge in self.judges.items()
            if self._summands(name) <= SHORT_SUM and not judge.codes
        ]
        wide = self.subject.widened if names and self.precision in (FP16, BF16) else None
        if wide is None or wide.accuracy is not FP64:
            return
        names = [name for name in names if not self.judges[name].against(wide.doubled[name]).finding()]
        own, eps = replace(self, wide_run=lambda: wide), self.precision.eps
        for _ in range(PAIRS if names else 0):
            yield (sample := own._intermediates(names, SHORT_SUM_ERROR)._replace(name="short sum"))
            # Such a sum also drops its smallest terms.
            sizes = {name: self.judges[name].relative(error) for name, error in sample.amounts.items()}
            scales = {name: SHORT_SUM_SCALE * eps for name, size in sizes.items() if size > SUMMED * eps}
            yield Term("short sum", "scale", scales)

    def _saved_output(self) -> Term:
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

    def _saturation(self) -> Term:
        """1 - p is lost once p rounds to 1, and no jitter shows it: the cancellation stays exact."""
        reference, eps, amounts = self.reference, min(self.precision, FP32).eps, {}
        inputs = reference.point.inputs
        smaller = {n: np.asarray(UNSATURATED * inputs[n], inputs[n].dtype) for n in self.judges}
        unsaturated = reference.at(replace(reference.point, inputs=inputs | smaller)) or reference.doubled
        steepest = max(float(np.abs(doubled(dout)).max(initial=0)) for dout in reference.point.douts.values())
        for name in self.judges:
            slope = max(self._natural(name), float(np.abs(finite(unsaturated[name])).max(initial=0)))
            # As in exp(x - logsumexp(x)), p may have the rounding of the largest input.
            largest = np.abs(finite(doubled(inputs[name]))).max(initial=0)
            roundings = np.clip(largest, FEWEST_ROUNDINGS, FP32.gradient_error / FP32.eps)
            amounts[name] = roundings * eps * min(slope, steepest)
        return Term("saturation", "slack", amounts)

    def _rows(self, tensor: Array) -> float:
        """How many statistics a tensor may have: one a row, or for a loss's gradient one in all."""
        rows = tensor.size / min(max(tensor.shape[-1:], default=1) or 1, LONGEST_AXIS)
        cotangents = sum(dout.size for dout in self.subject.point.douts.values())
        return max(min(rows, cotangents or rows), 1)

    def _summands(self, name: str) -> float:
        """About how many values each element sums."""
        subject = self.subject
        sizes = [array.size for array in (*subject.point.inputs.values(), *subject.point.douts.values())]
        return max(max(sizes, default=1) / max(subject.values[name].size, 1), 1)

    def _natural(self, name: str) -> float:
        """How large the terms of a tensor may be, even where they cancel."""
        point, outs = self.reference.point, self.reference.outs
        if not self.subject.is_gradient:
            floating = [a for a in point.inputs.values() if dtypes.is_floating(a.dtype)]
            size = max((rms(_sizes(array)) for array in floating), default=0.0)
            return float(min(size, 1) * self._summands(name) ** 0.5)
        x = _sizes(point.inputs[name])
        total = np.hypot.reduce([norm(_sizes(dout) * _sizes(outs[out])) for out, dout in point.douts.items()])
        return float(total / min(input_scale(x), 1) / x.size**0.5) if x.size else 0.0


def _sizes(array: Array) -> Array:
    return finite(np.abs(doubled(array)).reshape(-1))


def _rounded(values: Array, precision: Precision, like: Array) -> Array:
    """``values`` in the dtype of ``like``, and exact in ``precision``."""
    return np.asarray(values).astype(dtypes.with_precision(like.dtype, precision.dtype)).astype(like.dtype)
