"""What rounding can do to a result: which terms the judge is given, and in which order.

The best evidence is the reference itself in the test's dtype. Where it cannot run so, its wide run must do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.checks.jumps import Jumps
from optest.checks.narrow_runs import NarrowRuns
from optest.checks.wide_runs import PAIRS, WideRuns, summands
from optest.core.dtypes import Array
from optest.core.precision import FP32, TF32, Precision
from optest.numerics.judge import STATISTIC, Judge
from optest.numerics.streams import Stream
from optest.numerics.terms import Term

# Beside the runs of a fused op, rounded arguments add at most this share of what those show.
BEYOND_RUNS = 1.0
# A heavy tail reaches this many times the runs' largest error. PyTorch's attention needs 1.1.
HEAVY_TAIL = 1.5
# In eps, the error of scale that a kernel's own rounded constants make. Tensor cores chop their operands,
# so the products of a chain each lose a little.
CONSTANTS, CHOPPED_PRODUCTS = 0.75, 3.0
# Even in float8, no more than this share is put down to constants.
MOST_CONSTANTS = 2.0**-4
# With fewer rows than this, the rounding of their statistics cannot be told from an error of scale.
FEW_ROWS = 32
# A running sum of n terms is off by this many eps times sqrt(n). No axis counts as longer than the second.
RUNNING_SUM, LONGEST_AXIS = 0.15, 2**15
# With more kinks than this for each element that has a gradient, few may be left to show an error of scale.
MOSTLY = 0.5


@dataclass(frozen=True)
class ErrorModel:
    """The terms for ``judges``, of a kernel that computes in ``precision``."""

    subject: Evaluation
    wide_run: Callable[[], Evaluation]  # only some terms need it
    precision: Precision
    judges: Mapping[str, Judge]
    stream: Stream
    is_reference: bool  # whether that run is another function's, and the truth

    @cached_property
    def runs(self) -> NarrowRuns | None:
        """If the reference is a framework's, and runs in the dtype."""
        if not (self.is_reference and self.wide_run().runner.kernel.autograd):
            return None
        return self._narrow if self._narrow.own_error else None

    @cached_property
    def wide(self) -> WideRuns:
        return WideRuns(self.subject, self.wide_run(), self.precision, self.judges, self.stream)

    def free_terms(self) -> Iterator[Term]:
        """Those that cost no call."""
        subject, precision = self.subject, self.precision
        # Only in PyTorch can the reference's constants be rounded for it.
        if precision.width == "half" and not (self.runs and self.runs.can_recast):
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
        terms = {name: max(summands(subject, name), longest) for name in self.judges}
        eps = min(precision, FP32).eps
        yield Term(
            "summation order", "share", {name: RUNNING_SUM * eps * n**0.5 for name, n in terms.items()}
        )

    def measured_terms(self) -> Iterator[Term]:
        """The likeliest first."""
        runs, wide, kernel = self.runs, self.wide, self.wide_run().runner.kernel
        if runs:
            yield from runs.further_terms()
        floating = [name for name, judge in self.judges.items() if not judge.codes]
        unmeasured = [name for name in floating if not runs or runs.is_unmeasured(name)]
        # A fused op hides its intermediates, but its runs show their order of size.
        fused = [name for name in floating if runs and name not in unmeasured and runs.is_fused(name)]
        most = {name: BEYOND_RUNS * self.judges[name].spread for name in fused}
        for k in range(PAIRS):
            if unmeasured or fused:
                changes = wide.conditioning().amounts
                capped = {name: self._as_noise(changes[name], most[name]) for name in fused}
                yield Term("conditioning", "sample", {name: changes[name] for name in unmeasured} | capped)
            if unmeasured:
                is_opaque = self.is_reference and not kernel.recast and self.precision.width == "half"
                yield wide.intermediates(unmeasured, may_upcast=is_opaque)
            if self.subject.is_gradient and not kernel.autograd:
                yield wide.saved_output()
            if self.subject.is_gradient and k == 0:
                yield wide.saturation()
        yield from wide.short_sums()
        yield from self._heavy_tails()
        if self.is_reference and self.precision is FP32 and not runs and wide.reference.runner.supports(FP32):
            # Tables that are made in the dtype, such as RoPE's angles, show in no wide run.
            yield Term("own constants", "sample", self._narrow.error(None) or {})

    def jump_terms(self) -> Iterator[Term]:
        yield from self._jumps().terms()

    def estimated_terms(self, kinks: int) -> Iterator[Term]:
        """About what the measured terms and the jumps would add, at a few calls. No verdict rests on it."""
        names = [name for name, judge in self.judges.items() if judge.size.size and not judge.codes]
        if names and not self.runs:
            yield from self.wide.estimates(names, with_conditioning=not self.is_reference)
        yield from self._heavy_tails()
        if kinks > MOSTLY * sum(np.count_nonzero(judge.size) for judge in self.judges.values()):
            yield self._jumps().subgradients(1.0)

    def _heavy_tails(self) -> Iterator[Term]:
        """Another backward has other terms that cancel, and so its rare large errors are in other elements.

        FlashAttention's reads the rounded output, where autograd goes through the softmax.
        """
        if self.runs and self.subject.is_gradient:
            tails = {name: HEAVY_TAIL * judge.largest_run_error() for name, judge in self.judges.items()}
            yield Term("heavy tail", "tail", tails)

    def _jumps(self) -> Jumps:
        return Jumps(self.subject, self.wide_run(), self.precision, self.judges, self.stream)

    @cached_property
    def _narrow(self) -> NarrowRuns:
        return NarrowRuns(self.subject, self.wide_run(), self.precision, self.judges, self.stream)

    def _as_noise(self, sample: Array, most: Array) -> Array:
        """With random signs, so that it excuses no error of scale."""
        signs = np.sign(self.stream.signed(sample.size)).reshape(sample.shape)
        return np.asarray(signs * np.minimum(np.abs(sample), most))

    def _rows(self, tensor: Array) -> float:
        """How many statistics a tensor may have: one a row, or for a loss's gradient one in all."""
        rows = tensor.size / min(max(tensor.shape[-1:], default=1) or 1, LONGEST_AXIS)
        cotangents = sum(dout.size for dout in self.subject.point.douts.values())
        return max(min(rows, cotangents or rows), 1)
