"""The function-style checker of Paddle's 2017 design, over the same engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from optest.compat.direct import numeric_gradient
from optest.compat.flags import without_hints
from optest.core.dtypes import Array
from optest.core.errors import Names
from optest.core.op import OWN_KERNEL, Op
from optest.core.options import require_number
from optest.core.plan import Origin
from optest.core.result import Result
from optest.core.seeding import seed_for
from optest.declare.declaration import Declaration
from optest.declare.registry import get_op
from optest.declare.seeded_case import SeededCase, origin_of, seed_of
from optest.ops import BUILTINS
from optest.report.signals import without_own_frames
from optest.run import run

__unittest = True
__tracebackhide__ = True

# Ops that have changed their meaning since, and the built-ins that keep the old one.
FORMER_MEANINGS = {"scatter": "scatter_add"}
# The step of the 2017 checker.
FIRST_STEP = 0.005


@dataclass(frozen=True)
class CreatedOp:
    """An op with its attrs."""

    op: Op
    attrs: dict[str, Any]


def create_op(op_type: str, **attrs: Any) -> CreatedOp:
    """An op for ``GradientChecker`` and ``get_numeric_gradient``. ``"scatter"`` is the adding scatter."""
    op = get_op(op_type)
    if op_type in FORMER_MEANINGS and op is BUILTINS[op_type]:
        op = BUILTINS[FORMER_MEANINGS[op_type]]
    attrs = without_hints(op, attrs)
    op.bind_attrs(attrs)
    return CreatedOp(op, attrs)


@without_own_frames
def get_numeric_gradient(
    op: CreatedOp,
    input_values: dict[str, Any],
    output_name: str,
    input_to_check: str,
    delta: float = FIRST_STEP,
    local_scope: Any = None,
    in_place: bool = False,
) -> Array:
    """The gradient of the output's sum, in float64, by differences of each element.

    ``delta`` is the first step tried. Forward always gets fresh copies, so ``local_scope`` and
    ``in_place`` make no difference.
    """
    require_number("delta", delta, positive=True)
    name = "get_numeric_gradient"
    declared = _declaration(op, input_values, seed_for(name), Origin(name, str))
    options = declared.grad_options(input_to_check, output_name, delta=delta or FIRST_STEP)
    if len(options.checked) != 1:
        raise ValueError(f"input_to_check must name one array, not {input_to_check!r}")
    plan = declared.plan("gradient", options, OWN_KERNEL)
    return numeric_gradient(plan.sample, plan.kernels[0], options)


class GradientChecker(SeededCase):
    """A ``TestCase`` whose checks take the op and its inputs as arguments."""

    @without_own_frames
    def check_grad(
        self,
        op: CreatedOp,
        inputs: dict[str, Any],
        inputs_to_check: Names,
        output_name: Names,
        no_grad_set: Names | None = None,
        only_cpu: bool = False,
        in_place: bool = False,
        max_relative_error: float | None = None,
    ) -> Result:
        """Check the gradients of every implementation, as ``OpTest.check_grad`` does."""
        if isinstance(in_place, float) and max_relative_error is None:
            # The first version had no in_place, and its tolerance in this position.
            in_place, max_relative_error = False, in_place
        declared = _declaration(op, inputs, seed_of(self), origin_of(self))
        options = declared.grad_options(
            inputs_to_check,
            output_name,
            no_grad_set,
            in_place=in_place,
            max_relative_error=max_relative_error,
        )
        return run(declared.plan("gradient", options, device="cpu" if only_cpu else None))

    @without_own_frames
    def compare_grad(self, op: CreatedOp, inputs: dict[str, Any], no_grad_set: Names | None = None) -> Result:
        """Compare the gradients of the op's implementations pairwise. With only one, warn."""
        declared = _declaration(op, inputs, seed_of(self), origin_of(self))
        options = declared.grad_options(None, None, no_grad_set)
        return run(declared.plan("comparison", options))


def _declaration(op: object, inputs: Any, seed: int, origin: Origin) -> Declaration:
    created = CreatedOp(op, {}) if isinstance(op, Op) else op
    if not isinstance(created, CreatedOp):
        raise TypeError(f"op must come from create_op(...), not be {op!r}")
    return Declaration(created.op, inputs, created.attrs, seed, origin)
