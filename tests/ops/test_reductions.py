"""Reductions, scans, searches and matrix products, against loops over Python numbers."""

import itertools
import math

import numpy as np

from tests.ops.table import Case, Random, build, positive, replaced, table_test


def reduced(function, x, axes, keep):
    axes = [axis % max(x.ndim, 1) for axis in np.ravel(axes)] or range(x.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    part = lambda index: x[(*(slice(None) if axis in axes else i for axis, i in enumerate(index)), ...)]
    result = build(shape, lambda index: function(part(index).ravel().tolist()))
    return result if keep else result.reshape([n for axis, n in enumerate(shape) if axis not in axes])


def reduction(function):
    return lambda x, *, dim, keep_dim, reduce_all: reduced(function, x, [] if reduce_all else dim, keep_dim)


def mean(values):
    quotient = sum(values) / len(values)
    return int(quotient) if isinstance(values[0], int) else quotient


def logsumexp(values):
    return np.logaddexp.reduce(values)


def log_softmax(x, *, axis):
    x = x - reduced(max, x, axis, True)
    return x - reduced(logsumexp, x, axis, True)


def scanned(function, x, axis, exclusive, reverse):
    def element(index):
        line, i = x[replaced(index, axis, slice(None))].tolist(), index[axis]
        return function(line[i + exclusive :] if reverse else line[: i + 1 - exclusive])

    return build(x.shape, element)


def cumsum(x, *, axis, flatten, exclusive, reverse):
    return scanned(sum, x.ravel() if flatten else x, 0 if flatten else axis, exclusive, reverse)


def top_k(x, tensor, *, k, axis, largest):
    def ranked(index):
        line = x[replaced(index, axis, slice(None))].tolist()
        return sorted(range(len(line)), key=line.__getitem__, reverse=largest)[index[axis]]

    order = build(replaced(x.shape, axis, k if tensor is None else tensor.item()), ranked)
    return np.take_along_axis(x, order, axis), order


def arg_max(x, *, axis, keepdims, flatten):
    return reduced(lambda values: values.index(max(values)), x, [] if flatten else axis, keepdims)


def matmul(x, y, *, trans_x=False, trans_y=False):
    left = "k" if x.ndim == 1 else "...ki" if trans_x else "...ik"
    right = "k" if y.ndim == 1 else "...jk" if trans_y else "...kj"
    return np.einsum(f"{left},{right}->...{'i' * (x.ndim > 1)}{'j' * (y.ndim > 1)}", x, y)


def mul(x, y, *, x_num_col_dims, y_num_col_dims):
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    element = lambda at: sum(x[at[: len(rows)]].ravel() * y[(..., *at[len(rows) :])].ravel())
    return build(rows + columns, element)


REFERENCES = {
    "reduce_sum": reduction(sum),
    "reduce_mean": reduction(mean),
    "reduce_max": reduction(max),
    "reduce_min": reduction(min),
    "reduce_prod": reduction(math.prod),
    "mean": lambda x: reduced(mean, x, [], False),
    "logsumexp": lambda x, *, axis, keepdim, reduce_all: reduced(
        logsumexp, x, [] if reduce_all else axis, keepdim
    ),
    "softmax": lambda x, *, axis: np.exp(log_softmax(x, axis=axis)),
    "log_softmax": log_softmax,
    "cumsum": cumsum,
    "cumprod": lambda x, *, dim, exclusive, reverse: scanned(math.prod, x, dim, exclusive, reverse),
    "top_k_v2": top_k,
    "arg_max": arg_max,
    "matmul_v2": matmul,
    "bmm": lambda x, y: matmul(x, y),
    "mul": mul,
}

REDUCTIONS = [f"reduce_{name}" for name in ("sum", "mean", "max", "min", "prod")]
X = {"X": (3, 4, 5)}
DIRECTIONS = [{"exclusive": e, "reverse": r} for e, r in itertools.product((False, True), repeat=2)][1:]

CASES = [
    *(Case(op, "", X) for op in REDUCTIONS),
    *(Case(op, "kept", {"X": (2, 4, 3)}, {"dim": [-1, 0], "keep_dim": True}) for op in REDUCTIONS),
    *(
        Case(op, "all", {"X": positive(2, 3)}, {"dim": [1], "reduce_all": True}, ("float32",))
        for op in REDUCTIONS
    ),
    *(Case(op, "no_dim", {"X": (2, 3)}, {"dim": [], "keep_dim": True}, ("float32",)) for op in REDUCTIONS),
    Case("reduce_sum", "out_dtype", X, {"dim": [1], "in_dtype": 5, "out_dtype": 6}, ("float32", "int32")),
    Case("mean", "", X),
    Case("logsumexp", "", X, {"axis": [0, -1]}),
    Case("logsumexp", "all", X, {"keepdim": True}),
    *(Case(op, "", X) for op in ("softmax", "log_softmax", "cumsum", "cumprod")),
    *(Case(op, "axis", X, {"axis": -2}) for op in ("softmax", "log_softmax")),
    *(Case("cumsum", f"direction{i}", X, {"axis": 1, **attrs}) for i, attrs in enumerate(DIRECTIONS)),
    *(Case("cumprod", f"direction{i}", X, {"dim": -2, **attrs}) for i, attrs in enumerate(DIRECTIONS)),
    Case("cumsum", "flatten", X, {"flatten": True, "axis": 1, "reverse": True}),
    Case("cumprod", "long", {"X": Random((2, 37), 0.8, 1.2)}),
    Case("top_k_v2", "", X, {"k": 3}),
    Case("top_k_v2", "smallest", {**X, "K": np.array([2], np.int32)}, {"k": -1, "axis": 0, "largest": False}),
    Case("arg_max", "", X, {"axis": 1}),
    Case("arg_max", "flatten", X, {"axis": 0, "flatten": True, "keepdims": True, "dtype": 2}),
    Case("matmul_v2", "", {"X": (2, 1, 3, 4), "Y": (3, 4, 5)}),
    Case("matmul_v2", "transposed", {"X": (4, 3), "Y": (2, 5, 4)}, {"trans_x": True, "trans_y": True}),
    Case("matmul_v2", "vector_left", {"X": (4,), "Y": (2, 5, 4)}, {"trans_x": True, "trans_y": True}),
    Case("matmul_v2", "vector_right", {"X": (2, 4, 3), "Y": (4,)}, {"trans_x": True, "trans_y": True}),
    Case("matmul_v2", "vectors", {"X": (4,), "Y": (4,)}, dtypes=("float32", "complex128")),
    Case("bmm", "", {"X": (2, 3, 4), "Y": (2, 4, 5)}),
    Case("mul", "", {"X": (3, 2, 2), "Y": (4, 5)}),
    Case("mul", "folded", {"X": (2, 3, 6), "Y": (3, 2, 2, 2)}, {"x_num_col_dims": 2, "y_num_col_dims": 2}),
]

TestTable = table_test(__name__, CASES, REFERENCES)
