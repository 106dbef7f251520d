"""Which cases a sweep tries. The first few show which small sizes pass, and the others build on that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from math import prod
from typing import NamedTuple

from optest.core.dtypes import is_floating
from optest.core.kernel import Sample
from optest.numerics.structure import are_whole
from optest.sweeping.case import Case, Way
from optest.sweeping.ranks import other_ranks
from optest.sweeping.subject import Settings, Space
from optest.sweeping.variations import VARIATIONS, Variation

# Cases that vary something else than a size are made at sizes that have at most this many elements.
USUAL_ELEMENTS = 2**14
SMALLEST = (0, 1, 2, 3)
# Tried in turn for a size that is to be small. A kernel may take only multiples of its tile.
SMALL = (2, 3, 4, 8, 16, 32)
POWERS = tuple(2**k for k in range(2, 12))
# Multiples of a tile that are no power of two.
BETWEEN = (6, 12, 24, 48, 96, 384)
# Sizes that all axes have at once, and sizes for axes that all differ.
ALL_EQUAL = (1, 2, 3, 8, 17, 64, 129)
ALL_DIFFERENT = ((2, 3, 5, 7, 11, 13, 17, 19), (37, 19, 11, 7, 5, 3, 2, 13))
# Each attr is also tried at these sizes, which are one past the usual tiles.
PAST_TILES = (129, 513, 2049)
# Sizes that follow a larger call, whose leftovers they would show.
AFTER_LARGER = (0, 3)
# Up to this many combinations of attrs, all are tried.
FEW_COMBINATIONS = 24
# Of a long list of inputs, only the first few are also varied one at a time.
MOST_ALONE = 3


class Roles(NamedTuple):
    """Which inputs get which variations."""

    free: tuple[str, ...]
    constants: tuple[str, ...] = ()  # floating, but with no gradient
    labels: tuple[str, ...] = ()


def reduced(space: Space) -> Case:
    """The ordinary case, with its largest sizes halved until it is cheap."""
    sizes = dict(space.sizes)

    def smaller(name: str) -> int | None:
        listed = space.allowed.get(name, [sizes[name] // 2] * (sizes[name] >= 2 * SMALL[2]))
        return max((size for size in listed if 0 < size < sizes[name]), default=None)

    while space.elements(sizes) > USUAL_ELEMENTS and (names := list(filter(smaller, sizes))):
        name = max(names, key=sizes.__getitem__)
        sizes[name] = smaller(name) or 1
    return space.ordinary.sized(sizes)


def alone(case: Case) -> list[Case]:
    """The same variation of each input by itself."""
    return [replace(case, inputs=(name,)) for name in case.inputs[:MOST_ALONE] if len(case.inputs) > 1]


@dataclass(frozen=True)
class Schedule:
    space: Space
    settings: Settings
    usual: Case  # the ordinary case, or a cheaper one like it
    passes: Callable[[Case], bool]  # it runs the case, if that has not been done

    def probes(self) -> Iterator[Case]:
        """Each size by itself: its smallest values, and its neighbours."""
        for name, size in self.usual.sizes:
            values = self.space.allowed.get(name) or (*SMALLEST, size - 1, size + 1)
            yield from (self.usual.sized({name: value}) for value in values if value >= 0)

    def sizes(self) -> Iterator[Case]:
        for name in self._free:
            for power in POWERS:
                yield self._smalls[0].sized({name: power})
                yield from (self._smalls[1].sized({name: size}) for size in (power - 1, power + 1))
            yield from (self._smalls[1].sized({name: size}) for size in BETWEEN)
            yield self._smalls[1].sized({name: 0})
            # A long sum's error shows only in enough of them.
            yield self._smallest(SMALL[-2:]).sized({name: POWERS[-1] + 1})
            yield from (
                self.space.ordinary.sized({name: self.space.sizes[name] + step})
                for step in (-1, 1)
                if self.space.sizes[name]
            )
        for size in ALL_EQUAL:
            yield self.usual.sized(dict.fromkeys(self._free, size))
        for sizes in ALL_DIFFERENT:
            yield self.usual.sized(dict(zip(self._free, sizes, strict=False)))
        yield self.ragged
        for first, second in combinations(self.space.allowed, 2):
            for pair in product(self.space.allowed[first], self.space.allowed[second]):
                yield self.usual.sized(dict(zip((first, second), pair, strict=True)))
        for name, listed in self.space.allowed.items():
            yield from (self.ragged.sized({name: size}) for size in listed)

    def attrs(self) -> Iterator[Case]:
        """Every pair of values, or every combination of a few, at an ordinary and a ragged size."""
        others = {name: range(1, len(values)) for name, values in self.space.attrs.items()}
        is_few = prod(map(len, self.space.attrs.values())) <= FEW_COMBINATIONS
        for count in range(1, len(others) + 1) if is_few else (1, 2):
            for names in combinations(others, count):
                for places in product(*(others[name] for name in names)):
                    choice = dict(zip(names, places, strict=True))
                    yield from (case.chosen(choice) for case in (self.usual, self.ragged))

    def ranks(self, sample: Sample) -> Iterator[Case]:
        for rank, names in other_ranks(sample):
            yield replace(self.usual, rank=rank, inputs=names)

    def values(self, base: Case, roles: Roles) -> Iterator[Case]:
        inputs, constants, labels = roles

        def cases(variation: Variation, at: Case) -> Iterator[Case]:
            together = replace(at, values=variation.name, inputs=inputs)
            if variation.inputs == "labels":
                yield from (replace(together, inputs=(name,)) for name in labels[:MOST_ALONE])
                return
            if inputs and (variation.inputs != "alone" or len(inputs) == 1):
                yield together
            if variation.inputs != "together":
                yield from alone(together)
            for name in constants[:MOST_ALONE] if variation.suits_constants else ():
                yield replace(together, inputs=(name,))

        for variation in VARIATIONS:
            yield from cases(variation, base)
        for variation in VARIATIONS if base == self.usual and not self.settings.is_edges else ():
            yield from cases(variation, self.ragged) if variation.shows_padding else ()

    def ways(self, way: Way) -> Iterator[Case]:
        if way == "after a larger call":
            cases = [
                self.usual,
                *(self.usual.sized({name: size}) for name in self._free for size in AFTER_LARGER),
            ]
        else:
            ones = [self.usual.sized({name: 1}) for name in self._free]
            cases = [self.usual, self.ragged, *self.each_attr(self.usual)]
            cases += [*ones, self._smalls[0], self._smalls[1]] if way in ("forward mode", "vmap") else []
        return (replace(case, way=way) for case in cases)

    def each_attr(self, base: Case) -> Iterator[Case]:
        for name, values in self.space.attrs.items():
            yield from (base.chosen({name: place}) for place in range(1, len(values)))

    def attrs_by_sizes(self) -> Iterator[Case]:
        """A branch that an attr chooses has limits of its own."""
        for name in self._free:
            for base in (
                self.usual.sized({name: 1}),
                *(self._smalls[1].sized({name: size}) for size in PAST_TILES),
            ):
                yield from self.each_attr(base)

    @cached_property
    def ragged(self) -> Case:
        """With an odd size wherever the kernel passes with one."""
        case = self.usual
        for name in self._free:
            other = case.sized({name: dict(case.sizes)[name] | 1})
            case = other if self.passes(other) else case
        return case

    @cached_property
    def _free(self) -> list[str]:
        return (
            []
            if self.settings.skips("sizes")
            else [name for name in self.space.sizes if name not in self.space.allowed]
        )

    @cached_property
    def _smalls(self) -> Sequence[Case]:
        """The smallest sizes that pass, from 2 on and from 3 on."""
        return [self._smallest(SMALL[start:]) for start in (0, 1)]

    def _smallest(self, candidates: Sequence[int]) -> Case:
        case = self.usual
        for name, size in self.usual.sizes if self._free else ():
            listed = (
                sorted(filter(None, self.space.allowed[name])) if name in self.space.allowed else candidates
            )
            smaller = (case.sized({name: value}) for value in listed if value < size)
            case = next(filter(self.passes, smaller), case)
        return case


def roles_of(sample: Sample, checked: Sequence[str], only: Sequence[str]) -> Roles:
    """If ``only`` names any inputs, the others stay. Whole numbers with no gradient may be labels."""
    floating = [name for name, array in sample.inputs.items() if is_floating(array.dtype) and array.size]
    data = [
        n for n in floating if n not in sample.exact and (n in checked or not are_whole(sample.inputs[n]))
    ]
    named = [name for name in only or checked or data or floating if name in floating]
    # Exact inputs stay, unless they are all there is to vary, as in a cast.
    inputs = tuple([name for name in named if name not in sample.exact] or named)
    labels = tuple(
        name for name, a in sample.inputs.items() if a.dtype.kind == "i" and name not in sample.held
    )
    return (
        Roles(inputs) if only else Roles(inputs, tuple(name for name in data if name not in inputs), labels)
    )
