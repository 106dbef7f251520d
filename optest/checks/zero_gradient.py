"""A gradient that is zero on both sides has shown nothing, unless the function is a step function."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from optest.checks.flat import Flat
from optest.core.dtypes import Array
from optest.core.kernel import grad_name
from optest.core.result import Result
from optest.numerics.jitter import finest_level
from optest.numerics.sizes import finite
from optest.numerics.streams import Stream

# A short step changes at most this share of the outputs that a long one does, if there are only jumps.
AT_JUMPS = 0.5
# Far enough to pass a few integers, as a rounding needs.
FAR = 4.0


def without_zero_gradients(
    result: Result, flat: Flat, gradient: Array | None, cotangent: Array, stream: Stream, *, is_defined: bool
) -> Result:
    """Strike from the tallies the inputs whose ``gradient``, that of ``flat``, could hide any factor.

    If ``is_defined``, the gradient is right by definition, whatever forward's slope.
    """
    tallies, gaps = result.tallies, {}
    if not cotangent.any():
        return result
    theirs = {n: [t for t in tallies if t.tensor == grad_name(n) and t.verified] for n in flat.x.names}
    zero = [name for name, own in theirs.items() if own and all(tally.is_zero for tally in own)]
    for name, part in zip(flat.x.names, flat.x.parts, strict=True):
        # Beside other inputs, one whose terms cancel has been tested, like a bias before a batch norm.
        may_cancel = len(zero) < len(theirs)
        if name not in zero or (may_cancel and gradient is not None and finite(gradient[part]).any()):
            continue
        if gap := _gap(flat, name, part, cotangent if is_defined else None, stream, may_cancel):
            gaps[grad_name(name)] = gap
    struck = (t._replace(verified=0, gap=gaps[t.tensor]) if t.tensor in gaps else t for t in tallies)
    return replace(result, tallies=tuple(struck))


def _gap(
    flat: Flat, name: str, part: slice, cotangent: Array | None, stream: Stream, may_cancel: bool
) -> str | None:
    """Slopes elsewhere are backward's for ``cotangent``, if there is one, and otherwise forward's."""
    origin, matters = flat.origin, False
    eps = finest_level(flat.precision)
    for values in _elsewhere(finite(origin.x[part]), stream):
        x = origin.x.copy()
        x[part] = values
        if (point := flat.at(x)) is None:
            continue
        changed = _changes(point.y, origin.y, eps)
        # Terms that cancel still change the outputs' last bits.
        matters |= bool(changed or (may_cancel and _changes(point.y, origin.y)))
        if not changed:
            continue
        if cotangent is not None:
            has_slope = bool(finite(point.vjp(cotangent)[part]).any())
        else:
            x[part] *= 1 + eps * stream.positive(values.size)
            has_slope = (near := flat.value(x)) is not None and _changes(near, point.y) > AT_JUMPS * changed
        if has_slope:
            return (
                f"the gradient of {name} is zero at these inputs, so a wrong factor would pass; "
                "choose inputs where it is not"
            )
    if matters:
        return None
    return (
        f"the outputs do not change with {name}, so zero was compared with zero; "
        "if that is meant, leave it out of inputs_to_check"
    )


def _elsewhere(x: Array, stream: Stream) -> Iterator[Array]:
    """Other values for an input. Whole numbers may be indices, so they are only reordered, or made 0."""
    yield np.roll(x, 1) + stream.positive(x.size) / 2
    yield stream.positive(x.size) / 2
    if (x != np.floor(x)).any():
        yield -x
        yield from (size * stream.signed(x.size) for size in (1, FAR))


def _changes(y: Array, before: Array, share: float = 0) -> int:
    """How many outputs have moved by more than ``share`` of themselves."""
    return int(np.count_nonzero(np.abs(finite(y - before)) > share * np.abs(before)))
