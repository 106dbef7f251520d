"""The implementations that a check covers: the op's own kernel, its rule, attached ones, a Python API."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

from optest.backends import device_of, implementation_kernel, unavailable
from optest.backends.implementations import as_given
from optest.composite import rule_kernel
from optest.core.call import Call
from optest.core.dtypes import DType
from optest.core.errors import unknown
from optest.core.kernel import Kernel, refusal
from optest.core.op import OWN_KERNEL, PYTHON_API, RULE, RuleKind
from optest.core.plan import Plan
from optest.core.precision import Precision

RuleUse: TypeAlias = Literal["off", "on", "only", "if any"]


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...] | None = None  # None: all that apply
    device: str | None = None
    stand_in: bool = False  # whether the op's own kernel may stand in on a device that has none
    rule: RuleUse = "off"
    rule_kind: RuleKind | None = None  # None for whichever the op has
    python_api: Callable[[Call], Kernel] | None = None
    precision: Precision | None = None  # the check's, which goes before an implementation's own


def own_kernel(call: Call) -> Kernel:
    op = call.op
    kernel = call.kernel(
        OWN_KERNEL,
        op.forward,
        op.backward_kernel,
        dtypes=op.dtypes,
        contiguous=op.contiguous,
        in_place=op.in_place,
    )
    return as_given(call, kernel)


def with_kernels(plan: Plan, call: Call, selection: Selection) -> Plan:
    """``plan`` with the selected kernels that can run, and the reasons why the others cannot."""
    op, own = call.op, own_kernel(call)
    known = [OWN_KERNEL, *op.implementations, *[PYTHON_API] * bool(selection.python_api), RULE]
    for name in selection.names or ():
        if name not in known:
            raise ValueError(unknown("implementation", name, known, f"of op {op.name!r}"))
    if selection.names == ():
        raise ValueError("implementations is empty: name at least one, or leave it out")
    only_rule = selection.rule == "only" or selection.names == (RULE,)
    wants_rule = RULE in selection.names if selection.names else selection.rule != "off"
    rule = rule_kernel(call, selection.rule_kind) if wants_rule or only_rule else None
    weaknesses = []
    if rule is None and only_rule:
        raise ValueError(f"op {op.name!r} has no composite rule, so there is nothing to check alone")
    if rule is None and wants_rule and selection.rule != "if any":
        weaknesses.append("the op has no composite rule to check")

    kernels, not_run = [], []
    for name, device, supported, absent, make in _candidates(call, own, rule, selection):
        wanted = name == RULE or (not only_rule and name in (selection.names or known))
        # A rule belongs to no device: it is checked wherever it is asked for.
        elsewhere = name != RULE and selection.device not in (None, device_of(device))
        if not wanted or elsewhere:
            continue
        if reason := refusal(supported, call.sample) or absent():
            not_run.append((name, reason))
        else:
            kernel = make()
            kernels.append(replace(kernel, precision=selection.precision) if selection.precision else kernel)
    if selection.device not in (None, "cpu") and all(kernel.name == RULE for kernel in kernels):
        if not selection.stand_in:
            raise ValueError(_nothing_ran(op.name, selection.device, not_run))
        names = (RULE,) if only_rule else (OWN_KERNEL, *[RULE] * bool(rule))
        kernels = list(with_kernels(plan, call, replace(selection, names=names, device=None)).kernels)
        weaknesses.append(f"no kernel ran on {selection.device}: the NumPy kernel stood in for it")
    if not kernels:
        raise ValueError(_nothing_ran(op.name, selection.device, not_run))
    noted, ready, reasons = (*plan.weaknesses, *weaknesses), tuple(kernels), tuple(not_run)
    return replace(plan, kernels=ready, own=own, rule_alone=only_rule, not_run=reasons, weaknesses=noted)


_Candidate = tuple[str, str, tuple[DType, ...] | None, Callable[[], str | None], Callable[[], Kernel]]


def _candidates(call: Call, own: Kernel, rule: Kernel | None, selection: Selection) -> Iterator[_Candidate]:
    present = lambda: None
    yield OWN_KERNEL, "cpu", own.dtypes, present, lambda: own
    if rule:
        yield RULE, "cpu", rule.dtypes, present, lambda: rule
    for impl in call.op.implementations.values():
        make = partial(implementation_kernel, call, impl)
        yield impl.name, impl.device, impl.dtypes, partial(unavailable, impl), make
    if selection.python_api:
        yield PYTHON_API, "cpu", None, present, partial(selection.python_api, call)


def _nothing_ran(op: str, device: str | None, not_run: list[tuple[str, str]]) -> str:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in not_run)
    if device in (None, "cpu"):
        return f"no kernel of op {op!r} can run this test ({reasons or 'none is on the CPU'})"
    return (
        f"op {op!r} has no implementation that can run on {device}{reasons and f' ({reasons})'}. "
        "Attach one with Op.implementation, or set OPTEST_PLACE=reference to run the NumPy kernel instead"
    )
