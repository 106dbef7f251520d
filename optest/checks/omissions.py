"""What a kernel's pass has not covered, though the test may think that it has."""

from __future__ import annotations

from collections.abc import Iterator

from optest.core.errors import listed
from optest.core.kernel import Kernel, slot_of
from optest.core.op import PYTHON_API
from optest.core.options import GradOptions, OutputOptions
from optest.core.plan import Plan
from optest.core.result import Result, extended


def with_omissions(plan: Plan, result: Result, *kernels: Kernel) -> Result:
    """``result`` is that of one kernel, or of a pair. A failure needs no more said."""
    if result.failure:
        return result
    parameters = map(_unchecked_parameters, kernels) if isinstance(plan.options, GradOptions) else ()
    return extended(result, weaknesses=[*_omitted_outputs(plan, result, kernels), *parameters])


def with_lone_outputs(plan: Plan, results: list[Result]) -> list[Result]:
    """With no reference, the first kernel's formula is checked only in outputs that another gives."""
    (first, *peers), options = results, plan.options
    if not (peers and isinstance(options, OutputOptions) and options.needs_formula):
        return results
    if plan.is_builtin or plan.reference or options.expected or any(result.failure for result in results):
        return results
    if plan.own and plan.own.name != first.implementation:  # then each was compared with that
        return results
    given = {name for peer in peers for name in peer.outputs}
    if not (lone := ", ".join(name for name in first.outputs if name not in given)):
        return results
    advice = "give the test `outputs` or a `reference`, or list it in no_check_set"
    return [extended(first, weaknesses=[f"no other implementation gives {lone}; {advice}"]), *peers]


def is_python_api(kernel: Kernel) -> bool:
    """On any device."""
    return kernel.name.partition(":")[0] == PYTHON_API


def _unchecked_parameters(kernel: Kernel) -> str | None:
    if not kernel.hidden_parameters:
        return None
    advice = "make them inputs of the op, or check the module with gradcheck"
    names = listed(kernel.hidden_parameters)
    return f"the gradients of the module's parameters ({names}) were not checked; {advice}"


def _omitted_outputs(plan: Plan, result: Result, kernels: tuple[Kernel, ...]) -> Iterator[str]:
    """A framework's function may leave out outputs, and so those that the test names too."""
    options, covered = plan.options, {*result.outputs, *map(slot_of, result.outputs)}
    if isinstance(options, GradOptions):
        named, advice = list(options.outputs or ()), "leave it out of output_names"
    elif isinstance(options, OutputOptions) and options.named and kernels[0].autograd:
        named, advice = list(options.named), "leave it out of output_names"
    else:
        assert isinstance(options, OutputOptions)
        # Tests list all of an op's outputs, where its public function returns only the main ones.
        if all(map(is_python_api, kernels)) and (plan.own or not all(map(is_python_api, plan.kernels))):
            return
        named = [n for n in options.expected or () if options.skipped.isdisjoint((n, slot_of(n)))]
        advice = "if that is meant, list it in no_check_set"
    if not (left := ", ".join(name for name in named if name not in covered)):
        return
    if len(kernels) > 1:
        yield f"one of the two does not give {left}; {advice}"
    elif plan.own or len(plan.kernels) > 1:
        yield f"this implementation does not give {left}; {advice}"
    else:
        yield f"no implementation gives {left}; {advice}"
