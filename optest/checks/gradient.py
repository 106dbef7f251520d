"""The gradient check: first the contract, then the gradient's values."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.accounting import EMPTY_ARRAYS, ONLY_THANKS_TO
from optest.checks.contract import backward_contract, forward_contract
from optest.checks.cuts import weighing
from optest.checks.evaluation import Evaluation
from optest.checks.evidence import WrongFormula, WrongShape
from optest.checks.flat import Flat, floating_outputs
from optest.checks.gradient_values import Reference, Run, Values
from optest.checks.output import Outputs
from optest.checks.running import run_check
from optest.core.dtypes import is_floating
from optest.core.errors import ContractError, listed
from optest.core.kernel import Arrays, Kernel, Sample, tensor_words
from optest.core.options import GradOptions, OutputOptions
from optest.core.precision import FP64, precision_of
from optest.core.result import Failed, Failure, Result, extended
from optest.core.runner import Runner
from optest.numerics.elements import CALLS_AN_ELEMENT
from optest.numerics.linearization import Tolerance
from optest.numerics.packing import Packing
from optest.numerics.streams import Stream


def check_gradient(
    sample: Sample, kernel: Kernel, options: GradOptions, reference: Reference | None = None
) -> Result:
    if "reverse" not in options.modes:
        return run_check("gradient", sample, kernel, partial(_without_backward, options), is_whole=False)
    return run_check("gradient", sample, kernel, partial(_check, options, reference), options.checked)


def _without_backward(options: GradOptions, runner: Runner, result: Result) -> Result:
    """Forward's contract and precision, ahead of the other modes."""
    stream, contract = Stream(runner.sample.seed), forward_contract(runner, options.in_place)
    runner.ahead(result, "the contract", *["the outputs"] * options.with_outputs)
    outs = contract.first_call()
    names = floating_outputs(outs, options.outputs, runner)
    result = contract.second_call(outs, stream, replace(result, outputs=names))
    run = Evaluation.of_outputs(runner, runner.sample.inputs, outs, names)
    runner.ahead(result, "the outputs")
    if options.with_outputs and run.widened:
        settings = OutputOptions(equal_nan=True, loosening=options.loosening)
        result = Outputs(run, settings, stream.of("output")).against(run.widened, result)
    return result


def _check(options: GradOptions, reference: Reference | None, runner: Runner, result: Result) -> Result:
    stream, dtype = Stream(runner.sample.seed), runner.sample.dtype
    formula = f"the formula of {listed(options.checked)}" if options.numeric else "the gradients"
    steps = [formula, *[f"the precision in {dtype}"] * (is_floating(dtype) and precision_of(dtype) > FP64)]
    runner.ahead(result, "the contract", *steps)
    narrow, result = _contract(runner, options, stream, result)
    runner.ahead(result, *steps)
    return gradient_values(narrow, replace(options, outputs=narrow.flat.y.names), reference, stream, result)


def _contract(runner: Runner, options: GradOptions, stream: Stream, result: Result) -> tuple[Run, Result]:
    forward, start = forward_contract(runner, options.in_place), time.perf_counter()
    outs = forward.first_call()
    seconds = time.perf_counter() - start
    options = replace(options, outputs=floating_outputs(outs, options.outputs, runner))
    if options.exhaustive:
        size = Packing(runner.sample.inputs, options.checked).size
        runner.kernel.budget.admit("exhaustive=True", CALLS_AN_ELEMENT * size, seconds)
    result = forward.second_call(outs, stream, extended(result, outputs=options.outputs or ()))
    return backward_run(runner, outs, options, stream, result)


def backward_run(
    runner: Runner,
    outs: Arrays,
    options: GradOptions,
    stream: Stream,
    result: Result,
    repeats: bool = True,
    *,
    scale: float = 1,
    memory: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[Run, Result]:
    """Backward for a random cotangent, and its contract. ``options.outputs`` are floating ones.

    ``memory`` is entered round the contract's second call.
    """
    flat = Flat(runner, runner.sample.inputs, outs, options.checked, options.outputs or ())
    drawn = scale * flat.drawn_cotangent(stream.of("cotangent"))
    cotangent = flat.origin.defined_part(drawn)
    backward = backward_contract(
        runner, flat.origin.douts(cotangent), outs, options.checked, options.in_place
    )
    try:
        gradients = backward.first_call()
        if repeats:
            with memory():
                result = backward.second_call(gradients, stream, result)
    except ContractError as error:
        if error.tensor is None or error.returned is None:
            raise
        evidence = WrongShape(flat, error.tensor, error.returned)
        raise Failed(Failure("contract", str(error), error.tensor, evidence=evidence)) from None
    return Run(flat, drawn, cotangent, flat.x.pack(gradients, copy=False)), result


def gradient_values(
    narrow: Run, options: GradOptions, reference: Reference | None, stream: Stream, result: Result
) -> Result:
    if not (narrow.flat.x.size and narrow.flat.y.size):
        return _empty(narrow, result)
    for name in (name for name in options.checked if not narrow.flat.inputs[name].size):
        result = extended(result, weaknesses=[f"{name} is empty, so its gradient was not compared"])
    values = Values(narrow, options, reference, Tolerance(narrow.flat.working_precision), stream)
    try:
        return values.check(result)
    except Failed as failed:
        if not (options.loosening and values.tolerance.allowances.use("user tolerance")):
            raise
        weakness, mismatch = _loosened(failed.failure, options), failed.failure.summary
    loose = Tolerance(values.tolerance.precision, *options.loosening.amounts)
    result = extended(result, weaknesses=[weakness], allowances=["user tolerance"])
    with weighing(mismatch):
        return replace(values, tolerance=loose).check(result)


def _empty(narrow: Run, result: Result) -> Result:
    assert narrow.gradient is not None
    for entry in np.flatnonzero(narrow.gradient):
        name, index, _ = narrow.flat.x.locate(int(entry))
        summary = f"the gradient of {name} is not zero, though the outputs are empty"
        raise Failed(Failure("formula", summary, name, index, float(narrow.gradient[entry]), 0.0, 0.0))
    return extended(result, weaknesses=[EMPTY_ARRAYS])


def _loosened(failure: Failure, options: GradOptions) -> str:
    error = failure.evidence.error if isinstance(failure.evidence, WrongFormula) else 0.0
    if not error and failure.actual is not None and failure.expected:
        error = abs(failure.actual - failure.expected) / abs(failure.expected)
    what = tensor_words(f"{failure.tensor}{list(failure.index or ())}", failure.kind != "output")
    found = f"{what} has a relative error of {error:.2g}"
    return f"it {ONLY_THANKS_TO} {options.loosening}: {found}"
