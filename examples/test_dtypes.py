"""One declaration in four dtypes, and a fault that only 16 bits show."""

import numpy as np
from parameterized import parameterized, parameterized_class

from optest import CheckError, OpTest, register_op

DTYPES = ["float64", "float32", "float16", "bfloat16"]


@register_op("bias_add", inputs=["X", "Bias"])
def bias_add(x, bias, *, wide_sum=True):
    return x + bias


@bias_add.backward
def bias_add_grad(dout, out, x, bias, *, wide_sum):
    total = np.zeros(bias.shape, np.promote_types(dout.dtype, np.float32) if wide_sum else dout.dtype)
    for row in dout:
        total += row
    return dout, total.astype(bias.dtype)


class TestBiasAdd(OpTest):
    """With parameterized.expand, setUp makes the data once and each test's dtype casts it."""

    def setUp(self):
        self.op_type = "bias_add"
        self.inputs = {"X": np.random.uniform(-1, 1, (4096, 8)), "Bias": np.random.uniform(-1, 1, 8)}
        self.outputs = {"Out": self.inputs["X"] + self.inputs["Bias"]}

    @parameterized.expand(DTYPES)
    def test_sum_in_float32(self, dtype):
        self.dtype = dtype
        self.check_output()
        self.check_grad(["X", "Bias"], "Out")

    @parameterized.expand(["float16", "bfloat16"])
    def test_sum_in_16_bits_is_caught(self, dtype):
        self.attrs = {"wide_sum": False}
        self.check_grad(["Bias"], "Out")  # in float64, which shows that the formula is right
        self.dtype = dtype
        with self.assertRaises(CheckError):
            self.check_grad(["Bias"], "Out")


@parameterized_class([{"dtype": dtype, "axis": axis} for dtype in DTYPES for axis in (0, -1)])
class TestLogSoftmax(OpTest):
    """With parameterized_class, setUp sees the parameters too."""

    def setUp(self):
        self.op_type = "log_softmax"
        self.inputs = {"X": np.random.uniform(-3, 3, (2, 3, 4, 5))}
        self.attrs = {"axis": self.axis}
        self.reference = lambda x, *, axis: x - np.logaddexp.reduce(x, axis, keepdims=True)

    def test_output(self):
        self.check_output()

    def test_grad(self):
        self.check_grad(["X"], "Out")
