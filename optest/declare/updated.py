"""Finds the arguments that a kernel and its reference both update, so that they are compared as results."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.backends.updates import updated_by, with_updates
from optest.checks.omissions import is_python_api
from optest.checks.reference import fill_caches
from optest.core.dtypes import doubled, is_floating
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.op import RULE
from optest.core.plan import Plan
from optest.core.precision import FP64, arithmetic_of
from optest.core.runner import Runner
from optest.numerics.layouts import same_bits

__unittest = True


def updated_by_reference(reference: Kernel, inputs: Arrays) -> Arrays:
    if reference.recast:  # so that it does not update a cast copy
        fill_caches(reference, inputs)
        wide = {name: doubled(a) if is_floating(a.dtype) else a for name, a in inputs.items()}
        with tolerated():
            return updated_by(reference.recast("wide", arithmetic_of(inputs).dtype), wide)
    return updated_by(reference, inputs)


def left_alone(kernel: Kernel, inputs: Arrays, updates: Arrays) -> list[str]:
    """A reference may use an argument as scratch space, so its ``updates`` alone do not make that a result.

    An update that the input's dtype rounds away is one that a right kernel does not show either.
    """
    with np.errstate(over="ignore"):
        shown = {n for n, new in updates.items() if not same_bits(new.astype(inputs[n].dtype), inputs[n])}
    return sorted(shown and shown - updated_by(kernel, inputs).keys())


def only_the_reference(name: str, remedy: str) -> str:
    advice = f"to compare that too, {remedy}, or else let the reference work on a copy"
    return f"the reference overwrites {name}, and the kernel does not; {advice}"


def with_updated_arguments(plan: Plan) -> Plan:
    """A test's output plan. Nothing is called unless a kernel is declared to overwrite an input."""
    sample, reference = plan.sample, plan.reference
    if not (
        reference
        and any(_may_overwrite(kernel, sample) for kernel in filter(None, (*plan.kernels, plan.own)))
    ):
        return plan
    if not (changed := _changed(reference, sample)):
        return plan
    kernels = tuple(_returning(kernel, sample, changed) for kernel in plan.kernels)
    return replace(plan, kernels=kernels, reference=with_updates(reference, sorted(changed)))


def _may_overwrite(kernel: Kernel, sample: Sample) -> set[str]:
    declared = kernel.in_place
    return {name for name in sample.inputs if declared is True or name in (declared or ())}


def _changed(reference: Kernel, sample: Sample) -> Arrays:
    with Runner(reference, sample) as runner:
        # A test's reference is due float64. If it takes no dtype, the check reports that.
        wide = [] if reference.recast else [runner.widened(sample.inputs, FP64)]
        for inputs in (*wide, sample.inputs):
            with tolerated():
                return updated_by_reference(reference, inputs)
    return {}


def _returning(kernel: Kernel, sample: Sample, changed: Arrays) -> Kernel:
    """What is declared by name must be updated, but not by what may be the pure form of the op."""
    allowed = {name: changed[name] for name in changed.keys() & _may_overwrite(kernel, sample)}
    is_named = kernel.in_place is not True
    is_due = is_named and not (is_python_api(kernel) or kernel.name == RULE)
    alone: list[str] = []
    with Runner(kernel, sample), tolerated():
        alone = [] if is_due else left_alone(kernel, sample.inputs, allowed)
    remedies = {
        n: "make it update that" if is_named else f"declare in_place={[n]} and not True" for n in alone
    }
    remedies |= {n: f"make it update that and declare in_place={[n]}" for n in changed if n not in allowed}
    kernel = replace(kernel, caveats=(*kernel.caveats, *map(only_the_reference, remedies, remedies.values())))
    return with_updates(kernel, names) if (names := sorted(allowed.keys() - alone)) else kernel
