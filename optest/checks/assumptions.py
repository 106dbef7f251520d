"""A check assumes things that a right kernel need not grant. After a failure, each assumption is tested.

Where one does not hold, the kernels are adjusted so that it does, and the check is made again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from optest.checks.absorption import absorbed_outputs
from optest.checks.adjustment import Adjustment, Wrap
from optest.checks.cached_forward import cached_forward
from optest.checks.masked_rows import unmasked_rows
from optest.checks.symmetry import symmetric_inputs
from optest.core.allowances import Allowances
from optest.core.fatal import is_fatal, tolerated
from optest.core.kernel import Kernel, Sample
from optest.core.result import Result, extended, noted
from optest.core.runner import Runner, raised_by

_OTHER_CONVENTION = (
    "{} is symmetric, and the two may only share its gradient between the triangles differently; "
    "if that is meant, let both take the symmetric part first"
)


def adjusted(
    check: Callable[[Wrap], Result],
    sample: Sample,
    kernel: Kernel,
    checked: Sequence[str],
    *,
    may_mask: bool,
    is_defined: bool,
) -> Result:
    """``check`` wraps all its kernels in what it is handed. With ``may_mask``, outputs may be left out.

    If ``is_defined``, a reference says what the gradient is, in every direction.
    """
    made: list[Adjustment] = []
    spent = 0

    def wrap(kernel: Kernel) -> Kernel:
        return reduce(lambda wrapped, adjustment: adjustment.wrap(wrapped), made, kernel)

    def finds(test: Callable[[Runner], Adjustment | None]) -> bool:
        nonlocal spent
        found = None
        with Runner(wrap(kernel), sample) as runner, tolerated():
            found = test(runner)
        spent += runner.calls
        if found and Allowances().offers(found.allowance):
            made.append(found)
            return True
        return False

    try:
        result = check(wrap)
        # A stale cache may also look like noise, which only weakens the check.
        is_sound = result.status == "passed" or not finds(lambda runner: cached_forward(runner, checked))
        spent += 0 if is_sound else result.calls
    except Exception as error:
        if (
            is_fatal(error)
            or raised_by(error).direction != "backward"
            or not finds(lambda runner: cached_forward(runner, checked))
        ):
            raise
        is_sound = False
    result = result if is_sound else check(wrap)
    for test in (symmetric_inputs, *[absorbed_outputs, unmasked_rows] * may_mask):
        # Only a failure in some element's value can come from these.
        failure = result.failure
        is_in_values = failure and (failure.kind != "contract" or failure.index is not None)
        if failure and is_in_values and finds(partial(test, checked=checked, failure=failure)):
            if is_defined and test is symmetric_inputs:
                made.pop()
                result = noted(result, [_OTHER_CONVENTION.format(failure.tensor)])
            else:
                spent, result = spent + result.calls, check(wrap)
    result = replace(result, calls=result.calls + spent)
    result = noted(result, [adjustment.weakness for adjustment in made])
    return result if result.failure else extended(result, allowances=[each.allowance for each in made])
