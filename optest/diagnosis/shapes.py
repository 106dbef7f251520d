"""A gradient of the wrong shape or dtype, whose values may be right all the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, islice

import numpy as np

from optest.checks.evidence import WrongShape
from optest.checks.flat import Flat
from optest.checks.gradient import check_gradient
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.core.options import GradOptions
from optest.core.result import Failure
from optest.diagnosis.cause import Cause, attempt, explained
from optest.diagnosis.rearranging import Move
from optest.diagnosis.repair import conclusive

# Each one costs a whole gradient check.
MOST_CANDIDATES = 4


def explain_shape(failure: Failure, evidence: WrongShape) -> Failure:
    flat, name = evidence.flat, evidence.name
    candidates = islice(_candidates(evidence.returned, flat.inputs[name]), MOST_CANDIDATES)
    causes = (Cause(text) for text, move in candidates if attempt(_passes, flat, name, move))
    return explained(failure, next(causes, None))


def _candidates(returned: Array, x: Array) -> Iterator[tuple[str, Move]]:
    if returned.shape == x.shape:
        if returned.dtype.kind != "c" or x.dtype.kind == "c":
            yield f"only the dtype is wrong: the gradient is right once it is cast to {x.dtype}", np.asarray
    elif returned.size == x.size:
        yield f"only the shape is wrong: the gradient is right once it is reshaped to {x.shape}", np.asarray
    elif returned.size > x.size:
        lengths = [n for n in x.shape if n != 1]
        long = [axis for axis, n in enumerate(returned.shape) if n != 1]
        # NumPy lines shapes up at their ends, so the last axes are the likeliest to stay.
        for kept in reversed(list(combinations(long, len(lengths)))):
            if [returned.shape[axis] for axis in kept] == lengths:
                axes = tuple(axis for axis in long if axis not in kept)
                which = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
                text = f"a broadcast is not summed: the gradient is right once it is summed over {which}"
                yield text, partial(np.sum, axis=axes)


def _passes(flat: Flat, name: str, move: Move) -> bool:
    runner, kernel = flat.runner, flat.runner.kernel
    assert kernel.backward
    original = partial(runner.call, "backward", "", kernel.backward)

    def backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        gradient = move(doubled(np.asarray(original(douts, outs, inputs)[name])))
        return {name: np.array(gradient, inputs[name].dtype).reshape(inputs[name].shape)}

    repaired = replace(kernel, forward=runner.forward, backward=backward, contiguous=True, in_place=True)
    return conclusive(check_gradient(flat.runner.sample, repaired, GradOptions((name,), flat.y.names)))
