"""Reverse-mode differentiation of traced values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from optest.composite.traced import Step, Traced, flattened, mapped, values
from optest.core.op import Function, Parameters

# From a step and its outputs' cotangents to its inputs' gradients, in the registry's convention.
Backward: TypeAlias = Callable[[Step, tuple[Traced, ...]], Any]


def by_kernels(step: Step, douts: tuple[Traced, ...]) -> Any:
    """The primitive's own backward kernel. The gradients are constants."""
    assert step.op and step.op.backward_kernel
    grads = _run(step.op.backward_kernel, step, values(douts), step.outputs, values(step.inputs))
    return mapped(lambda grad: Traced(np.asarray(grad)), grads)


def by_rules(step: Step, douts: tuple[Traced, ...]) -> Any:
    """The primitive's backward rule. The gradients can be differentiated in turn."""
    assert step.op and step.op.backward_rule
    outs = tuple(Traced(out, step, i) for i, out in enumerate(step.outputs))
    return _run(step.op.backward_rule, step, douts, outs, step.inputs)


def gradients(
    seeds: Iterable[tuple[Traced, Traced]], inputs: Sequence[Traced], backward: Backward
) -> list[Traced]:
    """The gradients of ``inputs``, given pairs of an output and its cotangent. Unused inputs get zeros."""
    totals: dict[tuple[Step | None, int], Traced] = {}

    def add(x: Traced | None, grad: Traced | None) -> None:
        if x is not None and x._step and grad is not None:
            key = x._step, x._position
            totals[key] = totals[key] + grad if key in totals else grad

    for out, dout in seeds:
        add(out, dout)
    for step in _latest_first(step for step, _ in totals):
        douts = [totals.pop((step, i), None) for i in range(len(step.outputs))]
        if any(dout is not None for dout in douts):
            filled = (zeros(out) if d is None else d for d, out in zip(douts, step.outputs, strict=True))
            grads = backward(step, tuple(filled))
            for slot, grad in zip(step.inputs, grads if len(step.inputs) > 1 else [grads], strict=True):
                for pair in zip(flattened(slot), flattened(grad), strict=False):  # one None for a whole list
                    add(*pair)
    return [totals[x._step, 0] if (x._step, 0) in totals else zeros(x) for x in inputs]


def zeros(like: Any) -> Traced:
    return Traced(np.zeros(like.shape, like.dtype))


def _latest_first(ends: Iterable[Step | None]) -> list[Step]:
    found, pending = set(), list(ends)
    while pending:
        step = pending.pop()
        if step and step.op and step not in found:
            found.add(step)
            pending += [x._step for x in flattened(step.inputs) if x is not None]
    return sorted(found, key=lambda step: -step.time)


def _run(backward: Function, step: Step, douts: tuple[Any, ...], outs: tuple[Any, ...], inputs: Any) -> Any:
    dout, out = (douts, outs) if len(outs) > 1 else (douts[0], outs[0])
    return backward(dout, out, *inputs, **_parameters(backward, len(inputs) + 2).pick(step.attrs))


_parameters = cache(Parameters.of)
