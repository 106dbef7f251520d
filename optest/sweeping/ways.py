"""The plans of a case in which the kernel is called in another way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from optest.checks.modes import has_mode
from optest.core.kernel import Kernel
from optest.core.options import CompareOptions, GradOptions, Mode, gradient_of
from optest.core.plan import Plan
from optest.core.transforms import Interleaved, SecondBackward, Transform
from optest.sweeping.case import Way

MODE_OF: dict[Way, Mode] = {"forward mode": "forward", "vmap": "vmap"}
_ORDERS: dict[Way, Transform] = {"two backwards": SecondBackward(), "interleaved calls": Interleaved()}


def checked_inputs(plans: Sequence[Plan]) -> tuple[str, ...]:
    """Those whose gradient or tangent the plans ask for."""
    gradient = gradient_of(plans[-1].options)
    return gradient.checked if gradient else ()


def in_way(way: Way, plans: Sequence[Plan]) -> Sequence[Plan]:
    """Empty where the kernel's framework has no such way, or it would check nothing."""
    if way not in (*MODE_OF, *_ORDERS):
        return plans
    plan, kernel = plans[-1], plans[-1].kernels[0]
    if not isinstance(options := plan.options, CompareOptions | GradOptions):
        return []
    if isinstance(options, CompareOptions):
        options = replace(options, order=1)
    plan = replace(plan, check="gradient" if plan.check == "double gradient" else plan.check, options=options)
    if mode := MODE_OF.get(way):
        is_possible = has_mode(kernel, mode) and (mode == "vmap" or checked_inputs(plans))
        return [replace(plan, options=replace(options, modes=(mode,)))] if is_possible else []
    other = kernel.under(_ORDERS[way])
    if not (other and checked_inputs(plans) and "reverse" in options.modes):
        return []
    if way == "two backwards" and _may_consume(kernel):
        return []
    return [replace(plan, kernels=(replace(kernel, backward=other.backward),))]


def _may_consume(kernel: Kernel) -> bool:
    """Whether it is declared to overwrite what a second backward would read."""
    in_place = kernel.in_place
    return bool(in_place - {"dout"}) if isinstance(in_place, frozenset) else in_place is True
