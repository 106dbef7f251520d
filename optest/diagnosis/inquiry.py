"""Hands a failure to the diagnosis that suits its evidence, within a budget of kernel calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.evidence import Mismatch, WrongFormula, WrongOutput, WrongPrecision, WrongShape
from optest.checks.flat import Flat
from optest.core import dtypes
from optest.core.result import Failure, Result
from optest.core.runner import Runner
from optest.diagnosis.cause import Cause, attempt
from optest.diagnosis.hypotheses import explain_formula
from optest.diagnosis.output import explain_output
from optest.diagnosis.precision import explain_precision
from optest.diagnosis.shapes import explain_shape
from optest.diagnosis.values import explain_values

# As many calls as this many array elements pay for: about a second's worth, within these bounds.
WORK, FEWEST_CALLS, MOST_CALLS = 2**24, 400, 3000


def inquire(result: Result, failure: Failure) -> Result:
    explain: Callable[[], tuple[Failure, Cause | None]]
    match evidence := failure.evidence:
        case WrongFormula(flat=flat):
            explain, budget = partial(explain_formula, failure, evidence), _budget(flat)
        case WrongShape(flat=flat):
            explain, budget = partial(explain_shape, failure, evidence), _budget(flat)
        case WrongPrecision(narrow=flat):
            explain, budget = partial(explain_precision, failure, evidence), _budget(flat)
        case WrongOutput(runner=runner, outs=outs):
            size = sum(array.size for array in (*runner.sample.inputs.values(), *outs.values()))
            explain, budget = partial(explain_output, failure, evidence), (runner, size)
        case _:
            assert isinstance(evidence, Mismatch)
            with np.errstate(all="ignore"):
                return _explained(
                    result, attempt(explain_values, failure, evidence, dtypes.as_dtype(result.dtype))
                )
    runner, elements = budget
    with runner.resumed(min(max(WORK // max(elements, 1), FEWEST_CALLS), MOST_CALLS)):
        found = attempt(explain)
    return _explained(replace(result, calls=result.calls + runner.budget.spent), found)


def _budget(flat: Flat) -> tuple[Runner, int]:
    """The runner whose calls count, and how many elements each call touches."""
    return flat.runner, flat.x.size + flat.y.size


def _explained(result: Result, found: tuple[Failure, Cause | None] | None) -> Result:
    if found is None:
        return result
    failure, cause = found
    if cause:
        failure = replace(failure, cause=cause.text, notes=(*filter(None, [cause.hint]), *failure.notes))
    return replace(result, failure=failure)
