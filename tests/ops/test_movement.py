"""Ops that move elements, against references that say where each element comes from."""

import itertools
import math

import numpy as np

from tests.ops.table import Case, build, replaced, table_test, tensors


def reshaped(*shape):
    return lambda x, *_: np.array(x.ravel().tolist()).reshape(shape)


def repeated(*shape):
    return lambda x, *_: build(shape, lambda at: x[tuple(np.mod(at[len(shape) - x.ndim :], x.shape))])


def pieces(axis, *bounds):
    return lambda x, *_: [x.take(range(a, b), axis) for a, b in itertools.pairwise(bounds)]


def transpose(x, *, axis):
    letters = "abcd"[: x.ndim]
    return np.einsum(f"{letters}->{''.join(letters[i] for i in axis)}", x)


def flip(x, *, axis):
    for i in axis:
        x = x.take(range(x.shape[i])[::-1], i)
    return x


def concat(xs, tensor, *, axis):
    axis = axis if tensor is None else tensor.item()
    return np.moveaxis(np.array([row for x in xs for row in np.moveaxis(x, axis, 0)]), 0, axis)


def pad(x, *, paddings, pad_value):
    return np.pad(x, np.reshape(paddings, (-1, 2)), constant_values=x.dtype.type(pad_value))


def triangle(x, *, diagonal, lower):
    inside = lambda i, j: j - i <= diagonal if lower else j - i >= diagonal
    return build(x.shape, lambda at: x[at] * inside(*at[-2:]))


def gather(x, index, tensor=None, *, axis=0, dim=0):
    axis = (axis or dim) if tensor is None else tensor.item()
    parts = [np.moveaxis(x, axis, 0)[int(i)] for i in index.flat]
    return np.stack(parts, axis) if index.ndim else parts[0]


def gather_nd(x, index):
    rank = index.ndim - 1
    return build(index.shape[:-1] + x.shape[index.shape[-1] :], lambda at: x[(*index[at[:rank]], *at[rank:])])


def lookup(ids, table, *, padding_idx):
    shape = (*ids.shape, table.shape[1])
    return build(shape, lambda at: table[ids[at[:-1]], at[-1]] * (ids[at[:-1]] != padding_idx))


def scatter(x, ids, updates, *, overwrite):
    x = x.copy()
    x[ids.ravel()] = 0
    for i, row in zip(ids.flat, updates if ids.ndim else [updates], strict=False):
        x[i] = row if overwrite else x[i] + row
    return x


def scatter_add(ref, index, updates):
    return np.array([row + sum(updates[index == i], 0 * row) for i, row in enumerate(ref)])


def put(x, index, value, *, Axis, Reduce, Include_self):
    combine = {
        "assign": lambda terms: terms[-1],
        "add": sum,
        "mul": math.prod,
        "mean": lambda terms: sum(terms) // len(terms) if x.dtype.kind == "i" else sum(terms) / len(terms),
        "amax": max,
        "amin": min,
    }[Reduce]
    landed = {}
    for at in np.ndindex(index.shape):
        place = replaced(at, Axis, index[at] % x.shape[Axis])
        landed.setdefault(place, [x[place]] * Include_self).append(
            value[tuple(np.mod(at, value.shape or 1))[: value.ndim]]
        )
    return build(x.shape, lambda at: combine(landed[at]) if at in landed else x[at])


REFERENCES = {
    "transpose2": transpose,
    "flip": flip,
    "pad": pad,
    "tril_triu": triangle,
    "concat": concat,
    "stack": lambda xs, *, axis: np.moveaxis(np.array(xs), 0, axis),
    "gather": gather,
    "index_select": lambda x, index, *, dim: gather(x, index, dim=dim),
    "gather_nd": gather_nd,
    "take_along_axis": lambda x, index, *, Axis: build(
        index.shape, lambda at: x[replaced(at, Axis, index[at])]
    ),
    "lookup_table_v2": lookup,
    "scatter": scatter,
    "scatter_add": scatter_add,
    "put_along_axis": put,
}

X, THIN = {"X": (2, 3, 4)}, {"X": (3, 1, 4, 1)}
ONE = ("float32",)
INTS = lambda *values: np.array(values, np.int32)
ROWS, PLACES = INTS(2, 0, 2, -1, 2), INTS([0, 2, 1], [0, -1, 1], [0, 2, 3], [1, 0, 1], [3, 0, 1])
PARTS = [("a", (2, 1, 4)), ("b", (2, 3, 4)), ("c", (2, 2, 4))]
PUT = {"Input": (4, 4), "Index": PLACES, "Value": (5, 3)}

CASES = [
    Case("reshape2", "", X, {"shape": [-1, 0, 2]}, reference=reshaped(4, 3, 2)),
    Case("reshape2", "tensor", {**X, "Shape": INTS(6, 4)}, {"shape": [24]}, ONE, reference=reshaped(6, 4)),
    Case(
        "reshape2",
        "tensors",
        {**X, "Shape": INTS(6, 4), "ShapeTensor": tensors("s", 0, -1)},
        {},
        ONE,
        reference=reshaped(2, 12),
    ),
    Case("squeeze2", "", THIN, reference=reshaped(3, 4)),
    Case("squeeze2", "axes", THIN, {"axes": [0, -1]}, ONE, reference=reshaped(3, 1, 4)),
    Case("unsqueeze2", "", X, {"axes": [0, 3, 3]}, reference=reshaped(1, 2, 3, 1, 1, 4)),
    Case(
        "unsqueeze2",
        "tensor",
        {**X, "AxesTensor": INTS(-1)},
        {"axes": [0]},
        ONE,
        reference=reshaped(2, 3, 4, 1),
    ),
    Case(
        "unsqueeze2",
        "tensors",
        {**X, "AxesTensorList": tensors("a", 1, -2)},
        {},
        ONE,
        reference=reshaped(2, 1, 3, 1, 4),
    ),
    Case("transpose2", "", X, {"axis": [1, -1, 0]}),
    Case("flip", "", X, {"axis": [0, -1]}),
    Case("tile", "", {"X": (2, 3)}, {"repeat_times": [2, 3, 2]}, reference=repeated(2, 6, 6)),
    Case(
        "tile",
        "tensor",
        {**X, "RepeatTimes": INTS(2)},
        {"repeat_times": [-1]},
        ONE,
        reference=repeated(2, 3, 8),
    ),
    Case(
        "tile",
        "tensors",
        {**X, "repeat_times_tensor": tensors("r", 2, 1)},
        {},
        ONE,
        reference=repeated(2, 6, 4),
    ),
    Case("expand_v2", "", {"X": (3, 1)}, {"shape": [2, -1, 4]}, reference=repeated(2, 3, 4)),
    Case("expand_v2", "tensor", {"X": (1, 3), "Shape": INTS(4, 3)}, {}, ONE, reference=repeated(4, 3)),
    Case(
        "expand_v2",
        "tensors",
        {"X": (3,), "expand_shapes_tensor": tensors("s", 2, -1)},
        {},
        ONE,
        reference=repeated(2, 3),
    ),
    Case("pad", "", X, {"paddings": [0, 1, 2, 0, 1, 3], "pad_value": 1.5}),
    Case(
        "slice",
        "",
        {"Input": (3, 4, 5)},
        {"axes": [0, -1], "starts": [-2, 1], "ends": [99, -1]},
        reference=lambda x, *_: x[1:, :, 1:4],
    ),
    Case(
        "slice",
        "tensors",
        {"Input": (3, 4, 5), "StartsTensor": INTS(2, 1), "EndsTensorList": tensors("e", 3, 3)},
        {"axes": [1, 2], "starts": [-1, -1], "ends": [-1, -1], "infer_flags": [-1, -1], "decrease_axis": [1]},
        ONE,
        reference=lambda x, *_: x[:, 2, 1:3],
    ),
    Case(
        "slice",
        "to_scalar",
        {"Input": (5,), "StartsTensorList": tensors("s", -2), "EndsTensor": INTS(-1)},
        {"axes": [0], "decrease_axis": [0]},
        ONE,
        reference=lambda x, *_: x[3],
    ),
    Case("tril_triu", "", X),
    Case("tril_triu", "lower", X, {"lower": True, "diagonal": -1}, ONE),
    Case("concat", "", {"X": PARTS}, {"axis": -2}),
    Case("concat", "tensor", {"X": PARTS, "AxisTensor": INTS(1)}, {}, ONE),
    Case("stack", "", {"X": [("a", (2, 4)), ("b", (2, 4)), ("c", (2, 4))]}, {"axis": -2}),
    Case("split", "", X, {"num": 2, "axis": -1}, reference=pieces(2, 0, 2, 4)),
    Case("split", "sections", X, {"sections": [1, -1], "axis": 1}, ONE, reference=pieces(1, 0, 1, 3)),
    Case(
        "split",
        "tensors",
        {**X, "AxisTensor": INTS(2), "SectionsTensorList": tensors("s", -1, 1, 1)},
        {},
        ONE,
        reference=pieces(2, 0, 2, 3, 4),
    ),
    Case("gather", "", {"X": (4, 3), "Index": ROWS}),
    Case("gather", "column", {**X, "Index": ROWS[:, None], "Axis": INTS(-2)}, {}, ONE),
    Case("gather", "scalar", {**X, "Index": np.array(1)}, {"axis": 2}, ONE),
    Case("index_select", "", {**X, "Index": ROWS}, {"dim": -1}),
    Case("gather_nd", "", {**X, "Index": INTS([[1, 2], [0, -1]], [[1, 2], [1, 0]])}),
    Case("gather_nd", "element", {**X, "Index": INTS(1, 2, 3)}, {}, ONE),
    Case("gather_nd", "no_coordinate", {**X, "Index": INTS([], [])}, {}, ONE),
    Case("take_along_axis", "", {"Input": (4, 4), "Index": PLACES}, {"Axis": -2}),
    Case("lookup_table_v2", "", {"Ids": INTS([1, 4, 1], [0, 1, 2]), "W": (5, 3)}),
    Case("lookup_table_v2", "padding", {"Ids": INTS(1, 4, 1, 0), "W": (5, 3)}, {"padding_idx": 1}, ONE),
    Case("scatter", "", {"X": (4, 3), "Ids": ROWS, "Updates": (5, 3)}),
    Case("scatter", "summed", {"X": (4, 3), "Ids": ROWS[:, None], "Updates": (6, 3)}, {"overwrite": False}),
    Case("scatter", "scalar", {"X": (4, 3), "Ids": np.array(1), "Updates": (3,)}, {}, ONE),
    Case("scatter_add", "", {"Ref": (4, 3), "Index": INTS(2, 0, 2), "Updates": (3, 3)}),
    Case("put_along_axis", "", PUT, {"Axis": 0}),
    Case("put_along_axis", "one_value", {**PUT, "Value": ()}, {"Axis": 0, "Reduce": "add"}, ONE),
    Case("put_along_axis", "large_value", {**PUT, "Index": PLACES[:2], "Value": (3, 4)}, {"Axis": -1}, ONE),
    Case("put_along_axis", "complex", PUT, {"Axis": 0, "Reduce": "mul"}, ("complex128",)),
    *(
        Case(
            "put_along_axis",
            f"{mode}_{own}",
            PUT,
            {"Axis": 0, "Reduce": mode, "Include_self": own},
            ("float64", "float16", "int32"),
        )
        for mode in ("add", "mul", "mean", "amax", "amin")
        for own in (True, False)
    ),
]

TestTable = table_test(__name__, CASES, REFERENCES)
