"""What a door hands to a sweep: what may vary, and how to make the plans of one case."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from optest.core.errors import name_list, unknown
from optest.core.kernel import Kernel, Sample
from optest.core.options import Mode, Ties, read_modes, require_count, require_ties
from optest.core.plan import Plan
from optest.sweeping.case import Case, Sizes
from optest.sweeping.variations import VARIATIONS

# By default: all the cases of a kernel with four sizes and a few attrs, and a few seconds for the largest.
MAX_CASES, MAX_ELEMENTS = 500, 2**17
# A value that is longer than this is cut short in a message.
LONGEST_VALUE = 40

# What ``skip`` may name: each group, and its members.
GROUPS = {
    "sizes": ("empty",),
    "rank": ("a leading axis", "a full shape"),
    "attrs": (),
    "values": tuple(variation.name for variation in VARIATIONS),
    "order": ("after a larger call", "two backwards", "interleaved calls"),
    "memory": (),
    "modes": ("forward mode", "vmap"),
}


@dataclass(frozen=True)
class Draft:
    """One choice of sizes and attrs, before the kernel has been called on it."""

    sample: Sample
    definition: Kernel  # its forward says where the op is defined
    plans: Callable[[], Sequence[Plan]]  # the checks of one kernel, in order. Making them may call it
    attrs: Mapping[str, object]  # all the arguments that are no arrays; some values follow them
    scope: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(frozen=True)
class Space:
    sizes: Sizes = field(default_factory=dict)  # the ordinary ones
    allowed: Mapping[str, Sequence[int]] = field(default_factory=dict)  # where the test lists them
    attrs: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # the ordinary value first
    elements: Callable[[Sizes], float] = lambda sizes: 0  # about how many the inputs have

    @property
    def ordinary(self) -> Case:
        return Case(tuple(self.sizes.items()), tuple((name, 0) for name in self.attrs))

    def is_enlarged(self, case: Case, base: Case) -> bool:
        """Whether a size that the test does not list is larger than in ``base``."""
        return any(size > dict(base.sizes)[name] and name not in self.allowed for name, size in case.sizes)

    def attr_values(self, case: Case) -> dict[str, Any]:
        return {name: self.attrs[name][place] for name, place in case.attrs}

    def attr_text(self, name: str, place: int) -> str:
        text = " ".join(repr(self.attrs[name][place]).split())
        return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."

    def words(self, case: Case) -> str:
        sizes = [f"{name}={size}" for name, size in case.sizes]
        attrs = [f"{name}={self.attr_text(name, place)}" for name, place in case.attrs]
        return ", ".join(filter(None, [*sizes, *attrs, case.variation, case.way]))


@dataclass(frozen=True)
class Subject:
    """One kernel to sweep."""

    space: Space
    draft: Callable[[Sizes, Mapping[str, Any]], Draft]
    is_own_definition: bool  # then an exception may only mean that the case is no valid one
    varied: tuple[str, ...] = ()  # the only inputs whose values change, if not all floating ones


@dataclass(frozen=True)
class Settings:
    named: tuple[str, ...] = ()  # in ``skip``
    max_cases: int = MAX_CASES
    max_elements: int = MAX_ELEMENTS
    modes: tuple[Mode, ...] | None = None  # None: those that the kernel has
    ties: Ties = "strict"
    is_edges: bool = False  # only values vary, as in ``check_edges``
    max_calls: int | None = None  # for each case

    def __post_init__(self) -> None:
        require_ties(self.ties)
        require_count("max_calls", self.max_calls)

    @classmethod
    def read(
        cls,
        skip: object,
        max_cases: int | None,
        max_elements: int | None,
        modes: object,
        ties: Ties,
        max_calls: int | None,
    ) -> Settings:
        named = None if modes is None else read_modes(modes)
        require_count("max_cases", max_cases)
        require_count("max_elements", max_elements)
        limits = max_cases or MAX_CASES, max_elements or MAX_ELEMENTS
        return cls(_skipped(skip, GROUPS), *limits, named, ties, max_calls=max_calls)

    @classmethod
    def for_edges(cls, skip: object, ties: Ties, max_calls: int | None) -> Settings:
        return cls(
            _skipped(skip, {"values": GROUPS["values"]}), ties=ties, is_edges=True, max_calls=max_calls
        )

    @property
    def plain_modes(self) -> tuple[Mode, ...]:
        """The mode of the plain cases, if any. The others are cases of their own."""
        return ("reverse",) if self.modes is None else self.modes[:1]

    def skips(self, *names: str) -> bool:
        return any(name in (group, *GROUPS.get(group, ())) for group in self.named for name in names)


def read_attrs(attrs: object) -> dict[str, list[Any]]:
    if not isinstance(attrs, Mapping | None):
        raise TypeError(f"attrs must be a dict from each name to a list of its values, not {attrs!r}")
    read = {}
    for name, values in (attrs or {}).items():
        if not isinstance(values, list | tuple | range | np.ndarray):
            raise TypeError(
                f"attrs[{name!r}] must be a list of values, the ordinary one first, not {values!r}"
            )
        if not len(values):
            raise ValueError(f"attrs[{name!r}] is empty: list its values, the ordinary one first")
        read[name] = list(values)
    return read


def read_sizes(sizes: object, defaults: Sizes) -> tuple[dict[str, int], dict[str, list[int]]]:
    """The ordinary sizes, and the allowed ones. The first in a list is the ordinary one."""
    if not isinstance(sizes, Mapping | None):
        raise TypeError(f"sizes must be a dict from each name to a size or a list of sizes, not {sizes!r}")
    ordinary, allowed = dict(defaults), {}
    for name, given in (sizes or {}).items():
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not listed:
            raise ValueError(f"sizes[{name!r}] is empty: list the values that it may have")
        if not all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) >= 0 for n in listed):
            raise TypeError(f"sizes[{name!r}] must be a size, or a list of sizes, not {given!r}")
        ordinary[name] = int(listed[0])
        if isinstance(given, Iterable):
            allowed[name] = list(dict.fromkeys(map(int, listed)))
    return ordinary, allowed


def identity(space: Space, sample: Sample, implementation: str) -> str:
    """The same in each run of a sweep, and most likely another for the other sweeps of its test."""
    arrays = [(name, array.shape, array.dtype.name) for name, array in sample.inputs.items()]
    counts = [(name, len(values)) for name, values in space.attrs.items()]
    text = repr((sample.op, implementation, arrays, list(space.sizes.items()), counts))
    return f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"


def _skipped(skip: object, groups: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    known = [name for group, members in groups.items() for name in (group, *members)]
    named = name_list(() if skip is None else skip, "skip")
    for name in named:
        if name not in known:
            raise ValueError(
                unknown("variation", name, known, "in skip", f"The groups are {', '.join(groups)}")
            )
    return tuple(named)
