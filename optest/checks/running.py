"""The frame round every check: a runner for its kernel, and a result whether it passes or fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from optest.checks.accounting import ONLY_THANKS_TO, accounted
from optest.checks.cuts import mismatch_of, weighing
from optest.core.budget import OutOfCalls
from optest.core.errors import ContractError
from optest.core.kernel import Kernel, Sample
from optest.core.options import Loosening
from optest.core.result import CheckName, Failed, Failure, Result, extended, noted
from optest.core.runner import Runner

_ADVICE = "mend that, or name the only dtypes that it takes with dtypes="


def run_check(
    check: CheckName,
    sample: Sample,
    kernel: Kernel,
    body: Callable[[Runner, Result], Result],
    checked: tuple[str, ...] = (),
    *,
    is_whole: bool = True,
) -> Result:
    """``body`` adds what it finds to the result that it is handed, or raises ``Failed``.

    Unless it ``is_whole``, other checks follow, and it need not have verified anything.
    """
    result = Result(check, sample.op, sample.dtype.name, kernel.name, checked)
    with Runner(kernel, sample) as runner:
        try:
            result = body(runner, result)
            bugs = [f"{refusal.text}; {_ADVICE}" for refusal in runner.refusals if refusal.is_bug]
            result = extended(result, weaknesses=[*runner.kernel.weaknesses(), *bugs])
        except Failed as failed:
            errors = runner.reached[0].errors if runner.reached else {}  # of the steps that passed
            result = replace(result, failure=failed.failure, errors=errors)
        except ContractError as error:
            result = replace(result, failure=Failure("contract", str(error), error.tensor))
        except OutOfCalls as cut:
            so_far, cut.left = runner.reached or (result, ())
            cut.so_far = _framed(result if mismatch_of(cut) else so_far, runner)
            raise
    result = _framed(result, runner)
    return accounted(result) if is_whole else result


def _framed(result: Result, runner: Runner) -> Result:
    kernel = runner.kernel
    ran = tuple(dict.fromkeys(dtype.name for dtype in runner.ran))
    result = extended(result, refusals=[refusal.text for refusal in runner.refusals])
    result = noted(result, (*kernel.caveats, *kernel.remarks) if result.failure else kernel.caveats)
    return replace(result, dtypes=ran)


def loosened_if_needed(
    loosening: Loosening, strictly: Callable[[], Result], loosely: Callable[[], Result]
) -> Result:
    """The user's tolerance applies only after a failure without it, so that a pass that needs it can warn."""
    try:
        return strictly()
    except Failed as failed:
        if not loosening:
            raise
        mismatch = failed.failure.summary
    with weighing(mismatch):
        weakness = f"it {ONLY_THANKS_TO} {loosening}: {mismatch}"
        return extended(loosely(), weaknesses=[weakness], allowances=["user tolerance"])
