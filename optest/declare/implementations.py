"""The implementations that a check covers: the op's own kernel, its rule, attached ones, a Python API."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from optest.backends import device_of, implementation_kernel, unavailable
from optest.backends.implementations import as_given
from optest.composite import rule_kernel
from optest.core.call import Call
from optest.core.dtypes import DType
from optest.core.errors import unknown
from optest.core.kernel import InPlace, Kernel, refusal
from optest.core.op import OWN_KERNEL, PYTHON_API, RULE, RuleKind
from optest.core.plan import Plan
from optest.core.precision import Precision

RuleUse: TypeAlias = Literal["off", "on", "only", "if any"]


@dataclass(frozen=True)
class Api:
    """A test's ``python_api``, which can run on any device of its framework."""

    kernel: Callable[[Call, str, str], Kernel]  # given its name and a device
    unavailable: Callable[[str], str | None]  # why it cannot run on a device
    is_off: bool = False  # then it runs only where nothing else can


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...] | None = None  # None: all that apply
    devices: Callable[[], Sequence[str]] | None = None  # None: wherever an implementation can run
    stand_in: bool = False  # whether a kernel on the CPU may stand in on a device that has none
    rule: RuleUse = "off"
    rule_kind: RuleKind | None = None  # None for whichever the op has
    python_api: Api | None = None
    precision: Precision | None = None  # the check's, which goes before an implementation's own
    in_place: InPlace = False  # the check's, which adds to an implementation's own


def own_kernel(call: Call) -> Kernel:
    op = call.op
    kernel = call.kernel(
        OWN_KERNEL,
        op.forward,
        op.backward_kernel,
        dtypes=op.dtypes,
        contiguous=op.contiguous,
        in_place=call.overwritable(op.in_place),
    )
    return as_given(call, kernel)


def with_kernels(plan: Plan, call: Call, selection: Selection) -> Plan:
    """``plan`` with the selected kernels that can run, and the reasons why the others cannot."""
    op, api = call.op, selection.python_api
    own = own_kernel(call) if op.has_kernel else None
    known = [*[OWN_KERNEL] * bool(own), *op.implementations, *[PYTHON_API] * bool(api), RULE]
    for name in selection.names or ():
        if name not in known:
            raise ValueError(unknown("implementation", name, known, f"of op {op.name!r}"))
    if selection.names == ():
        raise ValueError("implementations is empty: name at least one, or leave it out")
    # With no NumPy kernel there is no rule either, and Paddle's tests mean Paddle's own by these flags.
    use = selection.rule if own else "off"
    wants_rule = RULE in selection.names if selection.names else use != "off"
    rule = rule_kernel(call, selection.rule_kind) if wants_rule or use == "only" else None
    if use == "only" and api and not rule:  # Paddle never compares such a function with the op
        own = None
    only_rule = (use == "only" and own is not None) or selection.names == (RULE,)
    weaknesses = []
    if rule is None and only_rule:
        raise ValueError(f"op {op.name!r} has no composite rule, so there is nothing to check alone")
    if rule is None and wants_rule and use != "if any":
        weaknesses.append("the op has no composite rule to check")

    wanted = [RULE] if only_rule else selection.names or known
    devices = list(dict.fromkeys(selection.devices())) if selection.devices else None
    chosen = [c for c in _candidates(call, own, rule, api, devices) if c.kind in wanted]
    ready, not_run = _able(chosen, call, devices, spare_api=bool(api and api.is_off and not selection.names))
    for device in [d for d in devices or () if d != "cpu" and all(c.device != d for c in ready)]:
        if not selection.stand_in:
            raise ValueError(nothing_ran(op.name, not_run, device))
        stand_in = next(_candidates(call, own, None, api, None))
        if reason := refusal(stand_in.dtypes, call.sample):
            raise ValueError(nothing_ran(op.name, [(stand_in.name, reason)]))
        if not only_rule and all(c.name != stand_in.name for c in ready):
            ready.insert(0, stand_in)
        which = "the NumPy kernel" if own else "python_api on the CPU"
        weaknesses.append(f"no kernel ran on {device}: {which} stood in for it")
    if not ready:
        raise ValueError(nothing_ran(op.name, not_run))
    kernels = tuple(_as_selected(candidate.make(), selection) for candidate in ready)
    noted = (*plan.weaknesses, *weaknesses)
    return replace(plan, kernels=kernels, own=own, rule_alone=only_rule, not_run=not_run, weaknesses=noted)


def _as_selected(kernel: Kernel, selection: Selection) -> Kernel:
    """With what the check says of all its kernels."""
    own, added = kernel.in_place, selection.in_place
    if isinstance(own, frozenset) and isinstance(added, frozenset):
        added |= own
    in_place = own is True or added or own
    return replace(kernel, precision=selection.precision or kernel.precision, in_place=in_place)


class _Candidate(NamedTuple):
    kind: str  # its name in ``implementations=``
    name: str
    device: str
    dtypes: tuple[DType, ...] | None
    make: Callable[[], Kernel]
    unavailable: Callable[[], str | None] = lambda: None


def _able(
    chosen: Sequence[_Candidate], call: Call, devices: Sequence[str] | None, spare_api: bool
) -> tuple[list[_Candidate], tuple[tuple[str, str], ...]]:
    """Those on ``devices`` that can run, and why the others there cannot."""
    # A rule belongs to no device: it is checked wherever it is asked for.
    here = [c for c in chosen if c.kind == RULE or devices is None or c.device in devices]
    reasons = {c.name: refusal(c.dtypes, call.sample) or c.unavailable() for c in here}
    if spare_api:
        served = {c.device for c in here if c.kind not in (PYTHON_API, RULE) and not reasons[c.name]}
        here = [c for c in here if c.kind != PYTHON_API or not (c.device in served if devices else served)]
    not_run = tuple((c.name, reason) for c in here if (reason := reasons[c.name]))
    return [c for c in here if not reasons[c.name]], not_run


def _candidates(
    call: Call, own: Kernel | None, rule: Kernel | None, api: Api | None, devices: Sequence[str] | None
) -> Iterator[_Candidate]:
    if own:
        yield _Candidate(OWN_KERNEL, OWN_KERNEL, "cpu", own.dtypes, lambda: own)
    if rule:
        yield _Candidate(RULE, RULE, "cpu", rule.dtypes, lambda: rule)
    for name, impl in call.op.implementations.items():
        make = partial(implementation_kernel, call, impl)
        yield _Candidate(name, name, device_of(impl.device), impl.dtypes, make, partial(unavailable, impl))
    for device in (devices or ["cpu"]) if api else ():
        assert api
        name = PYTHON_API if device == "cpu" else f"{PYTHON_API}:{device}"
        make = partial(api.kernel, call, name, device)
        yield _Candidate(PYTHON_API, name, device, None, make, partial(api.unavailable, device))


def nothing_ran(op: str, not_run: Sequence[tuple[str, str]], device: str = "cpu") -> str:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in not_run)
    if device == "cpu":
        return f"no kernel of op {op!r} can run this test ({reasons or 'none is on the CPU'})"
    return (
        f"op {op!r} has no implementation that can run on {device}{reasons and f' ({reasons})'}. "
        "Attach one with Op.implementation, or set OPTEST_PLACE=reference to run on the CPU instead"
    )
