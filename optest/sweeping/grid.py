"""A sweep's cases in words, sorted into rows so that a fault's pattern shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from optest.core.result import GridCell, GridRow
from optest.sweeping.case import WAYS, Case
from optest.sweeping.outcome import Outcome
from optest.sweeping.subject import Space
from optest.sweeping.variations import BY_NAME

# The kinds of row, from the top.
_ORDINARY, _SIZE, _SIZES, _ATTR, _ATTRS, _RANK, _VALUES, _WAY = range(8)
_VARIATION_PLACES = {name: place for place, name in enumerate(BY_NAME)}


class _Row(NamedTuple):
    kind: int
    place: tuple[int, ...]  # among the rows of its kind
    varied: str
    setting: str = ""


@dataclass(frozen=True)
class Grid:
    space: Space
    usual: Case  # it has the sizes at which other things vary
    outcomes: Mapping[Case, Outcome]
    left_out: Mapping[Case, str]  # with the reason

    def rows(self) -> tuple[GridRow, ...]:
        """Each case that the sweep's result counts is in one row."""
        rows: dict[_Row, dict[Case, str]] = defaultdict(dict)
        for case in sorted(self._counted(), key=_order):
            row, label = self._place(case)
            rows[row][case] = label
        return tuple(self._row(row, rows[row]) for row in sorted(rows))

    def _counted(self) -> list[Case]:
        tried = [c for c, o in self.outcomes.items() if o.status in ("passed", "failed", "refused", "raised")]
        return [*tried, *self.left_out]

    def _place(self, case: Case) -> tuple[_Row, str]:
        """Its row, and its label there."""
        attrs = [f"{name}={self.space.attr_text(name, place)}" for name, place in case.attrs if place]
        places, way = tuple(place for _, place in reversed(case.attrs)), WAYS.index(case.way)
        sizes = " \N{MULTIPLICATION SIGN} ".join(str(size) for _, size in case.sizes)
        names = " \N{MULTIPLICATION SIGN} ".join(self.space.sizes)
        unusual = f" at {sizes}" * (case.sizes != self.usual.sizes)
        if case.variation:
            kind, varied = (_RANK, "rank") if case.rank else (_VALUES, "values")
            return _Row(kind, (way, *places), varied, _listed([*attrs, case.way])), case.variation + unusual
        if case.way:
            return _Row(_WAY, (way,), case.way), _listed([sizes, *attrs]) or "ordinary"
        if len(attrs) > 1:
            return _Row(_ATTRS, (), "several attrs"), _listed(attrs) + unusual
        if attrs:
            return _Row(_ATTR, places, attrs[0]), sizes or attrs[0]
        if case == self.space.ordinary:
            return _Row(_ORDINARY, (), "ordinary case", names), sizes or "as given"
        if name := self._varied_sizes.get(case):
            return _Row(_SIZE, (list(self.space.sizes).index(name),), name), str(dict(case.sizes)[name])
        return _Row(_SIZES, (), "several sizes", names), sizes

    @cached_property
    def _varied_sizes(self) -> Mapping[Case, str]:
        """For a case that differs from another in one size alone, that size."""
        sized = [case for case in self.outcomes if case == self.space.ordinary.sized(dict(case.sizes))]
        lines: dict[Case, list[Case]] = defaultdict(list)
        for case, name in product(sized, self.space.sizes):
            lines[_line(case, name)].append(case)
        ages = {line: -place for place, line in enumerate(lines)}
        passing = {line for line in lines if any(self.outcomes[c].status == "passed" for c in lines[line])}
        varied, shown = {}, set[tuple[str, int]]()
        for case in sized[1:]:  # the first is the ordinary one
            # Where lines cross, one with a pass comes first, as its other sizes are not at fault.
            # Then comes the row that still lacks this value.
            choices = [
                (line in passing, size not in shown, ages[line], size)
                for size in case.sizes
                if len(lines[line := _line(case, size[0])]) > 1
            ]
            if choices:
                shown.add(size := max(choices)[-1])
                varied[case] = size[0]
        return varied

    def _row(self, row: _Row, labels: Mapping[Case, str]) -> GridRow:
        cases, setting = list(labels), row.setting
        if row.kind == _SIZE:
            cases.sort(key=lambda case: dict(case.sizes)[row.varied])
            others = (name for name in self.space.sizes if name != row.varied)
            setting = _listed(_span(name, [dict(case.sizes)[name] for case in cases]) for name in others)
        return GridRow(row.varied, setting, tuple(self._cell(case, labels[case]) for case in cases))

    def _cell(self, case: Case, label: str) -> GridCell:
        outcome, words = self.outcomes[case], self.space.words(case) or "the test's own inputs"
        if outcome.status == "passed":
            return GridCell(label, words, "passed")
        if outcome.status == "failed":
            assert outcome.result and outcome.result.failure
            return GridCell(label, words, "failed", outcome.result.failure.summary)
        if outcome.status in ("refused", "raised"):
            return GridCell(label, words, "refused", outcome.detail)
        detail = f" ({outcome.detail})" * bool(outcome.detail)
        return GridCell(label, words, "left out", f"a case {self.left_out[case]}{detail}")


def _order(case: Case) -> tuple[object, ...]:
    return _VARIATION_PLACES.get(case.values, 0), case.rank, case.inputs, case.attrs[::-1], case.sizes


def _line(case: Case, name: str) -> Case:
    """The same for all cases that differ only in that size."""
    return case.sized({name: -1})


def _span(name: str, sizes: list[int]) -> str:
    least, most = min(sizes), max(sizes)
    return f"{name}={least}" if least == most else f"{name} {least} to {most}"


def _listed(parts: Iterable[str]) -> str:
    return ", ".join(filter(None, parts))
