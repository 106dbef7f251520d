"""Forward's noise, and the precision that backward is found to work in."""

import numpy as np
from parameterized import parameterized

from optest.core.dtypes import BFLOAT16
from optest.core.precision import BF16, FP16, FP32, FP64
from optest.numerics.backward_noise import backward_noise, backward_precision
from optest.numerics.forward_noise import forward_noise
from tests.numerics.helpers import Quiet, data, linearized, pointwise, relu, rounded_to


def noise_of(forward, x, precision=FP64):
    return forward_noise(pointwise(forward, np.ones_like, x, precision=precision), 0)


class TestForwardNoise(Quiet):
    @parameterized.expand([(row.dtype.name, row) for row in (FP64, FP32, FP16, BF16)])
    def test_the_level_is_about_the_eps_that_forward_rounds_to(self, _, row):
        noise = noise_of(rounded_to(row.dtype, np.exp), data(300), row)
        self.assertTrue(row.eps / 8 < noise.level < 8 * row.eps, noise.level / row.eps)
        self.assertEqual(noise.is_rounded, row is not FP64)

    @parameterized.expand(
        [
            ("kinks", relu, np.round(data(300))),
            ("jumps", np.floor, data(300, -20, 20)),
            ("saturation", lambda x: np.tanh(50 * x), data(300)),
            ("a_pole", np.reciprocal, data(300)),
        ]
    )
    def test_it_is_not_noise(self, _, forward, x):
        self.assertFalse(noise_of(forward, x).is_rounded)

    def test_each_output_has_its_own(self):
        scales = np.repeat([1e-6, 1e6], 100)
        size = noise_of(lambda x: scales * rounded_to(np.float32, np.exp)(x), data(200)).size
        self.assertGreater(np.median(size[100:]), 1e6 * np.median(size[:100]))


class TestBackwardNoise(Quiet):
    def test_an_exact_backward_is_not_taken_for_a_narrow_one(self):
        self.assertIs(backward_precision(pointwise(np.sin, np.cos, data(100), precision=BF16), 0), FP64)

    def test_one_that_rounds_its_input(self):
        at = pointwise(np.sin, rounded_to(np.float32, np.cos), data(100))
        self.assertIs(backward_precision(at, 0), FP32)
        noise = backward_noise(at, 0, at.cotangent, at.gradient)
        errors = np.abs(at.gradient - at.cotangent * np.cos(at.point.x))
        self.assertGreater((errors <= noise).mean(), 0.9)
        self.assertLess(noise.max(), 1e-5)

    def test_one_that_rounds_only_its_cotangent(self):
        backward = lambda cotangent, x: 3 * cotangent.astype(BFLOAT16).astype(float)
        at = linearized(lambda x: 3 * x, backward, data(100), BF16)
        self.assertIs(backward_precision(at, 0), BF16)
