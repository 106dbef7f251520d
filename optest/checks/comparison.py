"""Two implementations' gradients against each other."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.checks.contract import as_failure
from optest.checks.flat import Flat
from optest.checks.gradient import floating_outputs
from optest.checks.options import GradOptions
from optest.checks.precision import Precision
from optest.checks.runner import Runner, copies
from optest.errors import ContractError
from optest.kernel import Kernel, Subject
from optest.numerics.sampling import Draws
from optest.numerics.tolerance import Tolerance
from optest.results import Failure, Result


def compare_gradients(subject: Subject, first: Kernel, second: Kernel, options: GradOptions) -> Result:
    runners = Runner(first, subject), Runner(second, subject)
    result = Result(
        "comparison",
        subject.op,
        subject.dtype.name,
        f"{first.name} vs {second.name}",  # neither is known to be the wrong one
        options.checked,
        (),
        (first.name,),
        (subject.dtype.name,),
    )
    with np.errstate(all="ignore"):
        try:
            result = _compare(runners, options, result)
        except ContractError as error:
            result = replace(result, failure=as_failure(error))
        finally:
            runners[0].finish()
    return replace(result, calls=sum(runner.calls for runner in runners))


def _compare(runners: tuple[Runner, Runner], options: GradOptions, result: Result) -> Result:
    subject, draws = runners[0].subject, Draws(runners[0].subject.seed)
    outs = []
    for runner in runners:
        runners[0].finish()
        outs.append(copies(runner.forward(copies(subject.inputs))))
    outputs = tuple(
        name for name in floating_outputs(outs[0], options.outputs, runners[0]) if name in outs[1]
    )
    first, second = (
        Flat(r, subject.inputs, o, result.inputs, outputs) for r, o in zip(runners, outs, strict=True)
    )
    if first.y.shapes != second.y.shapes:
        raise ContractError(
            f"the outputs have shapes {second.y.shapes}, but {first.y.shapes} in {result.compared[0]}"
        )
    if not (first.x.size and first.y.size):
        return replace(result, outputs=outputs, weaknesses=("the arrays are empty, so nothing was compared",))
    # Each of the two has its own rounding.
    tolerance = Tolerance(first.eps, relative=2 * first.eps)
    precision = Precision(second, first, tolerance, draws, f"backward of {result.compared[0]}")
    w = second.origin.defined_part(
        first.origin.defined_part(second.y.rounded(0.9 * draws.signed(first.y.size)))
    )
    ours, theirs = second.origin.pullback(w), first.origin.pullback(w)
    failure: Failure | None = precision.compare(w, ours, theirs) or precision.one_signed()
    lopsided = np.flatnonzero(np.isfinite(ours) & ~np.isfinite(theirs))
    if lopsided.size and not failure:
        name, index, _ = first.x.locate(entry := int(lopsided[0]))
        summary = f"the gradient of {name} is finite, but not in {result.compared[0]}"
        failure = Failure(
            "precision", summary, name, index, ours[entry], theirs[entry], source=precision.source
        )
    unverified = int(np.count_nonzero(~np.isfinite(theirs) & (ours != theirs)))
    weaknesses = [
        precision.weakness,
        unverified and f"{unverified:,} elements are not finite in either gradient, and were not compared",
        not w.any() and "no output is finite, so nothing was compared",
    ]
    return replace(
        result,
        outputs=outputs,
        resolution=precision.resolution,
        unverified=unverified,
        failure=failure,
        weaknesses=() if failure else tuple(text for text in weaknesses if text),
    )
