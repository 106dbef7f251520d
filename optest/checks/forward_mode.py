"""Forward mode: the outputs' tangents against a reference's, or against differences of forward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from optest.checks.cuts import weighing
from optest.checks.evaluation import Evaluation
from optest.checks.flat import Flat
from optest.checks.judgement import Basis, Judgement
from optest.checks.reference import by_position, widest_run
from optest.checks.running import loosened_if_needed, run_check
from optest.core.allowances import Allowances
from optest.core.dtypes import Array, doubled
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.options import Loosening
from optest.core.precision import Precision
from optest.core.result import Failed, Result, extended
from optest.core.runner import Runner
from optest.core.transforms import Jvp, tangent_name
from optest.numerics.directional import Line, Slopes
from optest.numerics.linearization import input_scale
from optest.numerics.sizes import finite, norm, tensor_rms
from optest.numerics.streams import COTANGENT, Stream
from optest.numerics.structure import hermitian, is_symmetric
from optest.numerics.terms import Term, mixed_limit

# A 16-bit kernel may approximate its function. Its tangents may then be this many eps off forward's slopes.
APPROXIMATION = 1 / 16
# A reference's tangents are the truth if a dot-product test with its backward holds to this share of the
# square root of eps. Its differences must do so to the second share.
CONSISTENT, SAME_FUNCTION = 1.0, 0.01
# Terms have cancelled if less than this share of them is left. Rounding then leaves so many eps of them.
VANISHED, CANCELLED = 2.0**-14, 16
# Outputs with fewer elements than the first get so many draws of the tangents.
FEW_OUTPUTS, MOST_DRAWS = 16, 3
# Among ties, a direction that is so many times longer picks the winner. Of three it picks the same by chance
# one time in three, so this many are tried.
LONGER, SPLITS = 4, 10

_NO_TRUTH = "the reference has no forward mode, and its gradient is not its slope, so no tangent was compared"


@dataclass(frozen=True)
class ForwardMode:
    """For random tangents on the inputs ``moving``."""

    sample: Sample
    kernel: Kernel
    reference: Kernel | None
    moving: tuple[str, ...]
    outputs: tuple[str, ...]
    loosening: Loosening

    def check(self) -> Result:
        """A few outputs get several draws: one tangent may hide an error, or cancel to nothing."""
        stream, found = Stream(self.sample.seed).of(f"forward mode/{self.moving}"), list[Result]()
        while not found or (len(found) < MOST_DRAWS and sum(t.size for t in found[0].tallies) < FEW_OUTPUTS):
            found.append(result := self._draw(stream))
            if result.failure:
                return result
        best = min(found, key=lambda result: (len(result.weaknesses), result.resolution or 0))
        # The best draw must not hide that another passed only with a warning's allowance.
        warned = (each for each in found if {"user tolerance", "coarser arithmetic"} & {*each.allowances})
        return replace(next(warned, best), inputs=self.moving)

    def _draw(self, stream: Stream) -> Result:
        jvp, inputs = self.kernel.under(Jvp(self.moving)), self.sample.inputs
        assert jvp
        inputs = inputs | {tangent_name(name): _tangent(inputs[name], stream) for name in self.moving}

        def body(runner: Runner, result: Result) -> Result:
            found = runner.outputs(inputs)
            outputs = tuple(name for name in self.outputs if tangent_name(name) in found)
            run = Evaluation.of_outputs(runner, inputs, found, map(tangent_name, outputs))
            tangents = _Tangents(run, self.kernel, self.reference, self.moving, outputs, Loosening(), stream)
            result = replace(result, outputs=tuple(run.values))
            return loosened_if_needed(
                self.loosening,
                lambda: tangents.judged(result),
                lambda: replace(tangents, loosening=self.loosening).judged(result),
            )

        return run_check("reference", replace(self.sample, inputs=inputs), jvp, body)


def _tangent(x: Array, stream: Stream) -> Array:
    parts = [COTANGENT * stream.signed(x.size).reshape(x.shape) for _ in range(1 + (x.dtype.kind == "c"))]
    drawn = parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0]
    # A function of symmetric matrices has a derivative only among those.
    return np.asarray(hermitian(drawn) if is_symmetric(x) else drawn).astype(x.dtype)


@dataclass(frozen=True)
class _Tangents:
    run: Evaluation  # the tangents in the test's dtype
    kernel: Kernel
    reference: Kernel | None
    moving: tuple[str, ...]
    outputs: tuple[str, ...]
    loosening: Loosening
    stream: Stream

    def judged(self, result: Result) -> Result:
        if not any(tangent.size for tangent in self.run.values.values()):
            return result
        if truth := self._references_tangents():
            try:
                return self._compared(self.run, truth.doubled, truth, "reference", "reference", result)
            except Failed as failed:
                mismatch = failed.failure.summary
            with weighing(mismatch):
                single = self._single(truth.doubled)
                return self._compared(self.run, single, truth, "reference", "reference", result)
        # Without a reference, the formula is checked in the widest precision, and then the test's own.
        wide = None if self.reference else self.run.widened
        result = self._against_differences(wide or self.run, result)
        if not wide:
            return result
        source = f"{wide.precision.name} forward mode"
        # As for a gradient, how much the test's dtype resolves is a figure, and no weakness.
        judged = self._compared(self.run, wide.doubled, wide, "own", source, result)
        return (
            judged
            if "coarser arithmetic" in judged.allowances
            else replace(judged, weaknesses=result.weaknesses)
        )

    def _references_tangents(self) -> Evaluation | None:
        """A framework's own rule may be wrong, so it must agree with the reference's backward."""
        with tolerated():
            if jvp := self.reference and self.reference.under(Jvp(self.moving)):
                truth = widest_run(jvp, self.run.runner, self.moving).only(self.run.values)
                is_consistent = self._agrees_with_backward(
                    truth.doubled, CONSISTENT * self._flat.precision.eps**0.5
                )
                return truth if is_consistent else None
        return None

    def _agrees_with_backward(self, tangents: Arrays, share: float) -> bool:
        """The dot-product test, where the reference has a backward and the values are finite."""
        flat, packed = self._flat, self._packed(tangents)
        cotangent = flat.drawn_cotangent(self.stream.of("dot")) * np.isfinite(packed + flat.origin.y)
        with tolerated():
            pulled = flat.origin.vjp(cotangent) * self._direction if flat.runner.kernel.backward else None
            if pulled is not None and np.isfinite(pulled).all():
                pushed = cotangent * finite(packed)
                return bool(abs(pulled.sum() - pushed.sum()) <= share * (norm(pulled) + norm(pushed)))
        return True

    def _against_differences(self, subject: Evaluation, result: Result) -> Result:
        precision, analytic = self.run.precision, self._packed(subject.doubled)
        share = APPROXIMATION * precision.eps if precision.width == "half" else precision.gradient_error
        limits = self._flat.y.pack_sizes(
            {n: mixed_limit(subject.doubled[tangent_name(n)], share) for n in self.outputs}
        )
        slopes = self._slopes(self._direction, analytic, limits)
        truth = self._unpacked(slopes.value)
        slack = {
            name: np.abs(error) + mixed_limit(truth[name], share)
            for name, error in self._unpacked(slopes.error).items()
        }
        source = (
            "differences of the reference" if self.reference else f"differences in {self._flat.x.dtypes[0]}"
        )
        compare = partial(
            self._compared, subject, wide=subject, basis="differences", source=source, result=result
        )
        try:
            return compare(truth, slack=slack)
        except Failed as failed:
            mismatch = failed.failure.summary
        with weighing(mismatch):
            truth = self._single(truth)
            largest = np.abs(slopes.value).max(initial=0, where=slopes.error > 0)
            is_exact = slopes.error <= SAME_FUNCTION * largest
            exact = self._unpacked(np.where(is_exact, self._packed(truth), np.nan))
            if self.reference and not self._agrees_with_backward(exact, SAME_FUNCTION):
                return extended(result, weaknesses=[_NO_TRUTH])
            return compare(truth, slack=slack)

    def _single(self, truth: Arrays) -> Arrays:
        """With NaN where an output has no derivative: its slopes along two directions then do not add up."""
        packed, flat = self._packed(truth), self._flat
        whole = self._slopes(self._direction, packed, np.zeros(packed.size))
        is_single = np.isfinite(whole.value)
        for _ in range(SPLITS):
            other = LONGER * flat.x.pack(
                {name: _tangent(flat.inputs[name], self.stream) for name in self.moving}
            )
            both, part = (
                self._slopes(d, packed, np.full(packed.size, np.inf))
                for d in (self._direction + other, other)
            )
            allowed = whole.error + both.error + part.error + flat.precision.eps**0.5 * np.abs(part.value)
            is_single &= ~(np.abs(both.value - part.value - whole.value) > allowed)
        return self._unpacked(np.where(is_single, packed, np.nan))

    def _slopes(self, direction: Array, analytic: Array, enough: Array) -> Slopes:
        flat = self._flat
        line = Line(
            lambda t: flat.value(flat.origin.x + t * direction),
            flat.origin.y,
            self._scale,
            flat.precision.eps,
        )
        return line.slopes(analytic, enough)

    def _compared(
        self,
        subject: Evaluation,
        truth: Arrays,
        wide: Evaluation,
        basis: Basis,
        source: str,
        result: Result,
        slack: Arrays | None = None,
    ) -> Result:
        # An output that is not finite has no tangent.
        defined = self._unpacked(np.where(np.isfinite(self._flat.origin.y), 1.0, np.nan))
        truth = {name: np.where(np.isfinite(defined[name]), values, np.nan) for name, values in truth.items()}
        terms = [*self._slack(truth, slack), *self._cancelled(truth, subject.precision)]
        judgement = Judgement(subject, truth, lambda: wide, basis, source, self.stream, Allowances(), terms)
        found = judgement.check(replace(result, tallies=()))
        tallies = [tally._replace(is_shipped=subject is self.run) for tally in found.tallies]
        return extended(replace(found, tallies=(*result.tallies, *tallies)), compared=[source])

    def _cancelled(self, truth: Arrays, precision: Precision) -> Iterator[Term]:
        """Tangents that are zero throughout, as a normalised scalar's, keep their terms' rounding."""
        amounts = {}
        for name, out in self._unpacked(self._flat.origin.y).items():
            terms = (tensor_rms(out) or 1) / min(self._scale, 1)
            if np.abs(finite(truth[name])).max(initial=0) <= min(precision.eps, VANISHED) * terms:
                amounts[name] = CANCELLED * precision.eps * terms
        yield from [Term("cancellation", "slack", amounts)] * bool(amounts)

    def _slack(self, truth: Arrays, own: Arrays | None) -> Iterator[Term]:
        if own or self.loosening:
            loose = {name: mixed_limit(values, *self.loosening.amounts) for name, values in truth.items()}
            yield Term(None, "slack", {name: loose[name] + (own[name] if own else 0) for name in truth})

    @cached_property
    def _flat(self) -> Flat:
        """The function that is differenced, in its widest precision."""
        runner = self.run.runner
        wide = widest_run(self.reference or replace(self.kernel, recast=None), runner, self.moving)
        if wide.runner.kernel.by_position:
            wide = by_position(
                wide, list(Runner(self.kernel, runner.sample, runner).outputs(runner.sample.inputs))
            )
        return Flat(wide.runner, wide.point.inputs, wide.outs, self.moving, self.outputs)

    @cached_property
    def _scale(self) -> float:
        return min(input_scale(self._flat.origin.x[part]) for part in self._flat.function.inputs)

    @cached_property
    def _direction(self) -> Array:
        return self._flat.x.pack({name: self.run.point.inputs[tangent_name(name)] for name in self.moving})

    def _packed(self, tangents: Arrays) -> Array:
        # The product spreads a NaN to both parts of a complex element.
        return self._flat.y.pack({name: 1 * doubled(tangents[tangent_name(name)]) for name in self.outputs})

    def _unpacked(self, vector: Array) -> Arrays:
        return {tangent_name(name): view for name, view in self._flat.y.views(vector).items()}
