"""The ops that a rule may use."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from optest.core.errors import unknown
from optest.core.op import Op
from optest.ops import BUILTINS


def declare(*names: str) -> Mapping[str, Op]:
    """The built-in ops of these names, whatever shadows them."""
    declared: dict[str, Op] = {}
    for name in names:
        if name in declared:
            raise ValueError(f"the primitive {name!r} is declared twice")
        if name not in BUILTINS:
            raise ValueError(unknown("built-in op", name, BUILTINS, "among the primitives"))
        declared[name] = BUILTINS[name]
    return MappingProxyType(declared)


# Each that has a gradient also needs a backward rule: second order differentiates those.
PRIMITIVES = declare(
    *("elementwise_add", "elementwise_sub", "elementwise_mul", "elementwise_div", "elementwise_pow"),
    *("elementwise_max", "elementwise_min", "equal", "where", "cast", "matmul_v2"),
    *("abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid"),
    *("reduce_sum", "reduce_max", "reduce_min", "cumsum"),
    *("reshape2", "transpose2", "expand_v2", "flip", "pad", "slice", "concat"),
    *("gather", "take_along_axis", "put_along_axis"),
)


def require_primitive(op: Op) -> None:
    if PRIMITIVES.get(op.name) is op:
        return
    if op.name in PRIMITIVES:
        advice = f"it only shadows the built-in of that name, which is optest.prim.{op.name}"
    else:
        advice = f"the primitives are {', '.join(sorted(PRIMITIVES))}"
    raise TypeError(f"a composite rule called op {op.name!r}, which is not a primitive; {advice}")
