"""A gradient of the wrong shape or dtype, whose values may be right all the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, islice, permutations

import numpy as np

from optest.checks.flat import Flat
from optest.checks.gradient import check_gradient
from optest.checks.options import GradOptions
from optest.dtypes import Array
from optest.errors import ContractError
from optest.kernel import Arrays
from optest.report.diagnosis.bench import widened
from optest.report.diagnosis.budget import Budget, Cause, attempt
from optest.report.diagnosis.oracle import conclusive
from optest.report.diagnosis.rearranging import Move

# Each one costs a whole gradient check.
MOST_CANDIDATES = 4
# Every order of the axes is listed: enough for NCDHW.
MOST_AXES = 5


def explain_shape(error: ContractError, flat: Flat, budget: Budget) -> Cause | None:
    name, returned = error.tensor, error.returned
    if name is None or not isinstance(returned, np.ndarray):
        return None
    budget.fit(flat.x.size + flat.y.size)
    candidates = islice(_candidates(name, returned, flat.inputs[name]), MOST_CANDIDATES)
    return next((cause for cause, move in candidates if attempt(_passes, flat, name, move, budget)), None)


def _candidates(name: str, returned: Array, x: Array) -> Iterator[tuple[Cause, Move]]:
    if returned.shape == x.shape:
        if returned.dtype.kind != "c" or x.dtype.kind == "c":
            yield (
                Cause(f"only the dtype is wrong: the gradient is right once it is cast to {x.dtype}"),
                np.asarray,
            )
        else:
            yield Cause(f"the gradient of the real {name} is complex: its real part is right"), np.real
        return
    if returned.size == x.size:
        yield (
            Cause(f"only the shape is wrong: the gradient is right once it is reshaped to {x.shape}"),
            np.asarray,
        )
        for order in permutations(range(returned.ndim)) if returned.ndim <= MOST_AXES else ():
            if tuple(returned.shape[a] for a in order) == x.shape:
                text = f"a transpose is missing: the gradient is right with its axes in the order {order}"
                yield Cause(text), partial(np.transpose, axes=order)
    elif returned.size > x.size:
        lengths = [n for n in x.shape if n != 1]
        long = [axis for axis, n in enumerate(returned.shape) if n != 1]
        # NumPy lines shapes up at their ends, so the last axes are the likeliest to stay.
        for kept in reversed(list(combinations(long, len(lengths)))):
            if [returned.shape[axis] for axis in kept] == lengths:
                axes = tuple(axis for axis in long if axis not in kept)
                which = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
                text = f"a broadcast is not summed: the gradient is right once it is summed over {which}"
                yield Cause(text), partial(np.sum, axis=axes)
    else:
        text = f"the gradient is right once it is broadcast to {x.shape}"
        yield Cause(text), partial(np.broadcast_to, shape=x.shape)


def _passes(flat: Flat, name: str, move: Move, budget: Budget) -> bool:
    kernel = flat.runner.kernel
    assert kernel.backward
    original = budget.metered(kernel.backward)

    def backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        gradient = move(widened(np.asarray(original(douts, outs, inputs)[name])))
        return {name: np.array(gradient, inputs[name].dtype).reshape(inputs[name].shape)}

    repaired = replace(
        kernel, forward=budget.metered(kernel.forward), backward=backward, contiguous=True, in_place=True
    )
    return conclusive(check_gradient(flat.runner.subject, repaired, GradOptions((name,), flat.y.names)))
