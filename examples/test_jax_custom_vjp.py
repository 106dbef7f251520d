"""A JAX custom_vjp, checked to the first and the second order."""

import os
import unittest

from parameterized import parameterized

import optest

try:
    import jax
    import jax.numpy as jnp
except ImportError:
    if os.environ.get("OPTEST_REQUIRE_FRAMEWORKS") == "1":
        raise
    raise unittest.SkipTest("needs jax") from None


def log1pexp_with(slope):
    """log(1 + exp(x)), with ``slope`` as its hand-written derivative."""

    @jax.custom_vjp
    def log1pexp(x):
        return jnp.logaddexp(x, 0)

    log1pexp.defvjp(lambda x: (log1pexp(x), x), lambda x, dout: (dout * slope(x),))
    return log1pexp


class TestLog1pexp(unittest.TestCase):
    def setUp(self):
        self.x = 3 * jax.random.normal(jax.random.key(0), (16, 33))

    @parameterized.expand(["float32", "bfloat16"])
    def test_gradient(self, dtype):
        optest.gradcheck(log1pexp_with(jax.nn.sigmoid), self.x.astype(dtype))

    def test_second_order(self):
        optest.gradcheck(log1pexp_with(jax.nn.sigmoid), self.x, order=2)

    def test_slope_of_the_output_is_caught(self):
        wrong = log1pexp_with(lambda x: jax.nn.sigmoid(jnp.logaddexp(x, 0)))
        with self.assertRaises(optest.CheckError):
            optest.gradcheck(wrong, self.x)
