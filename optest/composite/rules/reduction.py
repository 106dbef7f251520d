"""Rules of reductions and running sums."""

from __future__ import annotations

import math
from typing import Any

from optest.composite.namespace import prim
from optest.composite.rules._shared import at, kept, total, widened_grad
from optest.composite.traced import Traced
from optest.core.dtypes import FLOAT64, is_floating
from optest.core.op import Op
from optest.ops._arguments import Ints, Shape, reduced_axes
from optest.ops.reduction import reduce_mean


@reduce_mean.composite
def reduce_mean_rule(x: Traced, *, dim: Ints, keep_dim: bool, reduce_all: bool) -> Any:
    axes = reduced_axes(dim, x.ndim, reduce_all)
    # The sum may overflow a dtype that holds the mean.
    wide = at(x, FLOAT64) if is_floating(x.dtype) else prim.astype(x, f"{x.dtype.kind}8")
    sums = prim.reduce_sum(wide, dim=axes, keep_dim=keep_dim)
    return prim.astype(prim.elementwise_div(sums, math.prod(x.shape[axis] for axis in axes)), x.dtype)


@prim.reduce_sum.composite_backward
@widened_grad
def reduce_sum_rule(dout: Traced, out: Traced, x: Traced, *, dim: Ints, reduce_all: bool) -> Any:
    return prim.expand_v2(kept(dout, x, reduced_axes(dim, x.ndim, reduce_all)), shape=x.shape)


@prim.reduce_max.composite_backward
@widened_grad
def reduce_max_rule(dout: Traced, out: Traced, x: Traced, *, dim: Ints, reduce_all: bool) -> Any:
    return _to_winners(prim.reduce_max, dout, x, reduced_axes(dim, x.ndim, reduce_all))


@prim.reduce_min.composite_backward
@widened_grad
def reduce_min_rule(dout: Traced, out: Traced, x: Traced, *, dim: Ints, reduce_all: bool) -> Any:
    return _to_winners(prim.reduce_min, dout, x, reduced_axes(dim, x.ndim, reduce_all))


def _to_winners(best: Op, dout: Traced, x: Traced, axes: Shape) -> Any:
    """Ties share the gradient."""
    wins = prim.equal(x, best(x, dim=axes, keep_dim=True))
    return prim.where(wins, kept(dout, x, axes) / total(prim.astype(wins, "int64"), axes), 0)


@prim.cumsum.composite_backward
def cumsum_rule(
    dout: Traced, out: Traced, x: Traced, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Any:
    sums = prim.cumsum(dout, axis=axis, flatten=flatten, exclusive=exclusive, reverse=not reverse)
    return prim.reshape(sums, x.shape)
