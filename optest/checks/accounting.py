"""Derives the status and the resolution of a pass from the tallies of what its comparisons verified."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import isfinite

from optest.core.kernel import grad_name
from optest.core.result import Result, Tally, extended

NO_FINITE_OUTPUT = "no output is finite, so nothing was compared"
EMPTY_ARRAYS = "the arrays are empty, so only the contract was checked"
# Each is part of a weakness that is the kernel's whatever its data, and by which a sweep knows that one.
ONLY_AS_ACCURATE = "only as accurate as"
ONLY_THANKS_TO = "passes only thanks to"
NARROWER_OUTPUT = "narrower than the inputs"


def accounted(result: Result) -> Result:
    """``result`` with its resolution, and a weakness for whatever it names and has not verified."""
    if result.failure:
        return result
    result = extended(result, weaknesses=[tally.gap for tally in result.tallies])
    gradients = [grad_name(name) for name in result.inputs]
    named = [*(result.outputs if result.check in ("output", "reference") else ()), *gradients]
    verified, empty = result.verified, {tally.tensor for tally in result.tallies if not tally.size}
    # A comparison that leaves something out says why. This is for one that was never made.
    missing = [name for name in named if not verified.get(name) and name not in empty]
    if not result.weaknesses and (missing or not any(verified.get(name) for name in named)):
        result = extended(
            result, weaknesses=["nothing was compared" + f" for {', '.join(missing)}" * bool(missing)]
        )
    if result.check == "output":
        return result
    # A tensor that is zero has no relative error. If all are, what is left is the figure of the method.
    figures = [figure for name in named for figure in _resolution(result.tallies, name, is_zero=False)]
    figures = figures or [
        f for n in named for f in _resolution(result.tallies, n, is_zero=True) if isfinite(f[0])
    ]
    if not figures:
        return result
    uniform, element = map(max, zip(*figures, strict=True))
    return replace(result, resolution=max(uniform, element), uniform_resolution=uniform)


def _resolution(tallies: tuple[Tally, ...], tensor: str, is_zero: bool) -> Iterator[tuple[float, float]]:
    """For a uniform error, and for one in a single element.

    An error may lie in the formula, where only an independent comparison sees it, or in the shipped dtype
    alone. So each figure is the coarser of the best of both kinds.
    """
    own = [
        tally for tally in tallies if tally.tensor == tensor and tally.verified and tally.is_zero == is_zero
    ]
    kinds = [t for t in own if t.is_independent], [t for t in own if t.is_shipped]
    if kinds[0]:
        best = [(min(t.uniform for t in kind), min(t.element for t in kind)) for kind in kinds if kind]
        yield max(uniform for uniform, _ in best), max(element for _, element in best)
