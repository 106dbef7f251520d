"""Samples of rounding from a framework's reference: its runs in the test's dtype, at points nearby."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optest.checks.evaluation import Evaluation, Point
from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arithmetic, Arrays
from optest.core.precision import BF16, FP16, FP32, Precision, arithmetic_of
from optest.numerics.judge import Judge
from optest.numerics.sizes import finite
from optest.numerics.streams import Stream
from optest.numerics.terms import Term

# Runs of the reference in the dtype: those that a verdict near a limit rests on, and the most.
FIRST_RUNS, RUNS = 2, 8
# The second run can at most halve a variance. So it is left out if every statistic is within this share of
# its limit, and each tensor and cotangent has enough elements for one run to show the size of its errors.
CLEARLY_INSIDE, FEWEST_FOR_ONE_RUN = 0.5**0.5, 32
# In eps. Nearby points are rounded afresh, yet have the data's distribution.
NEARBY = 1.5
# Their cotangents are scaled by 0.5 to 1 times this.
COTANGENT_SCALE = 1.25
# The hardware's exp2, log2 and rsqrt have this many times the error of a rounded float32 result.
FAST_FUNCTIONS = 4
# The error of scale that rounded constants give a tensor of so many elements is allowed this many times.
FEWEST_FITTED, KNOWN_SHIFT = 256, 1.25
# In roundings of the truth: a run with less error than the first has computed in a wider dtype, and one with
# less than the second is a fused op.
ONLY_ROUNDED, FUSED = 1.15, 2.0
# With more relative error than this, a reference is no measure of what its dtype allows.
INACCURATE = {"half": 0.1, "single": 0.01, "double": 0.01}


@dataclass(frozen=True)
class NarrowRuns:
    """``reference`` is the widest run. The errors are for the tensors of ``judges``."""

    subject: Evaluation
    reference: Evaluation
    precision: Precision
    judges: Mapping[str, Judge]
    stream: Stream

    @cached_property
    def own_error(self) -> Arrays | None:
        """At the test's own point. None if the reference cannot run so, or was never meant to."""
        if not (self.precision in (FP32, FP16, BF16) and self.reference.accuracy < self.precision):
            return None
        errors = self.error("narrow")
        if self.can_recast and (errors is None or self.inaccurate(errors)):
            written = self.error(None)
            if written is not None and not self.inaccurate(written):
                return None  # its casts are there for a reason
        return errors

    @property
    def can_recast(self) -> bool:
        return self.reference.runner.kernel.recast is not None

    def inaccurate(self, errors: Arrays) -> list[str]:
        """The tensors that are too far off to judge by."""
        most = INACCURATE[self.precision.width]
        judges = {n: self.judges[n] for n in errors if self.judges[n].peak and not self.judges[n].codes}
        return [name for name, judge in judges.items() if judge.relative(finite(errors[name])) > most]

    def is_unmeasured(self, name: str) -> bool:
        """Whether the runs show nothing of a tensor: it has overflowed, or was computed in a wider dtype."""
        assert self.own_error
        if not np.isfinite(self.own_error[name][np.isfinite(self.judges[name].truth)]).all():
            return True
        return not self.can_recast and self._within(name, ONLY_ROUNDED)

    def is_fused(self, name: str) -> bool:
        return self._within(name, FUSED)

    def first_terms(self) -> Iterator[Term]:
        """Those that every check takes."""
        assert self.own_error
        yield Term(None, "run", self.own_error)
        # A code is right if the reference in the dtype gives it too.
        codes = {name: np.abs(finite(e)) for name, e in self.own_error.items() if self.judges[name].codes}
        yield Term(None, "slack", codes)

    def is_decisive(self) -> bool:
        """Whether the judges pass so clearly on ``first_terms`` that ``second_term`` is not needed."""
        judges = self.judges.values()
        # All of a loss's gradient shares the roundings of its one cotangent.
        sizes = [judge.count for judge in judges] + [dout.size for dout in self.subject.point.douts.values()]
        is_large = min(sizes) >= FEWEST_FOR_ONE_RUN
        return is_large and not any(judge.finding(CLEARLY_INSIDE) for judge in judges)

    def second_term(self) -> Term:
        """It may tighten a limit, as well as widen it."""
        return Term(None, "run", self._nearby("narrow"))

    def further_terms(self) -> Iterator[Term]:
        for _ in range(FIRST_RUNS, RUNS, 2):
            yield from self._on_hardware()
            yield Term(None, "run", self._nearby("narrow"))

    def error(self, arithmetic: Arithmetic | None, *, nearby: bool = False) -> Arrays | None:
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
        return found and truth and {name: np.asarray(found[name] - truth[name]) for name in self.judges}

    def _nearby(self, arithmetic: Arithmetic) -> Arrays:
        """A nearby point may be outside the domain, and then the test's own must do."""
        return self.error(arithmetic, nearby=True) or self.error(arithmetic) or {}

    def _on_hardware(self) -> Iterator[Term]:
        errors, scales = self._nearby("hardware"), {}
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

    def _within(self, name: str, roundings: float) -> bool:
        assert self.own_error
        judge = self.judges[name]
        return judge.relative(self.own_error[name]) <= roundings * judge.relative(judge.nearest - judge.truth)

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


def _rounded(values: Array, precision: Precision, like: Array) -> Array:
    """``values`` in the dtype of ``like``, and exact in ``precision``."""
    return np.asarray(values).astype(dtypes.with_precision(like.dtype, precision.dtype)).astype(like.dtype)
