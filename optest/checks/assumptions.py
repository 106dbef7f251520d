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
from optest.checks.contract import ALL_CALLS
from optest.checks.cuts import after, weighing
from optest.checks.masked_rows import unmasked_rows
from optest.checks.symmetry import symmetric_inputs
from optest.core import progress
from optest.core.allowances import Allowances
from optest.core.budget import OutOfCalls
from optest.core.fatal import describe, is_fatal, tolerated
from optest.core.kernel import Kernel, Sample
from optest.core.result import Failure, Result, extended, noted
from optest.core.runner import Runner, raised_by

_Test = Callable[[Runner], Adjustment | None]

# So many calls are all at the test's own point: the contract's, with a reduction's third.
AT_ONE_POINT = ALL_CALLS + 1

_ASSUMPTIONS = "the check's assumptions"
_OTHER_CONVENTION = (
    "{} is symmetric, and the two may only share its gradient between the triangles differently; "
    "if that is meant, let both take the symmetric part first"
)


def adjusted(
    check: Callable[[Wrap], Result],
    sample: Sample,
    kernel: Kernel,
    reference: Kernel | None,
    checked: Sequence[str],
    *,
    may_mask: bool,
) -> Result:
    """``check`` wraps all its kernels in what it is handed. With ``may_mask``, outputs may be left out."""
    made: list[Adjustment] = []
    start = kernel.budget.spent

    def wrap(kernel: Kernel) -> Kernel:
        return reduce(lambda wrapped, adjustment: adjustment.wrap(wrapped), made, kernel)

    def tested(test: _Test, kernel: Kernel) -> Adjustment | None:
        with progress.phase(_ASSUMPTIONS), Runner(wrap(kernel), sample) as runner, tolerated():
            return test(runner)
        return None

    def finds(test: _Test, *, may_excuse: bool = True, proxy: Kernel | None = None) -> bool:
        """If the calls run out, the failure stands unless ``test`` may excuse it, and would for ``proxy``."""
        try:
            found = tested(test, kernel)
        except OutOfCalls:
            if may_excuse and (not proxy or tested(test, replace(proxy, dtypes=kernel.dtypes))):
                raise
            return False
        if found and Allowances().offers(found.allowance):
            made.append(found)
            return True
        return False

    caches = partial(cached_forward, checked=checked)
    try:
        result = check(wrap)
    except Exception as error:
        with weighing(f"backward raised {describe(error)}"):
            if is_fatal(error) or raised_by(error).direction != "backward" or not finds(caches):
                raise
            result = check(wrap)
    else:
        # A stale cache may also look like noise, which only weakens the check.
        if result.status != "passed":
            may_excuse = _may_be_stale(failure := result.failure, kernel.budget.spent - start)
            with weighing(failure.summary) if failure else after(result, _ASSUMPTIONS):
                result = check(wrap) if finds(caches, may_excuse=may_excuse) else result
    for test in (symmetric_inputs, *[absorbed_outputs, unmasked_rows] * may_mask):
        # Only a failure in some element's value can come from these.
        if not (failure := result.failure) or (failure.kind == "contract" and failure.index is None):
            break
        # A reference that has a gradient says what that is, in every direction.
        is_note = test is symmetric_inputs and bool(reference and reference.backward)
        # It is the same function, so in the kernel's dtype it loses the same outputs to a mask.
        proxy = reference if test is absorbed_outputs else None
        trial = partial(test, checked=checked, failure=failure)
        with weighing(failure.summary):
            if not finds(trial, may_excuse=not (is_note or _is_overwrite(failure)), proxy=proxy):
                continue
            if is_note:
                made.pop()
            result = noted(result, [_OTHER_CONVENTION.format(failure.tensor)]) if is_note else check(wrap)
    result = noted(result, [adjustment.weakness for adjustment in made])
    return result if result.failure else extended(result, allowances=[each.allowance for each in made])


def _is_overwrite(failure: Failure) -> bool:
    """Whether it is like a modified argument: a broken contract that has a cause, and needed no judge."""
    return failure.kind == "contract" and failure.cause is not None and failure.evidence is None


def _may_be_stale(failure: Failure | None, calls: int) -> bool:
    """Whether what forward has cached may be behind a weakness, or a failure after so many calls."""
    if not failure or failure.kind == "formula":
        return True
    if failure.kind == "contract":
        return failure.index is not None and failure.cause is None
    return failure.kind == "precision" and calls > AT_ONE_POINT
