"""The gradients of what a plain call does not check at first: numbers, NumPy's arrays among JAX's, and the
parameters of a callable pytree. Any of them may be a constant, so each is checked only if it has a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from optest.backends.arguments import Bound
from optest.checks.cuts import after
from optest.core.budget import Budget, OutOfCalls
from optest.core.dtypes import Array, is_floating
from optest.core.fatal import describe, is_fatal, tolerated
from optest.core.kernel import Arrays, copies
from optest.core.plan import Plan
from optest.core.result import Result, extended, joined
from optest.core.runner import Runner
from optest.numerics.streams import Stream

__unittest = True

# The plan that differentiates by the inputs named, or by the default ones.
Planner: TypeAlias = Callable[[Sequence[str] | None], tuple[Plan, Bound]]

# A relative step, which takes a whole number to a fraction.
NUDGE = 2**-7


def with_left_out(
    planner: Planner, wanted: Sequence[str] | None, *, needs_gradient: bool
) -> tuple[Plan, Bound]:
    """The plan for ``wanted``. The default one goes on to what it has left out."""
    plan, bound = planner(wanted)
    if wanted is not None:
        return plan, bound
    if needs_gradient and not bound.checked:
        budget = Budget.of(plan.max_calls)
        try:
            nonzero = _Gradients(planner, budget).sort(bound.left_out()).nonzero
        except OutOfCalls:  # the check is then cut at once, and says so
            nonzero = list(bound.left_out())
        plan, bound = planner(nonzero) if nonzero else (plan, bound)
        plan = replace(plan, spent=budget.spent)
    return replace(plan, follow_up=_FollowUp(planner, bound, plan.kernels[0].autograd)), bound


@dataclass
class _Gradients:
    """Sorts inputs by the gradient that backward gives for them. Those in no list are constants."""

    planner: Planner
    budget: Budget
    arrays: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)  # their gradient is zero, as a frozen weight's is

    @property
    def nonzero(self) -> list[str]:
        return self.arrays + self.numbers

    def sort(self, names: Collection[str]) -> _Gradients:
        runner = None
        with tolerated():
            if names:
                plan, _ = self.planner(list(names))
                with Runner(plan.kernels[0].metered(self.budget), plan.sample) as runner:
                    self._sort(runner, tuple(names))
            return self
        if len(names) > 1:
            for name in names:
                self.sort([name])
        # Only a framework refuses to differentiate, as by a static argument. Other errors are for the check.
        elif not (runner and runner.kernel.autograd):
            self.arrays += names
        return self

    def _sort(self, runner: Runner, names: tuple[str, ...]) -> None:
        inputs, stream = runner.sample.inputs, Stream(runner.sample.seed).of("left out")
        outs = runner.outputs(inputs)
        douts = {
            name: np.array(stream.signed(out.size) * is_floating(out.dtype), out.dtype).reshape(out.shape)
            for name, out in outs.items()
        }
        for name, gradient in runner.backward(douts, copies(outs), copies(inputs), names).items():
            if gradient.ndim or not (name in runner.omitted or _is_isolated(runner, name, gradient, outs)):
                nonzero = self.arrays if gradient.ndim else self.numbers
                (nonzero if gradient.any() else self.frozen).append(name)


def _is_isolated(runner: Runner, name: str, gradient: Array, outs: Arrays) -> bool:
    """Whether forward is undefined next to this number, as for the whole exponent of a negative base."""
    if np.isfinite(gradient):
        return False
    inputs = runner.sample.inputs
    number = inputs[name]
    near = runner.attempt(inputs | {name: np.array(number + NUDGE * (abs(number) or 1), number.dtype)})
    return near is None or any((np.isnan(near[n]) & ~np.isnan(out)).any() for n, out in outs.items())


@dataclass(frozen=True)
class _FollowUp:
    planner: Planner
    bound: Bound
    is_framework: bool  # then ``has_own_rules`` calls it, which counts against the budget

    def left(self) -> list[str]:
        return [f"any gradient of {', '.join(names)}"] if (names := self._names()) else []

    def __call__(self, result: Result, budget: Budget, check: Callable[[Plan], Result]) -> Result:
        for stage in self.left():
            with after(result, stage):
                return self._checked(result, _Gradients(self.planner, budget).sort(self._names()), check)
        return result

    def _names(self) -> list[str]:
        return [name for name in self.bound.left_out() if name not in self.bound.checked]

    def _checked(self, result: Result, found: _Gradients, check: Callable[[Plan], Result]) -> Result:
        has_own_rules = self.bound.has_own_rules
        has_own_rules = found.budget.charging(has_own_rules) if self.is_framework else has_own_rules
        for group in filter(None, (found.arrays, found.numbers, found.frozen)):
            is_setting = group is found.numbers and not has_own_rules()
            try:
                other = check(self.planner(group)[0])
            except Exception as error:
                if is_fatal(error):
                    raise
                text = f"the gradient of {', '.join(group)} could not be checked ({describe(error)})"
                result = result if is_setting else _weakened(result, text)
                continue
            join = _with_zeros if group is found.frozen else _with_settings if is_setting else _joined
            if (result := join(result, other)).failure:
                break
        return result


def _with_zeros(first: Result, other: Result) -> Result:
    if not other.failure:
        return first
    return _weakened(
        first, f"the gradient of {other.failure.tensor} is zero, though the outputs depend on it"
    )


def _with_settings(first: Result, other: Result) -> Result:
    """Under the framework's own rules a number is a setting, such as eps. Its rounding is not the user's."""
    if other.failure and other.failure.kind == "formula":
        return other
    # A reference does not tell rounding from a wrong formula.
    return _weakened(first, other.failure.summary) if other.failure and other.check == "reference" else first


def _weakened(result: Result, text: str) -> Result:
    return extended(result, weaknesses=[f"{text}; if it is a constant, name the others in inputs_to_check"])


def _joined(first: Result, other: Result) -> Result:
    return other if other.failure else joined(first, other)
