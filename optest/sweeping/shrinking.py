"""Sorts the failing cases into faults, and finds the smallest case of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from optest.sweeping.case import Case
from optest.sweeping.patterns import Pattern, pattern_of
from optest.sweeping.subject import Space
from optest.sweeping.trials import Outcome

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
    _found: list[tuple[Case, Pattern]] = field(default_factory=list)
    _trials: int = 0

    def faults(self) -> Iterator[Fault]:
        """The plainest first."""
        while len(self._found) < MOST_FAULTS and (left := self.unexplained()):
            smallest = self._shrunk(min(left, key=self._complexity))
            failing = [c for c in self.unexplained() if c.way == smallest.way and self._is_alike(c, smallest)]
            passing = [c for c, o in self.outcomes.items() if o.status == "passed" and _tells(c, smallest)]
            pattern = pattern_of(self.space, smallest, failing, passing)
            self._found.append((smallest, pattern))
            yield Fault(smallest, pattern.words(failing, passing) if passing or len(failing) > 1 else "")

    def unexplained(self) -> list[Case]:
        return [
            c
            for c, outcome in self.outcomes.items()
            if outcome.status == "failed" and not self._is_explained(c)
        ]

    def _is_explained(self, case: Case) -> bool:
        """A wrong output spoils every way of calling. A wrong gradient leaves the other modes to be checked."""
        return any(
            pattern.covers(case)
            and (
                case.way == smallest.way
                or self._is_alike(case, smallest)
                or (not smallest.way and self._symptom(smallest)[0])
            )
            for smallest, pattern in self._found
        )

    def _complexity(self, case: Case) -> tuple[bool, bool, bool, float]:
        return bool(case.way), bool(case.variation), case.is_empty, self.space.elements(dict(case.sizes))

    def _symptom(self, case: Case) -> tuple[bool, str | None]:
        """Whether the outputs are what is wrong, and which tensor."""
        result = self.outcomes[case].result
        assert result and result.failure
        return result.failure.kind == "output", result.failure.tensor

    def _is_alike(self, case: Case, other: Case) -> bool:
        return self._symptom(case)[0] == self._symptom(other)[0] and (
            case.way == other.way
            or (self._symptom(case) == self._symptom(other)
            and not other.way
            and case.way not in ("forward mode", "vmap"))
        )

    def _shrunk(self, case: Case) -> Case:
        self._trials, before = MOST_TRIALS, None
        while case != before:
            before = case
            for simpler in (_without_way, _without_variation, *map(_without_attr, dict(case.attrs))):
                case = simpler(case) if self._fails_alike(simpler(case), case) else case
            for name in sorted(self.space.sizes, key=lambda name: -dict(before.sizes)[name]):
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
        return (
            is_failed and self._symptom(case)[0] == self._symptom(other)[0] and not self._is_explained(case)
        )


def _tells(passed: Case, smallest: Case) -> bool:
    """Whether a pass is evidence. Zeros, or no elements at all, may hide a fault that has nothing to do with them."""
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
