"""A shipped kernel against its reference: the contract, the outputs and the gradients, in a few calls."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from optest.checks.contract import ALL_CALLS, Contract, forward_contract
from optest.checks.cuts import SECOND_ORDER, after
from optest.checks.evaluation import Evaluation, Point
from optest.checks.flat import Flat
from optest.checks.gradient import backward_run, gradient_values
from optest.checks.gradient_values import Reference, Run, reference_run
from optest.checks.output import Outputs
from optest.checks.reference import (
    blaming_the_reference,
    by_position,
    depends_on_layout,
    require_alike,
    undefined,
    widest_run,
)
from optest.checks.running import run_check
from optest.checks.second_order import backward_of, with_cotangents
from optest.core import dtypes
from optest.core.errors import ModeMissing, NoTruth, lacks_gradient, unknown
from optest.core.kernel import Arrays, Kernel, Sample, grad_name
from optest.core.options import CompareOptions, OutputOptions
from optest.core.result import Failed, Failure, Result, extended
from optest.core.runner import Runner
from optest.numerics.streams import Stream

# The only cotangent is larger than the usual ones, so that a backward that clips it shows.
COTANGENT_SCALE = 4


def check_against(sample: Sample, kernel: Kernel, reference: Kernel, options: CompareOptions) -> Result:
    result = run_check("reference", sample, kernel, partial(_check, reference, options))
    if options.order == 1 or result.failure:
        return result
    if not result.inputs and not any(tally.size for tally in result.tallies):
        return result
    if not result.inputs:
        raise ValueError("order=2 needs a gradient, but the kernel gives none")
    with after(result, SECOND_ORDER):
        return _second_order(sample, kernel, reference, options, result)


def _check(reference: Kernel, options: CompareOptions, runner: Runner, result: Result) -> Result:
    stream, inputs = Stream(runner.sample.seed), runner.sample.inputs
    gradient = options.gradient if "reverse" in options.modes else None
    budget, steps = runner.kernel.budget, ["the outputs", *["the gradients"] * bool(gradient)]
    # Values come before the contract where there are too few calls for both.
    if not (repeats := budget.left >= (ALL_CALLS if gradient else ALL_CALLS // 2)):
        budget.unchecked.append("the contract's second calls")
    runner.ahead(result, *["the contract"] * repeats, *steps)
    with blaming_the_reference():
        truth = widest_run(reference, runner, gradient.checked if gradient else ())
    contract = forward_contract(runner, keep=partial(_chosen, options))
    contract = replace(contract, has_third_call=budget.limit > ALL_CALLS)
    outs = contract.first_call()
    if reference.by_position:
        truth = by_position(truth, list(contract.returned))
    truth = replace(truth, values=_chosen(options, truth.values))
    require_alike(outs, truth.values)
    result = extended(result, weaknesses=list(undefined(outs, truth.values, inputs)))
    run = Evaluation.of_outputs(runner, inputs, contract.returned | outs, outs)
    if repeats:
        with runner.kernel.dirty_memory():  # an element that is never written may be right by chance
            result = _second_call(contract, outs, truth, stream, result)
    runner.ahead(result, *steps)
    result = _outputs(run, truth, options, stream.of("output"), result)
    if not gradient:
        return result
    runner.ahead(result, "the gradients")
    return _gradients(run, truth, options, stream, result, repeats)


def _second_call(
    contract: Contract, outs: Arrays, truth: Evaluation, stream: Stream, result: Result
) -> Result:
    """A result may depend on the memory layout if the reference's does too, as a random mask does."""
    runner = contract.runner
    try:
        return contract.second_call(outs, stream, result)
    except Failed:
        if runner.kernel.contiguous or not depends_on_layout(truth):
            raise
    runner.kernel = replace(runner.kernel, contiguous=True)
    return contract.second_call(outs, stream, result)


def _outputs(
    run: Evaluation, truth: Evaluation, options: CompareOptions, stream: Stream, result: Result
) -> Result:
    if not any(out.size for out in run.values.values()):
        result = extended(result, weaknesses=["the outputs are empty, so only the contract was checked"])
    return Outputs(run, OutputOptions(equal_nan=True, loosening=options.loosening), stream).against(
        truth, result
    )


def _gradients(
    run: Evaluation, truth: Evaluation, options: CompareOptions, stream: Stream, result: Result, repeats: bool
) -> Result:
    runner, gradient = run.runner, options.gradient
    assert gradient
    floating = [name for name, out in run.values.items() if dtypes.is_floating(out.dtype)]
    # Where all are empty, a gradient must still be written: it is zero.
    floating = [name for name in floating if run.values[name].size] or floating
    outputs = tuple(name for name in floating if name in (gradient.outputs or floating))
    required = [name for name in gradient.checked if name not in options.optional]
    is_empty = not any(out.size for out in run.values.values())
    if is_empty and not (outputs and any(run.point.inputs[name].size for name in gradient.checked)):
        return result
    try:
        if not outputs:
            return _without_gradient(options, result)
        narrow, result = backward_run(
            runner,
            run.outs,
            replace(gradient, outputs=outputs),
            stream,
            result,
            repeats,
            scale=COTANGENT_SCALE,
            memory=runner.kernel.dirty_memory,
        )
    except Exception as error:
        if isinstance(error, Failed) or not lacks_gradient(error) or (required and not options.is_named):
            raise
        return _without_gradient(options, result)
    if is_empty:
        with blaming_the_reference():
            due = reference_run(truth, narrow).gradient
        if due is not None and due.any():
            raise NoTruth("the reference's outputs are empty, but its gradient is not zero")
        return replace(gradient_values(narrow, gradient, None, stream, result), weaknesses=result.weaknesses)
    given = [name for name in gradient.checked if name not in runner.omitted]
    if not given and (options.is_named or not required):
        # A JAX function that can be differentiated, and gives nothing, has stopped its gradient.
        probes = (_has_gradient(truth, name, gradient.checked, stream.of("stopped")) for name in outputs)
        is_lost = options.warns_of_omitted and any(probes)
        weakness = "the kernel gives no gradient, and the reference does; if that is meant, pass modes=[]"
        return extended(_without_gradient(options, result), weaknesses=[weakness] * is_lost)
    checked = tuple(name for name in gradient.checked if name in given or name in required)
    narrow = _narrowed_to(narrow, checked)
    with blaming_the_reference():
        other = reference_run(truth, narrow)
    if other.gradient is None and not given:
        return extended(result, weaknesses=[f"{required[0]} requires a gradient, but neither side gives one"])
    _require_both(narrow, other, options)
    gradient = replace(gradient, checked=checked, outputs=outputs, numeric=other.gradient is None)
    reference = Reference(truth.runner.kernel, always=True, trusted=True, run=other)
    result = gradient_values(narrow, gradient, reference, stream, replace(result, inputs=checked))
    if options.warns_of_omitted and (omitted := ", ".join(sorted(options.optional.difference(checked)))):
        advice = "if that is meant, name the others in inputs_to_check"
        result = extended(result, weaknesses=[f"the kernel gives no gradient for {omitted}; {advice}"])
    for name in floating:
        if name not in outputs and _has_gradient(truth, name, checked, stream.of("detached")):
            advice = "if that is meant, detach it in the reference too"
            result = extended(result, weaknesses=[f"{name} has a gradient only in the reference; {advice}"])
    return result


def _has_gradient(truth: Evaluation, output: str, checked: tuple[str, ...], stream: Stream) -> bool:
    out, inputs = truth.outs[output], truth.point.inputs
    point = Point(inputs, {output: stream.signed(out.size).reshape(out.shape).astype(out.dtype)})
    gradients = replace(
        truth.on(truth.runner.kernel), point=point, values={n: inputs[n] for n in checked}
    ).at(point)
    return any(gradient.any() for gradient in (gradients or {}).values())


def _without_gradient(options: CompareOptions, result: Result) -> Result:
    if options.is_named:
        raise ModeMissing(
            "a gradient was asked for, but the kernel gives none; modes=[] compares outputs only"
        )
    return result


def _narrowed_to(run: Run, checked: tuple[str, ...]) -> Run:
    flat = run.flat
    if checked == flat.x.names:
        return run
    assert run.gradient is not None
    fewer = Flat(flat.runner, flat.inputs, flat.origin.outs, checked, flat.y.names)
    return replace(run, flat=fewer, gradient=fewer.x.pack(flat.x.views(run.gradient)))


def _require_both(narrow: Run, other: Run, options: CompareOptions) -> None:
    """A gradient that one side leaves out, and the other does not."""
    if other.gradient is None or narrow.gradient is None:
        return
    ours, theirs = narrow.flat.x.views(narrow.gradient), other.flat.x.views(other.gradient)
    for name in ours:
        if name in other.flat.runner.omitted & options.parameters and ours[name].any():
            raise ValueError(
                f"the reference gives no gradient for the kernel's parameter {name}: make it a module with a "
                "parameter of that name, or have it read the parameter from the kernel's module"
            )
        if name in narrow.flat.runner.omitted and theirs[name].any():
            summary = f"the kernel gives no gradient for {name}, which requires one, and the reference does"
            is_inference = narrow.flat.runner.omitted.issuperset(ours) and options.order == 1
            notes = ("For a kernel that is meant for inference only, pass modes=[].",) * is_inference
            raise Failed(Failure("contract", summary, name, notes=notes))


def _second_order(
    sample: Sample, kernel: Kernel, reference: Kernel, options: CompareOptions, first: Result
) -> Result:
    assert options.gradient
    with Runner(kernel, sample) as runner:
        outs = runner.outputs(sample.inputs)
    wanted = options.gradient.outputs or first.outputs
    outputs = [name for name in wanted if name in first.outputs and dtypes.is_floating(outs[name].dtype)]
    inputs = sample.inputs
    sample, cotangents = with_cotangents(sample, outs, outputs)
    if reference.by_position:
        with Runner(kernel, replace(sample, inputs=inputs)) as beside:
            reference = by_position(widest_run(reference, beside), list(outs)).runner.kernel
    gradients = tuple(map(grad_name, first.inputs))
    checked = (*first.inputs, *cotangents)
    of_backward = replace(
        options,
        outputs=gradients,
        gradient=replace(options.gradient, checked=checked, outputs=gradients, may_vanish=True),
        optional=frozenset(),
        parameters=frozenset(),
        is_named=False,
        modes=("reverse",),
    )
    ours = kernel.differentiated(first.inputs, outputs)
    theirs = (reference.second_order or partial(backward_of, reference))(first.inputs, outputs)
    second = run_check("reference", sample, ours, partial(_check, theirs, of_backward))
    if second.failure:
        return replace(second, check="double gradient")
    # Here "x@GRAD" is the second-order gradient of x.
    errors = {grad_name(n) if n in gradients else n: e for n, e in second.errors.items()}
    result = replace(first, errors={**first.errors, **errors})
    return extended(result.no_finer_than(second), weaknesses=second.weaknesses, allowances=second.allowances)


def _chosen(options: CompareOptions, outs: Arrays) -> Arrays:
    """The outputs that the user named. A container's name stands for all that it holds."""
    if options.outputs is None:
        return outs
    chosen: Arrays = {}
    for name in options.outputs:
        members = [out for out in outs if out == name or out.startswith((f"{name}[", f"{name}."))]
        if not members:
            raise ValueError(unknown("output", name, outs, "in output_names"))
        chosen |= {member: outs[member] for member in members}
    return chosen
