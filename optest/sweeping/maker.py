"""A user's ``make``: its sizes, its seeded calls, and how its arrays grow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from optest.backends.detect import signature_of
from optest.core.errors import unknown
from optest.core.fatal import describe, is_fatal
from optest.core.seeding import seed_for
from optest.declare.generators import seeded_test
from optest.declare.plain_call import PlainCall
from optest.report.text import checksum
from optest.sweeping.case import Sizes
from optest.sweeping.outcome import Skipped
from optest.sweeping.subject import read_sizes

__unittest = True

# In elements, the least that one array of a list counts as.
ARRAY_COST = 2**11


class _Made(NamedTuple):
    elements: dict[str, int]  # of each array
    form: str  # the shapes, and the arguments that are no arrays
    checksum: str
    has_integers: bool


@dataclass(frozen=True)
class Maker:
    """``call`` has the ordinary attrs, and no arguments."""

    call: PlainCall
    make: Callable[..., Any]
    ordinary: Sizes
    allowed: dict[str, list[int]]

    @classmethod
    def of(cls, call: PlainCall, make: Callable[..., Any], sizes: object) -> Maker:
        signature = signature_of(make)
        every = list(signature.parameters.values()) if signature else []
        named = {p.name: p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        defaults = {name: p.default for name, p in named.items() if type(p.default) is int}
        ordinary, allowed = read_sizes(sizes, defaults)
        if signature and not any(p.kind is p.VAR_KEYWORD for p in every):
            for name in sorted(ordinary.keys() - named.keys()):
                raise ValueError(unknown("size", name, named, "in sizes, which make does not take"))
        for name in (name for name, p in named.items() if p.default is p.empty and name not in ordinary):
            raise TypeError(f"make has no default for {name!r}: give it one, or its ordinary value in sizes")
        return cls(call, make, ordinary, allowed)

    def arguments(self, sizes: Sizes) -> Any:
        """If ``make`` raises for other sizes than the ordinary ones, this raises ``Skipped``."""
        try:
            with seeded_test(seed_for("make", self.call.name)):
                args = self.make(**sizes)
        except Exception as error:
            if is_fatal(error):
                raise
            if sizes != self.ordinary:
                raise Skipped("not made", describe(error)) from error
            given = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise ValueError(f"make({given}) raised {describe(error)}") from error
        if args is None:
            raise TypeError("make returned None, but the kernel's arguments are due")
        return args

    def growth(self) -> Callable[[Sizes], float]:
        """Takes each array to grow as a power of each size, so that a case too large is never made."""
        ordinary, before = self.ordinary, self._made(self.ordinary)
        counts, powers = before.elements, dict[str, dict[str, float]]()
        for name, size in ordinary.items():
            other, after = self._changed(name, before)
            if not (size and other and other != size and counts and after):
                continue
            # A size that is a list's length adds arrays, each of which costs more than its elements.
            if len(after) != len(counts):
                counts = {array: max(count, ARRAY_COST) for array, count in counts.items()}
                factors = dict.fromkeys(counts, len(after) / len(counts))
            else:
                factors = {
                    n: after[n] / count for n, count in before.elements.items() if count and after.get(n)
                }
            powers[name] = {array: log(factor) / log(other / size) for array, factor in factors.items()}

        def elements(sizes: Sizes) -> float:
            ratios = {name: max(sizes[name], 1) / ordinary[name] for name in powers}
            return sum(
                count * prod(ratio ** powers[name].get(array, 0) for name, ratio in ratios.items())
                for array, count in counts.items()
            )

        return elements

    def _changed(self, name: str, before: _Made) -> tuple[int, dict[str, int]]:
        """Another value of the size that changes the arguments, and their elements there."""
        size, errors = self.ordinary[name], []
        others = [n for n in self.allowed.get(name, (2 * size, size + 1, size // 2, size + 2)) if n != size]
        for other in others:
            try:
                after = self._made({**self.ordinary, name: other})
                if after.form != before.form or (after != before and self._values_tell(before)):
                    return other, after.elements
            except Skipped as error:
                errors.append(error)
        if not others:
            return size, before.elements
        advice = f"say sizes={{{name!r}: [{size}]}}"
        if len(errors) == len(others):
            text = f"make raised {errors[0]} for each other value of {name}; if only one will do, {advice}"
            raise ValueError(text) from errors[0].__cause__
        same = "its arguments are the same for other values"
        raise ValueError(f"make ignores the size {name!r}: {same}; use it, or if it is no size, {advice}")

    def _values_tell(self, before: _Made) -> bool:
        """Other values show nothing if each call of ``make`` draws others, unless they may be labels."""
        return before.has_integers or self._made(self.ordinary) == before

    def _made(self, sizes: Sizes) -> _Made:
        call = replace(self.call, args=self.arguments(sizes))
        _, inputs, _ = call.definition()
        plain = [
            leaf for leaf in call.written.leaves.values() if isinstance(leaf, int | float | str | np.number)
        ]
        form = repr((plain, [array.shape for array in inputs.values()]))
        has_integers = any(array.dtype.kind in "iu" for array in inputs.values())
        return _Made(
            {name: array.size for name, array in inputs.items()}, form, checksum(inputs), has_integers
        )
