"""What the failing cases have in common that the passing ones lack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import and_
from typing import NamedTuple

from optest.sweeping.case import Case, Way
from optest.sweeping.subject import Space

# A longer pattern is hard to read, and may fit the failures by chance.
MOST_CONDITIONS = 3
# Against the failing cases that a pattern covers: what a passing one costs, and what one more condition does.
EXCEPTION, CONDITION = 1, 0.9
# Where the data decides too, a pass says little, and a condition must rule out many to be worth naming.
SPORADIC_EXCEPTION, SPORADIC_CONDITION = 0.5, 3
# A few wrong elements may be lost among many, so a pass at a size above the first counts as the second.
LARGE, DILUTED = 128, 0.1
# The tile sizes that a condition may name.
MODULI = tuple(2**k for k in range(1, 12))
# A pattern names no more variations than this.
MOST_NAMED = 4

_VARIED = "the data has"
_WAYS = {
    "forward mode": "in forward mode",
    "vmap": "under vmap",
    "two backwards": "in a second backward",
    "interleaved calls": "with another call before backward",
}


class Condition(NamedTuple):
    text: str
    holds: Callable[[Case], bool]


@dataclass(frozen=True)
class Pattern:
    conditions: tuple[Condition, ...]
    way: Way = ""
    is_sporadic: bool = False  # other data of the same sizes may pass

    def covers(self, case: Case) -> bool:
        return all(condition.holds(case) for condition in self.conditions)

    def words(self, failing: Sequence[Case], passing: Sequence[Case]) -> str:
        wrong, right = (sum(map(self.covers, cases)) for cases in (failing, passing))
        count = f"{wrong} of {wrong + right} such cases fail" if wrong + right > 1 else "the only such case"
        is_sporadic = self.is_sporadic and right > 0
        # The list of variations comes last, where it is easiest to read.
        where = " and ".join(
            sorted((c.text for c in self.conditions), key=lambda text: text.startswith(_VARIED))
        )
        parts = [
            "wrong",
            _WAYS.get(self.way, self.way),
            "for some values" * is_sporadic,
            where and f"where {where}",
        ]
        if not (where or is_sporadic):
            parts.append(
                "nearly always"
                if right
                else "whatever else was varied"
                if self.way
                else "whatever was varied"
            )
        others = f"; {len(passing) - right} others pass" * (len(passing) > right)
        return f"{' '.join(filter(None, parts))} ({count}{others})"


def pattern_of(
    space: Space, smallest: Case, failing: Sequence[Case], passing: Sequence[Case], *, is_sporadic: bool
) -> Pattern:
    """A few conditions that hold for ``smallest``, for most of ``failing`` and for few of ``passing``."""
    cases = [*failing, *passing]
    wrong, every = (1 << len(failing)) - 1, (1 << len(cases)) - 1
    limits = {name: max(LARGE, 2 * size) for name, size in smallest.sizes}
    large = sum(any(size > limits[name] for name, size in case.sizes) << i for i, case in enumerate(cases))
    # Of conditions that sort the cases alike, the first is the plainest.
    by_cases: dict[int, Condition] = {}
    for condition in _conditions(space, smallest, failing):
        if condition.holds(smallest):
            by_cases.setdefault(sum(condition.holds(case) << i for i, case in enumerate(cases)), condition)

    costs = (
        (SPORADIC_EXCEPTION, SPORADIC_CONDITION) if is_sporadic or smallest.values else (EXCEPTION, CONDITION)
    )

    def score(chosen: tuple[int, ...]) -> float:
        covered = reduce(and_, chosen, every)
        exceptions = (covered & ~wrong & ~large).bit_count() + DILUTED * (
            covered & ~wrong & large
        ).bit_count()
        return (covered & wrong).bit_count() - costs[0] * exceptions - costs[1] * len(chosen)

    # The variation is the first condition, and is always named.
    first, others = list(by_cases)[: bool(smallest.variation)], list(by_cases)[bool(smallest.variation) :]
    choices = (
        (*first, *more) for count in range(MOST_CONDITIONS + 1) for more in combinations(others, count)
    )
    return Pattern(tuple(by_cases[covered] for covered in max(choices, key=score)), smallest.way, is_sporadic)


def _conditions(space: Space, smallest: Case, failing: Sequence[Case]) -> Iterator[Condition]:
    if smallest.variation:
        alike = [
            case for case in (smallest, *failing) if bool(case.rank) == bool(smallest.rank) and case.variation
        ]
        names = list(dict.fromkeys(case.variation for case in alike))
        kinds = list(dict.fromkeys(case.rank or case.values for case in alike))
        if len(kinds) > MOST_NAMED + 1:
            kinds[MOST_NAMED:] = [f"{len(kinds) - MOST_NAMED} more variations"]
        *listed, last = kinds
        text = f"{', '.join(listed)} or {last}" if listed else last
        yield Condition(f"{_VARIED} {text}", lambda case: case.variation in names)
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
