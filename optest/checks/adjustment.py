"""A change to every kernel of a check, and what it costs the verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from optest.core.allowances import Allowance
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, Backward, Forward, Kernel

Wrap: TypeAlias = Callable[[Kernel], Kernel]
_Change: TypeAlias = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Adjustment:
    allowance: Allowance
    forward: Callable[[Forward], Forward]
    backward: Callable[[Kernel], Backward]  # from a kernel that has one
    weakness: str | None = None
    is_on_inputs: bool = False  # then it suits the backward as a kernel of its own, too

    @classmethod
    def on_inputs(
        cls, allowance: Allowance, inputs: _Change, gradients: _Change, weakness: str
    ) -> Adjustment:
        """The kernel composed with ``inputs``. By the chain rule, its gradients go through ``gradients``."""

        def forward(run: Forward) -> Forward:
            return lambda given: run(inputs(given))

        def backward(kernel: Kernel) -> Backward:
            def run(douts: Arrays, outs: Arrays, given: Arrays) -> dict[str, Array | None]:
                assert kernel.backward
                found = kernel.backward(douts, outs, inputs(given))
                return found | gradients({name: g for name, g in found.items() if g is not None})

            return run

        return cls(allowance, forward, backward, weakness, is_on_inputs=True)

    def wrap(self, kernel: Kernel) -> Kernel:
        recast, reseeded, second = kernel.recast, kernel.reseeded, kernel.second_order
        if second and self.is_on_inputs:
            kernel = replace(kernel, second_order=lambda *names: self.wrap(second(*names)))
        return replace(
            kernel,
            forward=self.forward(kernel.forward),
            backward=kernel.backward and self.backward(kernel),
            recast=recast and (lambda arithmetic, dtype: self.wrap(recast(arithmetic, dtype))),
            reseeded=reseeded and (lambda draw: self.forward(reseeded(draw))),
        )
