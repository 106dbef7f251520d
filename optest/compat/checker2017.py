"""The function-style checker of Paddle's 2017 design, over the same engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from optest import declaration
from optest.call import Call
from optest.checks.direct import numeric_gradient
from optest.checks.options import GradOptions, require_number
from optest.compat.flags import without_hints, without_letters
from optest.dtypes import Array
from optest.forms import Selection, select
from optest.registry import OWN_KERNEL, Op, builtin_ops, get_op
from optest.report.signals import without_own_frames
from optest.results import Result
from optest.seeded_case import SeededCase, origin_of, seed_of
from optest.seeding import seed_for
from optest.verdict import comparison_verdict, gradient_verdict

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
    if op_type in FORMER_MEANINGS and op is builtin_ops()[op_type]:
        op = builtin_ops()[FORMER_MEANINGS[op_type]]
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
    call = _bind(op, input_values, seed_for("get_numeric_gradient"))
    checked = declaration.checked_inputs(call, input_to_check, None)
    if len(checked) != 1:
        raise ValueError(f"input_to_check must name one array, not {input_to_check!r}")
    options = GradOptions(
        checked, declaration.output_names(call, output_name, "output_name"), delta=delta or FIRST_STEP
    )
    return numeric_gradient(call.subject, select(call, Selection((OWN_KERNEL,))).kernels[0], options)


class GradientChecker(SeededCase):
    """A ``TestCase`` whose checks take the op and its inputs as arguments."""

    @without_own_frames
    def check_grad(
        self,
        op: CreatedOp,
        inputs: dict[str, Any],
        inputs_to_check: Any,
        output_name: Any,
        no_grad_set: Any = None,
        only_cpu: bool = False,
        in_place: bool = False,
        max_relative_error: float | None = None,
    ) -> Result:
        """Check the gradients of every implementation, as ``OpTest.check_grad`` does."""
        if isinstance(in_place, float) and max_relative_error is None:
            # The first version had no in_place, and its tolerance in this position.
            in_place, max_relative_error = False, in_place
        call = _bind(op, inputs, seed_of(self))
        options = GradOptions(
            declaration.checked_inputs(
                call, inputs_to_check, without_letters(no_grad_set, list(call.subject.inputs))
            ),
            declaration.output_names(call, output_name, "output_name"),
            max_relative_error,
            in_place=in_place,
            numeric=call.op.numerically_differentiable,
        )
        forms = select(call, Selection(device="cpu" if only_cpu else None))
        return gradient_verdict(call.subject, forms, options, origin_of(self))

    @without_own_frames
    def compare_grad(self, op: CreatedOp, inputs: dict[str, Any], no_grad_set: Any = None) -> Result:
        """Compare the gradients of the op's implementations pairwise. With only one, warn."""
        call = _bind(op, inputs, seed_of(self))
        checked = declaration.differentiable_inputs(
            call, without_letters(no_grad_set, list(call.subject.inputs))
        )
        return comparison_verdict(
            call.subject, select(call, Selection()), GradOptions(checked), origin_of(self)
        )


def _bind(op: object, inputs: Any, seed: int) -> Call:
    created = CreatedOp(op, {}) if isinstance(op, Op) else op
    if not isinstance(created, CreatedOp):
        raise TypeError(f"op must come from create_op(...), not be {op!r}")
    return declaration.bind(created.op, inputs, created.attrs, None, seed)
