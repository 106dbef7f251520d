"""A change to every kernel of a check, and what it costs the verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from optest.core.allowances import Allowance
from optest.core.kernel import Backward, Forward, Kernel

Wrap: TypeAlias = Callable[[Kernel], Kernel]


@dataclass(frozen=True)
class Adjustment:
    allowance: Allowance
    forward: Callable[[Forward], Forward]
    backward: Callable[[Kernel], Backward]  # from a kernel that has one
    weakness: str | None = None
    is_on_inputs: bool = False  # then it suits the backward as a kernel of its own, too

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
