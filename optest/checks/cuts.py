"""A check that runs out of calls: on the way out, each stage says what was verified and what is left."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from optest.core import progress
from optest.core.budget import Budget, OutOfCalls
from optest.core.kernel import grad_name
from optest.core.result import Failed, Result, extended
from optest.numerics.coverage import Refuted

SECOND_ORDER, EXCUSES = "the second order", "what may excuse it"


@contextmanager
def before(stages: Callable[[], Iterable[str]]) -> Iterator[None]:
    """``stages`` gives those that would have followed."""
    try:
        yield
    except OutOfCalls as cut:
        cut.left += tuple(stages())
        raise


@contextmanager
def after(so_far: Result, stage: str) -> Iterator[None]:
    """A later ``stage``, which counts only if it is finished."""
    try:
        with progress.phase(stage):
            yield
    except OutOfCalls as cut:
        cut.so_far, cut.left = so_far, (stage,)
        raise


@contextmanager
def weighing(mismatch: str | None) -> Iterator[None]:
    """Round the calls that may excuse a failure. Of nested ones, the outermost names the mismatch.

    An ``except`` block for ``Failed`` or ``Refuted`` needs none: see ``mismatch_of``.
    """
    try:
        yield
    except OutOfCalls as cut:
        if mismatch:
            cut.so_far, cut.mismatch, cut.left = None, mismatch, (EXCUSES,)
        raise


def mismatch_of(cut: OutOfCalls) -> str | None:
    """The failure that was being weighed: as ``weighing`` named it, or else the one being handled."""
    handled = cut.__context__
    while handled and not isinstance(handled, Failed | Refuted):
        handled = handled.__context__
    if cut.mismatch or not handled:
        return cut.mismatch
    return handled.failure.summary if isinstance(handled, Failed) else "a gradient differs from its slope"


def within(budget: Budget, blank: Result, check: Callable[[], Result]) -> Result:
    """The result of ``check``, or as much of it as the budget allowed. ``blank`` has verified nothing."""
    try:
        result = check()
    except OutOfCalls as cut:
        result = _verified_part(cut.so_far or blank)
        budget.unchecked += cut.left or ["everything"]
        budget.mismatch = budget.mismatch or mismatch_of(cut)
    result = replace(result, calls=budget.spent)
    return result if result.failure else extended(result, weaknesses=[budget.warning])


def _verified_part(result: Result) -> Result:
    """An error of any size may lie in what is left, so there is no resolution."""
    tensors = {tally.tensor for tally in result.tallies}
    inputs = tuple(name for name in result.inputs if grad_name(name) in tensors or result.resolution)
    result = replace(result, inputs=inputs, resolution=None, uniform_resolution=None)
    return extended(result, weaknesses=[tally.gap for tally in result.tallies])
