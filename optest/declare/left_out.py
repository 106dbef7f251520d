"""The gradients of what a plain call does not check at first: numbers, NumPy's arrays among JAX's, and the
parameters of a callable pytree. Any of them may be a constant, so each is checked only if it has a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from optest.backends.arguments import Bound
from optest.core.dtypes import Array, is_floating
from optest.core.fatal import describe, is_fatal, tolerated
from optest.core.kernel import Arrays, copies
from optest.core.options import CompareOptions
from optest.core.plan import Plan
from optest.core.result import Result, extended, joined
from optest.core.runner import Runner
from optest.numerics.streams import Stream

__unittest = True

# The plan that differentiates by the inputs named, or by the default ones.
Planner: TypeAlias = Callable[[Sequence[str] | None], tuple[Plan, Bound]]

# It takes a whole number to a fraction.
NUDGE = 2**-7
# Those of a probe and of a comparison, at least.
FEWEST_CALLS = 6


def with_left_out(
    planner: Planner, wanted: Sequence[str] | None, *, needs_gradient: bool
) -> tuple[Plan, Bound]:
    """The plan for ``wanted``. The default one goes on to what it has left out."""
    plan, bound = planner(wanted)
    if wanted is not None:
        return plan, bound
    if needs_gradient and not bound.checked and (moving := _Probe(planner).sort(bound.left_out()).moving):
        plan, bound = planner(moving)
    return replace(plan, follow_up=partial(_follow_up, planner, plan, bound)), bound


@dataclass
class _Probe:
    """Sorts inputs by their gradient. Those in no list are constants."""

    planner: Planner
    arrays: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)
    still: list[str] = field(default_factory=list)  # their gradient is zero, as a frozen weight's is
    calls: int = 0

    @property
    def moving(self) -> list[str]:
        return self.arrays + self.numbers

    def sort(self, names: Collection[str]) -> _Probe:
        runner = None
        with tolerated():
            if names:
                plan, _ = self.planner(list(names))
                with Runner(plan.kernels[0], plan.sample) as runner:
                    try:
                        self._sort(runner, tuple(names))
                    finally:
                        self.calls += runner.calls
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
                moving = self.arrays if gradient.ndim else self.numbers
                (moving if gradient.any() else self.still).append(name)


def _is_isolated(runner: Runner, name: str, gradient: Array, outs: Arrays) -> bool:
    """Whether forward is undefined next to this number, as for the whole exponent of a negative base."""
    if np.isfinite(gradient):
        return False
    inputs = runner.sample.inputs
    number = inputs[name]
    near = runner.attempt(inputs | {name: np.array(number + NUDGE * (abs(number) or 1), number.dtype)})
    return near is None or any((np.isnan(near[n]) & ~np.isnan(out)).any() for n, out in outs.items())


def _follow_up(
    planner: Planner, first: Plan, bound: Bound, result: Result, check: Callable[[Plan], Result]
) -> Result:
    names = [name for name in bound.left_out() if name not in bound.checked]
    limit = first.options.max_calls if isinstance(first.options, CompareOptions) else None
    if names and limit and limit - result.calls < FEWEST_CALLS * (1 + len(names)):
        text = f"max_calls={limit} left any gradient of {', '.join(names)} unchecked"
        return _weakened(result, text) if result.inputs else result
    probe = _Probe(planner).sort(names)
    result = replace(result, calls=result.calls + probe.calls)
    for group in filter(None, (probe.arrays, probe.numbers, probe.still)):
        is_setting = group is probe.numbers and not bound.has_own_rules()
        try:
            plan, _ = planner(group)
            if limit and isinstance(plan.options, CompareOptions):
                plan = replace(plan, options=replace(plan.options, max_calls=max(limit - result.calls, 1)))
            other = check(plan)
        except Exception as error:
            if is_fatal(error):
                raise
            text = f"the gradient of {', '.join(group)} could not be checked ({describe(error)})"
            result = result if is_setting else _weakened(result, text)
            continue
        join = _with_zeros if group is probe.still else _with_settings if is_setting else _joined
        result = replace(join(result, other), calls=result.calls + other.calls)
        if result.failure:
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
