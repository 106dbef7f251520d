"""The forms of an op that a check covers: its own kernel, its rule, its implementations, a Python API."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from optest.backends import implementation_kernel, same_device, unavailable
from optest.call import Call
from optest.composite import decomposes, rule_kernel
from optest.dtypes import DType, is_floating, with_precision
from optest.errors import unknown
from optest.kernel import Kernel, Subject
from optest.registry import OWN_KERNEL, PYTHON_API, RULE


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...] | None = None  # None: all that apply
    device: str | None = None
    stand_in: bool = False  # whether the op's own kernel may stand in on a device that has none
    rule: Literal["off", "on", "only", "if any"] = "off"
    rule_kind: str | None = None  # "comp" or "prim"; None for whichever the op has
    python_api: Callable[[], Kernel] | None = None


@dataclass(frozen=True)
class Forms:
    kernels: tuple[Kernel, ...]
    own: Kernel | None = None  # defines the op, whether it is among the kernels or not
    not_run: tuple[tuple[str, str], ...] = ()  # name and reason
    weaknesses: tuple[str, ...] = ()


def own_kernel(call: Call) -> Kernel:
    op = call.op
    return call.kernel(
        OWN_KERNEL,
        op.forward,
        op.backward_kernel,
        dtypes=op.dtypes,
        contiguous=op.contiguous,
        in_place=op.in_place,
    )


def rule_of(call: Call, kind: str | None = None) -> Kernel | None:
    if call.op.forward_rule is None and call.op.backward_rule is None:
        return None
    return rule_kernel(call, kind)


def select(call: Call, selection: Selection) -> Forms:
    op, own = call.op, own_kernel(call)
    known = [OWN_KERNEL, *op.implementations, *[PYTHON_API] * bool(selection.python_api), RULE]
    for name in selection.names or ():
        if name not in known:
            raise ValueError(unknown("implementation", name, known, f"of op {op.name!r}"))
    if selection.names == ():
        raise ValueError("implementations is empty: name at least one, or leave it out")
    only_rule = selection.rule == "only" or selection.names == (RULE,)
    wants_rule = RULE in selection.names if selection.names else selection.rule != "off"
    rule = rule_of(call, selection.rule_kind) if wants_rule or only_rule else None
    weaknesses = []
    if rule is None and only_rule:
        raise ValueError(f"op {op.name!r} has no composite rule, so there is nothing to check alone")
    if rule is None and wants_rule and selection.rule != "if any":
        weaknesses.append("the op has no composite rule to check")

    kernels, not_run = [], []
    for name, device, supported, absent, make in _candidates(call, own, rule, selection):
        wanted = name == RULE or (not only_rule and name in (selection.names or known))
        # A rule belongs to no device: it is checked wherever it is asked for.
        elsewhere = name != RULE and selection.device and not same_device(device, selection.device)
        if not wanted or elsewhere:
            continue
        if reason := refusal(supported, call.subject) or absent():
            not_run.append((name, reason))
        else:
            kernels.append(make())
    if selection.device not in (None, "cpu") and all(kernel is rule for kernel in kernels):
        if not selection.stand_in:
            raise ValueError(_nothing_ran(op.name, selection.device, not_run))
        names = (RULE,) if only_rule else (OWN_KERNEL, *[RULE] * bool(rule))
        kernels = list(select(call, replace(selection, names=names, device=None)).kernels)
        weaknesses.append(f"no kernel ran on {selection.device}: the NumPy kernel stood in for it")
    if not kernels:
        raise ValueError(_nothing_ran(op.name, selection.device, not_run))
    # Even a rule that is checked alone must be the op's function.
    own = replace(own, backward=None) if only_rule else own
    return Forms(tuple(kernels), own, tuple(not_run), tuple(weaknesses))


def for_outputs(forms: Forms, call: Call, kind: str | None, has_truth: bool) -> Forms:
    """``forms`` for an output check. ``has_truth`` says that the test gives values or a reference."""
    others = tuple(kernel for kernel in forms.kernels if kernel.name != RULE)
    if len(others) < len(forms.kernels) and not decomposes(call.op, kind):
        # A backward rule has the op's own forward, which cannot vouch for itself.
        return replace(forms, kernels=others or (own_kernel(call),))
    return replace(forms, own=None) if has_truth and not others else forms


def refusal(supported: tuple[DType, ...] | None, subject: Subject) -> str | None:
    """Why a kernel that takes only ``supported`` may not be handed the test's inputs, if it may not."""
    if supported is None:
        return None
    if subject.dtype not in supported:
        return f"it takes {', '.join(d.name for d in supported)}, not {subject.dtype}"
    for name, array in subject.inputs.items():
        if array.dtype in supported or not is_floating(array.dtype) or name in subject.exact:
            continue
        # A complex kernel may have real arguments of its own precision.
        if subject.dtype.kind != "c" or with_precision(subject.dtype, array.dtype) not in supported:
            return f"it takes {', '.join(d.name for d in supported)}, but {name} is {array.dtype}"
    return None


_Candidate = tuple[str, str, tuple[DType, ...] | None, Callable[[], str | None], Callable[[], Kernel]]


def _candidates(call: Call, own: Kernel, rule: Kernel | None, selection: Selection) -> Iterator[_Candidate]:
    present = lambda: None
    yield OWN_KERNEL, "cpu", own.dtypes, present, lambda: own
    if rule:
        yield RULE, "cpu", rule.dtypes, present, lambda: rule
    for impl in call.op.implementations.values():
        yield (
            impl.name,
            impl.device,
            impl.dtypes,
            partial(unavailable, impl),
            partial(implementation_kernel, call, impl),
        )
    if selection.python_api:
        yield PYTHON_API, "cpu", None, present, selection.python_api


def _nothing_ran(op: str, device: str | None, not_run: list[tuple[str, str]]) -> str:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in not_run)
    if device in (None, "cpu"):
        return f"no kernel of op {op!r} can run this test ({reasons or 'none is on the CPU'})"
    return (
        f"op {op!r} has no implementation that can run on {device}{reasons and f' ({reasons})'}. "
        "Attach one with Op.implementation, or set OPTEST_PLACE=reference to run the NumPy kernel instead"
    )
