"""The gradient check: contract, then formula in the widest precision, then precision in the test's dtype."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from optest import dtypes
from optest.checks.contract import Broken, as_failure, backward_contract, forward_contract
from optest.checks.expected_gradient import check_expected, user_cotangent
from optest.checks.flat import Flat, FlatPoint
from optest.checks.formula import Outcome, formula_outcome
from optest.checks.options import GradOptions
from optest.checks.precision import Precision
from optest.checks.runner import Runner, copies
from optest.dtypes import Array
from optest.errors import ContractError, unknown
from optest.kernel import Arrays, Kernel, Subject
from optest.numerics.elements import CALLS_AN_ELEMENT
from optest.numerics.function import EPS64
from optest.numerics.sampling import Draws, finite, norm
from optest.numerics.site import Site
from optest.numerics.tolerance import Tolerance
from optest.progress import require_affordable
from optest.results import Failure, Result

# A widened forward that is further than this from the narrow one is computing something else.
OTHER_FUNCTION = 0.25


def check_gradient(
    subject: Subject,
    kernel: Kernel,
    options: GradOptions,
    reference: Kernel | None = None,
    *,
    binding: bool = False,
) -> Result:
    """``reference`` is another form of the op. It is differenced if ``kernel`` cannot run in float64,
    and always if it is ``binding``: then it defines the function that ``kernel`` must implement.
    """
    if kernel.backward is None:
        raise ValueError(f"op {subject.op!r} has no backward ({kernel.name}); add one with @op.backward")
    check = _Check(Runner(kernel, subject), options, reference, binding)
    with np.errstate(all="ignore"):
        try:
            outcome = check.run()
        except (Broken, ContractError) as error:
            outcome = Outcome(as_failure(error))
        finally:
            check.runner.finish()
    return Result(
        "gradient",
        subject.op,
        subject.dtype.name,
        kernel.name,
        options.checked,
        check.outputs,
        tuple(dict.fromkeys(check.compared)),
        tuple(dtype.name for dtype in check.runner.ran),
        outcome.resolution,
        outcome.kinks,
        outcome.unverified,
        check.runner.calls,
        () if outcome.failure else (*check.weaknesses, *outcome.weaknesses),
        failure=outcome.failure,
    )


def floating_outputs(outs: Arrays, names: tuple[str, ...] | None, runner: Runner) -> tuple[str, ...]:
    """The arrays that ``names`` stand for. A list slot's name stands for all of its arrays."""
    floating = [name for name, out in outs.items() if dtypes.is_floating(out.dtype)]
    chosen = floating if names is None else []
    for name in names or ():
        members = [out for out in outs if out == name or out.startswith(f"{name}[")]
        # A framework's function may give only the main outputs.
        if not members and not (runner.kernel.autograd and len(names or ()) > 1):
            raise ValueError(
                unknown("output", name, outs, f"of {runner.subject.op!r} ({runner.kernel.name})")
            )
        for member in members:
            if member not in floating:
                raise TypeError(f"output {member!r} has dtype {outs[member].dtype}, so it has no gradient")
        chosen += members
    if not chosen:
        raise TypeError(f"{runner.subject.op!r} has no floating output, so it has no gradient to check")
    return tuple(dict.fromkeys(chosen))


@dataclass
class _Check:
    runner: Runner
    options: GradOptions
    reference: Kernel | None
    binding: bool
    outputs: tuple[str, ...] = ()
    compared: list[str] = field(default_factory=list)
    weaknesses: list[str] = field(default_factory=list)

    def run(self) -> Outcome:
        options, subject = self.options, self.runner.subject
        draws = Draws(subject.seed)
        narrow, w, gradient = self._contract(draws)
        if not (narrow.x.size and narrow.y.size):
            return self._empty(narrow, gradient)
        self.weaknesses += [
            f"{n} is empty, so its gradient was not compared"
            for n in options.checked
            if not subject.inputs[n].size
        ]
        strict = Tolerance(
            narrow.eps
            if not dtypes.is_floating(subject.dtype)
            else max(narrow.eps, dtypes.eps(subject.dtype))
        )
        outcome = self._values(narrow, w, gradient, strict, draws)
        if outcome.failure and (options.max_relative_error or options.atol):
            loose = replace(strict, relative=options.max_relative_error or 0.0, absolute=options.atol or 0.0)
            found, outcome = outcome, self._values(narrow, w, gradient, loose, draws)
            self.weaknesses.append(_loosened(found, options))
        return outcome

    def _contract(self, draws: Draws) -> tuple[Flat, Array, Array]:
        runner, options = self.runner, self.options
        forward = forward_contract(runner, options.in_place)
        start = time.perf_counter()
        outs = forward.first_call()
        seconds = time.perf_counter() - start
        self.outputs = floating_outputs(outs, options.outputs, runner)
        narrow = Flat(runner, runner.subject.inputs, outs, options.checked, self.outputs)
        if options.exhaustive:
            advice = "The default check covers every element in dozens of calls; use that, or smaller inputs"
            require_affordable("exhaustive=True", CALLS_AN_ELEMENT * narrow.x.size, seconds, advice)
        # Below 1 even after rounding: a kernel that takes itself for the loss must not pass.
        w = narrow.origin.defined_part(narrow.y.rounded(0.9 * draws.signed(narrow.y.size)))
        backward = backward_contract(
            runner, narrow.origin.cotangents(w), outs, options.checked, options.in_place
        )
        try:
            refusals = [forward.second_call(outs, draws)]
            gradients = backward.first_call()
            refusals.append(backward.second_call(gradients, draws))
        except ContractError as error:
            raise Broken(replace(as_failure(error), evidence=(error, narrow, w))) from None
        self.weaknesses += filter(None, refusals)
        return narrow, w, narrow.x.pack(gradients, copy=False)

    def _empty(self, narrow: Flat, gradient: Array) -> Outcome:
        if gradient.any():
            name, index, _ = narrow.x.locate(entry := int(np.flatnonzero(gradient)[0]))
            summary = f"the gradient of {name} is not zero, though the outputs are empty"
            return Outcome(Failure("formula", summary, name, index, float(gradient[entry]), 0.0, 0.0))
        return Outcome(weaknesses=("the arrays are empty, so only the contract was checked",))

    def _values(self, narrow: Flat, w: Array, gradient: Array, tolerance: Tolerance, draws: Draws) -> Outcome:
        """Judge by the widest run that works. One that computes something else may be overruled."""
        first = None
        for wide, wide_w, wide_gradient in self._widenings(narrow, w, gradient):
            outcome = self._against(
                narrow, wide, wide_w, gradient if wide_w is w else None, wide_gradient, tolerance, draws
            )
            if first is None and not (outcome.failure and _differs(wide, narrow)):
                return outcome
            if first and not outcome.failure and not outcome.weaknesses and gradient.any():
                note = "forward gives other values in a wider dtype, so the formula was checked without it"
                return replace(outcome, weaknesses=(note,))
            first = first or outcome
        assert first
        return first

    def _widenings(self, narrow: Flat, w: Array, gradient: Array) -> Iterator[tuple[Flat, Array, Array]]:
        for precision, inputs in self.runner.wider_inputs(self.options.checked):
            if found := self._widened(self.runner, inputs, narrow, w):
                self.runner.note_ran(precision)
                yield found
        yield narrow, w, gradient

    def _widened(
        self, runner: Runner, inputs: Arrays, narrow: Flat, w: Array
    ) -> tuple[Flat, Array, Array] | None:
        try:
            outs = copies(runner.forward(copies(inputs)))
            if not narrow.y.fits(outs):
                return None
            wide = Flat(runner, inputs, outs, self.options.checked, self.outputs)
            w = wide.origin.defined_part(w)
            return wide, w, wide.origin.pullback(w) if runner.kernel.backward else np.empty(0)
        except Exception:  # the kernel takes only its own dtype
            return None

    def _against(
        self,
        narrow: Flat,
        wide: Flat,
        w: Array,
        gradient: Array | None,
        truth: Array,
        tolerance: Tolerance,
        draws: Draws,
    ) -> Outcome:
        options, outcome, other = self.options, Outcome(), None
        if self.reference and (self.binding or wide.eps > EPS64):
            self.runner.finish()  # so that the reference draws the same random numbers
            runner = Runner(self.reference, self.runner.subject)
            inputs = runner.widened(narrow.inputs, dtypes.FLOAT64, options.checked)
            other = self._widened(runner, inputs, narrow, w) if runner.supports(dtypes.FLOAT64) else None
        source = f"{wide.x.dtypes[0]} backward"
        if options.numeric:
            outcome = self._formula(wide, w, truth, tolerance, draws, other[0] if other else None)
        elif options.expected is None and not (other and other[0].runner.kernel.backward):
            self.weaknesses.append(
                "the op is not numerically differentiable and has no user_defined_grads, so its formula was not checked"
            )
        if other and other[0].runner.kernel.backward and (wide.eps > EPS64 or not options.numeric):
            wide, w, truth, gradient = *other, gradient if other[1] is w else None
            source = "float64 backward of the op's own kernel"
        precision = Precision(narrow, wide, tolerance, draws, source)
        failure = outcome.failure
        if wide is not narrow and not failure:
            self.compared.append(source)
            actual = narrow.origin.pullback(w) if gradient is None else gradient
            failure = precision.compare(w, actual, truth) or precision.one_signed()
            if (outcome.resolution or 0) > precision.resolution and other:
                outcome = Outcome(resolution=precision.resolution, kinks=outcome.kinks)
        if options.expected is not None and not failure:
            self.compared.append("user_defined_grads")
            failure = check_expected(precision, options)
        return replace(
            outcome, failure=failure, weaknesses=(*outcome.weaknesses, *filter(None, [precision.weakness]))
        )

    def _formula(
        self, wide: Flat, w: Array, gradient: Array, tolerance: Tolerance, draws: Draws, other: Flat | None
    ) -> Outcome:
        function, point = wide.function, wide.origin
        if other:

            def at(x: Array) -> FlatPoint | None:
                own, y = wide.at(x), other.value(x.copy())
                return None if own is None or y is None else replace(own, y=y.copy())

            function, point = wide.differencing(other.value, other.eps, at), replace(point, y=other.origin.y)
        source = f"differences in {wide.x.dtypes[0]}"
        if other:
            source = "differences of the " + ("op's own kernel" if self.binding else "reference")
        self.compared.append(source)
        outcome = formula_outcome(
            wide, Site(function, point, w, gradient, tolerance, draws), self.options, source
        )
        given = user_cotangent(wide, self.options)
        if given is not None and not outcome.failure:
            # The user's cotangent may hold what no random one does, such as zeros.
            given = point.defined_part(given)
            site = Site(function, point, given, point.pullback(given), tolerance, draws)
            again = formula_outcome(wide, site, replace(self.options, exhaustive=False, ties="any"), source)
            outcome = again if again.failure else outcome
        return outcome


def _differs(wide: Flat, narrow: Flat) -> bool:
    ours, theirs = finite(narrow.origin.y), finite(wide.origin.y)
    return norm(ours - theirs) > OTHER_FUNCTION * min(norm(ours), norm(theirs))


def _loosened(found: Outcome, options: GradOptions) -> str:
    failure = found.failure
    assert failure
    given = {"max_relative_error": options.max_relative_error, "atol": options.atol}
    thanks = " and ".join(f"{name}={value:g}" for name, value in given.items() if value)
    error = found.error
    if not error and failure.actual is not None and failure.expected:
        error = abs(failure.actual - failure.expected) / abs(failure.expected)
    place = f"{failure.tensor}{list(failure.index or ())}"
    return f"it passes only thanks to {thanks}: the gradient of {place} has a relative error of {error:.2g}"
