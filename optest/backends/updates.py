"""Arguments that a kernel and its reference both update in place are results too, and are compared."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from optest.core.dtypes import Array
from optest.core.kernel import Arrays, Forward, Kernel, copies
from optest.numerics.layouts import same_bits

__unittest = True


def updated_by(kernel: Kernel, inputs: Arrays) -> set[str]:
    handed = copies(inputs)
    kernel.forward(dict(handed))
    return {name for name, array in inputs.items() if not same_bits(array, handed[name])}


def with_updates(kernel: Kernel, names: Collection[str]) -> Kernel:
    """``kernel`` on copies of the inputs ``names``, which it returns as further outputs."""
    labels = {name: f"{name} (updated)" for name in names}
    backward, recast, reseeded = kernel.backward, kernel.recast, kernel.reseeded

    def shielded(inputs: Arrays) -> Arrays:
        return inputs | {name: inputs[name].copy() for name in names}

    def returning(forward: Forward) -> Forward:
        def run(inputs: Arrays) -> Arrays:
            handed = shielded(inputs)
            return forward(handed) | {label: handed[name] for name, label in labels.items()}

        return run

    def run_backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        assert backward
        return backward({n: d for n, d in douts.items() if n not in labels.values()}, outs, shielded(inputs))

    return replace(
        kernel,
        forward=returning(kernel.forward),
        backward=backward and run_backward,
        reseeded=reseeded and (lambda draw: returning(reseeded(draw))),
        recast=recast and (lambda arithmetic, dtype: with_updates(recast(arithmetic, dtype), names)),
    )
