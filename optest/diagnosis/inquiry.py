"""Hands a failure to the diagnosis that suits its evidence, within a budget of kernel calls."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.evidence import Mismatch, WrongFormula, WrongOutput, WrongPrecision, WrongShape
from optest.checks.flat import Flat
from optest.core.result import Failure, Result
from optest.diagnosis.cause import attempt
from optest.diagnosis.hypotheses import explain_formula
from optest.diagnosis.output import explain_output
from optest.diagnosis.precision import explain_precision
from optest.diagnosis.shapes import explain_shape
from optest.diagnosis.values import explain_values

# As many calls as this many array elements pay for: about a second's worth, within these bounds.
WORK, FEWEST_CALLS, MOST_CALLS = 2**24, 400, 3000


def inquire(result: Result, failure: Failure) -> Result:
    match evidence := failure.evidence:
        case WrongFormula(flat=Flat(runner=runner, size=size)):
            explain = partial(explain_formula, failure, evidence)
        case WrongShape(flat=Flat(runner=runner, size=size)):
            explain = partial(explain_shape, failure, evidence)
        case WrongPrecision(narrow=Flat(runner=runner, size=size)):
            explain = partial(explain_precision, failure, evidence)
        case WrongOutput(runner=runner, outs=outs):
            explain = partial(explain_output, failure, evidence)
            size = sum(array.size for array in (*runner.sample.inputs.values(), *outs.values()))
        case _:
            assert isinstance(evidence, Mismatch)
            with np.errstate(all="ignore"):
                found = attempt(explain_values, failure, evidence, result.dtype)
                return replace(result, failure=found or failure)
    with runner.resumed(min(max(WORK // max(size, 1), FEWEST_CALLS), MOST_CALLS)):
        return replace(result, failure=attempt(explain) or failure, calls=result.calls + runner.budget.spent)
