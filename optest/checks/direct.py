"""A kernel's outputs and gradients as plain arrays, for tests that judge them by themselves."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from optest.checks.contract import Broken, as_failure, forward_contract
from optest.checks.expected_gradient import mean_cotangent, user_cotangent
from optest.checks.flat import Flat
from optest.checks.gradient import floating_outputs
from optest.checks.options import GradOptions
from optest.checks.runner import Runner, copies
from optest.dtypes import Array
from optest.errors import CheckError, ContractError
from optest.kernel import Arrays, Kernel, Subject
from optest.numerics.elements import CALLS_AN_ELEMENT, slope_of_sum
from optest.progress import counted, require_affordable
from optest.results import Result


def run_forward(subject: Subject, kernel: Kernel) -> tuple[Result, Arrays]:
    failure, outs = None, {}
    with _running(subject, kernel) as runner:
        try:
            outs = forward_contract(runner, in_place=False).first_call()
        except (Broken, ContractError) as error:
            failure = as_failure(error)
    dtype, compared = subject.dtype.name, ("the test's own checker",)
    return Result(
        "output", subject.op, dtype, kernel.name, (), tuple(outs), compared, (dtype,), failure=failure
    ), outs


def mean_gradients(subject: Subject, kernel: Kernel, options: GradOptions) -> list[Array]:
    """Backward's gradients for the test's cotangents, or else of the outputs' mean."""
    if kernel.backward is None:
        raise ValueError(f"op {subject.op!r} has no backward")
    with _running(subject, kernel) as runner:
        flat = _flat(runner, subject.inputs, options)
        w = user_cotangent(flat, options)
        return list(flat.x.unpack(flat.origin.pullback(mean_cotangent(flat) if w is None else w)).values())


def numeric_gradient(subject: Subject, kernel: Kernel, options: GradOptions) -> Array:
    """The gradient of one output's sum, by differences in the widest dtype that the kernel takes."""
    assert options.delta
    with _running(subject, kernel) as runner:
        start = time.perf_counter()
        flat = _flat(runner, subject.inputs, options)
        seconds = time.perf_counter() - start
        advice = "check_grad covers every element in dozens of calls; use that, or smaller inputs"
        require_affordable("get_numeric_gradient", CALLS_AN_ELEMENT * flat.x.size, seconds, advice)
        for _, inputs in runner.wider_inputs(options.checked):
            try:
                flat = _flat(runner, inputs, options)
                break
            except Exception:  # the kernel takes only its own dtype
                continue
        # The sum of a complex output counts by its real part.
        w = flat.y.pack({name: np.array(1.0) for name in flat.y.names})
        elements = counted(f"differencing {subject.op}", flat.x.size)
        slopes = [slope_of_sum(flat.function, flat.origin, w, i, options.delta) for i in elements]
    return flat.x.views(np.array(slopes, np.float64))[options.checked[0]]


def _flat(runner: Runner, inputs: Arrays, options: GradOptions) -> Flat:
    outs = copies(runner.forward(copies(inputs)))
    return Flat(runner, inputs, outs, options.checked, floating_outputs(outs, options.outputs, runner))


@contextmanager
def _running(subject: Subject, kernel: Kernel) -> Iterator[Runner]:
    runner = Runner(kernel, subject)
    try:
        with np.errstate(all="ignore"):
            yield runner
    except ContractError as error:
        raise CheckError(f"{subject.op} [{subject.dtype}]: {error}") from None
    finally:
        runner.finish()
