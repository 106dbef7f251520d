"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

from optest.core.dtypes import Array
from optest.core.op import define_op
from optest.ops._arguments import broadcast_shape, require
from optest.ops._math import unbroadcast
from optest.ops._precision import NUMBERS, promoted, widened_grad


@define_op("matmul_v2", ["X", "Y"], dtypes=NUMBERS, ignored_attrs=["alpha"])
@promoted
def matmul_v2(x: Array, y: Array, *, trans_x: bool = False, trans_y: bool = False) -> Any:
    """NumPy's matmul. A 1-d operand is never transposed."""
    return _product(_flipped(x, trans_x), _flipped(y, trans_y))


@matmul_v2.backward
@widened_grad
def matmul_v2_grad(dout: Array, out: Array, x: Array, y: Array, *, trans_x: bool, trans_y: bool) -> Any:
    dx, dy = _product_grad(dout, _flipped(x, trans_x), _flipped(y, trans_y))
    return _flipped(dx, trans_x), _flipped(dy, trans_y)


@define_op("bmm", ["X", "Y"], dtypes=NUMBERS)
@promoted
def bmm(x: Array, y: Array) -> Any:
    """The products of two equally long stacks of matrices."""
    stacks = x.ndim == y.ndim == 3 and len(x) == len(y)
    require(stacks, f"X {x.shape} and Y {y.shape} must be 3-d, with one batch size")
    return _product(x, y)


@bmm.backward
@widened_grad
def bmm_grad(dout: Array, out: Array, x: Array, y: Array) -> Any:
    return _product_grad(dout, x, y)


@define_op("mul", ["X", "Y"], dtypes=NUMBERS)
@promoted
def mul(x: Array, y: Array, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Any:
    """The matrix product, after folding each operand to 2-d at its `num_col_dims`."""
    product = _product(_folded(x, x_num_col_dims, "x"), _folded(y, y_num_col_dims, "y"))
    return product.reshape(x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:])


@mul.backward
@widened_grad
def mul_grad(dout: Array, out: Array, x: Array, y: Array, *, x_num_col_dims: int, y_num_col_dims: int) -> Any:
    dx, dy = _product_grad(dout, _folded(x, x_num_col_dims, "x"), _folded(y, y_num_col_dims, "y"))
    return dx.reshape(x.shape), dy.reshape(y.shape)


def _product(x: Array, y: Array) -> Any:
    fits = x.ndim and y.ndim and x.shape[-1] == y.shape[-min(y.ndim, 2)]
    require(fits, f"cannot multiply X by Y: as matrices they have shapes {x.shape} and {y.shape}")
    broadcast_shape(**{"X's batch": x.shape[:-2], "Y's batch": y.shape[:-2]})
    return x @ y


def _product_grad(dout: Array, x: Array, y: Array) -> tuple[Array, Array]:
    a, b = x[None, :] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    dout = dout.reshape(*broadcast_shape(X=a.shape[:-2], Y=b.shape[:-2]), a.shape[-2], b.shape[-1])
    da, db = dout @ _flipped(b).conj(), _flipped(a).conj() @ dout
    return unbroadcast(da, a.shape).reshape(x.shape), unbroadcast(db, b.shape).reshape(y.shape)


def _flipped(x: Array, flip: bool = True) -> Array:
    return x.swapaxes(-1, -2) if flip and x.ndim > 1 else x


def _folded(x: Array, at: int, name: str) -> Array:
    require(0 < at < x.ndim, f"{name}_num_col_dims is {at}, which does not split shape {x.shape} in two")
    return x.reshape(math.prod(x.shape[:at]), math.prod(x.shape[at:]))
