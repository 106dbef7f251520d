"""The gradient check: first the contract, then the gradient's values."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

import numpy as np

from optest import dtypes
from optest.checks.contract import Broken, as_failure, backward_contract, forward_contract
from optest.checks.flat import Flat
from optest.checks.formula import Outcome
from optest.checks.gradient_values import Run, Values
from optest.checks.options import GradOptions
from optest.checks.runner import Runner
from optest.dtypes import Array
from optest.errors import ContractError, unknown
from optest.kernel import Arrays, Kernel, Subject
from optest.numerics.elements import CALLS_AN_ELEMENT
from optest.numerics.sampling import Draws
from optest.numerics.tolerance import Tolerance
from optest.progress import require_affordable
from optest.results import Failure, Result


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
        narrow, drawn = self._contract(draws)
        if not (narrow.flat.x.size and narrow.flat.y.size):
            return _empty(narrow)
        empty = [name for name in options.checked if not subject.inputs[name].size]
        self.weaknesses += [f"{name} is empty, so its gradient was not compared" for name in empty]
        tolerance = Tolerance(narrow.flat.loosest_eps)
        values = Values(narrow, drawn, options, self.reference, self.binding, tolerance, draws, self.compared)
        outcome = values.judge()
        if outcome.failure and (options.max_relative_error or options.atol):
            self.weaknesses.append(_loosened(outcome, options))
            loose = Tolerance(tolerance.eps, options.max_relative_error or 0.0, options.atol or 0.0)
            outcome = replace(values, tolerance=loose).judge()
        return outcome

    def _contract(self, draws: Draws) -> tuple[Run, Array]:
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
        drawn = narrow.y.rounded(0.9 * draws.signed(narrow.y.size))
        w = narrow.origin.defined_part(drawn)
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
        return Run(narrow, w, narrow.x.pack(gradients, copy=False)), drawn


def _empty(narrow: Run) -> Outcome:
    assert narrow.gradient is not None
    if not narrow.gradient.any():
        return Outcome(weaknesses=("the arrays are empty, so only the contract was checked",))
    entry = int(np.flatnonzero(narrow.gradient)[0])
    name, index, _ = narrow.flat.x.locate(entry)
    summary = f"the gradient of {name} is not zero, though the outputs are empty"
    return Outcome(Failure("formula", summary, name, index, float(narrow.gradient[entry]), 0.0, 0.0))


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
