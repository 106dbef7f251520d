"""Arguments that a kernel and its reference both update in place are results too, and are compared."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from optest.core.budget import Budget
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, Correction, Forward, Kernel
from optest.core.memory import stand_in
from optest.numerics.guards import all_guarded
from optest.numerics.layouts import same_bits

__unittest = True


def updated_by(kernel: Kernel, inputs: Arrays) -> Arrays:
    """The new values of the inputs that it changes."""
    handed = all_guarded(inputs, kernel.layouts)
    kernel.forward(dict(handed))
    return {name: handed[name] for name, array in inputs.items() if not same_bits(array, handed[name])}


def with_updates(kernel: Kernel, names: Collection[str]) -> Kernel:
    """``kernel`` on copies of the inputs ``names``, which it returns as further outputs."""
    labels = {name: f"{name} (updated)" for name in names}
    backward, recast, reseeded = kernel.backward, kernel.recast, kernel.reseeded

    @contextmanager
    def on_copies(inputs: Arrays) -> Iterator[Arrays]:
        with ExitStack() as stack:
            yield inputs | {name: stack.enter_context(stand_in(inputs[name])) for name in names}

    def returning(forward: Forward) -> Forward:
        def run(inputs: Arrays) -> Arrays:
            with on_copies(inputs) as handed:
                return forward(handed) | {label: handed[name] for name, label in labels.items()}

        return run

    def run_backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        assert backward
        with on_copies(inputs) as handed:
            return backward({n: d for n, d in douts.items() if n not in labels.values()}, outs, handed)

    def corrected(budget: Budget) -> Correction | None:
        found = kernel.corrected(budget) if kernel.corrected else None
        return found and replace(found, kernel=with_updates(found.kernel, names))

    return replace(
        kernel,
        forward=returning(kernel.forward),
        backward=backward and run_backward,
        corrected=kernel.corrected and corrected,
        reseeded=reseeded and (lambda draw: returning(reseeded(draw))),
        recast=recast and (lambda arithmetic, dtype: with_updates(recast(arithmetic, dtype), names)),
    )
