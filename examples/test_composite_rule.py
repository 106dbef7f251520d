"""Writing composite rules: a forward in primitive ops for mish, and a backward in them for softsign."""

import numpy as np
from parameterized import parameterized

from optest import OpTest, prim, register_op

DTYPES = ["float64", "float32", "float16", "bfloat16"]


@register_op("example_mish", inputs=["X"])
def mish(x):
    z = x.astype(np.float64)
    return (z * np.tanh(np.logaddexp(0, z))).astype(x.dtype)


@mish.backward
def mish_grad(dout, out, x):
    z = x.astype(np.float64)
    gate, sigmoid = np.tanh(np.logaddexp(0, z)), np.exp(-np.logaddexp(0, -z))
    return (dout.astype(np.float64) * (gate + z * (1 - gate**2) * sigmoid)).astype(x.dtype)


@mish.composite
def mish_rule(x):
    # Each primitive rounds its result, so widen 16-bit inputs first and round once at the end.
    z = prim.astype(x, "float32") if x.dtype.itemsize == 2 else x
    softplus = prim.elementwise_max(z, 0) + prim.log(1 + prim.exp(-abs(z)))
    return prim.astype(z * prim.tanh(softplus), x.dtype)


@register_op("example_softsign", inputs=["X"])
def softsign(x, *, width=1.0):
    z = x.astype(np.float64)
    return (z / (width + np.abs(z))).astype(x.dtype)


@softsign.composite_backward
def softsign_rule(dout, out, x, *, width):
    dy, z = prim.astype(dout, "float64"), prim.astype(x, "float64")
    return prim.astype(dy * width / (width + abs(z)) ** 2, x.dtype)


class TestMish(OpTest):
    def setUp(self):
        self.op_type = "example_mish"
        self.prim_op_type = "comp"
        self.inputs = {"X": np.random.uniform(-3, 3, (11, 17))}

    @parameterized.expand(DTYPES)
    def test_kernel_and_rule(self, dtype):
        self.dtype = dtype
        self.check_output(check_prim=True)
        self.check_grad(["X"], "Out", check_prim=True)

    def test_second_order(self):
        self.check_double_grad(["X"], "Out")


class TestSoftsign(OpTest):
    def setUp(self):
        self.op_type = "example_softsign"
        self.prim_op_type = "prim"
        self.inputs = {"X": np.random.uniform(-3, 3, (11, 17))}
        self.attrs = {"width": 0.5}

    @parameterized.expand(DTYPES)
    def test_rule_alone(self, dtype):
        self.dtype = dtype
        self.check_grad(["X"], "Out", only_check_prim=True)

    def test_second_order(self):
        self.check_double_grad(["X"], "Out")
