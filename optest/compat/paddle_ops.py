"""What the installed Paddle knows of an op: its slots, its attrs and the order of its arguments."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from optest.backends.adapter import adapter_for
from optest.core.fatal import tolerated
from optest.core.op import Slot

# Paddle gives every op these attrs, for its executor.
_BOOKKEEPING = ("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr")


@dataclass(frozen=True)
class Schema:
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]  # those for backward alone are optional
    attrs: dict[str, Any]  # name to default, or to None
    hints: tuple[str, ...]  # further attrs, which choose or tune a library
    in_place: bool = False  # it has no form that leaves its inputs alone


@dataclass(frozen=True)
class Order:
    """The op's kernel signature. Its functions take the inputs and then the attrs by position."""

    inputs: tuple[str, ...]
    attrs: tuple[str, ...]  # among them the inputs that stand for an attr
    outputs: tuple[str, ...]


def schema_of(op_type: str) -> Schema | None:
    import paddle

    proto, core = _proto(op_type), paddle.base.core
    if proto is None:
        return None
    defaults = core.get_op_attrs_default_value(op_type.encode())
    return Schema(
        tuple(Slot(slot.name, slot.duplicable, slot.dispensable) for slot in proto.inputs),
        tuple(Slot(s.name, s.duplicable, s.dispensable or s.intermediate) for s in proto.outputs),
        {attr.name: defaults.get(attr.name) for attr in proto.attrs if attr.name not in _BOOKKEEPING},
        tuple(core.get_op_extra_attrs(op_type)),
        hasattr(paddle._C_ops, f"{op_type}_")
        and not hasattr(paddle._C_ops, core._get_phi_kernel_name(op_type)),
    )


def order_of(op_type: str, inputs: Collection[str], attrs: Mapping[str, Any]) -> Order | None:
    """It depends on which ``inputs`` and ``attrs`` are given. None if Paddle has no such op."""
    import paddle

    if (schema := schema_of(op_type)) is None:
        return None
    framework = paddle.base.framework
    plain = {name: value for name, value in attrs.items() if name in schema.attrs and _is_plain(value)}
    with tolerated(), adapter_for("paddle").calling("cpu", 0):
        names = inputs, [slot.name for slot in schema.outputs]
        tensors = [{name: [paddle.zeros([1])] for name in side} for side in names]
        typed = framework.canonicalize_attrs(plain, _proto(op_type))
        found = framework._dygraph_tracer()._get_kernel_signature(op_type, *tensors, typed)
        if any(found):
            return Order(*map(tuple, found))
    # An op from before kernel signatures.
    slots = (tuple(slot.name for slot in side) for side in (schema.inputs, schema.outputs))
    return Order(next(slots), tuple(schema.attrs), next(slots))


def _proto(op_type: str) -> Any:
    import paddle

    return paddle.base.framework.OpProtoHolder.instance().op_proto_map.get(op_type)


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(type(item) in (bool, int, float, str) for item in items)
