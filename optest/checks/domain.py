"""Where an op can be judged: its float64 forward is finite, and the test's dtype can hold the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from optest import dtypes
from optest.checks.runner import Runner, copies
from optest.dtypes import FLOAT32, FLOAT64, Array, DType
from optest.kernel import Arrays, Kernel, Subject

# Putting elements back can move others out of the domain, so it is tried this often.
REPAIRS = 2


@dataclass(frozen=True)
class Domain:
    subject: Subject
    checked: tuple[str, ...]
    judges: tuple[tuple[Kernel, DType], ...]  # each with the widest precision that it runs in
    outputs: Arrays  # at the test's own inputs, in the test's dtype

    @classmethod
    def of(
        cls, subject: Subject, checked: tuple[str, ...], kernels: Sequence[Kernel], outputs: Arrays
    ) -> Domain:
        """Those of ``kernels`` that run in the widest precision define the domain."""
        for precision in (FLOAT64, FLOAT32, subject.dtype):
            able = [
                k for k in kernels if _forward(k, subject, subject.inputs, precision, checked) is not None
            ]
            if able:
                break
        return cls(subject, checked, tuple((kernel, precision) for kernel in able), outputs)

    def inside(self, changes: Arrays) -> Arrays | None:
        """``changes``, with the test's own values back where they leave the domain. None if that fails."""
        own = self.subject.inputs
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
        for kernel, precision in self.judges:
            outs = _forward(kernel, self.subject, inputs, precision, self.checked)
            if outs is None:
                return None
            masks += self._unheld(outs)
        return masks

    def _unheld(self, outs: Arrays) -> Iterator[Array]:
        for name, out in outs.items():
            usual = self.outputs.get(name)
            if usual is not None and dtypes.is_floating(usual.dtype):
                mask = ~(np.abs(out).astype(FLOAT64) <= dtypes.largest(usual.dtype))
                if out.shape == usual.shape:  # such as the -inf of a masked position
                    mask &= np.isfinite(usual)
                if mask.any():
                    yield np.asarray(mask)


def _forward(
    kernel: Kernel, subject: Subject, inputs: Arrays, precision: DType, checked: tuple[str, ...]
) -> Arrays | None:
    runner = Runner(kernel, subject)
    if not runner.supports(precision):
        return None
    try:
        return copies(runner.forward(copies(runner.widened(inputs, precision, checked))))
    except Exception:  # another dtype, or outside the domain
        return None
    finally:
        runner.finish()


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
