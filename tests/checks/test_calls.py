"""What a check costs in kernel calls, at real sizes."""

import unittest

import numpy as np
from parameterized import parameterized

from optest import CheckError
from optest.core.dtypes import as_dtype
from tests.support.markers import slow
from tests.zoo.specimen import check, logistic, row_sum, times, working_in

MILLION = 1_000_000
usual = working_in(None)
logistic_grad = lambda g, y, x: g * y * (1 - y)


def gaussian(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def shared_maximum_grad(g, y, x):
    top = x == y[:, None]
    return g[:, None] * top / row_sum(top)


@slow
class TestCalls(unittest.TestCase):
    @parameterized.expand(
        [
            ("elementwise", logistic, logistic_grad, [(MILLION,)]),
            (
                "to_a_scalar",
                lambda x: np.log(np.exp(x).sum()),
                lambda g, y, x: g * np.exp(x - y),
                [(MILLION,)],
            ),
            ("two_inputs", np.matmul, lambda g, y, a, b: (g @ b.T, a.T @ g), [(4000, 250), (250, 8)]),
            ("one_element", logistic, logistic_grad, [(1,)]),
        ]
    )
    def test_a_smooth_op(self, _, forward, backward, shapes):
        result = check(forward, backward, [gaussian(*shape) for shape in shapes])
        self.assertLessEqual(result.calls, 24)
        self.assertLess(result.uniform_resolution, 1e-6)
        self.assertLess(result.resolution, 3e-3)

    @parameterized.expand(["float32", "float16", "bfloat16"])
    def test_a_narrow_dtype_adds_few(self, dtype):
        arrays = [gaussian(3000, 16), gaussian(16)]
        kernels = usual(np.multiply), usual(lambda g, y, x, s: (g * s, (g * x).sum(0)))
        narrow = check(*kernels, [array.astype(as_dtype(dtype)) for array in arrays])
        self.assertLessEqual(narrow.calls, check(*kernels, arrays).calls + 8)

    def test_relu_with_a_tenth_on_kinks(self):
        x = gaussian(MILLION)
        x[::10] = 0
        result = check(lambda x: np.maximum(x, 0), lambda g, y, x: g * (x > 0), [x])
        self.assertLessEqual(result.calls, 60)
        self.assertEqual((result.kinks, result.unverified), (MILLION // 10, 0))

    def test_pooling_with_a_tenth_tied(self):
        x = gaussian(MILLION // 4, 4)
        x[::5, :2] = x[::5].max(1, keepdims=True) + 1
        result = check(lambda x: x.max(1), shared_maximum_grad, [x])
        self.assertLessEqual(result.calls, 60)
        self.assertGreaterEqual(result.kinks, MILLION // 10)

    @slow
    def test_one_wrong_element_among_a_million(self):
        calls = []

        def counted(kernel):
            return lambda *arrays: calls.append(1) or kernel(*arrays)

        with self.assertRaisesRegex(CheckError, r"X0\[654, 321\]"):
            check(counted(logistic), counted(times(logistic_grad, 1.01, 654_321)), [gaussian(1000, 1000)])
        self.assertLessEqual(len(calls), 250)
