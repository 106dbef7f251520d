"""One kernel's sweep as one result: its cases, or the one that is replayed, and then its faults."""

from __future__ import annotations

import os
from dataclasses import replace

from optest.core.plan import Plan
from optest.core.result import Failure, Occasion, Result, extended, prefixed
from optest.diagnosis import diagnose
from optest.sweeping.case import Case
from optest.sweeping.exploration import Exploration
from optest.sweeping.grid import Grid
from optest.sweeping.shrinking import Fault, Search
from optest.sweeping.subject import Settings, Subject, identity
from optest.sweeping.summary import Summary
from optest.sweeping.variations import BY_NAME
from optest.sweeping.ways import MODE_OF

__unittest = True

_SOME_CUT = "Some cases ran out of calls, so a simpler one may fail too; raise max_calls to see."
_OTHER_RANK = 'If the kernel is meant for one rank only, pass skip=["rank"].'


def sweep_kernel(subject: Subject, settings: Settings) -> tuple[Result, Plan]:
    """The result, whose failures have been diagnosed, and the ordinary case's plan."""
    explored = Exploration(subject, settings)
    return _result(explored), explored.trials.data.ordinary.plans()[0]


def _result(explored: Exploration) -> Result:
    space, settings = explored.space, explored.settings
    explored.run(space.ordinary)
    first = explored.trials.first
    name = identity(space, explored.trials.data.ordinary.sample, first.implementation)
    token = os.environ.get("OPTEST_CASE", "").strip()
    # A replay that passes goes on to the whole sweep: its fault may be mended, or need the calls before it.
    if token and (case := space.ordinary.replayed(token, name)) and _fails(explored, case, token):
        return _failed(_summed_up(explored), [_failure(explored, Fault(case, ""), name)])
    # The other cases rely on what the ordinary one has settled, such as that the kernel uses TF32.
    if not (first.failure and settings.is_edges) and explored.outcomes[space.ordinary].status != "cut short":
        explored.explore()
    search = Search(
        space,
        explored.outcomes,
        explored.run,
        explored.trials.passes_on_other_data,
        not settings.skips("sizes"),
    )
    failures = [_failure(explored, fault, name) for fault in search.faults()]
    if more := len(search.unexplained()):
        note = f"{more} more {'cases fail' if more > 1 else 'case fails'} in other ways."
        failures[0] = replace(failures[0], notes=(*failures[0].notes, note))
    if failures and any(outcome.status == "cut short" for outcome in explored.outcomes.values()):
        failures[0] = replace(failures[0], notes=(*failures[0].notes, _SOME_CUT))
    # After the search, whose cases count too.
    result = extended(_summed_up(explored), left_out=explored.left_out())
    return _failed(result, failures) if failures else result


def _summed_up(explored: Exploration) -> Result:
    summary, trials = Summary(explored.subject, explored.settings, explored.outcomes), explored.trials
    left_out = {case: reason for reason, cases in summary.left_out().items() for case in cases}
    grid = Grid(explored.space, trials.usual, explored.outcomes, left_out)
    return replace(summary.result(trials.first), grid=grid.rows())


def _fails(explored: Exploration, case: Case, token: str) -> bool:
    space = explored.space
    if not (all(0 <= i < len(space.attrs[attr]) for attr, i in case.attrs) and case.values in ("", *BY_NAME)):
        raise ValueError(f"OPTEST_CASE names no case of this sweep: {token!r}")
    return (explored.outcomes.get(case) or explored.run(case)).status == "failed"


def _failure(explored: Exploration, fault: Fault, name: str) -> Failure:
    """The case is run again for its evidence. A fault that depends on earlier calls may not show then."""
    case, trials = fault.smallest, explored.trials
    outcome = again if (again := trials.run(case)).status == "failed" else explored.outcomes[case]
    assert outcome.result
    with trials.data.draft(case.plain).scope():
        failure = diagnose(outcome.result).failure
    assert failure
    # The failure of a mode names that mode itself.
    words = explored.space.words(replace(case, way="") if case.way in MODE_OF else case)
    words = words or "the test's own inputs"
    order = "at second order, " * (outcome.result.check == "double gradient")
    return replace(
        prefixed(failure, f"with {words}, {order}"),
        notes=(*failure.notes, *[_OTHER_RANK] * bool(case.rank)),
        occasion=Occasion(fault.pattern, outcome.checksum, case.token(name)),
        evidence=None,
    )


def _failed(result: Result, failures: list[Failure]) -> Result:
    return replace(result, failure=failures[0], faults=tuple(failures), weaknesses=())
