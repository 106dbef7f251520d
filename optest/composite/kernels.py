"""An op's rule as a ``Kernel``, which the checks treat like any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from optest.composite.reverse import by_kernels, by_rules, gradients, zeros
from optest.composite.traced import Step, Traced, values
from optest.core.call import Call
from optest.core.dtypes import FLOAT64, is_floating
from optest.core.kernel import Arrays, Kernel, grad_name
from optest.core.op import RULE, Function, RuleKind

Values: TypeAlias = dict[str, Any]  # traced values by name


def rule_kernel(call: Call, kind: RuleKind | None = None) -> Kernel | None:
    """``kind`` is the test's ``prim_op_type``. It matters only for an op that has both rules."""
    op = call.op
    if op.forward_rule and op.backward_rule and kind is None:
        raise ValueError(
            f"op {op.name!r} has two composite rules, and a check covers one: set prim_op_type to "
            "'comp' for the forward rule, or to 'prim' for the backward rule"
        )
    if op.forward_rule and (op.backward_rule is None or kind != "prim"):
        return _decomposed(call, op.forward_rule)
    return _with_backward_rule(call, op.backward_rule) if op.backward_rule else None


@dataclass(frozen=True)
class _Program:
    """A function of traced values, run on arrays."""

    function: Callable[[Values], Values]
    exact: frozenset[str]
    differentiates: bool = False  # the function takes gradients itself, so it always needs the record

    def forward(self, inputs: Arrays) -> Arrays:
        return _arrays(self.function(_traced(inputs, self.exact, recorded=self.differentiates)))

    def backward(self, douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Any]:
        leaves = _traced(inputs, self.exact, recorded=True)
        found = gradients(_seeds(self.function(leaves), douts), list(leaves.values()), by_kernels)
        return dict(zip(leaves, values(found), strict=True))


def _decomposed(call: Call, rule: Function) -> Kernel:
    bound, exact = call.kernel(RULE, rule, None), call.sample.exact

    def forward(inputs: Values) -> Values:
        return _only_traced(bound.forward(inputs), "{}")

    def second_order(checked: Sequence[str], outputs: Sequence[str]) -> Kernel:
        def backward(inputs: Values) -> Values:
            outs = forward(inputs)
            seeds = [(outs[name], inputs[grad_name(name)]) for name in outputs]
            found = gradients(seeds, [inputs[name] for name in checked], by_rules)
            return dict(zip(map(grad_name, checked), found, strict=True))

        twice = _Program(backward, exact, differentiates=True)
        return Kernel(RULE, twice.forward, twice.backward, call.op.dtypes)

    once = _Program(forward, exact)
    return Kernel(RULE, once.forward, once.backward, call.op.dtypes, second_order=second_order)


def _with_backward_rule(call: Call, rule: Function) -> Kernel:
    op = call.op
    bound = call.kernel(
        RULE,
        op.forward,
        rule,
        dtypes=op.dtypes,
        contiguous=op.contiguous,
        in_place=call.overwritable(op.in_place),
    )
    saved = _BackwardRule(bound, call.sample.exact)

    def second_order(checked: Sequence[str], outputs: Sequence[str]) -> Kernel:
        forward, backward = partial(saved.value, checked, outputs), partial(saved.slopes, checked, outputs)
        return Kernel(RULE, forward, backward, op.dtypes)

    return replace(bound, backward=saved.backward, second_order=second_order, borrows_forward=True)


@dataclass(frozen=True)
class _BackwardRule:
    """``value`` and ``slopes`` are the forward and backward of the rule as a function of inputs and douts."""

    bound: Kernel  # the op's forward kernel, with the rule as its backward
    exact: frozenset[str]

    def backward(self, douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Any]:
        return _arrays(self._rule(_traced(douts), _traced(outs), _traced(inputs, self.exact)))

    def value(self, checked: Sequence[str], outputs: Sequence[str], inputs: Arrays) -> Arrays:
        leaves, outs = _traced(inputs, self.exact), _traced(self._outs(inputs))
        return _arrays(self._checked(checked, outputs, leaves, outs))

    def slopes(
        self, checked: Sequence[str], outputs: Sequence[str], seeds: Arrays, _: Arrays, inputs: Arrays
    ) -> dict[str, Any]:
        leaves, outs = _traced(inputs, self.exact, recorded=True), _traced(self._outs(inputs), recorded=True)
        grads = self._checked(checked, outputs, leaves, outs)
        found = gradients(_seeds(grads, seeds), [*leaves.values(), *outs.values()], by_kernels)
        slopes = dict(zip(leaves, found, strict=False))
        douts = dict(zip(outs, values(found[len(leaves) :]), strict=True))
        # `out` moves with the inputs. Its slope is the rule again, which has passed at first order.
        if any(dout.any() for dout in douts.values()):
            for name, grad in self.backward(douts, _arrays(outs), inputs).items():
                if grad is not None:
                    slopes[name] += grad
        return _arrays(slopes)

    def _outs(self, inputs: Arrays) -> Arrays:
        """Copies both ways: the kernel may need contiguous arrays, overwrite them, or reuse its buffers."""
        outs = self.bound.forward({name: x.copy() for name, x in inputs.items()})
        return {name: np.array(out) for name, out in outs.items()}

    def _checked(
        self, checked: Sequence[str], outputs: Sequence[str], inputs: Values, outs: Values
    ) -> Values:
        douts = {name: inputs[grad_name(name)] if name in outputs else zeros(outs[name]) for name in outs}
        grads = self._rule(douts, outs, inputs)
        return {grad_name(name): grads[name] for name in checked}

    def _rule(self, douts: Values, outs: Values, inputs: Values) -> Values:
        assert self.bound.backward
        return _only_traced(self.bound.backward(douts, outs, inputs), "the gradient of {}")


def _traced(arrays: Arrays, exact: frozenset[str] = frozenset(), *, recorded: bool = False) -> Values:
    precision = next((x.dtype for x in arrays.values() if is_floating(x.dtype)), FLOAT64)
    return {
        name: Traced(np.asarray(x), Step() if recorded else None, precision=precision, exact=name in exact)
        for name, x in arrays.items()
    }


def _arrays(named: Values) -> dict[str, Any]:
    return {name: values(x) for name, x in named.items()}


def _seeds(outs: Values, douts: Arrays) -> list[tuple[Traced, Traced]]:
    """An output that is not checked is left out: its zero cotangent times an infinite slope is NaN."""
    used = [name for name in outs if name in douts and douts[name].any()]
    return [(outs[name], Traced(np.asarray(douts[name]))) for name in used]


def _only_traced(named: Mapping[str, Any], what: str) -> Values:
    for name, value in named.items():
        if value is not None and not isinstance(value, Traced):
            raise TypeError(
                f"a composite rule returned an untraced {type(value).__name__} as {what.format(name)}, so it "
                "was not computed with primitives; if it depends on no input, wrap it in prim.constant"
            )
    return dict(named)
