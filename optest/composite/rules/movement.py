"""Backward rules of the primitives that rearrange, repeat, pad, cut and join."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

from optest.composite.namespace import prim
from optest.composite.rules._shared import placed, unbroadcast, widened_grad, window
from optest.composite.traced import Traced
from optest.ops._arguments import Ints, axes_of, axis_of


@prim.reshape2.composite_backward
def reshape_rule(dout: tuple[Traced, Traced], out: Any, x: Traced, tensor: Any, tensors: Any) -> Any:
    return prim.reshape(dout[0], x.shape), None, None


@prim.transpose2.composite_backward
def transpose_rule(dout: tuple[Traced, Traced], out: Any, x: Traced, *, axis: Ints) -> Any:
    order = axes_of(axis, x.ndim)
    return prim.transpose2(dout[0], axis=[order.index(i) for i in range(x.ndim)])[0]


@prim.expand_v2.composite_backward
def expand_rule(dout: Traced, out: Traced, x: Traced, tensor: Any, tensors: Any) -> Any:
    return unbroadcast(dout, x.shape), None, None


@prim.flip.composite_backward
def flip_rule(dout: Traced, out: Traced, x: Traced, *, axis: Ints) -> Any:
    return prim.flip(dout, axis=axis)


@prim.pad.composite_backward
def pad_rule(dout: Traced, out: Traced, x: Traced, *, paddings: Ints) -> Any:
    return window(dout, tuple(prim.integers(paddings)[::2]), x.shape)


@prim.slice.composite_backward
def slice_rule(
    dout: Traced,
    out: Traced,
    x: Traced,
    starts_tensor: Traced | None,
    ends_tensor: Traced | None,
    starts_list: list[Traced] | None,
    ends_list: list[Traced] | None,
    *,
    axes: Ints,
    starts: Ints,
    ends: Ints,
) -> Any:
    first, last = (
        prim.integers(starts_tensor, starts_list, starts),
        prim.integers(ends_tensor, ends_list, ends),
    )
    spans = [range(size) for size in x.shape]
    for axis, start, end in zip(axes_of(axes, x.ndim), first, last, strict=False):
        spans[axis] = spans[axis][start:end]
    dx = placed(prim.reshape(dout, map(len, spans)), tuple(span.start for span in spans), x.shape)
    return dx, None, None, None, None


@prim.concat.composite_backward
@widened_grad
def concat_rule(dout: Traced, out: Traced, xs: list[Traced], axis_tensor: Traced | None, *, axis: int) -> Any:
    axis = axis_of(prim.integers(axis_tensor, axis), dout.ndim)
    bounds = pairwise(accumulate((x.shape[axis] for x in xs), initial=0))
    return [prim.slice(dout, axes=[axis], starts=[start], ends=[end]) for start, end in bounds], None
