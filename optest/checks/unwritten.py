"""Results that are read from memory which the kernel allocated and never wrote."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from optest.core.dtypes import Array, is_floating
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Kernel, Sample, copies, grad_name, tensor_words
from optest.core.result import Failure
from optest.core.runner import Runner
from optest.numerics.guards import all_guarded
from optest.numerics.sizes import peak_index

# Calls on ordinary memory, which may hold the same NaN by chance.
CLEAN_CALLS = 3


def unwritten(
    sample: Sample, kernel: Kernel, checked: tuple[str, ...], outputs: Collection[str]
) -> Failure | None:
    """Compares a call whose new memory holds NaNs with ordinary calls. No ``outputs`` means all."""
    held: list[Arrays] = []  # if freed, a dirty result's memory would be the next call's
    with Runner(kernel, sample) as runner, tolerated():

        def call(memory: AbstractContextManager[object]) -> Arrays:
            inputs = [all_guarded(sample.inputs, kernel.layouts, "zero") for _ in range(2)]
            with memory:
                outs = runner.forward(inputs[0])
                held.append(outs)
                kept = {name: out.copy() for name, out in outs.items() if name in (outputs or outs)}
                floating = {name: out for name, out in outs.items() if is_floating(out.dtype)}
                if not (checked and floating) or any(_is_dirt(out).any() for out in kept.values()):
                    return kept
                douts = {
                    name: np.full_like(out, name in kept.keys() & floating) for name, out in outs.items()
                }
                handed = (all_guarded(arrays, {}, "zero") for arrays in (douts, outs))
                gradients = runner.backward(next(handed), next(handed), inputs[1], checked)
                held.append(gradients)
            return kept | copies({grad_name(name): gradient for name, gradient in gradients.items()})

        dirty = call(kernel.dirty_memory())
        suspects = {name: values for name, values in dirty.items() if _is_dirt(values).any()}
        for _ in range(CLEAN_CALLS if suspects else 0):
            clean = call(nullcontext())
            for name in (name for name in suspects if name in clean):
                # A NaN that the kernel computes has the same bits each time.
                if (_is_dirt(dirty[name]) & (_bits(dirty[name]) != _bits(clean[name])).any(-1)).any():
                    return _failure(name, _is_dirt(dirty[name]), checked)
    return None


def _is_dirt(values: Array) -> Array:
    if is_floating(values.dtype):
        return np.asarray(np.isnan(values))
    return np.asarray(values == np.iinfo(values.dtype).max if values.dtype.kind in "iu" else values != values)


def _bits(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(*values.shape, values.itemsize)


def _failure(name: str, lost: Array, checked: tuple[str, ...]) -> Failure:
    tensor = next((n for n in checked if grad_name(n) == name), name)
    what = tensor_words(tensor, is_gradient=tensor != name)
    return Failure(
        "contract",
        f"{what} comes from memory that was never written",
        tensor,
        peak_index(lost),
        extent=f"{lost.sum():,} of {lost.size:,} elements",
        cause=f"{what} holds what was in a new, empty array",
        notes=("Write every element, or start from zeros.",),
    )
