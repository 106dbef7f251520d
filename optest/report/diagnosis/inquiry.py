"""Hands a failure to the diagnosis that suits its evidence, and puts the findings into the result."""

from __future__ import annotations

from dataclasses import replace

from optest import dtypes
from optest.checks.formula import Witness
from optest.checks.mismatch import Mismatch
from optest.report.diagnosis.budget import Budget, Cause, attempt, experimenting
from optest.report.diagnosis.formula import explain_formula
from optest.report.diagnosis.output import explain_output
from optest.report.diagnosis.precision import explain_precision
from optest.report.diagnosis.shapes import explain_shape
from optest.report.diagnosis.values import explain_values
from optest.results import Failure, Result


def inquire(result: Result) -> Result:
    assert result.failure
    budget = Budget()
    with experimenting():
        failure, cause = attempt(_explain, result.failure, result.dtype, budget) or (result.failure, None)
    if cause:
        failure = replace(failure, cause=cause.text, notes=(*filter(None, [cause.hint]), *failure.notes))
    return replace(result, failure=failure, calls=result.calls + budget.spent)


def _explain(failure: Failure, dtype: str, budget: Budget) -> tuple[Failure, Cause | None]:
    evidence = failure.evidence
    if isinstance(evidence, Witness):
        return explain_formula(failure, evidence, budget)
    if isinstance(evidence, Mismatch):
        if evidence.context is None:
            return explain_values(failure, evidence, dtypes.as_dtype(dtype))
        explain = explain_output if failure.kind == "output" else explain_precision
        return explain(failure, evidence, budget)
    if isinstance(evidence, tuple):
        error, flat, _ = evidence
        return failure, explain_shape(error, flat, budget)
    return failure, None
