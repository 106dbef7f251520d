"""Where an op can be judged: its float64 forward is finite, and the test's dtype can hold the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import FLOAT64, Array
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.precision import FP64, Precision, precision_of
from optest.core.runner import Runner

# Putting elements back can move others out of the domain, so it is tried this often.
REPAIRS = 2


@dataclass(frozen=True)
class Domain:
    sample: Sample
    checked: tuple[str, ...]
    precision: Precision
    definitions: tuple[Kernel, ...]  # those that run in it
    outputs: Arrays  # at the test's own inputs, in the test's dtype

    @classmethod
    def of(
        cls, sample: Sample, checked: tuple[str, ...], kernels: Sequence[Kernel], outputs: Arrays
    ) -> Domain:
        """Those of ``kernels`` that run in the widest precision define the domain."""
        widest = [(_widest(kernel, sample, checked), kernel) for kernel in kernels]
        precision = min((found for found, _ in widest if found), default=FP64)
        return cls(sample, checked, precision, tuple(k for found, k in widest if found is precision), outputs)

    def inside(self, changes: Arrays) -> Arrays | None:
        """``changes``, with the test's own values back where they leave the domain. None if that fails."""
        own = self.sample.inputs
        for _ in range(REPAIRS + 1):
            outside = self._outside({**own, **changes})
            if outside is None:
                return None
            if not outside:
                return changes
            changes = {
                name: np.where(_reaching(outside, array.shape), own[name], array)
                for name, array in changes.items()
            }
        return None

    def _outside(self, inputs: Arrays) -> list[Array] | None:
        """A mask for each output that has elements outside the domain, or None if forward raises."""
        masks: list[Array] = []
        for kernel in self.definitions:
            with Runner(kernel, self.sample) as runner:
                outs = runner.attempt(runner.widened(inputs, self.precision, self.checked))
            if outs is None:
                return None
            masks += self._unheld(outs)
        return masks

    def _unheld(self, outs: Arrays) -> Iterator[Array]:
        for name, out in outs.items():
            usual = self.outputs.get(name)
            if usual is not None and dtypes.is_floating(usual.dtype):
                mask = ~(np.abs(out).astype(FLOAT64) <= precision_of(usual.dtype).largest)
                if out.shape == usual.shape:  # such as the -inf of a masked position
                    mask &= np.isfinite(usual)
                if mask.any():
                    yield np.asarray(mask)


def _widest(kernel: Kernel, sample: Sample, checked: tuple[str, ...]) -> Precision | None:
    with Runner(kernel, sample) as runner:
        for precision, _ in runner.wider(runner.outputs, checked):
            return precision
        own = precision_of(sample.dtype)
        return own if runner.supports(own) and runner.attempt(sample.inputs) is not None else None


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
