"""A gradient's values: the formula in the widest precision that runs, then the test's own precision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from optest import dtypes
from optest.checks.expected_gradient import check_expected, user_cotangent
from optest.checks.flat import Flat, FlatPoint
from optest.checks.formula import Outcome, formula_outcome
from optest.checks.options import GradOptions
from optest.checks.precision import Precision
from optest.checks.runner import Runner, copies
from optest.dtypes import Array
from optest.kernel import Arrays, Kernel
from optest.numerics.function import EPS64
from optest.numerics.sampling import Draws, finite, norm
from optest.numerics.site import Site
from optest.numerics.tolerance import Tolerance

# A widened forward that is further than this from the narrow one is computing something else.
OTHER_FUNCTION = 0.25


@dataclass(frozen=True)
class Run:
    """A kernel at one precision, with its gradient for a cotangent that is zero on undefined outputs."""

    flat: Flat
    w: Array
    gradient: Array | None  # None for a reference that has no backward


@dataclass
class Values:
    narrow: Run
    drawn: Array  # the cotangent before any zeros
    options: GradOptions
    reference: Kernel | None
    binding: bool
    tolerance: Tolerance
    draws: Draws
    compared: list[str] = field(default_factory=list)

    def judge(self) -> Outcome:
        """The widest run decides, unless it computes another function and a narrower one passes sharply."""
        runs = self._runs()
        widest = next(runs)
        outcome = self._against(widest)
        ours, theirs = finite(self.narrow.flat.origin.y), finite(widest.flat.origin.y)
        if not outcome.failure or norm(ours - theirs) <= OTHER_FUNCTION * min(norm(ours), norm(theirs)):
            return outcome
        for run in runs:
            other = self._against(run)
            if not (other.failure or other.weaknesses) and np.any(self.narrow.gradient):
                note = "forward gives other values in a wider dtype, so the formula was checked without it"
                return replace(other, weaknesses=(note,))
        return outcome

    def _runs(self) -> Iterator[Run]:
        runner = self.narrow.flat.runner
        for precision, inputs in runner.wider_inputs(self.options.checked):
            if run := self._run(runner, inputs):
                runner.note_ran(precision)
                yield run
        yield self.narrow

    def _run(self, runner: Runner, inputs: Arrays) -> Run | None:
        narrow = self.narrow.flat
        try:
            outs = copies(runner.forward(copies(inputs)))
            if not narrow.y.fits(outs):
                return None
            flat = Flat(runner, inputs, outs, narrow.x.names, narrow.y.names)
            w = flat.origin.defined_part(self.drawn)
            return Run(flat, w, flat.origin.pullback(w) if runner.kernel.backward else None)
        except Exception:  # the kernel takes only its own dtype
            return None

    def _reference_run(self) -> Run | None:
        narrow = self.narrow.flat
        if self.reference is None:
            return None
        narrow.runner.finish()  # so that the reference draws the same random numbers
        runner = Runner(self.reference, narrow.runner.subject)
        if not runner.supports(dtypes.FLOAT64):
            return None
        return self._run(runner, runner.widened(narrow.inputs, dtypes.FLOAT64, narrow.x.names))

    def _against(self, wide: Run) -> Outcome:
        options, is_exact = self.options, wide.flat.eps <= EPS64
        other = self._reference_run() if self.binding or not is_exact else None
        truth, source, outcome = wide, f"{wide.flat.x.dtypes[0]} backward", None
        if other and other.gradient is not None and not (is_exact and options.numeric):
            # A reference's float64 backward, once verified, is a sharper measure than any difference.
            outcome = self._formula(other, None) if options.numeric else Outcome()
            if not outcome.failure:
                truth, source = other, "float64 backward of the op's own kernel"
            if outcome.failure or (options.numeric and options.ties == "strict"):
                outcome = None
        if outcome is None and options.numeric:
            outcome = self._formula(wide, other)
        elif outcome is None:
            unchecked = "the op is not numerically differentiable, so only user_defined_grads can check it"
            outcome = Outcome(weaknesses=() if options.expected else (unchecked,))
        precision = Precision(self.narrow.flat, truth.flat, self.tolerance, self.draws, source)
        failure = outcome.failure
        if truth is not self.narrow and not failure:
            self.compared.append(source)
            failure = precision.check(*self._shared_cotangent(truth))
            if truth is other:
                outcome = replace(outcome, resolution=precision.resolution)
        if options.expected is not None and not failure:
            self.compared.append("user_defined_grads")
            failure = check_expected(precision, options)
        weaknesses = (*outcome.weaknesses, *filter(None, [precision.weakness]))
        return replace(outcome, failure=failure, weaknesses=weaknesses)

    def _shared_cotangent(self, truth: Run) -> tuple[Array, Array, Array]:
        """A cotangent that both runs can take, with the narrow gradient and the true one."""
        w = self.narrow.flat.origin.defined_part(truth.w)
        narrow, wide = (
            run.gradient if run.w is w and run.gradient is not None else run.flat.origin.pullback(w)
            for run in (self.narrow, truth)
        )
        return w, narrow, wide

    def _formula(self, run: Run, other: Run | None) -> Outcome:
        """``run``'s backward against differences of its own forward, or of ``other``'s."""
        assert run.gradient is not None
        flat, w, gradient = run.flat, run.w, run.gradient
        function, point, source = flat.function, flat.origin, f"differences in {flat.x.dtypes[0]}"
        if other:
            value = other.flat.value

            def at(x: Array) -> FlatPoint | None:
                own, y = flat.at(x), value(x.copy())
                return None if own is None or y is None else replace(own, y=y.copy())

            function, point = (
                flat.differencing(value, other.flat.eps, at),
                replace(point, y=other.flat.origin.y),
            )
            source = "differences of the " + ("op's own kernel" if self.binding else "reference")
            if (w := point.defined_part(w)) is not run.w:
                gradient = point.pullback(w)
        self.compared.append(source)
        site = Site(function, point, w, gradient, self.tolerance, self.draws)
        outcome = formula_outcome(flat, site, self.options, source)
        given = user_cotangent(flat, self.options)
        if given is None or outcome.failure:
            return outcome
        # The user's cotangent may hold what no random one does, such as zeros.
        given = point.defined_part(given)
        site = Site(function, point, given, point.pullback(given), self.tolerance, self.draws)
        again = formula_outcome(flat, site, replace(self.options, exhaustive=False, ties="any"), source)
        return again if again.failure else outcome
