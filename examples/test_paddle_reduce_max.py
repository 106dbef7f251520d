"""A test in Paddle's style: python_api has paddle.max checked beside the built-in op."""

import os
import unittest

import numpy as np

from optest import OpTest

try:
    import paddle
except ImportError:
    if os.environ.get("OPTEST_REQUIRE_FRAMEWORKS") == "1":
        raise
    raise unittest.SkipTest("needs paddle") from None


class TestMaxOp(OpTest):
    shape = (5, 6, 10)
    attrs = {"dim": [-1]}
    axis = -1

    def setUp(self):
        self.op_type = "reduce_max"
        self.python_api = paddle.max
        self.inputs = {"X": np.random.random(self.shape).astype("float32")}
        self.outputs = {"Out": self.inputs["X"].max(self.axis, keepdims=self.attrs.get("keep_dim", False))}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(["X"], "Out")


class TestMaxOpKeepDim(TestMaxOp):
    attrs = {"dim": [0, 2], "keep_dim": True}
    axis = (0, 2)


class TestMaxOpAll(TestMaxOp):
    attrs = {"reduce_all": True}
    axis = None


class TestMaxOpZeroDim(TestMaxOp):
    shape = ()
    attrs = {"dim": []}
    axis = None
