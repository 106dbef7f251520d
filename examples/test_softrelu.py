"""Settling a flaky test.

MXNet switched off an activation test that failed now and then. A pull request blamed the gradient of
softrelu, y = log(1 + exp(x)), which was written as 1 - exp(-y), and proposed sigmoid(y) in its place.
Three checks settle it: the formula was right, the proposal is wrong, and a fixed step gives just such
flakes on the ReLU that the same test covered.
"""

import numpy as np
from parameterized import parameterized

from optest import CheckError, OpTest, get_op, register_op

STEP = 0.005  # the classic check's


def softrelu(x):
    return np.logaddexp(0, x)


shipped = register_op("softrelu_shipped", inputs=["X"])(softrelu)
proposed = register_op("softrelu_proposed", inputs=["X"])(softrelu)


@shipped.backward
def shipped_grad(dout, y, x):
    return dout * (1 - np.exp(-y))  # equal to sigmoid(x), as exp(y) = 1 + exp(x)


@proposed.backward
def proposed_grad(dout, y, x):
    return dout / (1 + np.exp(-y))  # the sigmoid of the output, where that of the input is due


def classic_check_passes(x):
    """Central differences of ReLU with one fixed step, against its right gradient."""
    relu = get_op("relu")
    return np.allclose((relu(x + STEP) - relu(x - STEP)) / (2 * STEP), x > 0, atol=0.005)


class TestSoftrelu(OpTest):
    def setUp(self):
        self.inputs = {"X": np.append(np.random.uniform(-5, 5, 200), [0, 30, 100])}

    @parameterized.expand(["float64", "float32", "float16"])
    def test_the_shipped_formula_is_right(self, dtype):
        self.op_type, self.dtype = "softrelu_shipped", dtype
        self.check_grad(["X"], "Out")

    @parameterized.expand(["float64", "float32", "float16"])
    def test_the_proposal_is_wrong(self, dtype):
        self.op_type, self.dtype = "softrelu_proposed", dtype
        with self.assertRaises(CheckError):
            self.check_grad(["X"], "Out")

    def test_a_fixed_step_makes_relu_flaky(self):
        self.op_type, self.dtype = "relu", "float32"
        draws = np.random.uniform(-1, 1, (100, 10, 10))
        passes = [classic_check_passes(x) for x in draws]
        self.assertEqual(set(passes), {True, False})
        for x, passed in zip(draws, passes, strict=True):
            # The classic check fails only where an input is within a step of 0. This one passes each draw.
            self.assertTrue(passed or np.abs(x).min() < STEP)
            self.inputs = {"X": x}
            self.check_grad(["X"], "Out")
