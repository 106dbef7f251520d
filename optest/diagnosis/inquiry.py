"""Hands a failure to the diagnosis that suits its evidence, within a budget of kernel calls."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.checks.evidence import Mismatch, WrongFormula, WrongShape, WrongSpecialValue
from optest.checks.flat import Flat
from optest.checks.judgement import Judgement, WrongValues
from optest.core import progress
from optest.core.fatal import Aborted, describe, is_fatal
from optest.core.result import Failure, Result
from optest.diagnosis.cause import attempt
from optest.diagnosis.hypotheses import explain_formula
from optest.diagnosis.judged import explain_judged, explain_special_value
from optest.diagnosis.shapes import explain_shape
from optest.diagnosis.values import explain_values

# The budget is WORK over the number of elements in a call, which takes about a second, within these bounds.
WORK, FEWEST_CALLS, MOST_CALLS = 2**24, 400, 3000


def inquire(result: Result, failure: Failure) -> Result:
    """A fatal error ends the search, but the failure that is known says more than that error."""
    try:
        return _inquire(result, failure)
    except (Exception, Aborted) as stop:
        if not is_fatal(error := stop.error if isinstance(stop, Aborted) else stop):
            raise
        note = f"The search for a cause ended with {describe(error)}"
        return replace(result, failure=replace(failure, notes=(*failure.notes, note)))


def _inquire(result: Result, failure: Failure) -> Result:
    match evidence := failure.evidence:
        case WrongFormula(flat=Flat(runner=runner, size=size)):
            explain = partial(explain_formula, failure, evidence)
        case WrongShape(flat=Flat(runner=runner, size=size)):
            explain = partial(explain_shape, failure, evidence)
        case WrongValues(judgement=Judgement(subject=run)):
            explain, runner = partial(explain_judged, failure, evidence), run.runner
            size = sum(array.size for array in (*run.point.inputs.values(), *run.outs.values()))
        case WrongSpecialValue(run=Evaluation(runner=runner)):
            explain, size = partial(explain_special_value, failure, evidence), 0
        case _:
            assert isinstance(evidence, Mismatch)
            with np.errstate(all="ignore"):
                found = attempt(explain_values, failure, evidence, result.dtype)
                return replace(result, failure=found or failure)
    budget, calls = runner.kernel.budget, min(max(WORK // max(size, 1), FEWEST_CALLS), MOST_CALLS)
    # A survey shares out the calls that there are. Other failures are mostly explained by the reference's.
    spent, calls = budget.spent, min(calls, budget.left) if isinstance(evidence, WrongFormula) else calls
    with runner.resumed(calls), progress.phase("the search for a cause"):
        return replace(result, failure=attempt(explain) or failure, calls=result.calls + budget.spent - spent)
