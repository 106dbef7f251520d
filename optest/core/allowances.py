"""The named ways in which a check may excuse a mismatch. ``docs/method.md`` gives the reason for each."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

Allowance: TypeAlias = Literal[
    # Against differences: forward is not exact.
    "forward rounding",
    "stored statistic",
    "coarse outputs",
    "forward approximation",
    "unchanged output",
    "staircase",
    "other function",
    # Against differences: backward is not exact.
    "backward approximation",
    "backward rounding",
    "backward scatter",
    "cancellation",
    # Against differences: there is no single slope.
    "subgradient",
    "shared tie",
    "swapped tie",
    "mixed sides",
    "secant range",
    "meeting kinks",
    "close kinks",
    "singularity",
    "domain edge",
    # Against a reference, a wider run or expected values.
    "rounded constant",
    "rounded statistic",
    "summation order",
    "fast functions",
    "conditioning",
    "rounded intermediates",
    "short sum",
    "saved output",
    "heavy tail",
    "saturation",
    "own constants",
    "crossed kink",
    "sum of a tie",
    "crossed jump",
    "overflow",
    "mixed precision",
    "coarser arithmetic",
    "given values",
    "input cast",
    "16-bit expected values",
    "tied indices",
    "float32 attr",
    # The kernel is not what a check takes it for.
    "cached forward",
    "symmetric directions",
    "absorbed outputs",
    "unmasked rows",
    "other numbers",
    "other backward",
    # In a sweep.
    "ill-conditioned case",
    # In either comparison.
    "undefined output",
    "user tolerance",
]
Terms: TypeAlias = dict[Allowance, Any]  # how much each adds to an allowed error: numbers or arrays


class Allowances:
    """Every excuse passes through here, so that a result can name those that it needed."""

    # The tests withhold each allowance in turn, to show that some right kernel needs it.
    withheld: frozenset[Allowance] = frozenset()

    def __init__(self) -> None:
        self._used: dict[Allowance, None] = {}

    @property
    def used(self) -> tuple[Allowance, ...]:
        return tuple(self._used)

    def offers(self, name: Allowance) -> bool:
        return name not in self.withheld

    def use(self, name: Allowance) -> bool:
        """Call this where ``name`` would excuse a mismatch. Tells whether it may."""
        if self.offers(name):
            self._used[name] = None
        return name in self._used

    def total(self, terms: Terms) -> Any:
        return sum(amount for name, amount in terms.items() if self.offers(name))

    def cover(self, excess: float, terms: Terms) -> bool:
        """Whether ``terms`` add up to ``excess``. If so, the fewest that do count as used."""
        if not excess <= self.total(terms):
            return False
        for name in sorted(terms, key=terms.__getitem__, reverse=True):
            if excess > 0 and self.use(name):
                excess -= terms[name]
        return True
