"""One point of a sweep, in words and as the text that replays it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args
from urllib.parse import parse_qsl, urlencode

Sizes: TypeAlias = Mapping[str, int]
# How the kernel is called, if not once and plainly.
Way: TypeAlias = Literal[
    "", "forward mode", "vmap", "two backwards", "interleaved calls", "after a larger call"
]
# Shapes that no size gives. A column is only tried to learn whether the kernel broadcasts at all.
Rank: TypeAlias = Literal["", "a leading axis", "a full shape", "a column shape"]

WAYS: tuple[Way, ...] = get_args(Way)
RANKS: tuple[Rank, ...] = get_args(Rank)


@dataclass(frozen=True)
class Case:
    sizes: tuple[tuple[str, int], ...] = ()
    attrs: tuple[tuple[str, int], ...] = ()  # each one's place in its list of values
    rank: Rank = ""
    values: str = ""  # the name of a variation
    inputs: tuple[str, ...] = ()  # those that ``rank`` or ``values`` changes
    way: Way = ""

    def sized(self, sizes: Sizes) -> Case:
        return replace(self, sizes=tuple({**dict(self.sizes), **sizes}.items()))

    def chosen(self, attrs: Mapping[str, int]) -> Case:
        return replace(self, attrs=tuple({**dict(self.attrs), **attrs}.items()))

    @property
    def plain(self) -> Case:
        """With its sizes and attrs alone."""
        return Case(self.sizes, self.attrs)

    @property
    def is_empty(self) -> bool:
        return any(size == 0 for _, size in self.sizes)

    @property
    def variation(self) -> str:
        """Such as "ties in x". Empty if the data is ordinary."""
        return (self.rank or self.values) and f"{self.rank or self.values} in {', '.join(self.inputs)}"

    def token(self, sweep: str) -> str:
        """``sweep`` tells the sweeps of one test apart."""
        fields = [("sweep", sweep), *((f"size.{n}", str(size)) for n, size in self.sizes)]
        fields += [(f"attr.{name}", str(place)) for name, place in self.attrs if place]
        fields += [("rank", self.rank), ("values", self.values), *(("in", name) for name in self.inputs)]
        return urlencode([(key, text) for key, text in (*fields, ("way", self.way)) if text], safe="[]")

    def replayed(self, token: str, sweep: str) -> Case | None:
        """The case that ``token`` names, if this is the ordinary one. None if it is another sweep's."""
        pairs = parse_qsl(token)
        if "sweep" not in (fields := dict(pairs)):
            raise ValueError(
                f"OPTEST_CASE must be copied from a failure's last line, and cannot be {token!r}"
            )
        if fields["sweep"] != sweep:
            return None
        try:
            return Case(
                tuple((name, int(fields.get(f"size.{name}", size))) for name, size in self.sizes),
                tuple((name, int(fields.get(f"attr.{name}", 0))) for name, _ in self.attrs),
                RANKS[RANKS.index(fields.get("rank", ""))],
                fields.get("values", ""),
                tuple(name for key, name in pairs if key == "in"),
                WAYS[WAYS.index(fields.get("way", ""))],
            )
        except ValueError:
            raise ValueError(f"OPTEST_CASE names no case of this sweep: {token!r}") from None
