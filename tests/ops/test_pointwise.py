"""Functions of one array and of several, element by element, against Python's own arithmetic."""

import cmath
import math

import numpy as np

from optest.core.dtypes import as_dtype
from optest.ops._arguments import DTYPE_CODES
from tests.ops.table import Case, Random, each, positive, table_test

WIDE = Random((5, 7), -8, 8)


def analytic(name):
    return lambda v: getattr(cmath if isinstance(v, complex) else math, name)(v)


def unary(function):
    return lambda x: each(function)(x)


def sigmoid(v):
    return (1 + math.tanh(v / 2)) / 2 if v > 0 else math.exp(v) / (1 + math.exp(v))


def softrelu(v):
    return v + softrelu(-v) if v > 0 else math.log1p(math.exp(v))


def gelu(v, approximate):
    if approximate:
        return v * sigmoid(2 * math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))
    return v * math.erfc(-v / math.sqrt(2)) / 2


def given(tensor, attr, x):
    value = attr if tensor is None else tensor.item()
    return int(value) if x.dtype.kind in "iu" else value


def scale(x, scale_tensor, bias_tensor, *, scale, bias, bias_after_scale):
    a, b = given(scale_tensor, scale, x), given(bias_tensor, bias, x)
    return each(lambda v: a * v + (b if bias_after_scale else a * b))(x)


def clip(x, low, high, *, min, max):
    return each(lambda v: sorted([given(low, min, x), v, given(high, max, x)])[1])(x)


def swiglu(x, y):
    x, y = (x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]) if y is None else (x, y)
    return each(lambda a, b: a * sigmoid(a) * b)(x, y)


def binary(function):
    def reference(x, y, *, axis):
        if axis != -1:
            rank = max(x.ndim, y.ndim)
            x, y = (a if a.ndim == rank else a[(..., *[None] * (rank - axis - a.ndim))] for a in (x, y))
        return each(function)(x, y).astype(x.dtype)

    return reference


def power(a, b):
    return int(a**b) if isinstance(a, int) else (np.asarray(a) ** b).item()


def cast(x, *, out_dtype):
    dtype = as_dtype(DTYPE_CODES[out_dtype])
    return each({"b": bool, "i": int, "c": complex}.get(dtype.kind, lambda v: v.real))(x)


REFERENCES = {
    **{name: unary(analytic(name)) for name in ("sin", "cos", "tanh")},
    "abs": unary(abs),
    "exp": lambda x: np.e ** (1.0 * x),
    "log": lambda x: np.log2(1.0 * x) * math.log(2),
    "sqrt": lambda x: (1.0 * x) ** 0.5,
    "rsqrt": lambda x: (1.0 * x) ** -0.5,
    "square": unary(lambda v: v * v),
    "reciprocal": lambda x: (1.0 * x) ** -1,
    "pow": lambda x, tensor, *, factor: each(lambda v: power(v, given(tensor, factor, x)))(x),
    "scale": scale,
    "clip": clip,
    "sigmoid": unary(sigmoid),
    "relu": unary(lambda v: max(v, 0)),
    "relu6": unary(lambda v: min(max(v, 0), 6)),
    "leaky_relu": lambda x, *, alpha: each(lambda v: max(v, 0) + alpha * min(v, 0))(x),
    "elu": lambda x, *, alpha: each(lambda v: max(v, 0) + alpha * math.expm1(min(v, 0)))(x),
    "gelu": lambda x, *, approximate: each(lambda v: gelu(v, approximate))(x),
    "silu": unary(lambda v: v * sigmoid(v)),
    "swish": unary(lambda v: v * sigmoid(v)),
    "swiglu": swiglu,
    "softplus": lambda x, *, beta, threshold: each(
        lambda v: v if beta * v > threshold else softrelu(beta * v) / beta
    )(x),
    "softrelu": unary(softrelu),
    "hard_sigmoid": lambda x, *, slope, offset: each(lambda v: min(max(slope * v + offset, 0), 1))(x),
    "hard_swish": unary(lambda v: 0 if v < -3 else v if v > 3 else v * (v + 3) / 6),
    "elementwise_add": binary(lambda a, b: a + b),
    "elementwise_sub": binary(lambda a, b: a - b),
    "elementwise_mul": binary(lambda a, b: a * b),
    "elementwise_div": binary(lambda a, b: int(a / b) if isinstance(a, int) else np.divide(a, b)),
    "elementwise_max": binary(max),
    "elementwise_min": binary(min),
    "elementwise_pow": binary(power),
    "equal": lambda x, y: each(lambda a, b: a == b)(x, y),
    "rowwise_add": lambda x, b: np.array([row + b for row in x]),
    "sum": lambda xs: each(lambda *values: sum(values))(*xs),
    "where": lambda condition, x, y: each(lambda c, a, b: a if c else b)(condition, x, y),
    "cast": cast,
}

ACTIVATIONS = "sigmoid relu relu6 leaky_relu elu gelu silu swish softplus softrelu hard_sigmoid hard_swish"
BINARY = [f"elementwise_{name}" for name in ("add", "sub", "mul", "max", "min")]
FLOAT32 = lambda *values: np.array(values, np.float32)

CASES = [
    *(Case(op, "", {"X": (5, 7)}) for op in ("abs", "exp", "square", "sin", "cos", "tanh")),
    *(Case(op, "", {"X": positive(5, 7)}) for op in ("log", "sqrt", "rsqrt", "reciprocal")),
    *(Case(op, "", {"X": WIDE}) for op in ACTIVATIONS.split()),
    Case("gelu", "tanh_form", {"X": WIDE}, {"approximate": True}),
    Case("leaky_relu", "steep", {"X": WIDE}, {"alpha": 1.5}),
    Case("elu", "alpha", {"X": WIDE}, {"alpha": 0.3, "scale": 9.0}),
    Case("softplus", "beta", {"X": WIDE}, {"beta": 4.0, "threshold": 25.0}),
    Case("hard_sigmoid", "attrs", {"X": WIDE}, {"slope": 0.125, "offset": 0.25}),
    Case("swiglu", "", {"x": (4, 6), "y": (4, 6)}),
    Case("swiglu", "halves", {"x": (4, 6)}),
    Case("swiglu", "broadcast", {"x": (4, 1), "y": (3, 1, 6)}),
    Case("pow", "", {"X": (5, 7)}, {"factor": 3}),
    Case("pow", "fraction", {"X": positive(5, 7)}, {"factor": 1.7}),
    Case("pow", "negative", {"X": (5, 7)}, {"factor": -1}, ("float32", "int32")),
    Case("pow", "tensor", {"X": positive(5, 7), "FactorTensor": FLOAT32(2.5)}, also=("FactorTensor",)),
    Case("scale", "", {"X": (5, 7)}, {"scale": 2.3, "bias": 1.6}),
    *(
        Case(
            "scale",
            f"tensors_{after}",
            {"X": (5, 7), "ScaleTensor": FLOAT32(-2.5), "BiasTensor": FLOAT32(1.5)},
            {"bias_after_scale": after},
            ("float64", "float16", "int16", "complex64"),
            also=("ScaleTensor", "BiasTensor"),
        )
        for after in (True, False)
    ),
    Case("clip", "", {"X": (5, 7)}, {"min": -1.25, "max": 1.5}),
    Case(
        "clip",
        "tensors",
        {"X": (5, 7), "Min": FLOAT32(-1), "Max": FLOAT32(0.5)},
        {"min": 0, "max": 0},
        also=("Min", "Max"),
    ),
    *(Case(op, "", {"X": (3, 1, 4), "Y": (5, 4)}) for op in BINARY),
    *(Case(op, "axis", {"X": (2, 3, 4), "Y": (3,)}, {"axis": 1}) for op in BINARY),
    *(Case(op, "short_x", {"X": (2, 3), "Y": (2, 3, 4)}, {"axis": 0}, ("float32",)) for op in BINARY),
    Case("elementwise_div", "", {"X": (3, 1, 4), "Y": positive(5, 4)}),
    Case(
        "elementwise_div",
        "axis",
        {"X": (2, 3, 4), "Y": Random((3,), -2, -0.5)},
        {"axis": 1},
        ("float64", "int32"),
    ),
    Case("elementwise_pow", "", {"X": positive(3, 1, 4), "Y": (5, 4)}),
    Case("elementwise_pow", "axis", {"X": positive(2, 3, 4), "Y": (3,)}, {"axis": 1}),
    Case("elementwise_mul", "mixed", {"X": (3, 4), "Y": Random((4,), dtype="float32")}, dtypes=("float16",)),
    Case("equal", "", {"X": Random((6, 1), 1, 1), "Y": Random((1, 5), 1, 1)}),
    Case("equal", "some", {"X": (6, 5), "Y": (5,)}, dtypes=("int32", "bool", "bfloat16")),
    Case("rowwise_add", "", {"X": (5, 4), "b": (4,)}),
    Case("sum", "", {"X": [("a", (3, 4)), ("b", (3, 4)), ("c", (3, 4))]}),
    Case("where", "", {"Condition": np.eye(4, 5, dtype=bool), "X": (3, 4, 5), "Y": (4, 1)}),
    Case("cast", "", {"X": (4, 5)}, {"in_dtype": -1, "out_dtype": 6}),
    *(
        Case("cast", DTYPE_CODES[code], {"X": (4, 5)}, {"in_dtype": 6, "out_dtype": code}, ("float64",))
        for code in (5, 24)
    ),
]

TestTable = table_test(__name__, CASES, REFERENCES)
