"""Where an op can be judged: its definition is finite in float64, and the dtype can hold the result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from optest.checks.reference import fill_caches, widest_run
from optest.core.dtypes import Array, doubled, is_floating
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.precision import precision_of
from optest.core.runner import Runner
from optest.numerics.guards import all_guarded

# Putting elements back can move others out of the domain, so it is tried this often.
REPAIRS = 2


def defined_outputs(definition: Kernel, sample: Sample, checked: tuple[str, ...], *, is_new: bool) -> Arrays:
    """In the widest precision that runs. ``is_new`` says that it has not met these shapes yet."""
    if is_new and definition.recast:
        fill_caches(definition, sample.inputs)
    with Runner(definition, sample) as runner:
        outs = widest_run(definition, runner, checked).outs
    return {name: doubled(out) for name, out in outs.items()}


def between_guards(kernel: Kernel) -> Kernel:
    """For a kernel under test, whose contract has not been checked on these arrays yet."""
    return replace(
        kernel,
        forward=lambda inputs: kernel.forward(all_guarded(inputs, {}, "zero")),
        layouts={},
        breaches=[],
    )


@dataclass(frozen=True)
class Domain:
    """It is learnt from the ordinary case. Outputs have the definition's names."""

    checked: tuple[str, ...]
    largest: Mapping[str, float]  # what each floating output's dtype can hold
    infinite: frozenset[str]  # the outputs that are meant to have infinities, as masked scores do

    @classmethod
    def of(cls, definition: Kernel, kernel: Kernel, sample: Sample, checked: tuple[str, ...]) -> Domain:
        with Runner(between_guards(kernel), sample) as runner:
            ours, theirs = runner.attempt(sample.inputs) or {}, Arrays()
        with tolerated():
            theirs = defined_outputs(definition, sample, checked, is_new=True)
        ours = dict(zip(theirs, ours.values(), strict=False)) if definition.by_position else ours
        largest = {n: precision_of(out.dtype).largest for n, out in ours.items() if is_floating(out.dtype)}
        return cls(checked, largest, frozenset(n for n, out in theirs.items() if not np.isfinite(out).all()))

    def holds(self, outs: Arrays) -> bool:
        return not list(self._unheld(outs, None))

    def inside(self, definition: Kernel, sample: Sample, usual: Arrays, changes: Arrays) -> Arrays | None:
        """``changes``, with the sample's own values back where they leave the domain. None if that fails.

        ``usual`` are the definition's outputs for the sample.
        """
        own = sample.inputs
        for _ in range(REPAIRS + 1):
            outs = defined_outputs(
                definition, replace(sample, inputs=own | changes), self.checked, is_new=False
            )
            if not (outside := list(self._unheld(outs, usual))):
                return changes
            changes = {
                name: np.where(_reaching(outside, array.shape), own[name], array)
                for name, array in changes.items()
            }
        return None

    def _unheld(self, outs: Arrays, usual: Arrays | None) -> Iterator[Array]:
        """A mask for each output that has elements outside the domain."""
        for name in (name for name in outs if name in self.largest):
            out = outs[name]
            mask = np.asarray(~(np.abs(out) <= self.largest[name]))
            if usual and name in usual and usual[name].shape == out.shape:
                mask &= np.isfinite(usual[name])
            elif name in self.infinite:
                mask &= np.isfinite(out)
            if mask.any():
                yield mask


def _reaching(masks: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The input elements that would broadcast to masked outputs: a guess, which the caller tests."""
    reaching = np.zeros(shape, bool)
    for mask in masks:
        for candidate in (mask, mask[..., None]):
            try:
                common = np.broadcast_shapes(candidate.shape, shape)
            except ValueError:
                continue
            padded = (1,) * (len(common) - len(shape)) + shape
            axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
            reaching |= np.broadcast_to(candidate, common).any(axes, keepdims=True).reshape(shape)
            break
    return reaching
