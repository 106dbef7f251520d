"""The forms of an op that a check covers: its own kernel, its rule, its implementations, a Python API."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from optest.backends import implementation_kernel, same_device, unavailable
from optest.call import Call
from optest.dtypes import DType
from optest.errors import unknown
from optest.kernel import Kernel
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
    from optest.composite import rule_kernel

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
        if not wanted or (selection.device and not same_device(device, selection.device)):
            continue
        if supported is not None and call.subject.dtype not in supported:
            not_run.append(
                (name, f"it takes {', '.join(d.name for d in supported)}, not {call.subject.dtype}")
            )
        elif reason := absent():
            not_run.append((name, reason))
        else:
            kernels.append(make())
    if not kernels and selection.stand_in and selection.device != "cpu":
        kernels = list(select(call, Selection(names=(OWN_KERNEL,))).kernels)
        weaknesses.append(f"no kernel ran on {selection.device}: the NumPy kernel stood in for it")
    if not kernels:
        raise ValueError(_nothing_ran(op.name, selection.device, not_run))
    return Forms(tuple(kernels), None if only_rule else own, tuple(not_run), tuple(weaknesses))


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
        f"op {op!r} has no implementation that can run on {device}{reasons and f' ({reasons})'}. Attach one with "
        "Op.implementation, or set OPTEST_PLACE=reference to run the NumPy kernel in its place"
    )
