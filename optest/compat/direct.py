"""A kernel's outputs and gradients as plain arrays, for tests that judge them by themselves."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.contract import forward_contract
from optest.checks.expected_gradient import mean_cotangent, user_cotangent
from optest.checks.flat import Flat, floating_outputs
from optest.checks.running import run_check
from optest.core.budget import Budget
from optest.core.dtypes import Array
from optest.core.errors import CheckError, ContractError
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.options import GradOptions
from optest.core.progress import counted
from optest.core.result import Result, Tally
from optest.core.runner import Runner
from optest.numerics.elements import CALLS_AN_ELEMENT, numeric_slope
from optest.numerics.linearization import Tolerance, linearize
from optest.numerics.streams import Stream


def run_forward(sample: Sample, kernel: Kernel) -> tuple[Result, Arrays]:
    outs: Arrays = {}

    def call(runner: Runner, result: Result) -> Result:
        outs.update(forward_contract(runner).first_call())
        tallies = tuple(Tally(name, out.size, out.size) for name, out in outs.items())
        return replace(result, outputs=tuple(outs), compared=("the test's own checker",), tallies=tallies)

    result = run_check("output", sample, kernel.metered(budget := Budget()), call)
    return replace(result, calls=budget.spent), outs


def mean_gradients(sample: Sample, kernel: Kernel, options: GradOptions) -> list[Array]:
    """Backward's gradients for the test's cotangents, or else of the outputs' mean."""
    if kernel.backward is None:
        raise ValueError(f"op {sample.op!r} has no backward")
    with _flat(sample, kernel, options) as flat:
        given = user_cotangent(flat, options)
        return list(flat.x.unpack(flat.origin.vjp(mean_cotangent(flat) if given is None else given)).values())


def numeric_gradient(sample: Sample, kernel: Kernel, options: GradOptions) -> Array:
    """The gradient of one output's sum, by differences in the widest dtype that the kernel takes."""
    assert options.delta
    start = time.perf_counter()
    # Half a gradient is of no use, so once it is admitted, its calls are only counted.
    with _flat(sample, kernel.metered(Budget()), options) as flat:
        calls, seconds = CALLS_AN_ELEMENT * flat.x.size, time.perf_counter() - start
        Budget.of(None).admit("get_numeric_gradient", calls, seconds)
        wider = flat.runner.wider(partial(_flat_at, flat.runner, options), options.checked)
        _, flat = next(wider, (None, flat))
        # The sum of a complex output counts by its real part.
        ones = flat.y.pack({name: np.array(1.0) for name in flat.y.names})
        tolerance, unknown = Tolerance(flat.precision), np.zeros(flat.x.size)
        cotangent = flat.origin.defined_part(ones)
        at = linearize(flat.function, flat.origin, cotangent, unknown, tolerance, Stream(sample.seed))
        slopes = [numeric_slope(at, i, options.delta) for i in counted(flat.x.size)]
    return flat.x.views(np.array(slopes, np.float64))[options.checked[0]]


@contextmanager
def _flat(sample: Sample, kernel: Kernel, options: GradOptions) -> Iterator[Flat]:
    try:
        with Runner(kernel, sample) as runner:
            yield _flat_at(runner, options, sample.inputs)
    except ContractError as error:
        raise CheckError(f"{sample.op} [{sample.dtype}]: {error}") from None


def _flat_at(runner: Runner, options: GradOptions, inputs: Arrays) -> Flat:
    outs = runner.outputs(inputs)
    return Flat(runner, inputs, outs, options.checked, floating_outputs(outs, options.outputs, runner))
