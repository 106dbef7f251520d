"""Which of an op's outputs a ``python_api`` gives, and in what order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optest.backends.adapter import Tensors
from optest.compat.paddle_ops import Order
from optest.compat.spellings import key
from optest.core.call import Call
from optest.core.errors import name_list, unknown


@dataclass(frozen=True)
class Returns:
    call: Call
    names: Sequence[str]  # slots, or names inside a list slot
    # By output, the input that it is named after, like ParamOut and Param. The function may update that.
    updates: Mapping[str, str]
    slip: str | None = None  # the error for ``names``, should the function return anything but its inputs

    @classmethod
    def of(cls, call: Call, out_sig: Sequence[str] | None, order: Order | None) -> Returns:
        op, inputs = call.op, {key(name) + "out": name for name in call.sample.inputs}
        slots = [slot.name for slot in op.outputs]
        updates = {slot: inputs[key(slot)] for slot in slots if key(slot) in inputs}
        if not out_sig:
            return cls(call, order.outputs if order and not op.has_kernel else slots, updates)
        valid = slots + [name for names in call.output_names.values() for name in names]
        names = [n if n in valid else op.aliases.get(n, n) for n in name_list(out_sig, "python_out_sig")]
        slip = next((unknown("output", n, valid, "in python_out_sig") for n in names if n not in valid), None)
        # Paddle's tests of optimizers name no real output here, since their functions work in place.
        if slip and (op.has_kernel or not updates or set(names) & set(valid)):
            raise ValueError(slip)
        return cls(call, names, updates, slip)

    @property
    def state(self) -> frozenset[str]:
        return frozenset(self.updates.values())

    def named(self, returned: Any, inputs: Tensors) -> Tensors:
        """``inputs`` are the tensors that the function was handed."""
        call, names = self.call, self.names
        if self.slip or (returned is None and not call.op.has_kernel):
            items = returned if isinstance(returned, tuple | list) else [returned]
            if not {id(item) for item in items if item is not None} <= set(map(id, inputs.values())):
                raise ValueError(self.slip)
            return {output: inputs[name] for output, name in self.updates.items()}
        lists = {slot.name for slot in call.op.outputs if slot.is_list} | set(call.output_names)
        lone = not isinstance(returned, tuple | list) or (len(names) == 1 and names[0] in lists)
        # Values past the op's outputs, like the indices of torch.max, are dropped.
        values = dict(zip(names, (returned,) if lone else returned, strict=False))
        by_slot = tuple(values.pop(slot.name, None) for slot in call.op.outputs)
        return call.named_outputs(by_slot[0] if len(by_slot) == 1 else by_slot, partial=True) | values
