"""Sorts the failing cases into faults, and finds the smallest case of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from optest.core.kernel import speaks_of_backward
from optest.core.result import Failure
from optest.sweeping.case import Case
from optest.sweeping.outcome import Outcome
from optest.sweeping.patterns import Pattern, pattern_of
from optest.sweeping.subject import Space
from optest.sweeping.ways import MODE_OF

# The failures beyond these are only counted.
MOST_FAULTS = 4
# Further cases that the search for one fault's smallest may run.
MOST_TRIALS = 64
# The sizes that it tries first. An empty array is a fault of its own, so there is no 0.
STEPS = (1, 2, 3, *(2**k + more for k in range(2, 12) for more in (0, 1)))


@dataclass(frozen=True)
class Fault:
    smallest: Case
    pattern: str


@dataclass
class Search:
    space: Space
    outcomes: Mapping[Case, Outcome]  # ``run`` adds to them
    run: Callable[[Case], Outcome]
    passes_on_other_data: Callable[[Case], bool]
    may_resize: bool
    _found: list[tuple[Case, Pattern]] = field(default_factory=list)
    _explored: frozenset[Case] = frozenset()  # the cases from before the search
    _trials: int = 0

    def faults(self) -> Iterator[Fault]:
        """The plainest first."""
        self._explored = frozenset(self.outcomes)
        while len(self._found) < MOST_FAULTS and (left := self.unexplained()):
            smallest = self._shrunk(min(left, key=self._complexity))
            is_sporadic = self._is_sporadic(smallest)
            # Ordinary data has then met a hard value by chance, and the variation that has it says more.
            if is_sporadic and (named := [case for case in self._alike(smallest) if case.values]):
                smallest = self._shrunk(min(named, key=self._complexity))
            failing = [
                case
                for case in self._alike(smallest)
                if case.variation or not (is_sporadic and smallest.values)
            ]
            passing = [c for c, o in self.outcomes.items() if o.status == "passed" and _tells(c, smallest)]
            pattern = pattern_of(
                self.space, smallest, failing, passing, is_sporadic=is_sporadic and not smallest.values
            )
            # Where the data decides, the conditions on sizes are no sharp limits.
            sure = (
                Pattern(pattern.conditions[: not is_sporadic]) if is_sporadic or smallest.values else pattern
            )
            self._found.append((smallest, sure))
            yield Fault(smallest, pattern.words(failing, passing) if passing or len(failing) > 1 else "")

    def unexplained(self) -> list[Case]:
        return [case for case in self._failing() if case in self._explored]

    def _failing(self) -> list[Case]:
        failed = (case for case, outcome in self.outcomes.items() if outcome.status == "failed")
        return [case for case in failed if not self._is_explained(case)]

    def _is_explained(self, case: Case) -> bool:
        """A wrong output spoils everything that follows it. A wrong gradient spoils the orders of calls."""
        for smallest, pattern in self._found:
            is_output, is_plain = self._is_output(smallest), not smallest.way
            is_same_way = case.way == smallest.way or (is_plain and (is_output or case.way not in MODE_OF))
            is_same_pass = is_output == self._is_output(case) or (is_output and pattern.conditions)
            if is_same_way and (is_same_pass or case.way != smallest.way) and pattern.covers(case):
                return True
        return False

    def _alike(self, smallest: Case) -> list[Case]:
        same_way = (case for case in self._failing() if case.way == smallest.way)
        return [case for case in same_way if self._is_output(case) == self._is_output(smallest)]

    def _complexity(self, case: Case) -> tuple[bool, bool, bool, float]:
        return bool(case.way), bool(case.variation), case.is_empty, self.space.elements(dict(case.sizes))

    def _failure(self, case: Case) -> Failure:
        result = self.outcomes[case].result
        assert result and result.failure
        return result.failure

    def _is_output(self, case: Case) -> bool:
        """Whether forward is what is wrong."""
        failure = self._failure(case)
        if failure.kind == "contract":
            return not speaks_of_backward(failure.summary)
        return failure.kind == "output"

    def _is_sporadic(self, case: Case) -> bool:
        """Whether ordinary data of these sizes fails only at times."""
        if case.variation or case.is_empty or self._failure(case).kind == "contract":
            return False
        return self.outcomes[case].is_marginal or self.passes_on_other_data(case)

    def _shrunk(self, case: Case) -> Case:
        self._trials, before = MOST_TRIALS, None
        while case != before:
            before = case
            for simpler in (_without_way, _without_variation, *map(_without_attr, dict(case.attrs))):
                case = simpler(case) if self._fails_alike(simpler(case), case) else case
            for name in sorted(
                self.space.sizes if self.may_resize else (), key=lambda name: -dict(before.sizes)[name]
            ):
                case = self._least(case, name)
        return case

    def _least(self, case: Case, name: str) -> Case:
        size = dict(case.sizes)[name]
        steps: Sequence[int] = sorted(self.space.allowed.get(name, STEPS))
        low = 0
        for step in (step for step in steps if 0 < step < size):
            if self._fails_alike(case.sized({name: step}), case):
                size = step
                break
            low = step
        while size - low > 1 and name not in self.space.allowed:
            middle = (low + size) // 2
            low, size = (
                (low, middle) if self._fails_alike(case.sized({name: middle}), case) else (middle, size)
            )
        return case.sized({name: size})

    def _fails_alike(self, case: Case, other: Case) -> bool:
        if case not in self.outcomes:
            if self._trials <= 0:
                return False
            self._trials -= 1
            self.run(case)
        is_failed = self.outcomes[case].status == "failed"
        return is_failed and self._is_output(case) == self._is_output(other) and not self._is_explained(case)


def _tells(passed: Case, smallest: Case) -> bool:
    """Whether a pass is evidence. Zeros, or no elements at all, may hide any fault."""
    is_plainer = (not passed.variation or bool(smallest.variation)) and (
        smallest.is_empty or not passed.is_empty
    )
    return passed.way == smallest.way and is_plainer


def _without_way(case: Case) -> Case:
    return replace(case, way="")


def _without_variation(case: Case) -> Case:
    return replace(case.plain, way=case.way)


def _without_attr(name: str) -> Callable[[Case], Case]:
    return lambda case: case.chosen({name: 0})
