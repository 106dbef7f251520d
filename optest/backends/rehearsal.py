"""The first call of a PyTorch or Paddle function, watched to learn what it does."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from optest.backends.adapter import Tensors
from optest.backends.bridge import Bridge
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, Forward, copies
from optest.core.memory import Block, block_of
from optest.numerics.guards import all_guarded, are_alike
from optest.numerics.layouts import same_bits

__unittest = True


@dataclass(frozen=True)
class Rehearsal:
    bridge: Bridge
    overwrites: frozenset[str] = frozenset()  # the inputs that the function rightly overwrites
    differentiable: tuple[str, ...] = ()  # the outputs that have a gradient
    is_stock: bool = False  # whether it is made of the framework's own ops
    call: tuple[Arrays, Arrays] | None = None  # its inputs as it left them, and its outputs

    def replayed(self, forward: Forward, inputs: Arrays, private: frozenset[str]) -> Forward:
        """``forward``, whose first call is answered by this one. A slow kernel is then not run twice."""
        pending = [self.call] if self.call else []

        def run(given: Arrays) -> Arrays:
            call = pending.pop() if pending else None
            if not (call and all(_is_first(a, call[0][n], inputs[n]) for n, a in given.items())):
                return forward(given)
            left, outputs = call
            for name, array in given.items():
                _block(array).raw()[...] = _block(left[name]).raw()
                if name in private:
                    array[...] = inputs[name]
            return outputs

        return run


def rehearse(bridge: Bridge, inputs: Arrays, originals: Tensors, state: Collection[str]) -> Rehearsal:
    """Working in place is right where autograd records it, and on ``state`` such as running statistics.

    Behind autograd's back it is a fault, which the checks go on to report.
    """
    adapter = bridge.adapter
    recorded: set[str] = set()
    differentiable: list[str] = []
    stock = False

    def watched(tensors: Tensors) -> Tensors:
        nonlocal stock
        tracked = [name for name in bridge.wrt or () if bridge.tracks]
        before = {name: adapter.history(tensors[name]) for name in tracked}
        outputs = bridge.function(tensors)
        recorded.update(name for name in tracked if adapter.history(tensors[name]) != before[name])
        differentiable[:] = [name for name, tensor in outputs.items() if adapter.requires_grad(tensor)]
        if bridge.asking:  # an output's gradient may be for those alone
            moving = {name: tensors[name] for name in tracked}
            differentiable[:] = [name for name in differentiable if adapter.reached([outputs[name]], moving)]
        live = [outputs[name] for name in differentiable]
        stock = bool(live) and adapter.is_stock(live)
        asking = {name: originals[name] for name in tracked if adapter.requires_grad(originals[name])}
        # The check would compare zero with zero, and pass whatever the backward does.
        if live and asking and (closed_over := adapter.reached(live, asking)):
            for name in sorted(closed_over - adapter.reached(live, {n: tensors[n] for n in closed_over})):
                raise ValueError(
                    f"fn ignores the copy of {name} that it is handed, and uses the original through another "
                    "reference; use the argument, or pass the module that holds it"
                )
        return outputs

    left = all_guarded(inputs, bridge.layouts)
    outputs = copies(replace(bridge, function=watched).forward(left))
    changed = {name for name in state if not same_bits(left[name], inputs[name])}
    return Rehearsal(bridge, frozenset(recorded | changed), tuple(differentiable), stock, (left, outputs))


def _is_first(array: Array, rehearsed: Array, values: Array) -> bool:
    """Whether ``array`` has the rehearsal's values, layout and guards."""
    return are_alike(array, rehearsed) and same_bits(array, values)


def _block(array: Array) -> Block:
    block = block_of(array)
    assert block is not None
    return block
