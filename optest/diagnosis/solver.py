"""Whether a kernel is an iterative solver that stops early, by watching the variables of its Python loops."""

from __future__ import annotations

import ast
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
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

# A larger relative error than this is not put down to a stopping rule.
MOST_ERROR = 0.5
# The advice names a tolerance of at least ROOM times the error, unless that is above LOOSEST.
ROOM, LOOSEST = 4, 0.1
# An iterate converges if its last SHRINKING steps shrink, to below SETTLED times both its own size and its
# largest step.
SHRINKING, SETTLED = 3, 0.05
# It has stopped early only if its distance from the limit is at least this share of the gradient's error.
OF_ERROR = 1e-3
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
    if watch.has_compiled_loop and (jax := sys.modules.get("jax")):
        with jax.disable_jit():  # which makes it a Python loop, and a long scan slow
            watch.run(both_passes)
    if not any(_distance_left(values) >= OF_ERROR * evidence.error for values in watch.values.values()):
        return None
    enough = 10.0 ** ceil(log10(ROOM * evidence.error))
    instead = f"; if it must stay, pass max_relative_error={enough:.0e}" * (enough <= LOOSEST)
    return (
        "The kernel is an iterative solver, and only as right as its stopping rule. "
        f"Tighten that first{instead}."
    )


class _Watch:
    """Notes a frame's floating variables after each round of a loop or of a recursion."""

    def __init__(self) -> None:
        self.values: dict[tuple[FrameType, int, str], list[Array]] = defaultdict(list)
        self.has_compiled_loop = False  # JAX's while_loop
        self._lines = 0

    def run(self, function: Callable[[], None]) -> None:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            function()
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        is_compiled_loop = frame.f_code.co_name == "while_loop"
        if (_package(frame) in LIBRARIES and not is_compiled_loop) or self._lines > MOST_LINES:
            return None
        self.has_compiled_loop |= is_compiled_loop
        outermost, last, line, loop = frame, -1, 0, 0
        while outermost.f_back and outermost.f_back.f_code is frame.f_code:
            outermost = outermost.f_back
        if outermost is not frame:
            self._note(frame, outermost, 0)

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last, line, loop
            self._lines += 1
            if jumped := event == "line" and (frame.f_lasti < last or frame.f_lineno == line):
                loop = 0 if _walks_over_data(frame.f_code.co_filename, frame.f_lineno) else frame.f_lineno
            # The last round does not jump back.
            if loop and (jumped or event == "return"):
                self._note(frame, frame, loop)
            last, line = frame.f_lasti, frame.f_lineno
            return on_line if self._lines <= MOST_LINES else None

        return on_line

    def _note(self, frame: FrameType, owner: FrameType, loop: int) -> None:
        with tolerated():
            for name, array in _floating(frame.f_locals.items()):
                kept = self.values[owner, loop, name]
                new = doubled(subsample(np.ravel(array))).view(np.float64)
                if not (kept and np.array_equal(kept[-1], new)):
                    kept.append(new.copy())
                    del kept[1:-MOST_KEPT]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _floating(variables: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Array]]:
    """Also those in a tuple, as the state of a ``while_loop`` is."""
    for name, value in variables:
        if isinstance(value, tuple):
            yield from ((f"{name}[{index}]", array) for index, array in _floating(enumerate(value)))
            continue
        adapter = None if isinstance(value, float | int | np.ndarray) else adapter_of_tensor(value)
        with tolerated():  # a tracer has no values
            array = adapter.to_numpy(value) if adapter else value
            has_dtype = isinstance(array, float | np.generic | np.ndarray)
            if has_dtype and dtypes.is_floating(np.result_type(array)):
                yield name, np.asarray(array)


@lru_cache(maxsize=256)
def _walks_over_data(filename: str, line: int) -> bool:
    """Whether the loop uses its items and takes them all, as a running mean does, which settles too."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
    except SyntaxError:
        return False
    loop = next((node for node in nodes if isinstance(node, ast.For) and node.lineno == line), None)
    if loop is None:
        return False
    items = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    body = [node for statement in loop.body for node in ast.walk(statement)]
    stops = any(isinstance(node, ast.Break | ast.Return) for node in body)
    return not stops and any(isinstance(node, ast.Name) and node.id in items for node in body)


def _distance_left(values: list[Array]) -> float:
    """The geometric series that starts at the last step, relative to the iterate; 0 unless that converges."""
    if len(values) < SHRINKING or len({value.size for value in values}) > 1:
        return 0.0
    steps = [norm(after - before) for before, after in pairwise(values)]
    size, last = norm(values[-1]), steps[-SHRINKING:]
    # Conjugate gradients may take a longer step now and then, so each is held against the largest.
    shrinks = all(0 < step < max(steps) for step in last[1:]) and last[-1] < last[0]
    # Newton's method may be done after steps that shrink less than that, but at a rising rate.
    settled = last[-1] < SETTLED * max(steps) or (
        len(steps) <= SHRINKING and last[-1] < SETTLED**0.5 * last[0]
    )
    if not (shrinks and settled and last[-1] < SETTLED * size):
        return 0.0
    rate = float((last[-1] / last[0]) ** (1 / (len(last) - 1)))
    return last[-1] / size / max(1 - rate, np.finfo(float).eps.item())
