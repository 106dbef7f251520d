"""What the failing cases have in common that the passing ones lack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import and_
from typing import NamedTuple

from optest.sweeping.case import Case
from optest.sweeping.subject import Space

MOST_CONDITIONS = 3
# Against the failing cases that a pattern covers: what a passing one costs, and what one more condition does.
EXCEPTION, CONDITION = 4, 0.9
MODULI = tuple(2**k for k in range(1, 12))
# A pattern names no more variations than this.
MOST_NAMED = 4


class Condition(NamedTuple):
    text: str
    holds: Callable[[Case], bool]


@dataclass(frozen=True)
class Pattern:
    conditions: tuple[Condition, ...]

    def covers(self, case: Case) -> bool:
        return all(condition.holds(case) for condition in self.conditions)

    def words(self, failing: Sequence[Case], passing: Sequence[Case]) -> str:
        wrong, right = (sum(map(self.covers, cases)) for cases in (failing, passing))
        count = f"{wrong} of {wrong + right} such cases fail" if wrong + right > 1 else "the only such case"
        if not self.conditions:
            return f"wrong whatever was varied ({count})"
        where = " and ".join(condition.text for condition in self.conditions)
        return f"wrong where {where} ({count}; {len(passing) - right} others pass)"


def pattern_of(space: Space, smallest: Case, failing: Sequence[Case], passing: Sequence[Case]) -> Pattern:
    """The few conditions that hold for ``smallest``, for most of ``failing``, and for hardly any of ``passing``."""
    cases = [*failing, *passing]
    wrong, every = (1 << len(failing)) - 1, (1 << len(cases)) - 1
    # Of conditions that sort the cases alike, the first is the plainest.
    by_cases: dict[int, Condition] = {}
    for condition in _conditions(space, smallest, failing):
        if condition.holds(smallest):
            by_cases.setdefault(sum(condition.holds(case) << i for i, case in enumerate(cases)), condition)

    def score(chosen: tuple[int, ...]) -> float:
        covered = reduce(and_, chosen, every)
        exceptions = (covered & ~wrong).bit_count()
        return (covered & wrong).bit_count() - EXCEPTION * exceptions - CONDITION * len(chosen)

    choices = (chosen for count in range(MOST_CONDITIONS + 1) for chosen in combinations(by_cases, count))
    return Pattern(tuple(by_cases[covered] for covered in max(choices, key=score)))


def _conditions(space: Space, smallest: Case, failing: Sequence[Case]) -> Iterator[Condition]:
    if smallest.variation:
        alike = [
            case for case in (smallest, *failing) if bool(case.rank) == bool(smallest.rank) and case.variation
        ]
        names = list(dict.fromkeys(case.variation for case in alike))
        more = f", or {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
        yield Condition(
            f"the data has {', or '.join(names[:MOST_NAMED])}{more}", lambda case: case.variation in names
        )
    for name, place in smallest.attrs:
        yield from _of_attr(space, name, place)
    for name, size in smallest.sizes:
        yield from _of_size(name, size, sorted({dict(case.sizes)[name] for case in failing}))
    for (first, _), (second, _) in combinations(smallest.sizes, 2):
        yield from _of_two(first, second)


def _of_attr(space: Space, name: str, place: int) -> Iterator[Condition]:
    yield Condition(f"{name} is {space.attr_text(name, place)}", lambda case: dict(case.attrs)[name] == place)
    for other in range(len(space.attrs[name])):
        yield Condition(f"{name} is not {space.attr_text(name, other)}", _other_than(name, other))


def _other_than(name: str, place: int) -> Callable[[Case], bool]:
    return lambda case: dict(case.attrs)[name] != place


def _of_size(name: str, size: int, seen: Sequence[int]) -> Iterator[Condition]:
    def condition(text: str, test: Callable[[int], bool]) -> Condition:
        return Condition(f"{name} is {text}", lambda case: test(dict(case.sizes)[name]))

    def multiples(m: int) -> Iterator[Condition]:
        yield condition("odd" if m == 2 else f"no multiple of {m}", lambda n: n % m != 0)
        yield condition("even" if m == 2 else f"a multiple of {m}", lambda n: n % m == 0)

    def at_most(limit: int) -> Condition:
        return condition(f"at most {limit}", lambda n: n <= limit)

    def above(limit: int) -> Condition:
        return condition(f"above {limit}", lambda n: n > limit)

    def one_more(m: int) -> Condition:
        return condition(f"one more than a multiple of {m}", lambda n: n % m == 1)

    yield condition(str(size), lambda n: n == size)
    yield from map(above, (size - 1, *MODULI[::-1], 1))
    yield from (each for m in MODULI for each in multiples(m))
    yield condition("no power of two", lambda n: n.bit_count() > 1)
    yield condition("a power of two", lambda n: n.bit_count() == 1)
    yield from map(at_most, seen)
    yield from map(one_more, MODULI[1:])


def _of_two(first: str, second: str) -> Iterator[Condition]:
    def gap(case: Case) -> int:
        return dict(case.sizes)[first] - dict(case.sizes)[second]

    yield Condition(f"{first} differs from {second}", lambda case: gap(case) != 0)
    yield Condition(f"{first} equals {second}", lambda case: gap(case) == 0)
    yield Condition(f"{first} is above {second}", lambda case: gap(case) > 0)
    yield Condition(f"{first} is below {second}", lambda case: gap(case) < 0)
