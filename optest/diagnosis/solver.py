"""Whether a kernel is an iterative solver that stops early, by watching the variables of its Python loops."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from math import ceil, log10
from types import FrameType
from typing import Any

import numpy as np

from optest.backends.detect import adapter_of_tensor
from optest.checks.evidence import WrongFormula
from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.core.fatal import tolerated
from optest.numerics.sizes import norm, subsample

# A larger relative error than this is not put down to a stopping rule. The advice leaves this much room.
MOST_ERROR, ROOM = 0.05, 4
# An iterate converges if so many steps in a row shrink, the last to this share of itself and of the largest.
SHRINKING, SETTLED = 3, 0.05
# It has stopped early only if its last step is at least this share of the error.
OF_ERROR = 1e-4
# Watching ends after this many lines, and keeps this many values of a variable.
MOST_LINES, MOST_KEPT = 200_000, 64
# Their loops are not the kernel's.
LIBRARIES = frozenset(("optest", "numpy", "torch", "jax", "paddle", "triton", *sys.stdlib_module_names))


def solver_advice(evidence: WrongFormula) -> str | None:
    if not 0 < evidence.error < MOST_ERROR:
        return None
    watch, flat = _Watch(), evidence.flat

    def both_passes() -> None:
        if point := flat.at(flat.origin.x):
            point.vjp(evidence.at.cotangent)

    watch.run(both_passes)
    steps = (step for values in watch.values.values() if (step := _last_step(values)))
    if not (watch.has_compiled_loop or any(step >= OF_ERROR * evidence.error for step in steps)):
        return None
    enough = 10.0 ** ceil(log10(ROOM * evidence.error))
    return (
        "The kernel is an iterative solver, and only as right as its stopping rule. Tighten that first; "
        f"if it must stay, pass max_relative_error={enough:.0e}."
    )


class _Watch:
    """Notes a frame's floating variables whenever its code jumps back, as a loop does."""

    def __init__(self) -> None:
        self.values: dict[tuple[FrameType, int, str], list[Array]] = defaultdict(list)
        self.has_compiled_loop = False  # JAX's, which runs until a condition holds
        self._lines = 0

    def run(self, function: Callable[[], None]) -> None:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            function()
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if _package(frame) in LIBRARIES or self._lines > MOST_LINES:
            return None
        last = -1

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            self._lines += 1
            if event == "line" and frame.f_lasti < last:
                with tolerated():
                    self._note(frame)
            last = frame.f_lasti
            return on_line if self._lines <= MOST_LINES else None

        self.has_compiled_loop |= "while_loop" in frame.f_code.co_names
        return on_line

    def _note(self, frame: FrameType) -> None:
        for name, value in frame.f_locals.items():
            adapter = None if isinstance(value, float | int | np.ndarray) else adapter_of_tensor(value)
            array = adapter.to_numpy(value) if adapter else value
            if isinstance(array, float | np.generic | np.ndarray) and dtypes.is_floating(
                np.asarray(array).dtype
            ):
                kept = self.values[frame, frame.f_lineno, name]
                kept.append(doubled(subsample(np.ravel(array))).view(np.float64))
                del kept[1:-MOST_KEPT]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _last_step(values: list[Array]) -> float:
    """Relative to the iterate, if that converges, and otherwise 0."""
    if len(values) <= SHRINKING or len({value.size for value in values}) > 1:
        return 0.0
    steps = [norm(after - before) for before, after in pairwise(values)]
    size, last = norm(values[-1]), steps[-SHRINKING:]
    # Conjugate gradients may take a longer step now and then, so each is held against the largest.
    shrinks = all(0 < step < max(steps) for step in last[1:]) and last[-1] < last[0]
    return last[-1] / size if shrinks and last[-1] < SETTLED * min(size, max(steps)) else 0.0
