"""Runs a plan: chooses what each kernel is compared with, checks it, and gives one verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import TypeVar

from optest.backends.adapter import tidied
from optest.checks.adjustment import Wrap
from optest.checks.against_reference import check_against
from optest.checks.assumptions import adjusted
from optest.checks.comparison import compare_gradients
from optest.checks.cuts import SECOND_ORDER, after, before, weighing, within
from optest.checks.gradient import check_gradient
from optest.checks.gradient_values import Reference
from optest.checks.lacked_dtype import lacked_dtype
from optest.checks.modes import check_modes, further_modes, has_mode, missing
from optest.checks.omissions import with_lone_outputs, with_omissions
from optest.checks.output import check_output
from optest.checks.second_order import check_second_order
from optest.core.allowances import Allowances
from optest.core.budget import Budget
from optest.core.dtypes import FLOAT64, is_floating, with_precision
from optest.core.fatal import tolerated
from optest.core.kernel import Kernel, Sample, refusal
from optest.core.op import OWN_KERNEL, PYTHON_API, RULE
from optest.core.options import CompareOptions, GradOptions, OutputOptions, gradient_of
from optest.core.plan import Plan
from optest.core.result import Result, extended
from optest.core.runner import raised_by
from optest.declare.implementations import nothing_ran
from optest.diagnosis import diagnose
from optest.report.signals import conclude

__unittest = True

T = TypeVar("T")


def run(plan: Plan) -> Result:
    """Gives the result, after any warnings, or raises ``CheckError``."""
    with tidied():
        return verdict(*checked(plan))


def checked(plan: Plan, budget: Budget | None = None) -> tuple[Plan, list[Result]]:
    """A result for each kernel that could run, and the plan as it was run. It raises no verdict.

    Each kernel gets a budget of its own, unless it is to go on with ``budget``.
    """
    budgets: dict[str, Budget] = defaultdict(lambda: budget or Budget.of(plan.max_calls, plan.spent))

    def meter(kernel: Kernel) -> Kernel:
        return kernel.metered(budgets[kernel.name])

    if isinstance(plan.options, CompareOptions):
        return plan, [_budgeted(plan, meter(plan.kernels[0]), None)]
    if plan.own and not _can_judge(plan.own, plan.sample):
        plan = replace(plan, own=None)

    def check(plan: Plan) -> tuple[Plan, list[Result]]:
        plan = _for_outputs(plan) if plan.check == "output" else _for_gradients(plan)
        results = list((_pairs if plan.check == "comparison" else _each_kernel)(plan, meter))
        return plan, with_lone_outputs(plan, results)

    return with_able_kernels(plan, check, meter)[1]


def with_able_kernels(plan: Plan, use: Callable[[Plan], T], meter: Wrap = lambda k: k) -> tuple[Plan, T]:
    """``use`` the plan, less the kernels that turn out to lack the test's dtype. One must be left."""
    try:
        return plan, use(plan)
    except Exception as error:
        name, direction = raised_by(error)
        raiser = next((kernel for kernel in plan.kernels if kernel.name == name), None)
        if not raiser or (dtype := lacked_dtype(meter(raiser), plan.sample, error)) is None:
            raise
        able = tuple(kernel for kernel in plan.kernels if kernel is not raiser)
        not_run = (*plan.not_run, (raiser.name, f"its {direction} has no {dtype} kernel"))
        if not any(raiser.device in ("cpu", kernel.device) for kernel in able):
            raise ValueError(nothing_ran(plan.sample.op, not_run, raiser.device)) from error
    # From the start, since the others may have counted on being compared with it.
    return with_able_kernels(replace(plan, kernels=able, not_run=not_run), use, meter)


def verdict(plan: Plan, results: Sequence[Result]) -> Result:
    first, *others = map(diagnose, results)
    if plan.weaknesses and not first.failure:
        first = replace(first, weaknesses=plan.weaknesses + first.weaknesses)
    absent = [_blank(plan, name, not_run=reason) for name, reason in plan.not_run]
    return conclude([first, *others, *absent], plan.sample.inputs, plan.origin)


def _for_outputs(plan: Plan) -> Plan:
    """The op's own kernel is a reference for the others. Its forward rule is its own last resort."""
    assert isinstance(plan.options, OutputOptions)
    has_truth = bool(plan.options.expected or plan.reference)
    kernels = tuple(k for k in plan.kernels if not k.borrows_forward) or tuple(filter(None, [plan.own]))
    plan, names = replace(plan, kernels=kernels), [kernel.name for kernel in kernels]
    if has_truth and names == [RULE]:
        return replace(plan, own=None)
    if not has_truth and names == [OWN_KERNEL] and plan.forward_rule and (rule := plan.forward_rule()):
        return replace(plan, reference=replace(rule, name="the composite rule"))
    return plan


def _for_gradients(plan: Plan) -> Plan:
    """Set aside the kernels that have no gradient of the order to check. It is an error if none has."""
    op, second = plan.sample.op, plan.check == "double gradient"
    assert isinstance(plan.options, GradOptions)
    modes = plan.options.modes
    for mode in (m for m in modes if m != "reverse" and not any(has_mode(k, m) for k in plan.kernels)):
        raise missing(mode)
    able = tuple(
        k for k in plan.kernels if any(has_mode(k, m) for m in modes) and (k.second_order or not second)
    )
    if not able:
        advice = (
            "a NumPy function has no autograd"
            if plan.kernels[0].name == PYTHON_API
            else "add one with @op.backward"
        )
        raise ValueError(
            f"no implementation of op {op!r} can be differentiated twice: "
            "that takes a composite rule or a framework's kernel"
            if second
            else f"op {op!r} has no backward, so it has no gradient to check; {advice}"
        )
    reason = "its backward cannot be differentiated" if second else "it has no backward"
    reason = reason if "reverse" in modes else "only PyTorch and JAX have these modes"
    not_run = plan.not_run + tuple((k.name, reason) for k in plan.kernels if k not in able)
    # A rule that is checked alone must still be the op's function, but owes nothing to the op's backward.
    own = replace(plan.own, backward=None) if plan.own and plan.rule_alone else plan.own
    return replace(plan, kernels=able, own=own, not_run=not_run)


def _each_kernel(plan: Plan, meter: Wrap) -> Iterator[Result]:
    own = plan.own
    if not own and plan.check == "output":  # then outputs are compared with the first kernel's
        own = plan.kernels[0]
    for kernel in plan.kernels:
        is_own = own is not None and kernel.name == own.name
        yield (result := _budgeted(plan, meter(kernel), None if is_own else own))
        if own and is_own and result.failure:  # what is wrong is no measure of the others
            own = replace(own, backward=None) if plan.check == "gradient" else None


def _budgeted(plan: Plan, kernel: Kernel, standard: Kernel | None) -> Result:
    """The whole check of one kernel, as far as its budget goes."""
    budget, follow_up = kernel.budget, plan.follow_up

    def check() -> Result:
        with before(follow_up.left if follow_up else list):
            result = _corrected(plan, kernel, standard)
        if result.failure or not follow_up:
            return result
        return follow_up(result, budget, lambda p: _corrected(p, p.kernels[0].metered(budget), None))

    return within(budget, _blank(plan, kernel.name), check)


def _corrected(plan: Plan, kernel: Kernel, standard: Kernel | None) -> Result:
    result = _in_each_mode(plan, kernel, standard)
    if not (result.failure and kernel.corrected):
        return result
    with weighing(result.failure.summary):
        correction = kernel.corrected(kernel.budget)
    if not (correction and Allowances().offers(correction.allowance)):
        return result
    if isinstance(plan.options, OutputOptions):
        plan = replace(plan, options=replace(plan.options, rtol=max(plan.options.rtol or 0, correction.rtol)))
    corrected = replace(correction.kernel, precision=kernel.precision).metered(kernel.budget)
    with weighing(result.failure.summary), tolerated():
        again = _in_each_mode(plan, corrected, standard)
        if not again.failure:
            return extended(again, weaknesses=[correction.weakness], allowances=[correction.allowance])
    return result


def _in_each_mode(plan: Plan, kernel: Kernel, standard: Kernel | None) -> Result:
    options, reference = plan.options, plan.reference
    if isinstance(options, OutputOptions) or set(options.modes) <= {"reverse"}:
        return _adjusted(plan, kernel, standard)
    if isinstance(options, GradOptions):
        # Beside kernels that have a mode, one whose framework lacks it is checked in the others.
        options = replace(options, modes=tuple(mode for mode in options.modes if has_mode(kernel, mode)))
        # Only a test's reference with a gradient says what the derivative is. Other kernels are differenced.
        if not (reference and reference.backward):
            reference = standard and replace(standard, backward=None)
    with before(partial(further_modes, options.modes)):
        result = _adjusted(replace(plan, options=options), kernel, standard)
    return result if result.failure else check_modes(plan.sample, kernel, reference, options, result)


def _adjusted(plan: Plan, kernel: Kernel, standard: Kernel | None) -> Result:
    options, reference = plan.options, plan.reference

    def check(wrap: Wrap) -> Result:
        wrapped = replace(plan, reference=reference and wrap(reference))
        return _check(wrapped, wrap(kernel), standard and wrap(standard))

    has_backward = not isinstance(options, OutputOptions) and "reverse" in options.modes
    names = gradient.checked if has_backward and (gradient := gradient_of(options)) else ()
    # Outputs can be left out only where the other side has them by the same names, and can be called.
    has_values = not isinstance(options, CompareOptions) and options.expected
    may_mask = plan.may_be_masked and not (has_values or (reference and reference.by_position))
    is_second = options.order == 2 if isinstance(options, CompareOptions) else plan.check == "double gradient"
    with before(lambda: [SECOND_ORDER] * is_second):
        return adjusted(check, plan.sample, kernel, reference, names, may_mask=may_mask)


def _check(plan: Plan, kernel: Kernel, standard: Kernel | None) -> Result:
    """``standard`` defines the function that ``kernel`` must implement."""
    sample, options = plan.sample, plan.options
    if isinstance(options, CompareOptions):
        assert plan.reference
        return check_against(sample, kernel, plan.reference, options)
    if standard and standard.name == OWN_KERNEL:
        standard = replace(standard, name="the op's own kernel")
    if isinstance(options, OutputOptions):
        references = [reference for reference in (plan.reference, standard) if reference]
        result = check_output(sample, kernel, options, references, has_peers=len(plan.kernels) > 1)
        return with_omissions(plan, result, kernel)
    assert isinstance(options, GradOptions)
    # The test's reference stands in only where the kernel cannot run in float64.
    fallback = Reference(plan.reference, always=False) if plan.reference else None
    reference = Reference(standard, always=True) if standard else fallback
    if plan.reference and plan.reference.backward:  # then it says what the gradient is
        reference = Reference(plan.reference, always=True, trusted=True)
    result = with_omissions(plan, check_gradient(sample, kernel, options, reference), kernel)
    # Differencing a backward says little until the backward itself is right.
    if plan.check == "double gradient" and not result.failure:
        with after(result, SECOND_ORDER):
            return check_second_order(sample, kernel, options, result)
    return result


def _pairs(plan: Plan, meter: Wrap) -> Iterator[Result]:
    assert isinstance(plan.options, GradOptions)
    for first, second in combinations(map(meter, plan.kernels), 2):
        result = compare_gradients(plan.sample, first, second, plan.options)
        # A pair that ran out of calls has not learnt its outputs, and says why.
        yield with_omissions(plan, result, first, second) if result.outputs else result
    if len(plan.kernels) == 1:
        name = plan.kernels[0].name
        alone = f"only one implementation ({name}) can run, so nothing was compared"
        yield replace(_blank(plan, name), inputs=plan.options.checked, weaknesses=(alone,))


def _can_judge(kernel: Kernel, sample: Sample) -> bool:
    """Whether it takes the test's inputs, as they are or in double precision."""
    if not refusal(kernel.dtypes, sample):
        return True
    kinds = {a.dtype for a in sample.without_exact(sample.inputs).values() if is_floating(a.dtype)}
    wide = {with_precision(dtype, FLOAT64) for dtype in (sample.dtype, *kinds)}
    return is_floating(sample.dtype) and wide <= set(kernel.dtypes or ())


def _blank(plan: Plan, implementation: str, not_run: str | None = None) -> Result:
    return Result(plan.check, plan.sample.op, plan.sample.dtype.name, implementation, not_run=not_run)
