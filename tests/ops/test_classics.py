"""Tests that used to need a loose tolerance or a skip pass at the defaults, at their original sizes."""

import numpy as np
from parameterized import parameterized

from tests.ops.table import StrictTest
from tests.support.markers import slow

FLOATS = ["float64", "float32", "float16", "bfloat16"]


def uniform(*shape, low=0.1, high=1.0):
    return np.random.uniform(low, high, shape).astype(np.float32)


@slow
class TestClassics(StrictTest):
    def check(self, op, inputs, reference, checked=("X",), output="Out", **options):
        self.op_type, self.inputs, self.reference = op, inputs, reference
        self.check_output()
        self.check_grad(checked, output, **options)

    def test_rowwise_add(self):
        self.check("rowwise_add", {"X": uniform(5, 10), "b": uniform(10)}, lambda x, b: x + b, ["X", "b"])

    @parameterized.expand(["Y", "Out"])
    def test_sigmoid(self, output):
        self.check("sigmoid", {"X": uniform(11, 17)}, lambda x: 1 / (1 + np.exp(-x)), output=output)

    @parameterized.expand(["Y", "Out"])
    def test_softmax(self, output):
        reference = lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)
        self.check("softmax", {"X": uniform(10, 10)}, reference, output=output)

    def test_mul(self):
        self.check("mul", {"X": uniform(32, 84), "Y": uniform(84, 100)}, lambda x, y: x.dot(y), ["X", "Y"])

    @parameterized.expand(["int32", "float32"])
    def test_onehot_cross_entropy(self, label_dtype):
        label = np.random.randint(0, 10, 30)
        inputs = {"X": uniform(30, 10), "label": label.astype(label_dtype)}
        self.check("onehot_cross_entropy", inputs, lambda x, _: -np.log(x[range(30), label]), output="Y")

    def test_scatter_add(self):
        inputs = {"Ref": uniform(3, 10), "Index": np.array([1, 2], np.int32), "Updates": uniform(2, 10)}
        reference = lambda ref, _, updates: np.vstack([ref[:1], ref[1:] + updates])
        self.check("scatter_add", inputs, reference, ["Ref", "Updates"], in_place=True)

    @parameterized.expand([("distinct", [1, 3, 5]), ("repeated", [3, 1, 3])])
    def test_gather(self, _, index):
        self.check("gather", {"X": uniform(10, 20), "Index": np.array(index)}, lambda x, i, _: x[i])

    def test_mean(self):
        self.check("mean", {"X": uniform(10, 10)}, lambda x: x.sum() / 100)

    @parameterized.expand(
        (f"{dtype}_{len(shape)}d_{axis}", dtype, shape, axis)
        for shape, axis in [((2, 3, 4, 5), 1), ((12, 10), -1)]
        for dtype in FLOATS
    )
    def test_log_softmax(self, _, dtype, shape, axis):
        self.dtype, self.attrs = dtype, {"axis": axis}
        self.check("log_softmax", {"X": uniform(*shape)}, self.log_softmax)
        self.check_output(atol=1e-3)
        self.check_grad(["X"], "Out", max_relative_error=1e-2)

    @parameterized.expand(["float32", "float16"])
    def test_log_softmax_of_long_rows(self, dtype):
        self.dtype = dtype
        self.check("log_softmax", {"X": uniform(16, 100_000)}, self.log_softmax)

    @staticmethod
    def log_softmax(x, *, axis):
        return x - np.log(np.exp(x).sum(axis, keepdims=True))

    @parameterized.expand((f"{dtype}_{keep}", dtype, keep) for dtype in FLOATS for keep in (False, True))
    def test_reduce_max_with_ties(self, _, dtype, keep):
        self.dtype, self.attrs = dtype, {"dim": [-1], "keep_dim": keep}
        inputs = {"X": np.random.randint(0, 3, (5, 6, 10)).astype(np.float32)}
        self.check("reduce_max", inputs, lambda x: np.sort(x)[..., [-1] if keep else -1], ties="strict")

    @parameterized.expand(FLOATS)
    def test_relu_and_softrelu_near_zero_and_far_out(self, dtype):
        self.dtype = dtype
        x = np.concatenate([[0, 1e-4, -1e-4, 3e-3, -3e-3, 100, -100], uniform(40, low=-100, high=100)])
        self.check("relu", {"X": x}, lambda x: (x + abs(x)) / 2)
        self.check("softrelu", {"X": x}, lambda x: np.logaddexp(0, x))
